//! The guard: a process that takes a sandbox's writes to git's files out of effect as they happen.
//!
//! A mount cannot keep the sandbox from making a file that is not there yet, such as a `commondir` or the hook of a
//! new clone. The guard is a process of its own so that it goes on when weir is suspended, and finishes its work when
//! weir is killed. This file is the supervisor's end; `process` is the guard's.

mod activity;
mod judge;
mod lfs;
mod mounted;
mod process;
mod watcher;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::sandbox::{GIT_LOCK_TIMEOUT, GIT_REPEATS, GIT_REVERSALS, GIT_WATCHES, REVIEW_BYTES, REVIEW_ENTRIES};

pub(super) use self::process::enter_if_guard;
use super::obeyed::SensitivePath;
use super::survey::{GuardScope, ProjectMove, Timestamp};
use crate::channel;

/// The `argv[0]` that marks a process as a guard.
const PROCESS_NAME: &str = "weir-git-guard";

/// All that the guard is told before the sandbox starts.
#[derive(Serialize, Deserialize)]
pub(super) struct MonitorConfig {
    pub(super) scope: GuardScope,
    /// The git directories, and the directories with a `.git` file, that the project had at the start.
    pub(super) repositories: Vec<PathBuf>,
    /// What git obeys outside those directories, and no mount protects.
    pub(super) watched: Vec<SensitivePath>,
    pub(super) mounted: Vec<ProtectedPath>,
    /// Whether the user has set up Git LFS.
    pub(super) uses_lfs: bool,
    pub(super) started: Timestamp,
    /// The run's record, where findings are kept in case weir is not there to hear them.
    pub(super) record_dir: PathBuf,
    pub(super) limits: MonitorLimits,
}

/// A path that a mount keeps the sandbox from changing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ProtectedPath {
    pub(super) sensitive: SensitivePath,
    /// For a configuration that the sandbox has a copy of, the link inside that is mounted over it.
    pub(super) link: Option<PathBuf>,
}

/// The figures from the limits table that the guard needs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct MonitorLimits {
    reversals: usize,
    repeats: usize,
    watches: usize,
    entries: usize,
    bytes: usize,
    lock_timeout: Duration,
}

impl MonitorLimits {
    pub(super) fn new(limits: &Limits) -> MonitorLimits {
        MonitorLimits {
            reversals: limits.size(GIT_REVERSALS),
            repeats: limits.size(GIT_REPEATS),
            watches: limits.size(GIT_WATCHES),
            entries: limits.size(REVIEW_ENTRIES),
            bytes: limits.size(REVIEW_BYTES),
            lock_timeout: limits.time(GIT_LOCK_TIMEOUT),
        }
    }
}

/// The guard's last message.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct MonitorOutcome {
    pub(super) findings: String,
    pub(super) stop_reason: Option<StopReason>,
    /// Whether the project has more directories than are searched.
    pub(super) is_truncated: bool,
    pub(super) moved: Option<ProjectMove>,
}

/// Why the guard killed the sandbox.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum StopReason {
    Reversals,
    Repeats,
    /// The project is no longer at its path.
    ProjectMoved,
    /// A file could not be set aside.
    QuarantineFailed,
}

/// A running guard. It ends by itself once this is dropped and the sandbox has ended.
#[derive(Debug)]
pub(super) struct MonitorHandle(UnixStream);

impl MonitorHandle {
    pub(super) fn spawn(config: &MonitorConfig) -> io::Result<MonitorHandle> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(PROCESS_NAME).env_clear().stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        // Nobody waits for it to exit, since the kernel takes several milliseconds to close an inotify descriptor.
        drop(command.spawn()?);
        drop(command);
        channel::send(&ours, config, &[])?;
        Ok(MonitorHandle(ours))
    }

    /// Hands over the sandbox's first process and its root, and waits until the guard is ready for the command.
    pub(super) fn attach(&self, init: BorrowedFd<'_>, root: BorrowedFd<'_>, timeout: Duration) -> io::Result<()> {
        channel::send(&self.0, &(), &[init, root])?;
        self.0.set_read_timeout(Some(timeout))?;
        let (ready, _) = channel::receive::<Result<(), String>>(&self.0, u64::MAX)?;
        self.0.set_read_timeout(None)?;
        ready.map_err(io::Error::other)
    }

    /// Returns if the guard dies. It sends nothing between [`MonitorHandle::attach`] and [`MonitorHandle::finish`].
    pub(super) async fn died(&self) {
        if let Ok(socket) = self.0.try_clone().and_then(|socket| crate::sys::register_readable(socket.into())) {
            let _ = socket.readable().await;
        }
    }

    /// Waits for the guard's last search, which begins when the sandbox has ended.
    pub(super) fn finish(self) -> io::Result<MonitorOutcome> {
        self.0.shutdown(std::net::Shutdown::Write)?;
        Ok(channel::receive(&self.0, u64::MAX)?.0)
    }
}
