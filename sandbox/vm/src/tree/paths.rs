//! Joining and opening paths in a tree that untrusted code can change.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

/// Joins `path` to `root`. Unlike [`Path::join`], it adds no trailing slash when `path` is empty,
/// since `root` may be a file.
pub(crate) fn join_relative(root: &Path, path: &Path) -> PathBuf {
    root.components().chain(path.components()).collect()
}

/// Opens `path`, and fails if that would follow a symbolic link in any of its components.
pub(crate) fn open_no_symlinks(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat2(
        CWD,
        path,
        flags | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?)
}

/// Opens a regular file for reading, without following symbolic links. It does not block if a FIFO
/// has taken the file's place.
pub(crate) fn open_regular_file(path: &Path) -> io::Result<File> {
    let file = File::from(open_no_symlinks(path, OFlags::NONBLOCK | OFlags::NOCTTY)?);
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// Turns the error for an entry that has vanished, or that the user may not read, into `None`. Such
/// entries are left out of a copy.
pub(super) fn skip_if_unreadable<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied
            ) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Returns a function for `map_err` that prefixes an error with `path`. The path is quoted, because
/// the guest may have chosen it.
pub(crate) fn with_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{path:?}: {error}"))
}
