//! Taking in the entries of a copy. A path is changed only while it is as the survey found it.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fmt, process};

use rustix::fs::{AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, Uid};
use rustix::io::Errno;
use weir_limits::Limits;
use weir_limits::backend::DISK;
use weir_limits::vm::{LISTED_CONFLICTS, TREE_ENTRIES};

use super::{Change, Entry, Stamp, Survey, open, under};
use crate::vm::message;

/// The changes that were not applied.
#[derive(Debug)]
pub struct Conflicts {
    /// The first few.
    pub listed: Vec<(PathBuf, Conflict)>,
    /// All of them.
    pub count: u64,
    /// Where the files among them are saved, each under its whole path. Made only when there is one.
    pub saved_in: PathBuf,
}

/// Why a change was not applied.
#[derive(Debug, thiserror::Error)]
pub enum Conflict {
    /// The path, or a directory above it, is no longer what the sender was given.
    #[error("it changed on the host meanwhile")]
    Newer,
    /// The directory holds what the sender could not see or remove.
    #[error("it still holds files")]
    NotEmpty,
    /// The sandbox may not write there.
    #[error("it is read-only for the sandbox")]
    ReadOnly,
    /// The file system refused.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// One tree that is about to be changed.
pub(in crate::vm) struct Receiver<'a> {
    pub(in crate::vm) root: &'a Path,
    /// Kept up to date as entries are applied.
    pub(in crate::vm) known: Survey,
    pub(in crate::vm) is_writable: &'a dyn Fn(&Path) -> bool,
    /// Who gets new files. Without one, root leaves them to the owner of what they replace, or of their directory.
    pub(in crate::vm) owner: Option<(Uid, Gid)>,
    pub(in crate::vm) conflicts: &'a mut Conflicts,
    pub(in crate::vm) limits: &'a Limits,
}

/// A name in a directory that is open.
struct Place<'a> {
    path: &'a Path,
    directory: OwnedFd,
    name: &'a OsStr,
}

impl<'a> Receiver<'a> {
    /// Applies entries until the last. An error is the stream's, and what was applied before it stays.
    pub(in crate::vm) fn receive(mut self, from: impl Read) -> io::Result<()> {
        let mut from = BufReader::with_capacity(64 * 1024, from);
        // Removals are bounded by what was there, so a tree that is replaced whole still fits.
        let (mut removable, mut entries, mut bytes) = (self.known.len(), 0, 0u64);
        let mut modes = Vec::new();
        while let Some(Entry { path, change }) = message::receive(&mut from, self.limits)? {
            let path = plain(&path).ok_or_else(message::malformed)?;
            let size = if let Change::File { size, .. } = change { size } else { 0 };
            match change {
                Change::Removed if removable > 0 => removable -= 1,
                _ => entries += 1,
            }
            bytes = bytes.saturating_add(size);
            self.limits.check(TREE_ENTRIES, entries).map_err(io::Error::other)?;
            self.limits.check_within(DISK, bytes, self.limits.get(DISK)).map_err(io::Error::other)?;

            let outcome = match (self.locate(path), change) {
                (place, Change::File { mode, modified, .. }) => {
                    self.put_file(path, place, (mode, modified), (&mut from).take(size))?
                }
                (Err(conflict), _) => Err(conflict),
                (Ok(place), Change::Removed) => self.remove(&place),
                (Ok(place), Change::Link { target }) => self.put_link(&place, &target),
                (Ok(place), Change::Directory { mode }) => self.put_directory(&place, mode).map(|()| {
                    modes.extend((mode & 0o700 != 0o700).then(|| (path.to_owned(), mode)));
                }),
            };
            self.report(path, outcome);
        }
        // Only now, as a directory without these rights could not have been filled.
        for (path, mode) in modes.into_iter().rev() {
            let outcome = set_directory_mode(&under(self.root, &path), mode);
            self.report(&path, outcome.map_err(Conflict::Io));
        }
        Ok(())
    }

    /// Opens the directory that holds `path`, which must be the very one that is known at its own path.
    fn locate<'p>(&self, path: &'p Path) -> Result<Place<'p>, Conflict>
    where
        'a: 'p,
    {
        let whole = under(self.root, path);
        let (Some(parent), Some(name), true) =
            (whole.parent(), path.file_name().or(self.root.file_name()), (self.is_writable)(&whole))
        else {
            return Err(Conflict::ReadOnly);
        };
        let directory = open(parent, OFlags::PATH | OFlags::DIRECTORY).map_err(|error| {
            let has_moved = matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP));
            if has_moved { Conflict::Newer } else { Conflict::Io(error) }
        })?;
        let inode = rustix::fs::fstat(&directory).map_err(io::Error::from)?.st_ino;
        if path.parent().is_some_and(|parent| self.known.get(parent).is_none_or(|known| known.inode != inode)) {
            return Err(Conflict::Newer);
        }
        Ok(Place { path, directory, name })
    }

    /// What is at the place, if that is what is known to be there.
    fn unchanged(&self, place: &Place<'_>) -> Result<Option<Stamp>, Conflict> {
        match (self.known.get(place.path), Stamp::at(&place.directory, place.name)?) {
            (None, None) => Ok(None),
            (Some(known), Some(now)) if known.still_holds(now) => Ok(Some(now)),
            _ => Err(Conflict::Newer),
        }
    }

    fn remove(&mut self, place: &Place<'_>) -> Result<(), Conflict> {
        if Stamp::at(&place.directory, place.name)?.is_some() {
            let is_directory = self.unchanged(place)?.is_some_and(|stamp| stamp.kind.is_dir());
            // Natively, the top of a shared tree is a mount point and stays too.
            if place.path.parent().is_none() {
                return Err(Conflict::ReadOnly);
            }
            let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            match rustix::fs::unlinkat(&place.directory, place.name, flags) {
                Err(Errno::NOTEMPTY) => return Err(Conflict::NotEmpty),
                other => other.map_err(io::Error::from)?,
            }
        }
        self.known.remove(place.path);
        Ok(())
    }

    fn put_directory(&mut self, place: &Place<'_>, mode: u32) -> Result<(), Conflict> {
        // Both sides made it. One that is known by another name, as where case is folded, is not adopted.
        if let (None, Some(now)) = (self.known.get(place.path), Stamp::at(&place.directory, place.name)?)
            && now.kind.is_dir()
            && !self.known.values().any(|known| known.kind.is_dir() && known.inode == now.inode)
        {
            return self.remember(place);
        }
        match self.unchanged(place)? {
            Some(stamp) if stamp.kind.is_dir() => {}
            Some(_) => return Err(Conflict::Newer),
            None => {
                rustix::fs::mkdirat(&place.directory, place.name, Mode::RWXU).map_err(io::Error::from)?;
                self.give_away(place, place.name, None)?;
            }
        }
        set_directory_mode(&under(self.root, place.path), mode | 0o700)?;
        self.remember(place)
    }

    fn put_link(&mut self, place: &Place<'_>, target: &OsStr) -> Result<(), Conflict> {
        if place.path.parent().is_none() {
            return Err(Conflict::ReadOnly);
        }
        let draft = Draft::beside(place);
        rustix::fs::symlinkat(target, &place.directory, &draft.name).map_err(io::Error::from)?;
        self.publish(place, &draft)
    }

    /// Writes the file under another name first, so that a copy that breaks off leaves the old one whole.
    fn put_file(
        &mut self,
        path: &Path,
        place: Result<Place<'_>, Conflict>,
        (mode, (tv_sec, tv_nsec)): (u32, (i64, i64)),
        mut contents: io::Take<impl Read>,
    ) -> io::Result<Result<(), Conflict>> {
        let place = match place {
            Ok(place) => place,
            Err(conflict) => return self.save(path, &mut contents).map(|()| Err(conflict)),
        };
        let draft = Draft::beside(&place);
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = match rustix::fs::openat(&place.directory, &draft.name, flags, Mode::RUSR | Mode::WUSR) {
            Ok(file) => File::from(file),
            Err(errno) => return self.save(path, &mut contents).map(|()| Err(Conflict::Io(errno.into()))),
        };
        let size = copy_whole(&mut contents, &mut file)?;
        // A file system that keeps neither modes nor times still takes the bytes.
        let _ = rustix::fs::fchmod(&file, Mode::from_raw_mode(mode & 0o777));
        let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let _ =
            rustix::fs::futimens(&file, &Timestamps { last_access, last_modification: Timespec { tv_sec, tv_nsec } });
        let outcome = self.publish(&place, &draft);
        if outcome.is_err() {
            io::Seek::rewind(&mut file)?;
            self.save(path, &mut file.take(size))?;
        }
        Ok(outcome)
    }

    fn publish(&mut self, place: &Place<'_>, draft: &Draft<'_>) -> Result<(), Conflict> {
        self.give_away(place, draft.name.as_ref(), Some(place.name))?;
        self.unchanged(place)?;
        rustix::fs::renameat(&place.directory, &draft.name, &place.directory, place.name).map_err(io::Error::from)?;
        self.remember(place)
    }

    fn give_away(&self, place: &Place<'_>, name: &OsStr, replaces: Option<&OsStr>) -> io::Result<()> {
        let (uid, gid) = match self.owner {
            Some(owner) => owner,
            None if !rustix::process::geteuid().is_root() => return Ok(()),
            None => {
                let old =
                    replaces.and_then(|old| rustix::fs::statat(&place.directory, old, AtFlags::SYMLINK_NOFOLLOW).ok());
                let model = old.map_or_else(|| rustix::fs::fstat(&place.directory), Ok)?;
                (Uid::from_raw(model.st_uid), Gid::from_raw(model.st_gid))
            }
        };
        Ok(rustix::fs::chownat(&place.directory, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn remember(&mut self, place: &Place<'_>) -> Result<(), Conflict> {
        self.known.extend(Stamp::at(&place.directory, place.name)?.map(|stamp| (place.path.to_owned(), stamp)));
        Ok(())
    }

    /// Keeps a file that could not be put in its place. No link is ever made there, so none can be followed.
    fn save(&self, path: &Path, contents: &mut io::Take<impl Read>) -> io::Result<()> {
        let whole = under(self.root, path);
        let saved = self.conflicts.saved_in.join(whole.strip_prefix("/").unwrap_or(&whole));
        saved.parent().map_or(Ok(()), |parent| DirBuilder::new().recursive(true).mode(0o700).create(parent))?;
        copy_whole(contents, &mut File::create(&saved)?).map(drop).inspect_err(|_| drop(fs::remove_file(&saved)))
    }

    fn report(&mut self, path: &Path, outcome: Result<(), Conflict>) {
        let Err(conflict) = outcome else { return };
        self.conflicts.count += 1;
        if self.limits.check(LISTED_CONFLICTS, self.conflicts.listed.len() + 1).is_ok() {
            self.conflicts.listed.push((under(self.root, path), conflict));
        }
    }
}

impl Conflicts {
    pub(in crate::vm) fn new(saved_in: PathBuf) -> Conflicts {
        Conflicts { listed: Vec::new(), count: 0, saved_in }
    }
}

/// A line for each, or nothing. Names are the guest's, so they are quoted.
impl fmt::Display for Conflicts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (path, conflict) in &self.listed {
            writeln!(f, "weir: left {path:?} as it is: {conflict}")?;
        }
        if let more @ 1.. = self.count - self.listed.len() as u64 {
            writeln!(f, "      and {more} more")?;
        }
        if self.saved_in.exists() {
            writeln!(f, "      the sandbox's versions are under {}", self.saved_in.display())?;
        }
        Ok(())
    }
}

/// A temporary name, which is gone when this is dropped.
struct Draft<'a> {
    directory: &'a OwnedFd,
    name: String,
}

impl<'a> Draft<'a> {
    fn beside(place: &'a Place<'_>) -> Draft<'a> {
        Draft { directory: &place.directory, name: format!(".weir-{}-{:016x}", process::id(), fastrand::u64(..)) }
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(self.directory, &self.name, AtFlags::empty());
    }
}

/// `path`, if it is empty or only names with one slash between them.
fn plain(path: &OsStr) -> Option<&Path> {
    let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
    let fits = path.len() < libc::PATH_MAX as usize;
    (path.is_empty() || (fits && path.as_bytes().split(|byte| *byte == b'/').all(is_name))).then(|| Path::new(path))
}

fn copy_whole(contents: &mut io::Take<impl Read>, to: &mut File) -> io::Result<u64> {
    let size = io::copy(contents, to)?;
    if contents.limit() > 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(size) }
}

/// The set-group-id and sticky bits stay as they are: they are neither the sender's to give nor to take.
fn set_directory_mode(path: &Path, mode: u32) -> io::Result<()> {
    let directory = open(path, OFlags::DIRECTORY)?;
    let kept = rustix::fs::fstat(&directory)?.st_mode & 0o7000;
    Ok(rustix::fs::fchmod(directory, Mode::from_raw_mode(kept | mode & 0o777))?)
}
