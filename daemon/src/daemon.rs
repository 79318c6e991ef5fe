//! Putting a supervisor together, and running it. `weir run` and `weir proxy` share all of this.

use std::net::SocketAddr;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpSocket;
use tokio::signal::unix::SignalKind;
use weir_audit::{AuditLog, LogFile};
use weir_limits::{BufferPool, Limits, Workers};
use weir_net::{CertificateAuthority, Network};
use weir_supervisor::{CallerSource, CliCommand, Supervisor, SupervisorParts};

use super::inputs::LoadedConfig;
use super::link::{Linked, Tee};
use super::operator::Desk;
use super::reload::{Reloader, StartupContext};
use crate::config::middleware;
use crate::runtime::{bind, catch_signal, listen, new_runtime, run_if_some};
use crate::{CliError, note};

#[derive(Default, clap::Args)]
pub(crate) struct SupervisorArgs {
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Append a record of every decision to this file, as OCSF, one JSON object a line
    #[arg(long, value_name = "FILE")]
    pub(crate) audit_log: Option<PathBuf>,
    /// Serve /healthz, /readyz and /metrics on this address, such as 127.0.0.1:9090
    #[arg(long, value_name = "ADDR")]
    pub(crate) admin: Option<SocketAddr>,
}

/// A supervisor's parts that exist before its sandbox does.
pub(crate) struct Daemon {
    pub(crate) limits: Limits,
    pub(crate) context: StartupContext,
    pub(crate) loaded: LoadedConfig,
    command: CliCommand,
    audit_file: Option<LogFile>,
    admin: Option<TcpSocket>,
}

impl Daemon {
    /// Opens the audit log and takes the admin port, so that a mistake in either stops everything else.
    pub(crate) fn new(command: CliCommand, options: &SupervisorArgs, loaded: LoadedConfig) -> Result<Self, CliError> {
        let limits = Limits::new(&crate::descriptors::fit_supervisor(loaded.policy.settings())?);
        let audit_file = options.audit_log.as_ref().map(|path| {
            LogFile::open(path, &limits).map_err(CliError::cannot(format!("open the audit log {}", path.display())))
        });
        let named = loaded.inputs.membership.as_ref().and_then(|membership| membership.drawn_name.clone());
        let mut assembly = Self {
            limits,
            context: StartupContext {
                id: named.unwrap_or_else(|| format!("{:016x}", fastrand::u64(..))),
                ..StartupContext::default()
            },
            loaded,
            command,
            audit_file: audit_file.transpose()?,
            admin: None,
        };
        assembly.admin = options.admin.map(|address| assembly.bind(address)).transpose()?;
        Ok(assembly)
    }

    /// Takes a port of the host without listening yet. Nothing will reach it through the supervisor.
    pub(crate) fn bind(&mut self, address: SocketAddr) -> Result<TcpSocket, CliError> {
        let (socket, address) = bind(address)?;
        self.context.own_listeners.push(address);
        Ok(socket)
    }

    pub(crate) fn new_ca(&self) -> Result<CertificateAuthority, CliError> {
        CertificateAuthority::new(&self.context.id, &self.limits).map_err(CliError::new)
    }

    /// Runs the supervisor beside `main`, on this one thread, and then finishes the audit log.
    pub(crate) fn run<T>(
        self,
        ca: CertificateAuthority,
        callers: impl FnOnce() -> Result<CallerSource, CliError>,
        main: impl AsyncFnOnce(&Supervisor, Option<SocketAddr>) -> Result<T, CliError>,
    ) -> Result<T, CliError> {
        let Self { limits, context: around, mut loaded, command, audit_file, admin } = self;
        let (id, state_dir) = (around.id.clone(), around.state_dir.clone());
        around.resolve.iter().for_each(|resolve| loaded.policy.resolve_binaries(resolve));
        // Only now, so that a sandbox keeps the limit that its programs expect.
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
            .map_err(CliError::cannot("raise the descriptor limit"))?;

        Workers::start().map_err(CliError::cannot("start the worker threads"))?;
        let runtime = new_runtime()?;
        let caller = middleware::Caller { limits: &limits, id: &id, state_dir: state_dir.as_deref() };
        let middleware = runtime.block_on(middleware::registry(&loaded.policy, &loaded.config, &caller))?;
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let membership = loaded.inputs.membership.clone();
        let log = match membership.as_ref().map(|membership| membership.link(&limits)).transpose()? {
            Some(link) => Some(AuditLog::start(Tee(link, audit_file), &id, &hostname, &limits)),
            None => audit_file.map(|file| AuditLog::start(file, &id, &hostname, &limits)),
        };
        let log = log.transpose().map_err(CliError::cannot("start the audit log"))?;
        let callers = loaded.config.identify_binaries.then(callers).transpose()?;
        let reloader = Reloader::start((loaded, middleware), (&limits, around), |generation, network| {
            let buffers = BufferPool::new(&limits);
            let network = Network::new(network, &buffers);
            Supervisor::new(SupervisorParts { generation, buffers, network, ca, log: log.clone(), callers, command })
        });
        let supervisor = reloader.supervisor().clone();
        supervisor.advisor().set_policy_store(reloader.clone());
        let linked =
            membership.map(|membership| Linked::start(membership, &reloader, runtime.handle().clone())).transpose()?;

        let outcome = runtime.block_on(async {
            let hangup = catch_signal(SignalKind::hangup())?;
            let desk = Desk::open(state_dir, &id);
            let admin = admin.map(listen).transpose()?;
            let admin_address = admin.as_ref().and_then(|listener| listener.local_addr().ok());
            tokio::select! {
                outcome = main(&supervisor, admin_address) => outcome,
                never = supervisor.run_maintenance() => never,
                never = weir_sandbox::release_memory(&limits) => never,
                never = reloader.watch(hangup) => never,
                never = run_if_some(desk.as_ref().map(|desk| desk.serve(&supervisor, &limits))) => never,
                never = run_if_some(admin.map(|listener| supervisor.serve_admin(listener))) => never,
            }
        });
        runtime.block_on(supervisor.save_tokens());
        // Ends every connection, each of which writes its last record.
        runtime.shutdown_background();
        if let Some(log) = log.filter(|log| !log.close()) {
            note(format_args!("the audit log is incomplete: at least {} records were lost", log.dropped().max(1)));
            if log.has_failed() {
                crate::output::remember_failure("a write to the audit log failed".into());
            }
        }
        linked.into_iter().for_each(Linked::finish);
        outcome
    }
}
