//! Putting a supervisor together, and running it. `weir run` and `weir proxy` share all of this.

use std::net::SocketAddr;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use weir_audit::{Log, LogFile};
use weir_limits::{Buffers, Limits};
use weir_net::{Ca, Network};
use weir_policy::Policy;
use weir_supervisor::{Callers, Parts, Supervisor};

use crate::config::Config;
use crate::fleet::member::{Linked, Tee};
use crate::operator::{self, Desk};
use crate::reload::{Reloader, Surroundings};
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
    pub(crate) config: Config,
    audit_file: Option<LogFile>,
    admin: Option<TcpSocket>,
}

impl Assembly {
    /// Opens the audit log and takes the admin port, so that a mistake in either stops everything else.
    pub(crate) fn new(options: &Options, config: Config, policy: &Policy) -> Result<Self, Failure> {
        let limits = Limits::new(&crate::descriptors::fit_supervisor(policy.settings())?);
        let audit_file = options.audit_log.as_ref().map(|path| {
            LogFile::open(path, &limits).map_err(Failure::to(format!("open the audit log {}", path.display())))
        });
        let named = config.inputs.membership.as_ref().and_then(|membership| membership.drawn_name.clone());
        let mut assembly = Self {
            limits,
            around: Surroundings {
                id: named.unwrap_or_else(|| format!("{:016x}", fastrand::u64(..))),
                ..Surroundings::default()
            },
            config,
            audit_file: audit_file.transpose()?,
            admin: None,
        };
        assembly.admin = options.admin.map(|address| assembly.bind(address)).transpose()?;
        Ok(assembly)
    }

    /// Takes a port of the host without listening yet. Nothing will reach it through the supervisor.
    pub(crate) fn bind(&mut self, address: SocketAddr) -> Result<TcpSocket, Failure> {
        let bound = (if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }).and_then(|socket| {
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            self.around.own_listeners.push(socket.local_addr()?);
            Ok(socket)
        });
        bound.map_err(Failure::to(format!("listen on {address}")))
    }

    pub(crate) fn new_ca(&self) -> Result<Ca, Failure> {
        Ca::new(&self.around.id, &self.limits).map_err(Failure::new)
    }

    /// Runs the supervisor beside `main`, on this one thread, and then finishes the audit log.
    pub(crate) fn run<T>(
        self,
        (mut policy, ca): (Policy, Ca),
        callers: impl FnOnce() -> Result<Callers, Failure>,
        main: impl AsyncFnOnce(&Supervisor, Option<SocketAddr>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let Self { limits, around, config, audit_file, admin } = self;
        let (id, state_dir) = (around.id.clone(), around.state_dir.clone());
        around.resolve.iter().for_each(|resolve| policy.resolve_binaries(resolve));
        // Only now, so that a sandbox keeps the limit that its programs expect.
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
            .map_err(Failure::to("raise the descriptor limit"))?;

        let runtime = runtime()?;
        let caller = crate::middleware::Caller { limits: &limits, id: &id, state_dir: state_dir.as_deref() };
        let middleware = runtime.block_on(crate::middleware::registry(&policy, &config, &caller))?;
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let membership = config.inputs.membership.clone();
        let log = match membership.as_ref().map(|membership| membership.link(&limits)).transpose()? {
            Some(link) => Some(Log::start(Tee(link, audit_file), &id, &hostname, &limits)),
            None => audit_file.map(|file| Log::start(file, &id, &hostname, &limits)),
        };
        let log = log.transpose().map_err(Failure::to("start the audit log"))?;
        let callers = config.identify_binaries.then(callers).transpose()?;
        let reloader = Reloader::start((config, policy, middleware), (&limits, around), |generation, network| {
            let buffers = Buffers::new(&limits);
            let network = Network::new(network, &buffers);
            Supervisor::new(Parts { generation, buffers, network, ca, log: log.clone(), callers })
        });
        let supervisor = reloader.supervisor().clone();
        supervisor.advisor().open(reloader.clone());
        let linked = membership.map(|membership| membership.start(&reloader, runtime.handle().clone())).transpose()?;

        let outcome = runtime.block_on(async {
            let hangup = signal(SignalKind::hangup()).map_err(Failure::to("catch signals"))?;
            let desk = Desk::open(state_dir, &id);
            let admin = admin.map(listen).transpose()?;
            let admin_address = admin.as_ref().and_then(|listener| listener.local_addr().ok());
            tokio::select! {
                outcome = main(&supervisor, admin_address) => outcome,
                never = supervisor.maintain() => never,
                never = weir_sandbox::release_memory(&limits) => never,
                never = reloader.watch(hangup) => never,
                never = operator::serve(desk, &supervisor, &limits) => never,
                never = serve_admin(&supervisor, admin) => never,
            }
        });
        runtime.block_on(supervisor.save_tokens());
        // Ends every connection, each of which writes its last record.
        runtime.shutdown_background();
        if let Some(log) = log.filter(|log| !log.close()) {
            note(format_args!("the audit log is incomplete: at least {} records were lost", log.dropped().max(1)));
        }
        linked.into_iter().for_each(Linked::finish);
        outcome
    }
}

async fn serve_admin(supervisor: &Supervisor, listener: Option<TcpListener>) -> ! {
    match listener {
        Some(listener) => supervisor.serve_admin(listener).await,
        None => match std::future::pending::<std::convert::Infallible>().await {},
    }
}

pub(crate) fn runtime() -> Result<tokio::runtime::Runtime, Failure> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Failure::to("start the runtime"))
}

pub(crate) fn listen(socket: TcpSocket) -> Result<TcpListener, Failure> {
    socket.listen(4096).map_err(Failure::to("listen"))
}
