//! The files that make up one audit log, and the folder that holds them.
//!
//! Each is named by a suffix to the log's own name. The older files stand beside the log, unless a directory `NAME.d`
//! does. That one is made where a sandbox can write to the log's folder, and is hidden from the sandbox.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags};
use weir_limits::reload::AUDIT_FILES;

/// The oldest file, while its records of changes are being copied out.
pub(crate) const EXPIRING: &str = ".expiring";
/// How far that copying has come.
pub(crate) const PROGRESS: &str = ".expiring.progress";
/// The records of changes that have outlived their files, and the older half of them.
pub(crate) const CHANGES: &str = ".changes";
pub(crate) const OLDER_CHANGES: &str = ".changes.1";
const GUARDED: &str = ".d";

/// A directory that is held open, so that nobody can put another in its place, and the log's name.
pub(crate) struct Folder {
    pub(crate) directory: File,
    name: OsString,
}

impl Folder {
    /// The folder of a log whose path holds no link.
    pub(crate) fn of(log: &Path) -> io::Result<Self> {
        let (parent, name) = log.parent().zip(log.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = match rustix::fs::openat2(CWD, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            Err(rustix::io::Errno::NOSYS) => rustix::fs::open(parent, flags | OFlags::NOFOLLOW, Mode::empty()),
            opened => opened,
        };
        Ok(Self { directory: directory?.into(), name: name.into() })
    }

    /// `NAME.d`, if there is such a directory.
    pub(crate) fn guarded(&self) -> Option<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = rustix::fs::openat(&self.directory, self.named(GUARDED), flags, Mode::empty()).ok()?;
        Some(Self { directory: directory.into(), name: self.name.clone() })
    }

    /// Opens a file for reading and appending, and creates it if need be.
    pub(crate) fn append_to(&self, suffix: &str) -> io::Result<File> {
        self.open(suffix, OFlags::RDWR | OFlags::APPEND | OFlags::CREATE)
    }

    /// Opens a file for reading and for writing in place, and creates it if need be.
    pub(crate) fn overwrite(&self, suffix: &str) -> io::Result<File> {
        self.open(suffix, OFlags::RDWR | OFlags::CREATE)
    }

    pub(crate) fn create_new(&self, suffix: &str) -> io::Result<File> {
        self.open(suffix, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)
    }

    pub(crate) fn read(&self, suffix: &str) -> io::Result<File> {
        self.open(suffix, OFlags::RDONLY)
    }

    /// Someone else may have put a link or a pipe there, and neither is used.
    fn open(&self, suffix: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(&self.directory, self.named(suffix), flags, Mode::RUSR | Mode::WUSR)?);
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidInput.into()) }
    }

    pub(crate) fn has(&self, suffix: &str) -> bool {
        rustix::fs::statat(&self.directory, self.named(suffix), AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    /// Whether the log's name still leads to this very file.
    pub(crate) fn holds(&self, file: &File) -> bool {
        let named = rustix::fs::statat(&self.directory, &self.name, AtFlags::SYMLINK_NOFOLLOW);
        named.is_ok_and(|named| file.metadata().is_ok_and(|ours| ours.ino() == named.st_ino))
    }

    pub(crate) fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.directory, self.named(from), &self.directory, self.named(to))?)
    }

    pub(crate) fn remove(&self, suffix: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.directory, self.named(suffix), AtFlags::empty())?)
    }

    fn named(&self, suffix: &str) -> OsString {
        suffixed(&self.name, suffix)
    }
}

/// The suffix of the file that is so many rotations old.
pub(crate) fn numbered(age: u64) -> String {
    format!(".{age}")
}

fn suffixed(name: &OsStr, suffix: &str) -> OsString {
    [name, suffix.as_ref()].into_iter().collect()
}

/// The files that hold what was rotated out of a log, for those who read it.
pub struct RotatedFiles {
    /// Those with the changes that were saved from deleted files, the oldest first.
    pub changes: Vec<PathBuf>,
    /// Those that are whole, the oldest first.
    pub rotated: Vec<PathBuf>,
    /// A file that looks like one of them, but stands where a sandbox could have written it.
    pub untrusted: Option<PathBuf>,
}

impl RotatedFiles {
    /// Looks for the older files of the log at `path`.
    pub fn find(path: &Path) -> Self {
        let log = path.canonicalize().unwrap_or_else(|_| path.into());
        let beside = |file: &Path, suffix: &str| PathBuf::from(suffixed(file.as_os_str(), suffix));
        let (mut stem, mut untrusted) = (log.clone(), None);
        if beside(&log, GUARDED).symlink_metadata().is_ok_and(|found| found.is_dir()) {
            stem = beside(&log, GUARDED).join(log.file_name().unwrap_or_default());
            untrusted = Some(beside(&log, &numbered(1))).filter(|path| path.exists());
        }
        let ages = (1..AUDIT_FILES.row().ceiling).rev().map(numbered);
        let existing = |suffix: &str| Some(beside(&stem, suffix)).filter(|path| path.is_file());
        Self {
            changes: [OLDER_CHANGES, CHANGES].into_iter().filter_map(existing).collect(),
            rotated: existing(EXPIRING).into_iter().chain(ages.filter_map(|age| existing(&age))).collect(),
            untrusted,
        }
    }
}
