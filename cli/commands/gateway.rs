//! `weir gateway`: one replica of the control plane.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use tokio::signal::unix::SignalKind;
use weir_daemon::runtime::{bind, catch_signal, listen, new_runtime};
use weir_daemon::{OperatorConfig, descriptors};
use weir_gateway::{Gateway, GatewayAccess, ServerIdentity};
use weir_limits::Limits;
use weir_limits::process::CONFIG_BYTES;
use weir_store::Store;
use weir_store::fleet::FleetStore;

use crate::args::AdminArgs;
use crate::error::CliError;
use crate::output::note;

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir gateway --listen 127.0.0.1:7443 --state-dir gateway &
  export WEIR_GATEWAY=$PWD/gateway/admin.toml
  weir policy push policy.yaml")]
pub(crate) struct Args {
    /// Serve gRPC over TLS on this address, such as 0.0.0.0:7443
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// Write admin.toml here, and keep the SQLite store here
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,
    /// A postgres:// URL, which replicas share. PGPASSWORD can give its password [default: SQLite]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The operator file, for its limits and the reaper [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The address to put in admin.toml, or several with commas between them [default: the one it listens on]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    #[command(flatten)]
    admin: AdminArgs,
    /// Use this certificate chain, and not one from the authority in the store
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "tls_ca"])]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Its CA, which clients will trust
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let mut config = OperatorConfig::load(self.config.as_deref())?;
        let shared_store = self.store.clone().filter(|url| url.starts_with("postgres"));
        config.delegate.store = config.delegate.store.or(shared_store);
        let limits = Limits::new(&descriptors::fit_gateway(&config.settings, &crate::output::reporter())?);
        new_runtime()?.block_on(async {
            let (mut terminate, mut interrupt) =
                (catch_signal(SignalKind::terminate())?, catch_signal(SignalKind::interrupt())?);
            let (socket, address) = bind(self.listen)?;
            let admin_server = self.admin.bind(&limits)?;
            let store = Store::open(self.store.as_deref(), &self.state_dir, &limits).await.map_err(CliError::new)?;
            let fleet = FleetStore::new(&store);
            let identity = self.tls_identity(&fleet).await?;
            let gateway =
                Gateway::new(&fleet, &config.settings, &limits, |text| note(text)).await.map_err(CliError::new)?;

            let (file, advertised) = (self.state_dir.join("admin.toml"), self.advertised_address(address));
            let admin = gateway
                .admin_access(&advertised, &identity, GatewayAccess::read(&file).ok())
                .await
                .map_err(CliError::new)?;
            admin.write(&file).map_err(CliError::cannot(format!("write {}", file.display())))?;
            let listener = listen(socket)?;
            let serving = async {
                note(format_args!("gateway listening on {address}; to use it, export WEIR_GATEWAY={}", file.display()));
                gateway.serve(listener, &identity).await
            };
            tokio::select! {
                biased;
                error = admin_server => Err(error),
                never = super::schedule::run_beside_gateway(&config, &self.state_dir, &limits) => never,
                _ = terminate.recv() => Ok(ExitCode::SUCCESS),
                _ = interrupt.recv() => Ok(ExitCode::SUCCESS),
                never = serving => never,
            }
        })
    }

    fn advertised_address(&self, mut bound: SocketAddr) -> String {
        if bound.ip().is_unspecified() {
            bound.set_ip(if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        self.advertise.clone().unwrap_or_else(|| bound.to_string())
    }

    async fn tls_identity(&self, fleet: &FleetStore) -> Result<ServerIdentity, CliError> {
        let identity = match (&self.tls_cert, &self.tls_key, &self.tls_ca) {
            (Some(chain), Some(key), Some(ca)) => {
                ServerIdentity::from_pem(&read_pem(chain)?, &read_pem(key)?, &read_pem(ca)?)
            }
            _ => ServerIdentity::from_fleet_authority(fleet).await,
        };
        identity.map_err(CliError::cannot("set up TLS"))
    }
}

fn read_pem(path: &Path) -> Result<String, CliError> {
    Ok(String::from_utf8_lossy(&weir_daemon::files::read(path, CONFIG_BYTES)?).into())
}
