//! This module implements `weir gateway`, which runs one replica of a fleet's control plane.
//!
//! At start-up it writes `admin.toml`, which gives a client the gateway's address, its CA and an
//! admin's token.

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
use crate::output::{note, reporter};

/// The arguments of `weir gateway`.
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
    /// The directory in which to write admin.toml and keep the SQLite store
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,
    /// The postgres:// URL of a store that replicas share. PGPASSWORD can supply its password
    /// [default: SQLite]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The operator file, for its limits and the reaper [default: weir/config.toml in the XDG
    /// config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The address to put in admin.toml, or several separated by commas [default: the listening
    /// address]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    #[command(flatten)]
    admin: AdminArgs,
    /// Serve this certificate chain, instead of one issued by the CA in the store
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "tls_ca"])]
    tls_cert: Option<PathBuf>,
    /// The private key for --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The CA that issued --tls-cert, which clients will trust
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
}

impl Args {
    /// Opens the store, writes `admin.toml`, and serves the fleet until SIGTERM or SIGINT.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let mut config = OperatorConfig::load(self.config.as_deref())?;
        // The reaper, which deletes idle conversations, uses the gateway's PostgreSQL database
        // unless the operator file names another store.
        let shared_store = self.store.clone().filter(|url| url.starts_with("postgres"));
        config.delegate.store = config.delegate.store.or(shared_store);
        let limits = Limits::new(&descriptors::fit_gateway(&config.settings, &reporter())?);

        new_runtime()?.block_on(async {
            let mut terminate = catch_signal(SignalKind::terminate())?;
            let mut interrupt = catch_signal(SignalKind::interrupt())?;
            let (socket, address) = bind(self.listen)?;
            let admin_server = self.admin.bind(&limits)?;

            let store = Store::open(self.store.as_deref(), &self.state_dir, &limits).await.map_err(CliError::new)?;
            let fleet = FleetStore::new(&store);
            let identity = self.tls_identity(&fleet).await?;
            let gateway =
                Gateway::new(&fleet, &config.settings, &limits, |text| note(text)).await.map_err(CliError::new)?;

            let admin_file = self.state_dir.join("admin.toml");
            let previous_access = GatewayAccess::read(&admin_file).ok();
            let access = gateway
                .admin_access(&self.advertised_address(address), &identity, previous_access)
                .await
                .map_err(CliError::new)?;
            access
                .write(&admin_file)
                .map_err(CliError::cannot(format!("write {}", admin_file.display())))?;

            // The hint below must still work after the user changes directory.
            let admin_file = std::path::absolute(&admin_file)
                .map_err(CliError::cannot("find the current directory"))?;
            let listener = listen(socket)?;
            let serving = async {
                let admin_file = admin_file.display();
                note(format_args!(
                    "gateway listening on {address}; to use it, \
                     export WEIR_GATEWAY={admin_file}"
                ));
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

    /// Returns the address for `admin.toml`. Clients cannot connect to a wildcard address, so
    /// loopback replaces it.
    fn advertised_address(&self, mut bound: SocketAddr) -> String {
        if bound.ip().is_unspecified() {
            bound.set_ip(if bound.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        self.advertise.clone().unwrap_or_else(|| bound.to_string())
    }

    /// Returns the certificate from the `--tls-*` flags, or else one issued by the fleet's own CA.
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
