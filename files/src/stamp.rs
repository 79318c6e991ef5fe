//! Detects that a file has changed, without reading it.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A file's identity, size and timestamps at one moment.
///
/// Two stamps differ if the file was written to or replaced in between, to the precision of the
/// file system's clock. A program cannot hide a change by restoring the modification time, because
/// the stamp includes the status change time, which only the kernel sets. A device's number may
/// change at a reboot, so a stamp should not be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileStamp {
    device: u64,
    inode: u64,
    size: u64,
    modified: Timestamp,
    status_changed: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Timestamp {
    seconds: i64,
    nanoseconds: i64,
}

impl FileStamp {
    /// Returns the stamp of the file at `path`, following symbolic links. This blocks on the file
    /// system.
    pub fn of(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self::from(&path.as_ref().metadata()?))
    }
}

impl From<&Metadata> for FileStamp {
    fn from(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            modified: Timestamp {
                seconds: metadata.mtime(),
                nanoseconds: metadata.mtime_nsec(),
            },
            status_changed: Timestamp {
                seconds: metadata.ctime(),
                nanoseconds: metadata.ctime_nsec(),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_changes_when_the_file_is_written_or_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        assert_eq!(
            FileStamp::of(&path).unwrap_err().kind(),
            io::ErrorKind::NotFound
        );

        std::fs::write(&path, "one").unwrap();
        let original = FileStamp::of(&path).unwrap();
        std::fs::read(&path).unwrap();
        assert_eq!(FileStamp::of(&path).unwrap(), original);

        std::fs::write(&path, "longer").unwrap();
        let written = FileStamp::of(&path).unwrap();
        assert_ne!(written, original);

        crate::replace(&path, "longer", 0o644).unwrap();
        assert_ne!(FileStamp::of(&path).unwrap(), written);
    }
}
