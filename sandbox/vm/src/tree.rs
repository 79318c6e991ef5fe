//! Listing a tree of files, so that it can be copied to a guest and its changes found later.
//!
//! Every path is opened with no link followed in any part of it. The sender may be hostile, and so may whatever
//! else writes to the tree meanwhile.

mod baseline;
pub(super) mod sparse;
mod stream;
mod unpack;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::backend::DISK;
use weir_limits::vm::TREE_ENTRIES;

pub(super) use self::baseline::Baseline;
pub(super) use self::stream::{Change, TreeEntry, TreeReader, send, send_text};
pub(super) use self::unpack::unpack;

/// How a tree stood, by path within it. Its top has the empty path, and parents sort before their contents.
pub(super) type TreeListing = BTreeMap<PathBuf, EntryMetadata>;

/// The metadata that changes whenever a file may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct EntryMetadata {
    pub(super) kind: FileKind,
    pub(super) mode: u32,
    pub(super) inode: u64,
    size: u64,
    modified: (i64, i64),
    /// Left out for a file with several names, as replacing one of them changes it.
    changed: Option<(i64, i64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum FileKind {
    File,
    Directory,
    Link,
    /// A socket, a pipe or a device, which is never copied.
    Special,
}

impl EntryMetadata {
    pub(super) fn from_stat(found: &Stat) -> EntryMetadata {
        let kind = match FileType::from_raw_mode(found.st_mode) {
            FileType::RegularFile => FileKind::File,
            FileType::Directory => FileKind::Directory,
            FileType::Symlink => FileKind::Link,
            _ => FileKind::Special,
        };
        let mode = found.st_mode & 0o777;
        let bare = EntryMetadata { kind, mode, inode: found.st_ino, size: 0, modified: (0, 0), changed: None };
        // A directory's times follow its contents, which have stamps of their own.
        if kind == FileKind::Directory {
            return bare;
        }
        EntryMetadata {
            size: found.st_size.cast_unsigned(),
            modified: (found.st_mtime, found.st_mtime_nsec.cast_signed()),
            changed: (found.st_nlink == 1).then_some((found.st_ctime, found.st_ctime_nsec.cast_signed())),
            ..bare
        }
    }

    pub(super) fn read_at(directory: impl AsFd, name: &OsStr) -> io::Result<Option<EntryMetadata>> {
        Ok(stat(directory, name)?.as_ref().map(EntryMetadata::from_stat))
    }

    pub(super) fn is_directory(self) -> bool {
        self.kind == FileKind::Directory
    }

    /// Whether `now` shows the same directory, or the same file with no change to it.
    pub(super) fn matches(self, now: EntryMetadata) -> bool {
        if self.is_directory() {
            return now.is_directory() && self.inode == now.inode;
        }
        self == EntryMetadata { changed: self.changed.and(now.changed), ..now }
    }
}

/// Lists the files, links and directories at and under `root` that are `wanted`. Holes do not count as bytes.
pub(super) fn scan(root: &Path, wanted: impl Fn(&Path) -> bool, limits: &Limits) -> io::Result<TreeListing> {
    let (mut survey, mut bytes) = (TreeListing::new(), 0u64);
    let mut note = |path: PathBuf, found: Option<Stat>, pending: &mut Vec<PathBuf>| {
        let Some(found) = found else { return Ok(()) };
        let stamp = EntryMetadata::from_stat(&found);
        match stamp.kind {
            FileKind::Special => return Ok(()),
            FileKind::Directory => pending.push(path.clone()),
            FileKind::File | FileKind::Link => {}
        }
        survey.insert(path, stamp);
        bytes = bytes.saturating_add(stamp.size.min(found.st_blocks.cast_unsigned().saturating_mul(512)));
        limits.check(TREE_ENTRIES, survey.len())?;
        limits.check_within(DISK, bytes, limits.get(DISK))
    };
    let mut pending = Vec::new();
    note(PathBuf::new(), stat(CWD, root.as_os_str())?, &mut pending).map_err(io::Error::other)?;
    while let Some(path) = pending.pop() {
        let Some(directory) = if_readable(open_no_symlinks(&join_relative(root, &path), OFlags::DIRECTORY))? else {
            continue;
        };
        for entry in Dir::read_from(&directory)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." && wanted(&root.join(&path).join(name)) {
                let found = if_readable(stat(&directory, name))?.flatten();
                note(path.join(name), found, &mut pending).map_err(io::Error::other)?;
            }
        }
    }
    Ok(survey)
}

/// `join` would put a slash after a file's name.
pub(super) fn join_relative(root: &Path, path: &Path) -> PathBuf {
    root.components().chain(path.components()).collect()
}

pub(super) fn open_no_symlinks(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// Opens a regular file for reading, and does not wait if a pipe has taken its place.
pub(super) fn open_file(path: &Path) -> io::Result<File> {
    let file = File::from(open_no_symlinks(path, OFlags::NONBLOCK | OFlags::NOCTTY)?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

fn stat(directory: impl AsFd, name: &OsStr) -> io::Result<Option<Stat>> {
    match rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// What has gone since it was listed, or is not the user's to read, is left out.
fn if_readable<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    match opened {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => Ok(None),
        other => other.map(Some),
    }
}

/// Stores a map as a list of pairs, since a path need not be the UTF-8 that JSON wants of a key.
pub(super) mod by_path {
    use std::collections::BTreeMap;
    use std::ffi::OsString;
    use std::path::PathBuf;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(crate) fn serialize<V: Serialize, S: Serializer>(map: &BTreeMap<PathBuf, V>, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(map.iter().map(|(path, value)| (path.as_os_str(), value)))
    }

    pub(crate) fn deserialize<'de, V: Deserialize<'de>, D: Deserializer<'de>>(
        from: D,
    ) -> Result<BTreeMap<PathBuf, V>, D::Error> {
        let pairs = Vec::<(OsString, V)>::deserialize(from)?;
        Ok(pairs.into_iter().map(|(path, value)| (path.into(), value)).collect())
    }
}
