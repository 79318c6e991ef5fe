//! The traits that a backend implements, in the order in which a sandbox passes through them.

use std::convert::Infallible;
use std::fmt::Display;
use std::path::PathBuf;

use weir_backend::async_trait;
use weir_git_guard::GitGuard;
use weir_net::CertificateAuthority;
use weir_supervisor::{CallerSource, Supervisor};

use super::published::PublishedPorts;
use super::spec::LaunchSpec;
use crate::config::inputs::LoadedConfig;
use crate::daemon::Daemon;
use crate::error::DaemonError;

/// A way of isolating a sandbox, such as namespaces or a virtual machine. Each value starts one
/// sandbox.
pub trait Backend {
    /// Begins any slow work that does not depend on the configuration, so that it overlaps with
    /// loading the configuration.
    ///
    /// Calling this is optional, and is worthwhile only if the sandbox will really be started.
    fn warm_up(&mut self) {}

    /// Works out how to provide `spec`, without changing anything. It fails if the backend cannot
    /// provide some part of it.
    fn plan(
        self: Box<Self>,
        spec: LaunchSpec,
        loaded: &LoadedConfig,
    ) -> Result<Box<dyn PlannedSandbox>, DaemonError>;
}

/// A sandbox that has been planned but not started. `Display` describes it for `--dry-run`.
pub trait PlannedSandbox: Display {
    /// Takes the git guard, which keeps the sandbox from planting hooks or settings in the
    /// repositories that it shares with the host. Returns `None` if it shares none.
    ///
    /// The caller must begin the guard before the sandbox starts, and finish it after the sandbox
    /// has run.
    fn take_git_guard(&mut self) -> Option<GitGuard> {
        None
    }

    /// Returns the configuration files on the host that lie inside a directory that the sandbox can
    /// write to.
    fn exposed_files(&self) -> &[PathBuf] {
        &[]
    }

    /// Starts the sandbox, and has it trust the supervisor's CA. No code of the user's starts yet.
    ///
    /// It is called before the async runtime exists, so it may block. It must set
    /// `daemon.context.resolve_path`, with which the policy's program paths are resolved inside the
    /// sandbox.
    fn start(self: Box<Self>, daemon: &mut Daemon) -> Result<StartedSandbox, DaemonError>;
}

/// The parts of a sandbox that has started, which [`launch`](super::launch) connects to a
/// supervisor.
pub struct StartedSandbox {
    /// The CA that the sandbox trusts. The backend provides it, because a sandbox that is resumed
    /// must keep its old one.
    pub ca: CertificateAuthority,
    /// How the supervisor finds the process behind each connection.
    pub callers: CallerSource,
    /// The source of the sandbox's outbound connections.
    pub network: Box<dyn SandboxNetwork>,
    /// The sandbox itself.
    pub sandbox: Box<dyn ReadySandbox>,
    /// The backend's last work, which runs after the supervisor has stopped.
    pub after_exit: Box<dyn FnOnce()>,
}

/// The source of a sandbox's outbound connections and DNS queries.
#[async_trait(?Send)]
pub trait SandboxNetwork {
    /// Passes every connection to `supervisor`, until the future is dropped. It returns only if it
    /// cannot begin.
    async fn serve(self: Box<Self>, supervisor: &Supervisor) -> Result<Infallible, DaemonError>;
}

/// A confined sandbox whose supervisor is running. Dropping it kills the sandbox's processes, at
/// the latest when [`launch`](super::launch) returns.
#[async_trait(?Send)]
pub trait ReadySandbox {
    /// Lets the git guard watch the sandbox while it runs. A backend whose sandbox works on copies
    /// needs no watching.
    fn attach_git_guard(&self, _guard: &mut GitGuard) -> Result<(), DaemonError> {
        Ok(())
    }

    /// Runs the sandbox's command and returns its exit status, once nothing in the sandbox can
    /// change the host's files any more.
    ///
    /// A long-lived sandbox instead serves its control socket until it ends, and returns zero.
    /// Meanwhile, connections to the `published` ports are forwarded into the sandbox.
    async fn run(
        self: Box<Self>,
        supervisor: &Supervisor,
        published: PublishedPorts,
    ) -> Result<u8, DaemonError>;
}
