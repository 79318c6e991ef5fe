//! Running this process as a replica of the reaper's schedule.

use std::path::Path;

use weir_limits::Limits;

use crate::Failure;
use crate::config::Config;
use crate::config::temporal::Section;

/// Serves the sandboxes of `state_dir`. It ends only if the settings are wrong or the reaper is off.
#[cfg(feature = "temporal")]
pub(crate) async fn work(config: &Config, section: &Section, state_dir: &Path, limits: &Limits) -> Result<(), Failure> {
    use std::sync::Arc;

    use weir_limits::credentials::SECRET_BYTES;
    use weir_net::Trust;
    use weir_temporal::{Server, Worker};

    let unusable = |path: &Path, cause: String| Failure::new(format!("cannot use {}: {cause}", path.display()));
    let trust = section.ca.as_deref().map(|ca| Trust::only(ca).map_err(|error| unusable(ca, error.to_string())));
    let key = section.api_key_file.as_deref().map(|file| {
        weir_credentials::read_secret_file(file, SECRET_BYTES, limits)
            .map_err(|error| unusable(file, error.to_string()))
    });
    let (trust, key) = (trust.transpose()?.unwrap_or_default(), key.transpose()?);
    let namespace = section.namespace.as_deref().unwrap_or("default");
    let server = Server::new(&section.address, namespace, key.as_deref(), || trust.client_config());
    let server = server.map_err(Failure::to("use [temporal]"))?;

    let weir = std::env::current_exe().map_err(Failure::to("find weir's own binary"))?;
    let sandboxes = Arc::new(weir_backend::Local::new(weir, state_dir));
    let open = async || weir_delegate::Threads::open(&config.delegate, limits, state_dir, sandboxes.clone()).await;
    Worker::new(server, &config.delegate.deployment, config.reaper, limits, |text| crate::note(text)).run(open).await;
    Ok(())
}

#[cfg(not(feature = "temporal"))]
pub(crate) async fn work(_: &Config, _: &Section, _: &Path, _: &Limits) -> Result<(), Failure> {
    Err(Failure::new("this build cannot use [temporal]; build weir with `--features temporal`"))
}

/// For a gateway, which must serve whatever becomes of the reaper.
pub(crate) async fn beside_gateway(config: &Config, state_dir: &Path, limits: &Limits) -> ! {
    if let Some(section) = &config.temporal
        && let Err(failure) = work(config, section, state_dir, limits).await
    {
        crate::note(format_args!("warning: this replica does not reap: {}", failure.cause()));
    }
    match std::future::pending::<std::convert::Infallible>().await {}
}
