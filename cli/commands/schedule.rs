//! This module runs the reaper, which deletes idle conversations, as a worker for a Temporal
//! schedule.

use std::path::Path;

use weir_daemon::OperatorConfig;
use weir_daemon::config::TemporalConfig;
use weir_limits::Limits;

use crate::error::CliError;
use crate::output::note;

/// Reaps the sandboxes in `state_dir` on schedule. It returns only if the settings are invalid or
/// the reaper is off.
#[cfg(feature = "temporal")]
pub(crate) async fn run_worker(
    config: &OperatorConfig,
    temporal: &TemporalConfig,
    state_dir: &Path,
    limits: &Limits,
) -> Result<(), CliError> {
    use std::sync::Arc;

    use weir_limits::credentials::SECRET_BYTES;
    use weir_net::TrustStore;
    use weir_temporal::{ReaperWorker, TemporalServer};

    let cannot_use = |path: &Path| format!("use {}", path.display());
    let trust = match &temporal.ca {
        Some(file) => {
            TrustStore::from_file_only(file).map_err(CliError::cannot(cannot_use(file)))?
        }
        None => TrustStore::default(),
    };
    let mut api_key = None;
    if let Some(file) = &temporal.api_key_file {
        let key = weir_credentials::read_secret_file(file, SECRET_BYTES, limits);
        api_key = Some(key.map_err(CliError::cannot(cannot_use(file)))?);
    }
    let namespace = temporal.namespace.as_deref().unwrap_or("default");
    let server = TemporalServer::new(&temporal.address, namespace, api_key.as_deref(), || {
        trust.client_config()
    })
    .map_err(CliError::cannot("use [temporal]"))?;

    let weir = std::env::current_exe().map_err(CliError::cannot("find weir's own binary"))?;
    let sandboxes = Arc::new(weir_backend::LocalSandboxes::new(weir, state_dir));
    let open = async || {
        weir_delegate::Threads::open(&config.delegate, limits, state_dir, sandboxes.clone()).await
    };
    let worker = ReaperWorker::new(
        server,
        &config.delegate.deployment,
        config.reaper,
        limits,
        |text| note(text),
    );
    worker.run(open).await;
    Ok(())
}

/// Fails, because this build does not have the `temporal` feature.
#[cfg(not(feature = "temporal"))]
pub(crate) async fn run_worker(
    _: &OperatorConfig,
    _: &TemporalConfig,
    _: &Path,
    _: &Limits,
) -> Result<(), CliError> {
    Err(CliError::new(
        "this build cannot use [temporal]; build weir with `--features temporal`",
    ))
}

/// Runs the worker inside a gateway, if `[temporal]` is set. It never returns: a gateway keeps
/// serving without a reaper.
pub(crate) async fn run_beside_gateway(
    config: &OperatorConfig,
    state_dir: &Path,
    limits: &Limits,
) -> ! {
    if let Some(temporal) = &config.temporal
        && let Err(error) = run_worker(config, temporal, state_dir, limits).await
    {
        note(format_args!(
            "warning: this replica does not reap: {}",
            error.message()
        ));
    }
    match std::future::pending::<std::convert::Infallible>().await {}
}
