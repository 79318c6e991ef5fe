//! This module implements `weir proxy`, which runs a supervisor without a sandbox, as an HTTP proxy
//! or a sidecar.
//!
//! Something else, such as a container, must confine the workload.
//!
//! Clients are either configured to use the proxy, or *captured*: a firewall redirects their DNS
//! and TCP to it. They hold only *placeholders*, which the proxy replaces with the real secrets in
//! their requests.

mod capture;
mod shared_files;

use std::net::{SocketAddr, SocketAddrV4};
use std::path::PathBuf;
use std::process::ExitCode;

use tokio::signal::unix::SignalKind;
use weir_credentials::read_secret_file;
use weir_daemon::backend::root_certificates_pem;
use weir_daemon::fleet::{self, JoinOptions};
use weir_daemon::paths::{gateway_file, state_dir_or};
use weir_daemon::runtime::{catch_signal, listen, run_if_some};
use weir_daemon::{
    ConfigInputs, Daemon, DaemonError, InputOptions, LoadedConfig, OperatorConfig, environment,
};
use weir_limits::Limits;
use weir_limits::credentials::SECRET_BYTES;
use weir_supervisor::{CallerSource, CliCommand};

use self::capture::Capture;
use self::shared_files::{write_ca_bundle, write_shared_file};
use crate::args::{FleetArgs, PROVIDER_HELP, SupervisorArgs};
use crate::error::CliError;
use crate::output::{note, reporter};

/// The arguments of `weir proxy`.
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir proxy --policy policy.yaml --listen 127.0.0.1:3128 --state-dir state &
  curl --proxy 127.0.0.1:3128 --cacert state/ca.pem https://api.github.com/zen")]
pub(crate) struct Args {
    /// The policy file. If WEIR_GATEWAY is set, it is optional and applies only until the gateway
    /// has a policy
    #[arg(long, value_name = "FILE", required = gateway_file().is_none())]
    policy: Option<PathBuf>,
    /// Serve CONNECT and absolute-form requests on this address, such as 127.0.0.1:3128
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// The directory for ca.pem, which clients must trust, and env, which has the placeholders
    /// [default: $WEIR_STATE_DIR, else the XDG state directory]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Also serve DNS, and connections that a firewall redirects, on this IPv4 address. The CA is
    /// then kept across restarts
    #[arg(long, value_name = "ADDR")]
    capture: Option<SocketAddrV4>,
    /// Write ca.pem and env to this directory instead, so that a workload can read them without the
    /// state directory
    #[arg(long, value_name = "DIR")]
    share_dir: Option<PathBuf>,
    #[arg(long, value_name = "PROFILE", help = PROVIDER_HELP)]
    provider: Vec<String>,
    /// Serve only clients that send the token in this file as their proxy password
    #[arg(long, value_name = "FILE")]
    client_token_file: Option<PathBuf>,
    /// Inject credentials for every client, even when listening on an address other than loopback
    #[arg(long, conflicts_with = "client_token_file")]
    allow_any_client: bool,
    #[command(flatten)]
    supervisor: SupervisorArgs,
    #[command(flatten)]
    fleet: FleetArgs,
}

impl Args {
    /// Serves clients until SIGINT, which exits at once, or SIGTERM, which first lets open
    /// connections finish.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let loaded = self.load_config()?;
        self.check_credential_exposure(&loaded.config)?;
        let client_token = self.read_client_token(&loaded.config)?;

        let mut daemon = Daemon::new(CliCommand::Proxy, &self.supervisor.daemon_options(), loaded)?;
        daemon.context.state_dir.clone_from(&self.state_dir);
        daemon.context.resolve_path = Some(Box::new(|path| path.canonicalize().ok()));
        daemon.context.is_sidecar = true;
        daemon.context.forbids_credentials = self.forbids_credentials();

        // The ports are bound before ca.pem is replaced, which would break a proxy that is already
        // using them.
        let socket = daemon.bind(self.listen)?;
        let state_dir = state_dir_or(self.state_dir.as_deref())?;
        let capture = match self.capture {
            Some(address) => Some(Capture::bind(address, &state_dir, &mut daemon)?),
            None => None,
        };
        let ca = match &capture {
            Some(capture) => capture.load_or_create_ca(&daemon.limits)?,
            None => daemon.new_ca()?,
        };

        let share_dir = self.share_dir.as_ref().unwrap_or(&state_dir);
        let mut variables = environment::placeholder_assignments(&daemon.loaded.config.credentials);
        if capture.is_some() {
            variables += &write_ca_bundle(share_dir, &root_certificates_pem(&ca, &daemon))?;
        }
        if !variables.is_empty() {
            write_shared_file(&share_dir.join("env"), &variables)?;
        }
        let ca_file = share_dir.join("ca.pem");
        write_shared_file(&ca_file, &ca.certificate_pem())?;

        let callers = || {
            CallerSource::on_this_host().map_err(DaemonError::cannot(
                "identify callers (see `binaries` under [identity])",
            ))
        };
        daemon.run(ca, callers, async |supervisor, admin_address| {
            let mut terminate = catch_signal(SignalKind::terminate())?;
            let mut interrupt = catch_signal(SignalKind::interrupt())?;
            if let Some(token) = client_token {
                supervisor.require_client_token(token);
            }

            let serve_capture = capture
                .map(|capture| capture.start(supervisor))
                .transpose()?;
            let listener = listen(socket)?;
            if let Some(address) = admin_address {
                note(format_args!("admin on {address}"));
            }
            let address = listener.local_addr().unwrap_or(self.listen);
            note(format_args!(
                "listening on {address}; clients must trust {}",
                ca_file.display()
            ));

            // The listeners are dropped at the end of this statement, so no new connection arrives
            // during the drain.
            tokio::select! {
                never = supervisor.serve_proxy(listener) => never,
                never = run_if_some(serve_capture) => match never {},
                _ = terminate.recv() => {}
                _ = interrupt.recv() => return Ok(ExitCode::SUCCESS),
            }
            // A second signal cuts the drain short.
            tokio::select! {
                drained = supervisor.drain() => if let Err(limit) = drained {
                    note(format_args!("closing the connections that are still open: {limit}"));
                },
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            Ok(ExitCode::SUCCESS)
        })
    }

    /// Joins the fleet if there is one, and loads the policy, the operator file and the secrets.
    fn load_config(&self) -> Result<LoadedConfig, DaemonError> {
        let options = InputOptions {
            policy: self.policy.as_ref().into(),
            config: self.supervisor.config.clone(),
            providers: self.provider.clone(),
            ..InputOptions::default()
        };
        let mut inputs = ConfigInputs::new(options, reporter());
        let join_options = JoinOptions {
            state_dir: self.state_dir.as_deref(),
            keep_generated_name: self.capture.is_some(),
            ..self.fleet.join_options()
        };
        fleet::join(&join_options, &mut inputs)?;
        inputs.load()
    }

    /// Returns whether the proxy must not have credentials.
    ///
    /// Anyone who can use the proxy can use its credentials. So beyond loopback, either clients
    /// must authenticate or the operator must have passed `--allow-any-client`.
    fn forbids_credentials(&self) -> bool {
        let is_listener_exposed =
            !self.listen.ip().to_canonical().is_loopback() && self.client_token_file.is_none();
        !self.allow_any_client && (is_listener_exposed || self.exposed_capture_address().is_some())
    }

    /// Returns the capture address if it is not on loopback.
    ///
    /// A client token cannot protect that address, since a captured client does not know that it is
    /// using a proxy.
    fn exposed_capture_address(&self) -> Option<SocketAddrV4> {
        self.capture.filter(|address| !address.ip().is_loopback())
    }

    /// Fails if the configuration has credentials that [`Args::forbids_credentials`] forbids.
    fn check_credential_exposure(&self, config: &OperatorConfig) -> Result<(), CliError> {
        if !config.credentials.can_inject() || !self.forbids_credentials() {
            return Ok(());
        }
        let (address, remedy) = match self.exposed_capture_address() {
            Some(address) => (
                address.into(),
                "capture on loopback, or pass --allow-any-client",
            ),
            None => (
                self.listen,
                "listen on loopback, or pass --client-token-file or --allow-any-client",
            ),
        };
        Err(CliError::new(format!(
            "anyone who reaches {address} could use the credentials; {remedy}"
        )))
    }

    fn read_client_token(&self, config: &OperatorConfig) -> Result<Option<String>, CliError> {
        let Some(file) = &self.client_token_file else {
            return Ok(None);
        };
        let token = read_secret_file(file, SECRET_BYTES, &Limits::new(&config.settings)).map_err(
            CliError::cannot(format!("read the client token {}", file.display())),
        )?;
        Ok(Some(token))
    }
}
