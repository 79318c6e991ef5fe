//! The operations on the host's files with which a guest's changes are copied back. None of them
//! follows a symbolic link.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use crate::tree::{EntryMetadata, PERMISSION_BITS, open_no_symlinks, with_path};

/// The read, write and search permissions of a file's owner.
pub(super) const OWNER_BITS: u32 = libc::S_IRWXU;
/// The read and write permissions of a file's owner.
pub(super) const OWNER_READ_WRITE: u32 = libc::S_IRUSR | libc::S_IWUSR;
const SPECIAL_BITS: u32 = libc::S_ISUID | libc::S_ISGID | libc::S_ISVTX;

/// Above this many files, one `syncfs` is quicker than an `fsync` of each.
const MAX_INDIVIDUAL_FSYNCS: usize = 128;

/// A name within an open directory. Unlike a path, it cannot be redirected by a rename or a link in
/// a directory above.
pub(super) struct Location<'p> {
    pub(super) directory: OwnedFd,
    pub(super) name: &'p OsStr,
}

impl Location<'_> {
    /// Returns the metadata of the entry here, or `None` if there is none.
    pub(super) fn metadata(&self) -> io::Result<Option<EntryMetadata>> {
        EntryMetadata::read_at(&self.directory, self.name)
    }

    /// Fails unless the user can add and remove entries in the directory, or owns it and so can
    /// make it writable.
    pub(super) fn check_writable(&self) -> io::Result<()> {
        let is_owner =
            rustix::fs::fstat(&self.directory)?.st_uid == rustix::process::geteuid().as_raw();
        match rustix::fs::accessat(
            &self.directory,
            ".",
            Access::WRITE_OK | Access::EXEC_OK,
            AtFlags::empty(),
        ) {
            Err(Errno::ACCESS) if is_owner => Ok(()),
            access => Ok(access?),
        }
    }

    /// Atomically replaces the entry here with `name` from `directory`.
    pub(super) fn replace_with(&self, directory: &OwnedFd, name: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(
            directory,
            name,
            &self.directory,
            self.name,
        )?)
    }

    /// Gives `name` in `directory` the owner and group that an entry at this location should have.
    ///
    /// Root gives it to the owner of the file that it replaces, or else to the owner of the
    /// directory. Any other user gives it the group of a set-group-id directory, as creating it
    /// there would have.
    pub(super) fn set_owner_of(&self, directory: &OwnedFd, name: &OsStr) -> io::Result<()> {
        let parent = rustix::fs::fstat(&self.directory)?;
        let chown = |uid, gid| {
            rustix::fs::chownat(directory, name, uid, Some(gid), AtFlags::SYMLINK_NOFOLLOW)
        };
        if rustix::process::geteuid().is_root() {
            let template =
                match rustix::fs::statat(&self.directory, self.name, AtFlags::SYMLINK_NOFOLLOW) {
                    Ok(replaced) if !EntryMetadata::from_stat(&replaced).is_directory() => replaced,
                    _ => parent,
                };
            chown(
                Some(Uid::from_raw(template.st_uid)),
                Gid::from_raw(template.st_gid),
            )?;
        } else if parent.st_mode & libc::S_ISGID != 0 {
            // This fails if the user is not in that group.
            let _ = chown(None, Gid::from_raw(parent.st_gid));
        }
        Ok(())
    }
}

/// Creates a new file in `directory` that only its owner can open.
pub(super) fn create_private_file(directory: &OwnedFd, name: &str) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// Opens `name` in `directory` for reading. It does not block if that is a FIFO.
pub(super) fn open_file_at(directory: &OwnedFd, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(directory, name, flags, Mode::empty())?.into())
}

/// Creates a directory and its missing parents, in weir's own state directory, so that only the
/// user can enter them.
pub(super) fn create_private_directories(path: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(OWNER_BITS)
        .create(path)
}

/// Returns the path under `root` that mirrors the absolute `path`.
pub(super) fn mirror_under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// Sets a directory's permissions. Its set-group-id and sticky bits stay as they are, because the
/// guest may neither set nor clear them.
pub(super) fn set_directory_mode(path: &Path, mode: u32) -> io::Result<()> {
    let directory = open_no_symlinks(path, OFlags::DIRECTORY)?;
    let current = rustix::fs::fstat(&directory)?.st_mode;
    if current & PERMISSION_BITS != mode & PERMISSION_BITS {
        rustix::fs::fchmod(
            directory,
            Mode::from_raw_mode((current & SPECIAL_BITS) | (mode & PERMISSION_BITS)),
        )?;
    }
    Ok(())
}

/// Makes files or directories durable. Any that has vanished, or that the user may not open, is
/// skipped.
pub(super) fn sync_all(paths: &[PathBuf]) -> io::Result<()> {
    let mut synced_devices = BTreeSet::new();
    for path in paths {
        let Ok(handle) = open_no_symlinks(path, OFlags::NONBLOCK) else {
            continue;
        };
        let synced = if paths.len() <= MAX_INDIVIDUAL_FSYNCS {
            rustix::fs::fsync(&handle)
        } else if synced_devices.insert(rustix::fs::fstat(&handle)?.st_dev) {
            rustix::fs::syncfs(&handle)
        } else {
            Ok(())
        };
        match synced {
            // Some file systems cannot sync a directory, and say so with `EINVAL`.
            Ok(()) | Err(Errno::INVAL) => {}
            Err(errno) => return Err(with_path(path)(errno.into())),
        }
    }
    Ok(())
}

/// Returns whether the error is not specific to one path, as with a full disk. Such an error stops
/// the attempt, because a later attempt may succeed.
pub(super) fn is_transient(error: &io::Error) -> bool {
    const TRANSIENT: [Errno; 7] = [
        Errno::NOSPC,
        Errno::DQUOT,
        Errno::IO,
        Errno::NOMEM,
        Errno::MFILE,
        Errno::NFILE,
        Errno::STALE,
    ];
    Errno::from_io_error(error).is_none_or(|errno| TRANSIENT.contains(&errno))
}
