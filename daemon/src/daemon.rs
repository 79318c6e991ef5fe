//! This module assembles a supervisor (the policy proxy) and runs it, together with three
//! companions: the reloader, which applies changes to the configuration; the operator socket, which
//! serves `weir top`; and the link to a fleet's gateway.
//!
//! `weir run`, `weir sandbox` and `weir proxy` all start their supervisor here.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::TcpSocket;
use tokio::signal::unix::SignalKind;
use weir_audit::{AuditLog, AuditSinks, LogFile};
use weir_limits::{BufferPool, Limits, Workers};
use weir_net::{CertificateAuthority, Network};
use weir_supervisor::{CallerSource, CliCommand, Supervisor, SupervisorParts};

use crate::config::inputs::LoadedConfig;
use crate::config::middleware::{self, SupervisorIdentity};
use crate::context::StartupContext;
use crate::descriptors;
use crate::error::DaemonError;
use crate::fleet::link::LinkThread;
use crate::fleet::membership::Membership;
use crate::operator::server::OperatorSocket;
use crate::reload::policy_store::LivePolicyStore;
use crate::reload::reloader::Reloader;
use crate::reload::watch::watch;
use crate::report::{Report, Reporter};
use crate::runtime::{bind, catch_signal, hostname, listen, new_runtime, run_if_some};

/// The optional outputs of a supervisor.
#[derive(Clone, Default)]
pub struct DaemonOptions {
    /// The file to which audit records are appended.
    pub audit_log: Option<PathBuf>,
    /// The address on which health checks and metrics are served.
    pub admin: Option<SocketAddr>,
}

/// A supervisor that is ready to start: its configuration is loaded, its audit log is open and its
/// ports are bound.
///
/// Creating it is a separate step from [`Daemon::run`], so that a mistake stops start-up before a
/// sandbox exists.
pub struct Daemon {
    /// The limits in effect, after lowering them to fit the descriptor limit.
    pub limits: Limits,
    /// The facts that no reload changes. The caller completes them before [`Daemon::run`].
    pub context: StartupContext,
    /// The configuration with which the supervisor starts.
    pub loaded: LoadedConfig,
    command: CliCommand,
    audit_file: Option<LogFile>,
    admin_socket: Option<TcpSocket>,
}

impl Daemon {
    /// Opens the audit log and binds the admin port. `command` is the subcommand that hints in
    /// denials should refer to.
    pub fn new(
        command: CliCommand,
        options: &DaemonOptions,
        loaded: LoadedConfig,
    ) -> Result<Self, DaemonError> {
        let limits = Limits::new(&descriptors::fit_supervisor(loaded.policy.settings())?);

        let mut audit_file = None;
        if let Some(path) = &options.audit_log {
            let action = format!("open the audit log {}", path.display());
            audit_file = Some(LogFile::open(path, &limits).map_err(DaemonError::cannot(action))?);
        }

        let fleet_name = loaded
            .inputs
            .membership
            .as_ref()
            .and_then(|membership| membership.generated_name.clone());
        let id = fleet_name.unwrap_or_else(|| format!("{:016x}", fastrand::u64(..)));
        let context = StartupContext {
            id,
            ..StartupContext::default()
        };

        let mut daemon = Self {
            limits,
            context,
            loaded,
            command,
            audit_file,
            admin_socket: None,
        };
        if let Some(address) = options.admin {
            daemon.admin_socket = Some(daemon.bind(address)?);
        }
        Ok(daemon)
    }

    /// Returns the reporter that receives this daemon's messages for the user.
    pub fn reporter(&self) -> &Reporter {
        self.loaded.inputs.reporter()
    }

    /// Binds a port on the host without listening yet. The supervisor will never connect a client
    /// to that port.
    pub fn bind(&mut self, address: SocketAddr) -> Result<TcpSocket, DaemonError> {
        let (socket, address) = bind(address)?;
        self.context.own_listeners.push(address);
        Ok(socket)
    }

    /// Generates the certificate authority with which this supervisor will terminate TLS.
    pub fn new_ca(&self) -> Result<CertificateAuthority, DaemonError> {
        CertificateAuthority::new(&self.context.id, &self.limits).map_err(DaemonError::other)
    }

    /// Runs the supervisor on the current thread until `main` returns, and then flushes the audit
    /// log.
    ///
    /// `callers` is called only if the operator file turns caller identification on. `main` is
    /// given the supervisor and the admin port's address, and is responsible for passing
    /// connections to the supervisor.
    pub fn run<T, E: From<DaemonError>>(
        self,
        ca: CertificateAuthority,
        callers: impl FnOnce() -> Result<CallerSource, DaemonError>,
        main: impl AsyncFnOnce(&Supervisor, Option<SocketAddr>) -> Result<T, E>,
    ) -> Result<T, E> {
        let reporter = self.reporter().clone();
        let Self {
            limits,
            context,
            mut loaded,
            command,
            audit_file,
            admin_socket,
        } = self;
        let id = context.id.clone();
        let state_dir = context.state_dir.clone();
        context.resolve_binaries(&mut loaded.policy);

        // The limit is raised only now, so that a sandbox, which has already started, keeps the one
        // its programs expect.
        descriptors::raise_soft_limit()?;
        Workers::start().map_err(DaemonError::cannot("start the worker threads"))?;
        let runtime = new_runtime()?;

        let identity = SupervisorIdentity {
            limits: &limits,
            id: &id,
            state_dir: state_dir.as_deref(),
        };
        let registry = middleware::build_registry(&loaded.policy, &loaded.config, &identity)?;
        // At start-up, every misconfigured service is an error.
        let tolerate_none = |_: &weir_middleware::UnreadyEntry<'_>| false;
        runtime.block_on(middleware::connect_services(
            &registry,
            &loaded.policy,
            &reporter,
            tolerate_none,
        ))?;

        let membership = loaded.inputs.membership.clone();
        let log = start_audit_log(audit_file, membership.as_deref(), &id, &limits)?;
        let callers = if loaded.config.identify_binaries {
            Some(callers()?)
        } else {
            None
        };
        let reloader =
            Reloader::start(loaded, registry, &limits, context, |generation, network| {
                let buffers = BufferPool::new(&limits);
                let network = Network::new(network, &buffers);
                Supervisor::new(SupervisorParts {
                    generation,
                    buffers,
                    network,
                    ca,
                    log: log.clone(),
                    callers,
                    command,
                })
            });
        let supervisor = reloader.supervisor().clone();
        supervisor
            .advisor()
            .set_policy_store(LivePolicyStore(Arc::clone(&reloader)));
        let link_thread = match membership {
            Some(membership) => Some(LinkThread::start(
                membership,
                &reloader,
                runtime.handle().clone(),
            )?),
            None => None,
        };
        tracing::debug!(id, "supervisor started");

        let result = runtime.block_on(async {
            let hangup = catch_signal(SignalKind::hangup())?;
            let operator_socket = OperatorSocket::open(state_dir.as_deref(), &id, &reporter);
            let admin = admin_socket.map(listen).transpose()?;
            let admin_address = admin.as_ref().and_then(|listener| listener.local_addr().ok());
            tokio::select! {
                result = main(&supervisor, admin_address) => result,
                never = supervisor.run_maintenance() => never,
                never = weir_sys::heap::release_memory(|| limits.time(weir_limits::process::RELEASE)) => never,
                never = watch(&reloader, hangup) => never,
                never = run_if_some(operator_socket.as_ref().map(|socket| socket.serve(&supervisor, &limits))) => never,
                never = run_if_some(admin.map(|listener| supervisor.serve_admin(listener))) => never,
            }
        });

        tracing::debug!(id, "supervisor stopping");
        runtime.block_on(supervisor.save_tokens());
        // This drops every connection, and each one writes its last audit record as it is dropped.
        runtime.shutdown_background();
        if let Some(log) = log {
            close_audit_log(&log, &reporter);
        }
        if let Some(link_thread) = link_thread {
            link_thread.finish(&reporter);
        }
        result
    }
}

/// Starts an audit log that writes to the file, to the gateway, or to both. Returns `None` if there
/// is neither.
fn start_audit_log(
    file: Option<LogFile>,
    membership: Option<&Membership>,
    id: &str,
    limits: &Limits,
) -> Result<Option<AuditLog>, DaemonError> {
    if file.is_none() && membership.is_none() {
        return Ok(None);
    }
    let mut sinks = AuditSinks { file, copy: None };
    if let Some(membership) = membership {
        let link = membership.link(limits)?;
        sinks.copy = Some(Box::new(move |lines| link.log(lines)));
    }
    let log = AuditLog::start(sinks, id, &hostname(), limits)
        .map_err(DaemonError::cannot("start the audit log"))?;
    Ok(Some(log))
}

/// Flushes the audit log, and reports any records that were lost.
fn close_audit_log(log: &AuditLog, reporter: &Reporter) {
    let is_complete = log.close();
    if is_complete {
        return;
    }
    // A log that failed to close may not have counted what it lost.
    let lost = log.dropped().max(1);
    reporter.note(format_args!(
        "the audit log is incomplete: at least {lost} records were lost"
    ));
    if log.has_failed() {
        reporter.send(Report::AuditWriteFailed);
    }
}
