//! The metadata by which a change to a file, link or directory is detected, without reading its
//! content. The host and the guest each record it for the files that are copied between them.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, OFlags, Stat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::paths::open_no_symlinks;

/// The mode bits that are copied. The set-user-id, set-group-id and sticky bits never are.
pub(crate) const PERMISSION_BITS: u32 = 0o777;

/// The unit of `st_blocks`.
pub(crate) const STAT_BLOCK_BYTES: u64 = 512;

/// A time as seconds and nanoseconds since the Unix epoch.
pub(super) type Timestamp = (i64, i64);

/// The parts of an entry's `stat` that change whenever the entry may have changed.
///
/// It is stored in a run's manifest and on the guest's disk, so its field names are a stored
/// format. Unlike `weir_files::FileStamp`, it omits the device number, which may differ after a
/// reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EntryMetadata {
    pub(crate) kind: FileKind,
    pub(crate) mode: u32,
    pub(crate) inode: u64,
    pub(super) size: u64,
    modified: Timestamp,
    /// The inode's change time. It is omitted for a file with several hard links, because replacing
    /// one link changes it.
    changed: Option<Timestamp>,
}

/// The file type of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FileKind {
    File,
    Directory,
    Link,
    /// A socket, a FIFO or a device, none of which is ever copied.
    Special,
}

impl EntryMetadata {
    pub(crate) fn from_stat(stat: &Stat) -> EntryMetadata {
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => FileKind::File,
            FileType::Directory => FileKind::Directory,
            FileType::Symlink => FileKind::Link,
            _ => FileKind::Special,
        };
        let mode = stat.st_mode & PERMISSION_BITS;
        let mut metadata = EntryMetadata {
            kind,
            mode,
            inode: stat.st_ino,
            size: 0,
            modified: (0, 0),
            changed: None,
        };

        // A directory's size and times only reflect its entries, which have their own metadata.
        if kind != FileKind::Directory {
            metadata.size = stat.st_size.cast_unsigned();
            metadata.modified = (stat.st_mtime, stat.st_mtime_nsec.cast_signed());
            if stat.st_nlink == 1 {
                metadata.changed = Some((stat.st_ctime, stat.st_ctime_nsec.cast_signed()));
            }
        }
        metadata
    }

    /// Reads the metadata of `name` in `directory`, or returns `None` if there is no such entry.
    pub(crate) fn read_at(directory: impl AsFd, name: &OsStr) -> io::Result<Option<EntryMetadata>> {
        Ok(lstat_at(directory, name)?
            .as_ref()
            .map(EntryMetadata::from_stat))
    }

    /// Reads the metadata of `path`, or returns `None` if it cannot be reached without following a
    /// symbolic link.
    pub(crate) fn read(path: &Path) -> Option<EntryMetadata> {
        let handle = open_no_symlinks(path, OFlags::PATH | OFlags::NOFOLLOW).ok()?;
        let stat = rustix::fs::fstat(handle).ok()?;
        Some(EntryMetadata::from_stat(&stat))
    }

    pub(crate) fn is_directory(self) -> bool {
        self.kind == FileKind::Directory
    }

    /// Returns whether `current` shows the same directory, or the same file with no change to it.
    pub(crate) fn matches(self, current: EntryMetadata) -> bool {
        if self.is_directory() {
            return current.is_directory() && self.inode == current.inode;
        }
        // The change time is compared only if it was recorded.
        let changed = if self.changed.is_some() {
            current.changed
        } else {
            None
        };
        self == EntryMetadata { changed, ..current }
    }
}

/// Calls `lstat` on `name` in `directory`, and returns `None` if there is no such entry.
pub(super) fn lstat_at(directory: impl AsFd, name: &OsStr) -> io::Result<Option<Stat>> {
    match rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(stat) => Ok(Some(stat)),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}
