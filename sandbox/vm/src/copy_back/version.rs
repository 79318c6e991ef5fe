//! The guest's version of one changed path, once it has been read from the guest. A file's content
//! waits in a staging directory on the host.

use std::ffi::OsString;

use super::staging::StagedFile;

/// What the guest has at a path.
#[derive(Clone)]
pub(super) enum GuestVersion {
    /// The guest has removed the path.
    Absent,
    Directory {
        mode: u32,
    },
    File {
        staged: StagedFile,
        mode: u32,
    },
    Link {
        target: OsString,
    },
}

impl GuestVersion {
    pub(super) fn is_absent(&self) -> bool {
        matches!(self, GuestVersion::Absent)
    }

    pub(super) fn is_directory(&self) -> bool {
        matches!(self, GuestVersion::Directory { .. })
    }
}
