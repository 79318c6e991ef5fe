//! Comparing each staged change with the host as it is now. A path is changed only while it is as the survey found it.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, OFlags};
use rustix::io::Errno;

use super::{Conflict, Transaction, Version};
use crate::vm::tree::{self, Kind, Stamp, sparse, under};

/// A name in a directory that is open.
pub(super) struct Place<'p> {
    pub(super) directory: OwnedFd,
    pub(super) name: &'p OsStr,
}

/// What is to be done about one change.
enum Verdict {
    Apply,
    /// It takes the place of something of another kind, which must be removed first.
    ApplyAfterRemovals,
    /// The host has it already, with this stamp.
    InPlace(Option<Stamp>),
}

impl Transaction<'_> {
    /// Leaves in `changes` only what can be applied. Parents are judged before their contents.
    pub(super) fn check(&mut self) -> io::Result<()> {
        let directories = self.loan.known.iter().filter(|(_, stamp)| stamp.is_directory());
        let by_inode: HashMap<u64, PathBuf> = directories.map(|(path, stamp)| (stamp.inode, path.clone())).collect();
        let mut new_directories = BTreeSet::new();
        for (path, version) in self.changes.clone() {
            // An earlier attempt may have stopped between removing a file and making a directory there, or the reverse.
            let makes_directory = matches!(version, Version::Directory { .. });
            let changes_kind = self.loan.known.get(&path).is_some_and(|known| known.is_directory() != makes_directory);
            if self.attempt.is_resumed && changes_kind && stamp(&path).is_none() {
                self.loan.known.remove(&path);
            }
            let parent = path.parent().unwrap_or(&path);
            let verdict = if path.as_os_str().len() >= libc::PATH_MAX as usize {
                Err(Conflict::Io(Errno::NAMETOOLONG.into()))
            } else if !new_directories.contains(parent) {
                self.judge(&path, &version, &by_inode)
            } else if matches!(version, Version::Absent) {
                Ok(Verdict::InPlace(None))
            } else if self.blocked.contains(parent) {
                Ok(Verdict::ApplyAfterRemovals)
            } else {
                Ok(Verdict::Apply)
            };
            match verdict {
                Err(conflict) => self.refuse(&path, conflict),
                Ok(Verdict::InPlace(now)) => self.note_in_place(path, &version, now),
                Ok(verdict) => {
                    if matches!(verdict, Verdict::ApplyAfterRemovals) {
                        self.blocked.insert(path.clone());
                    }
                    let was_directory = self.loan.known.get(&path).is_some_and(|known| known.is_directory());
                    if makes_directory && !was_directory {
                        new_directories.insert(path);
                    }
                }
            }
        }
        Ok(())
    }

    fn judge(&self, path: &Path, version: &Version, by_inode: &HashMap<u64, PathBuf>) -> Result<Verdict, Conflict> {
        let place = match self.locate(path) {
            Err(Conflict::Newer) if matches!(version, Version::Absent) && stamp(path).is_none() => {
                return Ok(Verdict::InPlace(None));
            }
            place => place?,
        };
        let (known, now) = (self.loan.known.get(path).copied(), Stamp::at(&place.directory, place.name)?);
        let is_directory = now.is_some_and(Stamp::is_directory);
        if !is_unchanged(known, now) {
            // A directory that is known by another name, as where case is folded, is not the guest's.
            let other_name = now.filter(|_| is_directory).and_then(|now| by_inode.get(&now.inode));
            if other_name.is_some_and(|other| stamp(other) == now) || !holds(&place, path, now, version)? {
                return Err(Conflict::Newer);
            }
            return Ok(Verdict::InPlace(now));
        }
        match version {
            Version::Absent if now.is_none() => Ok(Verdict::InPlace(None)),
            Version::Directory { .. } if is_directory && known != now => Ok(Verdict::InPlace(now)),
            Version::Directory { .. } if is_directory => Ok(Verdict::Apply),
            Version::Directory { .. } if now.is_some() => may_write(&place).map(|()| Verdict::ApplyAfterRemovals),
            Version::File { .. } | Version::Link { .. } if is_directory => {
                self.check_emptied(path)?;
                may_write(&place).map(|()| Verdict::ApplyAfterRemovals)
            }
            _ => may_write(&place).map(|()| Verdict::Apply),
        }
    }

    fn note_in_place(&mut self, path: PathBuf, version: &Version, now: Option<Stamp>) {
        let is_directory = matches!(version, Version::Directory { .. });
        // An earlier attempt made the directory, and may not have got as far as its mode.
        if !(is_directory && self.attempt.is_resumed) {
            self.changes.remove(&path);
        }
        if is_directory || self.attempt.is_resumed {
            match now {
                Some(now) => self.loan.known.insert(path, now),
                None => self.loan.known.remove(&path),
            };
        } else if now.is_none() && self.loan.known.get(&path).is_some_and(|known| !known.is_directory()) {
            self.removed_by_both.insert(path);
        }
    }

    /// Whether the host has this very version at `path`.
    pub(super) fn is_on_host(&self, path: &Path, version: &Version) -> bool {
        self.locate(path).is_ok_and(|place| holds(&place, path, stamp(path), version).unwrap_or(false))
    }

    /// Fails unless the guest's removals will leave the directory empty.
    fn check_emptied(&self, directory: &Path) -> Result<(), Conflict> {
        for (inner, now) in tree::survey(directory, |_| true, self.attempt.limits)?.into_iter().skip(1) {
            let path = under(directory, &inner);
            let is_removed = matches!(self.changes.get(&path), Some(Version::Absent));
            if !is_removed || !is_unchanged(self.loan.known.get(&path).copied(), Some(now)) {
                return Err(Conflict::NotEmpty);
            }
        }
        Ok(())
    }

    /// Opens the directory that holds `path`, which must be the very one that is known at its own path.
    pub(super) fn locate<'p>(&self, path: &'p Path) -> Result<Place<'p>, Conflict> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Err(Conflict::ReadOnly) };
        let directory = tree::open(parent, OFlags::PATH | OFlags::DIRECTORY).map_err(|error| {
            let has_moved = matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP));
            if has_moved { Conflict::Newer } else { Conflict::Io(error) }
        })?;
        let now = Stamp::of(&rustix::fs::fstat(&directory).map_err(io::Error::from)?);
        if !self.loan.is_root(path) && !is_unchanged(self.loan.known.get(parent).copied(), Some(now)) {
            return Err(Conflict::Newer);
        }
        Ok(Place { directory, name })
    }
}

pub(super) fn is_unchanged(known: Option<Stamp>, now: Option<Stamp>) -> bool {
    match (known, now) {
        (None, None) => true,
        (Some(known), Some(now)) => known.still_holds(now),
        _ => false,
    }
}

/// What the host has at `path`, with no link followed on the way.
pub(super) fn stamp(path: &Path) -> Option<Stamp> {
    let handle = tree::open(path, OFlags::PATH | OFlags::NOFOLLOW).ok()?;
    rustix::fs::fstat(handle).ok().as_ref().map(Stamp::of)
}

/// Whether the host has the guest's version at `path` already.
fn holds(place: &Place<'_>, path: &Path, now: Option<Stamp>, version: &Version) -> io::Result<bool> {
    match (version, now.map(|now| now.kind)) {
        (Version::Absent, None) | (Version::Directory { .. }, Some(Kind::Directory)) => Ok(true),
        (Version::Link { target }, Some(Kind::Link)) => {
            Ok(rustix::fs::readlinkat(&place.directory, place.name, Vec::new())?.as_bytes()
                == target.as_encoded_bytes())
        }
        (Version::File { staged, mode }, Some(Kind::File)) => {
            // The rest of the mode follows each side's umask.
            let is_as_executable = now.is_some_and(|now| now.mode & 0o100 == mode & 0o100);
            let Ok(file) = tree::open_file(path) else { return Ok(false) };
            Ok(is_as_executable && sparse::are_equal(&staged.open()?, &file)?)
        }
        _ => Ok(false),
    }
}

/// Fails unless the user can add and remove names at the place, if need be after changing its directory's mode.
fn may_write(place: &Place<'_>) -> Result<(), Conflict> {
    let owner = rustix::fs::fstat(&place.directory).map_err(io::Error::from)?.st_uid;
    match rustix::fs::accessat(&place.directory, ".", Access::WRITE_OK | Access::EXEC_OK, AtFlags::empty()) {
        Err(Errno::ACCESS) if owner == rustix::process::geteuid().as_raw() => Ok(()),
        allowed => Ok(allowed.map_err(io::Error::from)?),
    }
}
