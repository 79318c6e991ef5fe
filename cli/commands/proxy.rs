//! `weir proxy`: the supervisor alone, for a workload that something else confines.

mod capture;

use std::fs::DirBuilder;
use std::net::{SocketAddr, SocketAddrV4};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use tokio::signal::unix::SignalKind;
use weir_credentials::read_secret_file;
use weir_daemon::InputOptions;
use weir_daemon::backend::native as confine;
use weir_daemon::fleet::{self, JoinOptions};
use weir_daemon::paths::state_dir;
use weir_daemon::runtime::{catch_signal, listen, run_if_some};
use weir_daemon::{ConfigInputs, Daemon, OperatorConfig, environment};
use weir_limits::Limits;
use weir_limits::credentials::SECRET_BYTES;
use weir_supervisor::CallerSource;

use self::capture::Capture;
use crate::args::{FleetArgs, SupervisorArgs};
use crate::error::CliError;
use crate::output::note;

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir proxy --policy policy.yaml --listen 127.0.0.1:3128 --state-dir state &
  curl --proxy 127.0.0.1:3128 --cacert state/ca.pem https://api.github.com/zen")]
pub(crate) struct Args {
    /// The policy. With WEIR_GATEWAY set it may be left out, and serves only until the gateway has one
    #[arg(long, value_name = "FILE", required = weir_daemon::paths::gateway_file().is_none())]
    policy: Option<PathBuf>,
    /// Serve CONNECT and absolute-form requests on this address, such as 127.0.0.1:3128
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// Write ca.pem, which clients must trust, and the placeholders in env, here [default: $WEIR_STATE_DIR, else the XDG state directory]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Also serve DNS, and connections that a firewall redirects, on this IPv4 address. The CA then outlives a restart
    #[arg(long, value_name = "ADDR")]
    capture: Option<SocketAddrV4>,
    /// Write ca.pem and env here instead, so that a workload can be given them without the state directory
    #[arg(long, value_name = "DIR")]
    share_dir: Option<PathBuf>,
    #[arg(long, value_name = "PROFILE", help = crate::args::PROVIDER_HELP)]
    provider: Vec<String>,
    /// Serve only clients that give the token in this file as their proxy password
    #[arg(long, value_name = "FILE")]
    client_token_file: Option<PathBuf>,
    /// Lend credentials to every client that reaches an address beyond loopback
    #[arg(long, conflicts_with = "client_token_file")]
    allow_any_client: bool,
    #[command(flatten)]
    options: SupervisorArgs,
    #[command(flatten)]
    naming: FleetArgs,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let options = InputOptions {
            policy: self.policy.as_ref().into(),
            config: self.options.config.clone(),
            providers: self.provider.clone(),
            ..InputOptions::default()
        };
        let mut inputs = ConfigInputs::new(options, crate::output::reporter());
        let join_options = JoinOptions {
            state_dir: self.state_dir.as_deref(),
            keep_generated_name: self.capture.is_some(),
            ..self.naming.join_options()
        };
        fleet::join(&join_options, &mut inputs)?;
        let loaded = inputs.load()?;
        let (token, placeholders) =
            (self.client_token(&loaded.config)?, environment::placeholder_assignments(&loaded.config.credentials));
        let mut daemon = Daemon::new(weir_supervisor::CliCommand::Proxy, &self.options.daemon_options(), loaded)?;
        // Before ca.pem is replaced, which would break a proxy that already has this port.
        let socket = daemon.bind(self.listen)?;
        let state = self.state_dir.clone().map_or_else(state_dir, Ok)?;
        let capture = self.capture.map(|address| Capture::bind(address, &state, &mut daemon)).transpose()?;
        let ca = capture.as_ref().map_or_else(|| Ok(daemon.new_ca()?), |capture| capture.ca(&daemon.limits))?;
        daemon.context.state_dir.clone_from(&self.state_dir);
        daemon.context.resolve_path = Some(Box::new(|path| path.canonicalize().ok()));
        (daemon.context.is_sidecar, daemon.context.forbids_credentials) = (true, self.forbids_credentials());
        let shared = self.share_dir.as_ref().unwrap_or(&state);
        let trust = match capture {
            Some(_) => capture::share_trust(shared, &confine::added_roots(&ca, &daemon))?,
            None => String::new(),
        };
        let (ca_file, variables) = (shared.join("ca.pem"), placeholders + &trust);
        if !variables.is_empty() {
            publish(&shared.join("env"), &variables)?;
        }
        publish(&ca_file, &ca.certificate_pem())?;

        let callers = || {
            CallerSource::on_this_host()
                .map_err(weir_daemon::DaemonError::cannot("identify callers (see `binaries` under [identity])"))
        };
        daemon.run(ca, callers, async |supervisor, admin| {
            let (mut terminate, mut interrupt) =
                (catch_signal(SignalKind::terminate())?, catch_signal(SignalKind::interrupt())?);
            token.into_iter().for_each(|token| supervisor.require_client_token(token));
            let captured = capture.map(|capture| capture.start(supervisor)).transpose()?;
            let listener = listen(socket)?;
            admin.inspect(|address| note(format_args!("admin on {address}")));
            let address = listener.local_addr().unwrap_or(self.listen);
            note(format_args!("listening on {address}; clients must trust {}", ca_file.display()));
            // The listeners close with this statement, so that nothing new comes in during the drain.
            tokio::select! {
                never = supervisor.serve_proxy(listener) => never,
                never = run_if_some(captured) => match never {},
                _ = terminate.recv() => {}
                _ = interrupt.recv() => return Ok(ExitCode::SUCCESS),
            }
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

    /// Whoever reaches the proxy can use its secrets, so beyond loopback that must be limited, or meant.
    fn forbids_credentials(&self) -> bool {
        let is_guarded = self.listen.ip().to_canonical().is_loopback() || self.client_token_file.is_some();
        !self.allow_any_client && (!is_guarded || self.exposed_capture_address().is_some())
    }

    /// A captured client does not know that it has a proxy, and so shows no token.
    fn exposed_capture_address(&self) -> Option<SocketAddrV4> {
        self.capture.filter(|address| !address.ip().is_loopback() && !self.allow_any_client)
    }

    fn client_token(&self, config: &OperatorConfig) -> Result<Option<String>, CliError> {
        if let Some(address) = self.exposed_capture_address().filter(|_| config.credentials.can_inject()) {
            return Err(CliError::new(format!(
                "anyone who reaches {address} could use the credentials; capture on loopback, or pass --allow-any-client"
            )));
        }
        match &self.client_token_file {
            Some(file) => read_secret_file(file, SECRET_BYTES, &Limits::new(&config.settings))
                .map(Some)
                .map_err(CliError::cannot(format!("read the client token {}", file.display()))),
            None if config.credentials.can_inject() && self.forbids_credentials() => Err(CliError::new(format!(
                "anyone who reaches {} could use the credentials; listen on loopback, or pass --client-token-file \
                 or --allow-any-client",
                self.listen
            ))),
            None => Ok(None),
        }
    }
}

/// Whoever waits for the file never sees half of it.
fn publish(file: &Path, text: &str) -> Result<(), CliError> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(Path::new(".")));
    // A workload reads these as another user, and they hold no secret.
    let written = made.and_then(|()| weir_files::replace(file, text, 0o644));
    written.map_err(CliError::cannot(format!("write {}", file.display())))
}
