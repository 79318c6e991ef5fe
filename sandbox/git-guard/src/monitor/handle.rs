//! This module starts the monitor and talks to it, from weir's main process (the supervisor).
//!
//! The monitor is a separate process that quarantines a sandbox's writes to git's hooks and
//! settings as they happen.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use weir_sys::{async_fd, message};

use super::protocol::{AttachResult, MonitorConfig, MonitorOutcome, PROCESS_NAME};

/// The descriptors with which the monitor reaches into a running sandbox.
#[derive(Clone, Copy)]
pub struct SandboxHandles<'a> {
    /// The pidfd of the sandbox's first process.
    pub init: BorrowedFd<'a>,
    /// The sandbox's root directory.
    pub root: BorrowedFd<'a>,
}

/// A connection to a running monitor. The monitor exits by itself once this is dropped and the
/// sandbox has ended.
#[derive(Debug)]
pub(crate) struct MonitorHandle(UnixStream);

impl MonitorHandle {
    /// Executes this binary again as a monitor, and sends it `config`.
    pub(crate) fn spawn(config: &MonitorConfig) -> io::Result<MonitorHandle> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0(PROCESS_NAME)
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // Nobody waits for the monitor to exit, since the kernel takes several milliseconds to
        // close an inotify descriptor.
        drop(command.spawn()?);
        // The command still owns the monitor's end of the socket.
        drop(command);
        message::send(&ours, config, &[])?;
        Ok(MonitorHandle(ours))
    }

    /// Sends the sandbox's descriptors, and waits until the monitor is ready for the command to
    /// start.
    pub(crate) fn attach(&self, sandbox: SandboxHandles<'_>, timeout: Duration) -> io::Result<()> {
        message::send(&self.0, &(), &[sandbox.init, sandbox.root])?;
        self.0.set_read_timeout(Some(timeout))?;
        let (result, _) = message::receive(&self.0, u64::MAX)?;
        self.0.set_read_timeout(None)?;
        match result {
            AttachResult::Ready => Ok(()),
            AttachResult::Failed(cause) => Err(io::Error::other(cause)),
        }
    }

    /// Completes if the monitor dies. The monitor sends nothing between [`MonitorHandle::attach`]
    /// and [`MonitorHandle::finish`], so a readable socket means that it has closed.
    pub(crate) async fn died(&self) {
        if let Ok(socket) = self
            .0
            .try_clone()
            .and_then(|socket| async_fd::register_readable(socket.into()))
        {
            let _ = socket.readable().await;
        }
    }

    /// Waits for the result of the monitor's final search, which begins when the sandbox has ended.
    pub(crate) fn finish(self) -> io::Result<MonitorOutcome> {
        self.0.shutdown(std::net::Shutdown::Write)?;
        let (outcome, _fds) = message::receive(&self.0, u64::MAX)?;
        Ok(outcome)
    }
}
