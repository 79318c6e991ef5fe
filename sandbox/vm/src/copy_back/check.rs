//! Comparing each staged change with the host as it is now. A path is changed only while it is as the survey found it.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, OFlags};
use rustix::io::Errno;

use super::{Conflict, GuestVersion, Transaction};
use crate::tree::{self, EntryMetadata, FileKind, join_relative, sparse};

/// A name in a directory that is open.
pub(super) struct Location<'p> {
    pub(super) directory: OwnedFd,
    pub(super) name: &'p OsStr,
}

/// What is to be done about one change.
enum Disposition {
    Apply,
    /// It takes the place of something of another kind, which must be removed first.
    ApplyAfterRemovals,
    /// The host has it already, with this stamp.
    AlreadyApplied(Option<EntryMetadata>),
}

impl Transaction<'_> {
    /// Leaves in `changes` only what can be applied. Parents are judged before their contents.
    pub(super) fn check(&mut self) -> io::Result<()> {
        let directories = self.manifest.known.iter().filter(|(_, stamp)| stamp.is_directory());
        let by_inode: HashMap<u64, PathBuf> = directories.map(|(path, stamp)| (stamp.inode, path.clone())).collect();
        let mut new_directories = BTreeSet::new();
        for (path, version) in self.changes.clone() {
            // An earlier attempt may have stopped between removing a file and making a directory there, or the reverse.
            let makes_directory = matches!(version, GuestVersion::Directory { .. });
            let changes_kind =
                self.manifest.known.get(&path).is_some_and(|known| known.is_directory() != makes_directory);
            if self.attempt.is_resumed && changes_kind && host_metadata(&path).is_none() {
                self.manifest.known.remove(&path);
            }
            let parent = path.parent().unwrap_or(&path);
            let disposition = if path.as_os_str().len() >= libc::PATH_MAX as usize {
                Err(Conflict::Io(Errno::NAMETOOLONG.into()))
            } else if !new_directories.contains(parent) {
                self.evaluate(&path, &version, &by_inode)
            } else if matches!(version, GuestVersion::Absent) {
                Ok(Disposition::AlreadyApplied(None))
            } else if self.blocked.contains(parent) {
                Ok(Disposition::ApplyAfterRemovals)
            } else {
                Ok(Disposition::Apply)
            };
            match disposition {
                Err(conflict) => self.reject(&path, conflict),
                Ok(Disposition::AlreadyApplied(current)) => self.record_already_applied(path, &version, current),
                Ok(disposition) => {
                    if matches!(disposition, Disposition::ApplyAfterRemovals) {
                        self.blocked.insert(path.clone());
                    }
                    let was_directory = self.manifest.known.get(&path).is_some_and(|known| known.is_directory());
                    if makes_directory && !was_directory {
                        new_directories.insert(path);
                    }
                }
            }
        }
        Ok(())
    }

    fn evaluate(
        &self,
        path: &Path,
        version: &GuestVersion,
        by_inode: &HashMap<u64, PathBuf>,
    ) -> Result<Disposition, Conflict> {
        let location = match self.locate(path) {
            Err(Conflict::ChangedOnHost)
                if matches!(version, GuestVersion::Absent) && host_metadata(path).is_none() =>
            {
                return Ok(Disposition::AlreadyApplied(None));
            }
            location => location?,
        };
        let (known, current) =
            (self.manifest.known.get(path).copied(), EntryMetadata::read_at(&location.directory, location.name)?);
        let is_directory = current.is_some_and(EntryMetadata::is_directory);
        if !is_unchanged(known, current) {
            // A directory that is known by another name, as where case is folded, is not the guest's.
            let other_name = current.filter(|_| is_directory).and_then(|current| by_inode.get(&current.inode));
            if other_name.is_some_and(|other| host_metadata(other) == current)
                || !host_has_version(&location, path, current, version)?
            {
                return Err(Conflict::ChangedOnHost);
            }
            return Ok(Disposition::AlreadyApplied(current));
        }
        match version {
            GuestVersion::Absent if current.is_none() => Ok(Disposition::AlreadyApplied(None)),
            GuestVersion::Directory { .. } if is_directory && known != current => {
                Ok(Disposition::AlreadyApplied(current))
            }
            GuestVersion::Directory { .. } if is_directory => Ok(Disposition::Apply),
            GuestVersion::Directory { .. } if current.is_some() => {
                check_writable(&location).map(|()| Disposition::ApplyAfterRemovals)
            }
            GuestVersion::File { .. } | GuestVersion::Link { .. } if is_directory => {
                self.check_emptied(path)?;
                check_writable(&location).map(|()| Disposition::ApplyAfterRemovals)
            }
            _ => check_writable(&location).map(|()| Disposition::Apply),
        }
    }

    fn record_already_applied(&mut self, path: PathBuf, version: &GuestVersion, current: Option<EntryMetadata>) {
        let is_directory = matches!(version, GuestVersion::Directory { .. });
        // An earlier attempt made the directory, and may not have got as far as its mode.
        if !(is_directory && self.attempt.is_resumed) {
            self.changes.remove(&path);
        }
        if is_directory || self.attempt.is_resumed {
            match current {
                Some(current) => self.manifest.known.insert(path, current),
                None => self.manifest.known.remove(&path),
            };
        } else if current.is_none() && self.manifest.known.get(&path).is_some_and(|known| !known.is_directory()) {
            self.removed_by_both.insert(path);
        }
    }

    /// Whether the host has this very version at `path`.
    pub(super) fn is_on_host(&self, path: &Path, version: &GuestVersion) -> bool {
        self.locate(path)
            .is_ok_and(|location| host_has_version(&location, path, host_metadata(path), version).unwrap_or(false))
    }

    /// Fails unless the guest's removals will leave the directory empty.
    fn check_emptied(&self, directory: &Path) -> Result<(), Conflict> {
        for (inner, current) in tree::scan(directory, |_| true, self.attempt.limits)?.into_iter().skip(1) {
            let path = join_relative(directory, &inner);
            let is_removed = matches!(self.changes.get(&path), Some(GuestVersion::Absent));
            if !is_removed || !is_unchanged(self.manifest.known.get(&path).copied(), Some(current)) {
                return Err(Conflict::NotEmpty);
            }
        }
        Ok(())
    }

    /// Opens the directory that holds `path`, which must be the very one that is known at its own path.
    pub(super) fn locate<'p>(&self, path: &'p Path) -> Result<Location<'p>, Conflict> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Err(Conflict::ReadOnly) };
        let directory = tree::open_no_symlinks(parent, OFlags::PATH | OFlags::DIRECTORY).map_err(|error| {
            let has_moved = matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP));
            if has_moved { Conflict::ChangedOnHost } else { Conflict::Io(error) }
        })?;
        let current = EntryMetadata::from_stat(&rustix::fs::fstat(&directory).map_err(io::Error::from)?);
        if !self.manifest.is_root(path) && !is_unchanged(self.manifest.known.get(parent).copied(), Some(current)) {
            return Err(Conflict::ChangedOnHost);
        }
        Ok(Location { directory, name })
    }
}

pub(super) fn is_unchanged(known: Option<EntryMetadata>, current: Option<EntryMetadata>) -> bool {
    match (known, current) {
        (None, None) => true,
        (Some(known), Some(current)) => known.matches(current),
        _ => false,
    }
}

/// What the host has at `path`, with no link followed on the way.
pub(super) fn host_metadata(path: &Path) -> Option<EntryMetadata> {
    let handle = tree::open_no_symlinks(path, OFlags::PATH | OFlags::NOFOLLOW).ok()?;
    rustix::fs::fstat(handle).ok().as_ref().map(EntryMetadata::from_stat)
}

/// Whether the host has the guest's version at `path` already.
fn host_has_version(
    location: &Location<'_>,
    path: &Path,
    current: Option<EntryMetadata>,
    version: &GuestVersion,
) -> io::Result<bool> {
    match (version, current.map(|current| current.kind)) {
        (GuestVersion::Absent, None) | (GuestVersion::Directory { .. }, Some(FileKind::Directory)) => Ok(true),
        (GuestVersion::Link { target }, Some(FileKind::Link)) => {
            Ok(rustix::fs::readlinkat(&location.directory, location.name, Vec::new())?.as_bytes()
                == target.as_encoded_bytes())
        }
        (GuestVersion::File { staged, mode }, Some(FileKind::File)) => {
            // The rest of the mode follows each side's umask.
            let is_as_executable = current.is_some_and(|current| current.mode & 0o100 == mode & 0o100);
            let Ok(file) = tree::open_file(path) else { return Ok(false) };
            Ok(is_as_executable && sparse::are_equal(&staged.open()?, &file)?)
        }
        _ => Ok(false),
    }
}

/// Fails unless the user can add and remove names at the place, if need be after changing its directory's mode.
fn check_writable(location: &Location<'_>) -> Result<(), Conflict> {
    let owner = rustix::fs::fstat(&location.directory).map_err(io::Error::from)?.st_uid;
    match rustix::fs::accessat(&location.directory, ".", Access::WRITE_OK | Access::EXEC_OK, AtFlags::empty()) {
        Err(Errno::ACCESS) if owner == rustix::process::geteuid().as_raw() => Ok(()),
        allowed => Ok(allowed.map_err(io::Error::from)?),
    }
}
