//! The form in which a tree, or its changes, crosses the channel: a list of entries, each file's with its data.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{OFlags, Timespec, Timestamps, UTIME_NOW};
use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::backend::DISK;
use weir_limits::vm::TREE_ENTRIES;

use super::{EntryMetadata, FileKind, TreeListing, if_readable, join_relative, open_file, open_no_symlinks, sparse};
use crate::message;

const BUFFER: usize = 64 * 1024;
/// The least that a run of data between two holes takes on a disk.
const DISK_BLOCK: u64 = 4096;

/// One step of a copy. `None` ends it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TreeEntry {
    pub(crate) path: OsString,
    pub(crate) change: Change,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    Removed,
    Directory {
        mode: u32,
    },
    /// Its bytes follow. If it is sparse, each run of them follows an [`Extent`], and `None` follows the last.
    File {
        mode: u32,
        size: u64,
        modified: (i64, i64),
        #[serde(default)]
        sparse: bool,
    },
    Link {
        target: OsString,
    },
}

#[derive(Serialize, Deserialize)]
struct Extent {
    offset: u64,
    length: u64,
}

/// Sends what turns the tree as it was `before` into the tree as it is `now`.
pub(crate) fn send(root: &Path, before: &TreeListing, now: &TreeListing, to: impl Write) -> io::Result<()> {
    let mut to = BufWriter::with_capacity(BUFFER, to);
    for path in before.keys().filter(|path| !now.contains_key(*path)) {
        announce(&mut to, path, Change::Removed)?;
    }
    for (path, new) in now {
        // The guest's overlay gives a directory another inode number from time to time.
        let is_same =
            |old: &EntryMetadata| old == new || (old.is_directory() && new.is_directory() && old.mode == new.mode);
        if before.get(path).is_some_and(is_same) {
            continue;
        }
        let whole = join_relative(root, path);
        if new.kind == FileKind::Directory {
            announce(&mut to, path, Change::Directory { mode: new.mode })?;
        } else if new.kind == FileKind::Link {
            let Some(link) = if_readable(open_no_symlinks(&whole, OFlags::PATH | OFlags::NOFOLLOW))? else { continue };
            let target = OsString::from_vec(rustix::fs::readlinkat(link, "", Vec::new())?.into_bytes());
            announce(&mut to, path, Change::Link { target })?;
        } else if let Some(file) = if_readable(open_file(&whole))? {
            send_file(path, &file, &mut to)?;
        }
    }
    message::send(&mut to, &None::<TreeEntry>)?;
    to.flush()
}

/// Sends a tree that is one file with this content.
pub(crate) fn send_text(text: &[u8], to: &mut impl Write) -> io::Result<()> {
    let change = Change::File { mode: 0o644, size: text.len() as u64, modified: (0, UTIME_NOW), sparse: false };
    announce(to, Path::new(""), change)?;
    to.write_all(text)?;
    message::send(to, &None::<TreeEntry>)
}

fn announce(to: &mut impl Write, path: &Path, change: Change) -> io::Result<()> {
    message::send(to, &Some(TreeEntry { path: path.into(), change }))
}

fn send_file(path: &Path, file: &File, to: &mut impl Write) -> io::Result<()> {
    let found = file.metadata()?;
    let (mode, size, modified) = (found.mode() & 0o777, found.len(), (found.mtime(), found.mtime_nsec()));
    let sparse = found.blocks().saturating_mul(512) < size;
    announce(to, path, Change::File { mode, size, modified, sparse })?;
    if !sparse {
        return sparse::copy_range(file, 0..size, to);
    }
    sparse::for_each_extent(file, size, |range| {
        message::send(to, &Some(Extent { offset: range.start, length: range.end - range.start }))?;
        sparse::copy_range(file, range, to)
    })?;
    message::send(to, &None::<Extent>)
}

/// Reads entries, and holds their sender to the limits on a tree.
pub(crate) struct TreeReader<'a, R> {
    from: BufReader<R>,
    limits: &'a Limits,
    /// How many more removals go uncounted, so that a tree that is replaced whole still fits.
    removable: usize,
    entries: usize,
    bytes: u64,
}

impl<'a, R: Read> TreeReader<'a, R> {
    /// `existing` is the number of entries that the tree had before.
    pub(crate) fn new(from: R, existing: usize, limits: &'a Limits) -> Self {
        TreeReader { from: BufReader::with_capacity(BUFFER, from), limits, removable: existing, entries: 0, bytes: 0 }
    }

    /// The next entry, whose path stays within the tree. A file's must be followed by [`TreeReader::read_file`].
    pub(crate) fn next_entry(&mut self) -> io::Result<Option<TreeEntry>> {
        let Some(entry) = message::receive::<Option<TreeEntry>>(&mut self.from, self.limits)? else { return Ok(None) };
        if !is_plain(&entry.path) {
            return Err(message::malformed());
        }
        match &entry.change {
            Change::Removed if self.removable > 0 => self.removable -= 1,
            Change::Link { target } if target.is_empty() || !fits_a_path(target) => return Err(message::malformed()),
            _ => self.entries += 1,
        }
        self.limits.check(TREE_ENTRIES, self.entries).map_err(io::Error::other)?;
        Ok(Some(entry))
    }

    /// Fills an empty file with the data and the time of `change`.
    pub(crate) fn read_file(&mut self, change: &Change, mut file: &File) -> io::Result<()> {
        let &Change::File { size, modified: (tv_sec, tv_nsec), sparse, .. } = change else {
            return Err(message::malformed());
        };
        if sparse {
            let mut end = 0;
            while let Some(Extent { offset, length }) = message::receive(&mut self.from, self.limits)? {
                if offset < end || length == 0 || offset.checked_add(length).is_none_or(|end| end > size) {
                    return Err(message::malformed());
                }
                end = offset + length;
                self.charge(length.max(DISK_BLOCK))?;
                file.seek(SeekFrom::Start(offset))?;
                self.copy(length, file)?;
            }
            file.set_len(size)?;
        } else {
            self.charge(size)?;
            self.copy(size, file)?;
        }
        let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        // A file system that keeps no times still takes the bytes.
        let _ =
            rustix::fs::futimens(file, &Timestamps { last_access, last_modification: Timespec { tv_sec, tv_nsec } });
        Ok(())
    }

    fn charge(&mut self, bytes: u64) -> io::Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        self.limits.check_within(DISK, self.bytes, self.limits.get(DISK)).map_err(io::Error::other)
    }

    fn copy(&mut self, length: u64, mut to: &File) -> io::Result<()> {
        if io::copy(&mut (&mut self.from).take(length), &mut to)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }
}

/// Whether `path` is empty, or only names with one slash between them.
fn is_plain(path: &OsStr) -> bool {
    let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..");
    path.is_empty() || (fits_a_path(path) && path.as_bytes().split(|byte| *byte == b'/').all(is_name))
}

fn fits_a_path(path: &OsStr) -> bool {
    path.len() < libc::PATH_MAX as usize && !path.as_bytes().contains(&0)
}
