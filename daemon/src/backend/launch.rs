//! The start-up sequence that every backend shares.

use std::path::PathBuf;

use weir_supervisor::Supervisor;

use super::interface::{PlannedSandbox, ReadySandbox, StartedSandbox};
use crate::config::inputs::LoadedConfig;
use crate::daemon::Daemon;
use crate::error::DaemonError;
use crate::trusted::RunMarker;

/// Starts the planned sandbox and its supervisor, and serves the sandbox's connections until `main`
/// returns.
///
/// `main` is expected to call [`ReadySandbox::run`].
pub fn launch<T, E: From<DaemonError>>(
    plan: Box<dyn PlannedSandbox>,
    mut daemon: Daemon,
    main: impl AsyncFnOnce(&Supervisor, Box<dyn ReadySandbox>) -> Result<T, E>,
) -> Result<T, E> {
    // The markers must outlive the sandbox, so they are created first and dropped last.
    let _markers = mark_exposed_files(plan.exposed_files(), &daemon.loaded)?;
    let StartedSandbox {
        ca,
        callers,
        network,
        sandbox,
        after_exit,
    } = plan.start(&mut daemon)?;

    let outcome = daemon.run(
        ca,
        || Ok(callers),
        async |supervisor, _admin_address| {
            tokio::select! {
                outcome = main(supervisor, sandbox) => outcome,
                Err(error) = network.serve(supervisor) => Err(error.into()),
            }
        },
    );
    after_exit();
    outcome
}

/// Creates a [`RunMarker`] for each configuration file that lies in a directory that the sandbox
/// can write to, so that a change to the file during the run is not trusted later.
fn mark_exposed_files(
    exposed: &[PathBuf],
    loaded: &LoadedConfig,
) -> Result<Vec<RunMarker>, DaemonError> {
    let LoadedConfig { config, inputs, .. } = loaded;
    exposed
        .iter()
        .filter(|path| inputs.protected_policy_file() == Some(path) || config.keeps_copy_of(path))
        .map(|path| RunMarker::new(path, inputs.reporter()))
        .collect()
}
