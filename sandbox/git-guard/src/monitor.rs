//! The monitor is a process that quarantines a sandbox's writes to git's files as they happen.
//!
//! A mount cannot keep the sandbox from creating a file that does not exist yet, such as a
//! `commondir` or a hook in a new clone. The monitor covers those files. It is a separate process,
//! `weir-git-guard`, so that it keeps running while weir is suspended, and finishes its work when
//! weir is killed.
//!
//! `handle` is the supervisor's side, and `process` is the monitor's main loop. In that loop,
//! `watcher` finds where something may have changed, `enforcer` checks the files there, and
//! `remount` restores protective mounts.

mod activity;
mod enforcer;
mod git_file;
mod git_paths;
mod handle;
mod lfs;
mod process;
mod protocol;
mod quarantine_log;
mod remount;
mod trusted;
mod violation;
mod watcher;
mod watches;

pub(crate) use self::handle::MonitorHandle;
pub use self::handle::SandboxHandles;
pub use self::process::enter_if_monitor;
pub(crate) use self::protocol::{MonitorConfig, MonitorLimits, MonitorOutcome, StopReason};
