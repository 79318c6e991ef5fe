//! This module controls a long-lived native sandbox: it opens streams to the agent, and suspends
//! and resumes the sandbox.
//!
//! Such a sandbox has no command. Its first process, init, starts the agent instead, which runs
//! code and file operations when the host asks.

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
use weir_sys::{async_fd, message};

use super::init_process::InitProcess;
use super::sandbox::{NativeSandbox, SandboxParts};
use crate::error::{Error, StepContext};
use crate::protocol::{FromInit, ToInit};
use crate::setup_step::SetupStep;

const FREEZE_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A running sandbox with an agent in it. Dropping it kills every process there.
pub struct LongLivedSandbox {
    init: RefCell<InitProcess>,
    /// Each message on this socket hands the agent a new stream.
    agent: UnixStream,
    /// Init's pidfd, which becomes readable once init has exited.
    process: AsyncFd<OwnedFd>,
}

impl NativeSandbox {
    /// Starts the agent of a sandbox that was planned with
    /// [`HomeMode::LongLived`](crate::HomeMode::LongLived). This must be called within a runtime.
    pub fn start_agent(self) -> Result<LongLivedSandbox, Error> {
        let SandboxParts {
            mut init, streams, ..
        } = self.parts;
        let agent = streams.agent.ok_or(Error::NoCommand)?;
        init.send(&ToInit::Start, &[])?;
        let process = init
            .process
            .pidfd()
            .try_clone_to_owned()
            .and_then(async_fd::register_readable);
        Ok(LongLivedSandbox {
            init: RefCell::new(init),
            agent,
            process: process.during(SetupStep::Relay)?,
        })
    }
}

impl LongLivedSandbox {
    /// Freezes or thaws the sandbox with its cgroup, or with SIGSTOP and SIGCONT if it has none.
    fn set_frozen(&self, frozen: bool) -> Result<(), Error> {
        let mut init = self.init.borrow_mut();
        if let Some(cgroup) = &init.cgroup {
            return cgroup.freeze(frozen).during(SetupStep::Freeze);
        }
        init.send(
            &ToInit::SignalAll(if frozen { libc::SIGSTOP } else { libc::SIGCONT }),
            &[],
        )?;
        let (answer, _fds) = init.receive()?;
        match answer {
            FromInit::Ready => Ok(()),
            _ => Err(message::protocol_error()).during(SetupStep::Channel),
        }
    }

    /// Returns whether some process in the cgroup has not frozen yet.
    fn is_freezing(&self) -> bool {
        self.init
            .borrow()
            .cgroup
            .as_ref()
            .is_some_and(|cgroup| cgroup.is_frozen().is_ok_and(|frozen| !frozen))
    }
}

impl SandboxInstance for LongLivedSandbox {
    type Stream = tokio::net::UnixStream;
    type Error = Error;

    async fn open_agent_stream(&self) -> Result<Self::Stream, Error> {
        let open = || -> io::Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            message::send(&self.agent, &(), &[theirs.as_fd()])?;
            ours.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(ours)
        };
        open().during(SetupStep::Agent)
    }

    async fn suspend(&self) -> Result<Suspension, Error> {
        self.set_frozen(true)?;
        let limits = self.init.borrow().limits.clone();
        let deadline = Deadline::total(&limits, SETUP_TIMEOUT);
        // A process that is stuck in the kernel freezes when it comes out, so reaching the deadline
        // is not a failure.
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
