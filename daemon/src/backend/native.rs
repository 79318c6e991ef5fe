//! The native backend, which runs a sandbox in Linux namespaces on the host's kernel. The
//! confinement itself is in `weir-native`.

mod long_lived;
mod network;
mod venvs;

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, io};

use weir_backend::{ClaimedSandbox, async_trait};
use weir_git_guard::GitGuard;
use weir_limits::{Limits, Workers};
use weir_native::{NativeSandbox, PrespawnedInit, ResourceLimits, SandboxPlan, SandboxSockets};
use weir_supervisor::{CallerSource, Supervisor};

use self::long_lived::NativeControl;
use self::network::{NativeNetwork, suggest_host_ports};
use super::error::BackendError;
use super::host::{HostOptions, HostStorage};
use super::interface::{Backend, PlannedSandbox, ReadySandbox, StartedSandbox};
use super::published::PublishedPorts;
use super::roots::root_certificates_pem;
use super::spec::LaunchSpec;
use crate::config::inputs::LoadedConfig;
use crate::daemon::Daemon;
use crate::error::DaemonError;
use crate::report::Reporter;

/// Starts a native sandbox.
pub(super) struct NativeBackend {
    host: HostOptions,
    /// The sandbox's first process, if [`Backend::warm_up`] has spawned it ahead of time.
    prespawned: PrespawnedInit,
}

impl NativeBackend {
    pub(super) fn new(host: HostOptions) -> Self {
        Self {
            host,
            prespawned: PrespawnedInit::default(),
        }
    }
}

impl Backend for NativeBackend {
    fn warm_up(&mut self) {
        self.prespawned = PrespawnedInit::spawn();
    }

    fn plan(
        self: Box<Self>,
        mut spec: LaunchSpec,
        loaded: &LoadedConfig,
    ) -> Result<Box<dyn PlannedSandbox>, DaemonError> {
        let Self { host, prespawned } = *self;
        let claim = match &host.storage {
            HostStorage::Workdir(_) => None,
            HostStorage::LongLived(claim) => Some(Rc::clone(claim)),
        };
        let is_long_lived = claim.is_some();
        if spec.image.is_some() {
            let error = if is_long_lived {
                BackendError::ImageForNativeSandbox
            } else {
                BackendError::ImageForNativeRun
            };
            return Err(error.into());
        }
        if is_long_lived {
            spec.files.extend(venvs::configs_with_user_packages());
        }

        // A long-lived sandbox always has every resource limit, and a single command has only those
        // that are configured.
        let settings = loaded.policy.settings();
        let resources = if is_long_lived {
            ResourceLimits::all(settings)
        } else {
            ResourceLimits::configured(settings)
        };
        let cgroup_link = claim.as_ref().map(|claim| claim.cgroup_link());
        let plan =
            SandboxPlan::new(host.into_plan_options(spec, loaded)?).map_err(DaemonError::other)?;
        let mut plan = plan.with_resource_limits(resources, cgroup_link);

        // The git guard protects the host's repositories, and a long-lived sandbox shares none.
        let git_guard = if is_long_lived {
            None
        } else {
            plan.git_guard(&Limits::new(settings))
        };
        Ok(Box::new(PlannedNative {
            plan,
            git_guard,
            prespawned,
            claim,
        }))
    }
}

/// The plan for a native sandbox, which has not started yet.
struct PlannedNative {
    plan: SandboxPlan,
    git_guard: Option<GitGuard>,
    prespawned: PrespawnedInit,
    /// The claim on a long-lived sandbox, or `None` for a single command.
    claim: Option<Rc<ClaimedSandbox>>,
}

impl fmt::Display for PlannedNative {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.plan.fmt(f)
    }
}

impl PlannedSandbox for PlannedNative {
    fn take_git_guard(&mut self) -> Option<GitGuard> {
        self.git_guard.take()
    }

    fn exposed_files(&self) -> &[PathBuf] {
        self.plan.exposed_files()
    }

    fn start(self: Box<Self>, daemon: &mut Daemon) -> Result<StartedSandbox, DaemonError> {
        let Self {
            plan,
            prespawned,
            claim,
            ..
        } = *self;
        let reporter = daemon.reporter().clone();

        // The worker threads and the CA are created while the sandbox's init sets up its mounts.
        let starting = plan
            .start(prespawned, &daemon.limits)
            .map_err(DaemonError::other)?;
        Workers::start().map_err(DaemonError::cannot("start the worker threads"))?;
        let ca = daemon.new_ca()?;
        let (sandbox, sockets) = starting
            .finish_setup(&root_certificates_pem(&ca, daemon))
            .map_err(DaemonError::other)?;

        for warning in sandbox.warnings() {
            reporter.note(format_args!("warning: {warning}"));
        }
        daemon.context.resolve_path = Some(Box::new(sandbox.resolver()));
        daemon.context.read_only_files =
            Some(sandbox.read_only_files().map_err(DaemonError::other)?);

        let SandboxSockets {
            dns_udp,
            dns_tcp,
            proxy,
            capture,
            sock_diag,
            proc_dir,
            refused_ports,
        } = sockets;
        let control = claim.map(|claim| NativeControl::new(claim, daemon));
        let mut callers = CallerSource::in_sandbox(sock_diag, proc_dir);
        let after_exit: Box<dyn FnOnce()> = if control.is_some() {
            // In a long-lived sandbox, every program descends from the agent, weir's process that
            // runs each call.
            callers = callers.under_agent();
            Box::new(|| {})
        } else {
            let own_listeners = daemon.context.own_listeners.clone();
            let reporter = reporter.clone();
            Box::new(move || suggest_host_ports(&refused_ports, &own_listeners, &reporter))
        };
        Ok(StartedSandbox {
            ca,
            callers,
            network: Box::new(NativeNetwork {
                dns_udp,
                dns_tcp,
                proxy,
                capture,
            }),
            sandbox: Box::new(ReadyNative {
                sandbox,
                control,
                reporter,
            }),
            after_exit,
        })
    }
}

/// A native sandbox that is confined, and whose command has not started yet.
struct ReadyNative {
    sandbox: NativeSandbox,
    /// The control socket's server for a long-lived sandbox, or `None` for a single command.
    control: Option<NativeControl>,
    reporter: Reporter,
}

#[async_trait(?Send)]
impl ReadySandbox for ReadyNative {
    fn attach_git_guard(&self, guard: &mut GitGuard) -> Result<(), DaemonError> {
        guard
            .attach(self.sandbox.handles())
            .map_err(DaemonError::other)
    }

    async fn run(
        self: Box<Self>,
        supervisor: &Supervisor,
        published: PublishedPorts,
    ) -> Result<u8, DaemonError> {
        let Self {
            mut sandbox,
            control,
            reporter,
        } = *self;
        let port_forward = sandbox
            .take_port_forward()
            .transpose()
            .map_err(DaemonError::cannot("publish a port"))?;
        let work = async {
            match control {
                Some(control) => control.serve(sandbox, supervisor).await.map(|()| 0),
                None => sandbox.run().await.map_err(DaemonError::other),
            }
        };

        let Some(port_forward) = port_forward.map(Arc::new) else {
            return work.await;
        };
        let connect = |port| {
            let port_forward = Arc::clone(&port_forward);
            async move {
                let server = port_forward.connect(port).await?;
                let _ = server.set_nodelay(true);
                io::Result::Ok(server)
            }
        };
        published
            .serve_during(work, supervisor, &reporter, connect)
            .await
    }
}
