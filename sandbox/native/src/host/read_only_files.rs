//! This module keeps trusted files, such as the policy, read-only while the sandbox runs.
//!
//! A bind mount makes such a file read-only. The kernel removes that mount when the host renames
//! another file over it, as many editors do when they save.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

/// The trusted files that a running sandbox could write, were it not for their mounts.
pub struct ReadOnlyFiles {
    /// The pidfd of the sandbox's first process.
    pub(super) init: OwnedFd,
    /// The files' paths inside the sandbox.
    pub(super) targets: Vec<PathBuf>,
}

impl ReadOnlyFiles {
    /// Mounts the files that have been replaced read-only again. The sandbox may have written or
    /// opened them in between.
    pub fn remount(&self) -> io::Result<()> {
        if self.targets.is_empty() {
            return Ok(());
        }
        weir_sys::mount::remount_read_only(self.init.as_fd(), &self.targets)
    }
}
