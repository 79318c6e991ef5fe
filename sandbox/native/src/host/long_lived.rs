//! A long-lived native sandbox, as its supervisor drives it.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::time::sleep;
use weir_backend::{SandboxInstance, Suspension};
use weir_limits::Deadline;
use weir_limits::sandbox::SETUP_TIMEOUT;

use super::run::NativeSandbox;
use super::start::{InitProcess, StartingSandbox};
use crate::channel::{self, FromInit, ToInit};
use crate::error::{Error, SetupStep, StepContext};
use crate::sys;

const FREEZE_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A running sandbox with an agent in it. Dropping it kills every process there.
pub struct LongLivedSandbox {
    init: RefCell<InitProcess>,
    /// Each message on it hands the agent a stream.
    agent: UnixStream,
    /// Readable once init has gone.
    process: AsyncFd<OwnedFd>,
}

impl NativeSandbox {
    /// Starts the agent of a sandbox that was planned with [`crate::Home::Kept`]. Must be called within a runtime.
    pub fn start_agent(self) -> Result<LongLivedSandbox, Error> {
        let StartingSandbox { mut init, streams, .. } = self.parts;
        let agent = streams.agent.ok_or(Error::NoCommand)?;
        init.send(&ToInit::Start, &[])?;
        let process = init.process.pidfd.try_clone().and_then(sys::register_readable).during(SetupStep::Relay)?;
        Ok(LongLivedSandbox { init: RefCell::new(init), agent, process })
    }
}

impl LongLivedSandbox {
    fn set_frozen(&self, frozen: bool) -> Result<(), Error> {
        let mut init = self.init.borrow_mut();
        if let Some(cgroup) = &init.cgroup {
            return cgroup.freeze(frozen).during(SetupStep::Freeze);
        }
        init.send(&ToInit::SignalAll(if frozen { libc::SIGSTOP } else { libc::SIGCONT }), &[])?;
        match init.receive()?.0 {
            FromInit::Ready => Ok(()),
            _ => Err(channel::protocol_error()).during(SetupStep::Channel),
        }
    }

    fn is_freezing(&self) -> bool {
        self.init.borrow().cgroup.as_ref().is_some_and(|cgroup| cgroup.is_frozen().is_ok_and(|frozen| !frozen))
    }
}

impl SandboxInstance for LongLivedSandbox {
    type Stream = tokio::net::UnixStream;
    type Error = Error;

    async fn open_agent_stream(&self) -> Result<Self::Stream, Error> {
        let open = || -> io::Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            channel::send(&self.agent, &(), &[theirs.as_fd()])?;
            ours.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(ours)
        };
        open().during(SetupStep::Agent)
    }

    async fn suspend(&self) -> Result<Suspension, Error> {
        self.set_frozen(true)?;
        let limits = self.init.borrow().limits.clone();
        let deadline = Deadline::total(&limits, SETUP_TIMEOUT);
        // A process that is stuck in the kernel freezes as it comes out, so running late here is no failure.
        while self.is_freezing() && deadline.run(sleep(FREEZE_POLL_INTERVAL)).await.is_ok() {}
        Ok(Suspension::InMemory)
    }

    async fn resume(&self) -> Result<(), Error> {
        self.set_frozen(false)
    }

    async fn wait_for_exit(&self) {
        let _ = self.process.readable().await;
    }
}

/// Leaves the caller's session, and drops the descriptors and ignored signals that came from it. A supervisor
/// outlives whatever started it, and must not keep a shell's pipe or lock open.
///
/// Call it before anything is opened, and before any thread starts.
pub fn detach() {
    // This fails only if we lead a process group, which a supervisor that weir started never does.
    let _ = rustix::process::setsid();
    // SAFETY: nothing owns a descriptor past the standard three yet, and no handler is installed.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGCHLD] {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
}
