//! A long-lived native sandbox, as its supervisor drives it.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::time::sleep;
use weir_backend::{Kept, Machine};
use weir_limits::Deadline;
use weir_limits::sandbox::SETUP_TIMEOUT;

use super::run::Sandbox;
use super::start::{Init, Starting};
use crate::channel::{self, Order, Report};
use crate::error::{During, Error, Step};
use crate::sys;

const FREEZE_POLL: Duration = Duration::from_millis(1);

/// A running sandbox with an agent in it. Dropping it kills every process there.
pub struct Native {
    init: RefCell<Init>,
    /// Each message on it hands the agent a stream.
    agent: UnixStream,
    /// Readable once init has gone.
    process: AsyncFd<OwnedFd>,
}

impl Sandbox {
    /// Starts the agent of a sandbox that was planned with [`crate::Home::Kept`]. Must be called within a runtime.
    pub fn serve(self) -> Result<Native, Error> {
        let Starting { mut init, streams, .. } = self.parts;
        let agent = streams.agent.ok_or(Error::NoCommand)?;
        init.order(&Order::Start, &[])?;
        let process = init.process.pidfd.try_clone().and_then(sys::watch).during(Step::Relay)?;
        Ok(Native { init: RefCell::new(init), agent, process })
    }
}

impl Native {
    fn freeze(&self, frozen: bool) -> Result<(), Error> {
        let mut init = self.init.borrow_mut();
        if let Some(group) = &init.group {
            return group.freeze(frozen).during(Step::Freeze);
        }
        init.order(&Order::SignalAll(if frozen { libc::SIGSTOP } else { libc::SIGCONT }), &[])?;
        match init.report()?.0 {
            Report::Ready => Ok(()),
            _ => Err(channel::out_of_turn()).during(Step::Channel),
        }
    }

    fn is_freezing(&self) -> bool {
        self.init.borrow().group.as_ref().is_some_and(|group| group.is_frozen().is_ok_and(|frozen| !frozen))
    }
}

impl Machine for Native {
    type Stream = tokio::net::UnixStream;
    type Error = Error;

    async fn open(&self) -> Result<Self::Stream, Error> {
        let open = || -> io::Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            channel::send(&self.agent, &(), &[theirs.as_fd()])?;
            ours.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(ours)
        };
        open().during(Step::Agent)
    }

    async fn suspend(&self) -> Result<Kept, Error> {
        self.freeze(true)?;
        let limits = self.init.borrow().limits.clone();
        let deadline = Deadline::total(&limits, SETUP_TIMEOUT);
        // A process that is stuck in the kernel freezes as it comes out, so running late here is no failure.
        while self.is_freezing() && deadline.run(sleep(FREEZE_POLL)).await.is_ok() {}
        Ok(Kept::InMemory)
    }

    async fn resume(&self) -> Result<(), Error> {
        self.freeze(false)
    }

    async fn ended(&self) {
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
