//! Running this process as a replica of the reaper's schedule.

use std::path::Path;

use weir_daemon::OperatorConfig;
use weir_daemon::config::TemporalConfig;
use weir_limits::Limits;

use crate::error::CliError;

/// Serves the sandboxes of `state_dir`. It ends only if the settings are wrong or the reaper is off.
#[cfg(feature = "temporal")]
pub(crate) async fn run_worker(
    config: &OperatorConfig,
    section: &TemporalConfig,
    state_dir: &Path,
    limits: &Limits,
) -> Result<(), CliError> {
    use std::sync::Arc;

    use weir_limits::credentials::SECRET_BYTES;
    use weir_net::TrustStore;
    use weir_temporal::{ReaperWorker, TemporalServer};

    let unusable = |path: &Path, cause: String| CliError::new(format!("cannot use {}: {cause}", path.display()));
    let trust =
        section.ca.as_deref().map(|ca| TrustStore::from_file_only(ca).map_err(|error| unusable(ca, error.to_string())));
    let key = section.api_key_file.as_deref().map(|file| {
        weir_credentials::read_secret_file(file, SECRET_BYTES, limits)
            .map_err(|error| unusable(file, error.to_string()))
    });
    let (trust, key) = (trust.transpose()?.unwrap_or_default(), key.transpose()?);
    let namespace = section.namespace.as_deref().unwrap_or("default");
    let server = TemporalServer::new(&section.address, namespace, key.as_deref(), || trust.client_config());
    let server = server.map_err(CliError::cannot("use [temporal]"))?;

    let weir = std::env::current_exe().map_err(CliError::cannot("find weir's own binary"))?;
    let sandboxes = Arc::new(weir_backend::LocalSandboxes::new(weir, state_dir));
    let open = async || weir_delegate::Threads::open(&config.delegate, limits, state_dir, sandboxes.clone()).await;
    ReaperWorker::new(server, &config.delegate.deployment, config.reaper, limits, |text| crate::output::note(text))
        .run(open)
        .await;
    Ok(())
}

#[cfg(not(feature = "temporal"))]
pub(crate) async fn run_worker(_: &OperatorConfig, _: &TemporalConfig, _: &Path, _: &Limits) -> Result<(), CliError> {
    Err(CliError::new("this build cannot use [temporal]; build weir with `--features temporal`"))
}

/// For a gateway, which must serve whatever becomes of the reaper.
pub(crate) async fn run_beside_gateway(config: &OperatorConfig, state_dir: &Path, limits: &Limits) -> ! {
    if let Some(section) = &config.temporal
        && let Err(error) = run_worker(config, section, state_dir, limits).await
    {
        crate::output::note(format_args!("warning: this replica does not reap: {}", error.message()));
    }
    match std::future::pending::<std::convert::Infallible>().await {}
}
