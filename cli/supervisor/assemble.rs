//! Putting a supervisor together, and running it. `weir run` and `weir proxy` share all of this.

use std::net::SocketAddr;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpSocket;
use tokio::signal::unix::SignalKind;
use weir_audit::{Log, LogFile};
use weir_limits::{Buffers, Limits, Workers};
use weir_net::{Ca, Network};
use weir_supervisor::{Callers, Command, Parts, Supervisor};

use super::inputs::Loaded;
use super::link::{Linked, Tee};
use super::operator::Desk;
use super::reload::{Reloader, Surroundings};
use crate::config::middleware;
use crate::runtime::{bind, catch, if_any, listen, runtime};
use crate::{Failure, note};

#[derive(Default, clap::Args)]
pub(crate) struct Options {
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
pub(crate) struct Assembly {
    pub(crate) limits: Limits,
    pub(crate) around: Surroundings,
    pub(crate) loaded: Loaded,
    command: Command,
    audit_file: Option<LogFile>,
    admin: Option<TcpSocket>,
}

impl Assembly {
    /// Opens the audit log and takes the admin port, so that a mistake in either stops everything else.
    pub(crate) fn new(command: Command, options: &Options, loaded: Loaded) -> Result<Self, Failure> {
        let limits = Limits::new(&crate::descriptors::fit_supervisor(loaded.policy.settings())?);
        let audit_file = options.audit_log.as_ref().map(|path| {
            LogFile::open(path, &limits).map_err(Failure::to(format!("open the audit log {}", path.display())))
        });
        let named = loaded.inputs.membership.as_ref().and_then(|membership| membership.drawn_name.clone());
        let mut assembly = Self {
            limits,
            around: Surroundings {
                id: named.unwrap_or_else(|| format!("{:016x}", fastrand::u64(..))),
                ..Surroundings::default()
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
    pub(crate) fn bind(&mut self, address: SocketAddr) -> Result<TcpSocket, Failure> {
        let (socket, address) = bind(address)?;
        self.around.own_listeners.push(address);
        Ok(socket)
    }

    pub(crate) fn new_ca(&self) -> Result<Ca, Failure> {
        Ca::new(&self.around.id, &self.limits).map_err(Failure::new)
    }

    /// Runs the supervisor beside `main`, on this one thread, and then finishes the audit log.
    pub(crate) fn run<T>(
        self,
        ca: Ca,
        callers: impl FnOnce() -> Result<Callers, Failure>,
        main: impl AsyncFnOnce(&Supervisor, Option<SocketAddr>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let Self { limits, around, mut loaded, command, audit_file, admin } = self;
        let (id, state_dir) = (around.id.clone(), around.state_dir.clone());
        around.resolve.iter().for_each(|resolve| loaded.policy.resolve_binaries(resolve));
        // Only now, so that a sandbox keeps the limit that its programs expect.
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
            .map_err(Failure::to("raise the descriptor limit"))?;

        Workers::start().map_err(Failure::to("start the worker threads"))?;
        let runtime = runtime()?;
        let caller = middleware::Caller { limits: &limits, id: &id, state_dir: state_dir.as_deref() };
        let middleware = runtime.block_on(middleware::registry(&loaded.policy, &loaded.config, &caller))?;
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let membership = loaded.inputs.membership.clone();
        let log = match membership.as_ref().map(|membership| membership.link(&limits)).transpose()? {
            Some(link) => Some(Log::start(Tee(link, audit_file), &id, &hostname, &limits)),
            None => audit_file.map(|file| Log::start(file, &id, &hostname, &limits)),
        };
        let log = log.transpose().map_err(Failure::to("start the audit log"))?;
        let callers = loaded.config.identify_binaries.then(callers).transpose()?;
        let reloader = Reloader::start((loaded, middleware), (&limits, around), |generation, network| {
            let buffers = Buffers::new(&limits);
            let network = Network::new(network, &buffers);
            Supervisor::new(Parts { generation, buffers, network, ca, log: log.clone(), callers, command })
        });
        let supervisor = reloader.supervisor().clone();
        supervisor.advisor().open(reloader.clone());
        let linked =
            membership.map(|membership| Linked::start(membership, &reloader, runtime.handle().clone())).transpose()?;

        let outcome = runtime.block_on(async {
            let hangup = catch(SignalKind::hangup())?;
            let desk = Desk::open(state_dir, &id);
            let admin = admin.map(listen).transpose()?;
            let admin_address = admin.as_ref().and_then(|listener| listener.local_addr().ok());
            tokio::select! {
                outcome = main(&supervisor, admin_address) => outcome,
                never = supervisor.maintain() => never,
                never = weir_sandbox::release_memory(&limits) => never,
                never = reloader.watch(hangup) => never,
                never = if_any(desk.as_ref().map(|desk| desk.serve(&supervisor, &limits))) => never,
                never = if_any(admin.map(|listener| supervisor.serve_admin(listener))) => never,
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
