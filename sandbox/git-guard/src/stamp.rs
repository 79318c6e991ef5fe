//! This module detects changes to a file by its status change time (ctime).
//!
//! It does not use `weir_files::FileStamp`, because a hostile command can set a file's modification
//! time, but no program can set its ctime. Both types here are also stored in a run's record, so
//! their serialised form must not change.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// A value that differs after any change to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ChangeStamp {
    inode: u64,
    length: u64,
    /// The file's ctime.
    pub(crate) changed: Timestamp,
}

impl ChangeStamp {
    /// Returns the stamp of the file that `metadata` describes.
    pub(crate) fn of(metadata: &Metadata) -> ChangeStamp {
        ChangeStamp {
            inode: metadata.ino(),
            length: metadata.len(),
            changed: Timestamp::ctime(metadata),
        }
    }
}

/// A time, as seconds and nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Timestamp(i64, i64);

impl Timestamp {
    /// Returns the ctime of the file that `metadata` describes.
    pub(crate) fn ctime(metadata: &Metadata) -> Timestamp {
        Timestamp(metadata.ctime(), metadata.ctime_nsec())
    }

    /// Returns the current time from the precise clock. A file that has already changed has an
    /// earlier ctime than this.
    pub(crate) fn precise() -> Timestamp {
        let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Timestamp(since.as_secs().cast_signed(), since.subsec_nanos().into())
    }

    /// Returns the current time from the coarse clock, which the kernel stamps files with. A file
    /// that changes from now on has no earlier ctime than this.
    pub(crate) fn coarse() -> Timestamp {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        Timestamp(now.tv_sec, now.tv_nsec)
    }
}
