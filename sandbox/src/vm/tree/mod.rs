//! Copying a tree of files over the channel: whole on the way in, and its changes on the way back.
//!
//! Every path is opened with no link followed in any part of it. The sender may be hostile, and so may whatever
//! else writes to the tree meanwhile.

mod apply;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::backend::DISK;
use weir_limits::vm::TREE_ENTRIES;

pub(super) use self::apply::Receiver;
pub use self::apply::{Conflict, Conflicts};
use super::message;

/// How a tree stood, by path within it. Its top has the empty path, and parents sort before their contents.
pub(super) type Survey = BTreeMap<PathBuf, Stamp>;

/// Changes whenever a file may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    kind: FileType,
    mode: u32,
    inode: u64,
    size: u64,
    modified: (i64, i64),
    /// Left out for a file with several names, as replacing one of them changes it.
    changed: Option<(i64, i64)>,
}

/// One step of a copy. `None` ends it.
#[derive(Debug, Serialize, Deserialize)]
struct Entry {
    path: OsString,
    change: Change,
}

#[derive(Debug, Serialize, Deserialize)]
enum Change {
    Removed,
    Directory {
        mode: u32,
    },
    /// Its bytes follow.
    File {
        mode: u32,
        size: u64,
        modified: (i64, i64),
    },
    Link {
        target: OsString,
    },
}

impl Stamp {
    fn of(found: &Stat) -> Stamp {
        let (kind, mode) = (FileType::from_raw_mode(found.st_mode), found.st_mode & 0o777);
        let bare = Stamp { kind, mode, inode: found.st_ino, size: 0, modified: (0, 0), changed: None };
        // A directory's times follow its contents, which have stamps of their own.
        if kind.is_dir() {
            return bare;
        }
        Stamp {
            size: found.st_size.cast_unsigned(),
            modified: (found.st_mtime, found.st_mtime_nsec.cast_signed()),
            changed: (found.st_nlink == 1).then_some((found.st_ctime, found.st_ctime_nsec.cast_signed())),
            ..bare
        }
    }

    fn at(directory: impl AsFd, name: &OsStr) -> io::Result<Option<Stamp>> {
        match rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => Ok(Some(Stamp::of(&found?))),
        }
    }

    fn still_holds(self, now: Stamp) -> bool {
        self == Stamp { changed: self.changed.and(now.changed), ..now }
    }
}

/// Lists the files, links and directories at and under `root` that are `wanted`.
pub(super) fn survey(root: &Path, wanted: impl Fn(&Path) -> bool, limits: &Limits) -> io::Result<Survey> {
    let (mut survey, mut bytes) = (Survey::new(), 0u64);
    let mut note = |path: PathBuf, stamp: Option<Stamp>, pending: &mut Vec<PathBuf>| {
        let Some(stamp) = stamp.filter(|Stamp { kind, .. }| kind.is_dir() || kind.is_file() || kind.is_symlink())
        else {
            return Ok(());
        };
        pending.extend(stamp.kind.is_dir().then(|| path.clone()));
        survey.insert(path, stamp);
        bytes = bytes.saturating_add(stamp.size);
        limits.check(TREE_ENTRIES, survey.len())?;
        limits.check_within(DISK, bytes, limits.get(DISK))
    };
    let mut pending = Vec::new();
    note(PathBuf::new(), Stamp::at(CWD, root.as_os_str())?, &mut pending).map_err(io::Error::other)?;
    while let Some(path) = pending.pop() {
        let Some(directory) = if_readable(open(&under(root, &path), OFlags::DIRECTORY))? else { continue };
        for entry in Dir::read_from(&directory)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." && wanted(&root.join(&path).join(name)) {
                let stamp = if_readable(Stamp::at(&directory, name))?.flatten();
                note(path.join(name), stamp, &mut pending).map_err(io::Error::other)?;
            }
        }
    }
    Ok(survey)
}

/// Sends what turns the tree as it was `before` into the tree as it is `now`.
pub(super) fn send(root: &Path, before: &Survey, now: &Survey, to: impl Write) -> io::Result<()> {
    let mut to = BufWriter::with_capacity(64 * 1024, to);
    let announce =
        |to: &mut BufWriter<_>, path: &Path, change| message::send(to, &Some(Entry { path: path.into(), change }));
    for (path, old) in before.iter().rev() {
        if now.get(path).is_none_or(|new| new.kind.is_dir() != old.kind.is_dir()) {
            announce(&mut to, path, Change::Removed)?;
        }
    }
    for (path, new) in now.iter().filter(|(path, new)| before.get(*path) != Some(new)) {
        let whole = under(root, path);
        if new.kind.is_dir() {
            announce(&mut to, path, Change::Directory { mode: new.mode })?;
        } else if new.kind.is_symlink() {
            let Some(link) = if_readable(open(&whole, OFlags::PATH | OFlags::NOFOLLOW))? else { continue };
            let target = OsString::from_vec(rustix::fs::readlinkat(link, "", Vec::new())?.into_bytes());
            announce(&mut to, path, Change::Link { target })?;
        } else if let Some(file) = if_readable(open(&whole, OFlags::NONBLOCK))? {
            let Stamp { mode, size, modified, .. } = Stamp::of(&rustix::fs::fstat(&file)?);
            announce(&mut to, path, Change::File { mode, size, modified })?;
            if io::copy(&mut File::from(file).take(size), &mut to)? < size {
                return Err(io::Error::other(format!("{whole:?} shrank while it was copied")));
            }
        }
    }
    message::send(&mut to, &None::<Entry>)?;
    to.flush()
}

/// `join` would put a slash after a file's name.
pub(super) fn under(root: &Path, path: &Path) -> PathBuf {
    root.components().chain(path.components()).collect()
}

fn open(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// What has gone since it was listed, or is not the user's to read, is left out.
fn if_readable<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    match opened {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => Ok(None),
        other => other.map(Some),
    }
}
