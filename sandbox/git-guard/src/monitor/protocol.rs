//! This module defines the messages between weir's main process (the supervisor) and the monitor,
//! the process that quarantines a sandbox's writes to git's files. They travel over the monitor's
//! standard input.
//!
//! The supervisor sends a [`MonitorConfig`], and later the sandbox's descriptors. The monitor
//! answers with an [`AttachResult`]. When the sandbox has ended, the supervisor shuts down its
//! side, and the monitor sends a [`MonitorOutcome`].

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::sandbox::{
    GIT_LOCK_TIMEOUT, GIT_REPEATS, GIT_REVERSALS, GIT_WATCHES, REVIEW_BYTES, REVIEW_ENTRIES,
};

use crate::project::{Project, ProjectMove};
use crate::sensitive::{ProtectedPath, SensitivePath};
use crate::stamp::Timestamp;

/// The `argv[0]` that marks a process as a monitor.
pub(crate) const PROCESS_NAME: &str = "weir-git-guard";

/// Everything that the monitor needs to know before the sandbox starts.
#[derive(Serialize, Deserialize)]
pub(crate) struct MonitorConfig {
    pub(crate) project: Project,
    /// The git directories, and the directories with a `.git` file, that the project had at the
    /// start.
    #[serde(with = "weir_sys::serde_path")]
    pub(crate) repositories: Vec<PathBuf>,
    /// The paths outside those directories that git runs or reads, and that no mount protects.
    pub(crate) watched: Vec<SensitivePath>,
    /// The paths that mounts protect.
    pub(crate) mounted: Vec<ProtectedPath>,
    /// Whether the user has set up Git LFS.
    pub(crate) uses_lfs: bool,
    /// The time at which the run began.
    pub(crate) started: Timestamp,
    /// The directory of the run's record, where findings are saved in case the supervisor is
    /// killed.
    #[serde(with = "weir_sys::serde_path")]
    pub(crate) record_dir: PathBuf,
    pub(crate) limits: MonitorLimits,
}

/// The values from the limits table that the monitor needs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct MonitorLimits {
    /// The number of quarantines in total after which the sandbox is stopped.
    pub(crate) reversals: usize,
    /// The number of quarantines of one path after which the sandbox is stopped.
    pub(crate) repeats: usize,
    /// The number of inotify watches.
    pub(crate) watches: usize,
    /// The number of unchanged directories that one search enters, and of trusted files that are
    /// remembered.
    pub(crate) entries: usize,
    /// The memory for file contents.
    pub(crate) bytes: usize,
    pub(crate) lock_timeout: Duration,
}

impl MonitorLimits {
    /// Copies the current values from `limits`.
    pub(crate) fn new(limits: &Limits) -> MonitorLimits {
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

/// The monitor's answer to receiving the sandbox's descriptors.
#[derive(Serialize, Deserialize)]
pub(crate) enum AttachResult {
    /// The command may start.
    Ready,
    /// The protective mounts could not be confirmed. The text is the error's message.
    Failed(String),
}

/// The monitor's last message.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct MonitorOutcome {
    /// The lines for the report at exit.
    pub(crate) findings: String,
    pub(crate) stop_reason: Option<StopReason>,
    /// Whether the project has more directories than the monitor searches.
    pub(crate) is_truncated: bool,
    pub(crate) moved: Option<ProjectMove>,
}

/// The reason why the monitor killed the sandbox.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum StopReason {
    /// Too many files were quarantined in total.
    Reversals,
    /// One file was quarantined too often.
    Repeats,
    /// The project is no longer at its path.
    ProjectMoved,
    /// A file could not be quarantined.
    QuarantineFailed,
}
