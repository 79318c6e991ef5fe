//! This module names and opens the files that make up one audit log.
//!
//! Each file is named by adding a suffix to the log's own name. The older files are next to the
//! log, unless a directory `NAME.d` exists. That protected directory is created when a sandbox can
//! write to the log's directory, and is hidden from the sandbox.
//!
//! A *change* is the record of traffic that may have had a side effect, such as a POST. Changes are
//! copied out of the oldest file before it is deleted, so they have files of their own.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags};
use weir_limits::reload::AUDIT_FILES;

/// This empty suffix names the log itself, to which new records are appended.
pub(super) const CURRENT: &str = "";
/// This suffix names the oldest file while its records of changes are being copied out.
pub(super) const EXPIRING: &str = ".expiring";
/// This suffix names the file that records how far that copying has come.
pub(super) const PROGRESS: &str = ".expiring.progress";
/// These suffixes name the newer and the older half of the changes that were saved from deleted
/// files.
pub(super) const CHANGES: &str = ".changes";
pub(super) const OLDER_CHANGES: &str = ".changes.1";
/// This suffix names the protected directory.
const PROTECTED: &str = ".d";

/// A directory that holds files of a log. It is kept open, so that nobody can replace it with
/// another.
pub(super) struct LogDirectory {
    pub(super) handle: File,
    name: OsString,
}

impl LogDirectory {
    /// Opens the directory of a log whose path contains no symbolic link.
    pub(super) fn containing(log: &Path) -> io::Result<Self> {
        let (parent, name) = log
            .parent()
            .zip(log.file_name())
            .ok_or(io::ErrorKind::InvalidInput)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory =
            match rustix::fs::openat2(CWD, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
            {
                // Kernels before 5.6 lack `openat2`.
                Err(rustix::io::Errno::NOSYS) => {
                    rustix::fs::open(parent, flags | OFlags::NOFOLLOW, Mode::empty())
                }
                opened => opened,
            };
        Ok(Self {
            handle: directory?.into(),
            name: name.into(),
        })
    }

    /// Opens the protected directory `NAME.d`, if it exists.
    pub(super) fn protected(&self) -> Option<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = rustix::fs::openat(
            &self.handle,
            self.file_name(PROTECTED),
            flags,
            Mode::empty(),
        )
        .ok()?;
        Some(Self {
            handle: directory.into(),
            name: self.name.clone(),
        })
    }

    /// Opens a file for reading and appending, and creates it if necessary.
    pub(super) fn open_append(&self, suffix: &str) -> io::Result<File> {
        self.open(suffix, OFlags::RDWR | OFlags::APPEND | OFlags::CREATE)
    }

    /// Opens a file for reading and for writing in place, and creates it if necessary.
    pub(super) fn open_in_place(&self, suffix: &str) -> io::Result<File> {
        self.open(suffix, OFlags::RDWR | OFlags::CREATE)
    }

    /// Creates a file, and fails if the name is taken.
    pub(super) fn create_new(&self, suffix: &str) -> io::Result<File> {
        self.open(suffix, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)
    }

    /// Opens an existing file for reading.
    pub(super) fn open_read(&self, suffix: &str) -> io::Result<File> {
        self.open(suffix, OFlags::RDONLY)
    }

    /// Opens only a regular file, since someone else may have put a symbolic link or a pipe under
    /// its name.
    fn open(&self, suffix: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(
            &self.handle,
            self.file_name(suffix),
            flags,
            Mode::RUSR | Mode::WUSR,
        )?);
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::ErrorKind::InvalidInput.into())
        }
    }

    /// Returns whether anything exists under the name with this suffix.
    pub(super) fn exists(&self, suffix: &str) -> bool {
        rustix::fs::statat(
            &self.handle,
            self.file_name(suffix),
            AtFlags::SYMLINK_NOFOLLOW,
        )
        .is_ok()
    }

    /// Returns whether the log's name still refers to `file`.
    pub(super) fn is_current_file(&self, file: &File) -> bool {
        let entry = rustix::fs::statat(&self.handle, &self.name, AtFlags::SYMLINK_NOFOLLOW);
        entry.is_ok_and(|entry| {
            file.metadata()
                .is_ok_and(|metadata| metadata.ino() == entry.st_ino)
        })
    }

    /// Renames a file from one suffix to another.
    pub(super) fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(
            &self.handle,
            self.file_name(from),
            &self.handle,
            self.file_name(to),
        )?)
    }

    /// Deletes the file with this suffix.
    pub(super) fn remove(&self, suffix: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(
            &self.handle,
            self.file_name(suffix),
            AtFlags::empty(),
        )?)
    }

    fn file_name(&self, suffix: &str) -> OsString {
        suffixed(&self.name, suffix)
    }
}

/// Returns the suffix of the file that is `age` rotations old.
pub(super) fn numbered_suffix(age: u64) -> String {
    format!(".{age}")
}

fn suffixed(name: &OsStr, suffix: &str) -> OsString {
    [name, suffix.as_ref()].into_iter().collect()
}

/// Lists the files that hold what was rotated out of a log, for programs that read it.
pub struct RotatedFiles {
    /// Lists the files with the changes that were saved from deleted files, the oldest first.
    pub changes: Vec<PathBuf>,
    /// Lists the complete rotated files, the oldest first.
    pub rotated: Vec<PathBuf>,
    /// Names a file that looks like a rotated one, but is in a directory where a sandbox could have
    /// written it.
    pub untrusted: Option<PathBuf>,
}

impl RotatedFiles {
    /// Finds the older files of the log at `path`.
    pub fn find(path: &Path) -> Self {
        let log = path.canonicalize().unwrap_or_else(|_| path.into());
        let with_suffix =
            |file: &Path, suffix: &str| PathBuf::from(suffixed(file.as_os_str(), suffix));
        let protected = with_suffix(&log, PROTECTED);
        let is_protected = protected
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.is_dir());
        let first_rotated = with_suffix(&log, &numbered_suffix(1));
        let untrusted = if is_protected && first_rotated.exists() {
            Some(first_rotated)
        } else {
            None
        };
        let stem = if is_protected {
            protected.join(log.file_name().unwrap_or_default())
        } else {
            log
        };

        let ages = (1..AUDIT_FILES.row().ceiling).rev().map(numbered_suffix);
        let existing =
            |suffix: &str| Some(with_suffix(&stem, suffix)).filter(|path| path.is_file());
        Self {
            changes: [OLDER_CHANGES, CHANGES]
                .into_iter()
                .filter_map(existing)
                .collect(),
            rotated: existing(EXPIRING)
                .into_iter()
                .chain(ages.filter_map(|age| existing(&age)))
                .collect(),
            untrusted,
        }
    }
}
