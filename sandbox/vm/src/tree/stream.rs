//! The format in which a directory tree, or the changes to it, is sent between the host and a
//! guest.
//!
//! A stream is a sequence of `Some(TreeEntry)` messages that ends with `None`. The entry for a file
//! is followed by the file's data.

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

use super::listing::TreeListing;
use super::metadata::{EntryMetadata, FileKind, PERMISSION_BITS, STAT_BLOCK_BYTES, Timestamp};
use super::paths::{join_relative, open_no_symlinks, open_regular_file, skip_if_unreadable};
use super::sparse;
use crate::message;

const BUFFER_BYTES: usize = 64 * 1024;
/// The least disk space that an extent takes up, however short it is.
const DISK_BLOCK_BYTES: u64 = 4096;

/// A change to one path, which is relative to the tree's root.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TreeEntry {
    pub(crate) path: OsString,
    pub(crate) change: Change,
}

/// What the sender now has at an entry's path.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    Removed,
    Directory {
        mode: u32,
    },
    /// A regular file, whose bytes follow. For a sparse file, each run of bytes follows a
    /// `Some(Extent)` message, and `None` ends them.
    File {
        mode: u32,
        size: u64,
        modified: Timestamp,
        #[serde(default)]
        sparse: bool,
    },
    Link {
        target: OsString,
    },
}

/// The position of a run of data in a sparse file.
#[derive(Serialize, Deserialize)]
struct Extent {
    offset: u64,
    length: u64,
}

/// Sends every entry of `listing`, reading the content from the tree at `root`.
pub(crate) fn send_whole(root: &Path, listing: &TreeListing, writer: impl Write) -> io::Result<()> {
    send_changes(root, &TreeListing::new(), listing, writer)
}

/// Sends the changes that turn the `original` tree into the `current` one, reading the content from
/// the tree at `root`.
pub(crate) fn send_changes(
    root: &Path,
    original: &TreeListing,
    current: &TreeListing,
    writer: impl Write,
) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity(BUFFER_BYTES, writer);
    for path in original.keys().filter(|path| !current.contains_key(*path)) {
        send_entry(&mut writer, path, Change::Removed)?;
    }

    for (path, metadata) in current {
        if original
            .get(path)
            .is_some_and(|original| is_unchanged_in_guest(original, metadata))
        {
            continue;
        }
        let full_path = join_relative(root, path);
        match metadata.kind {
            FileKind::Directory => send_entry(
                &mut writer,
                path,
                Change::Directory {
                    mode: metadata.mode,
                },
            )?,
            FileKind::Link => {
                if let Some(link) = skip_if_unreadable(open_no_symlinks(
                    &full_path,
                    OFlags::PATH | OFlags::NOFOLLOW,
                ))? {
                    let target = OsString::from_vec(
                        rustix::fs::readlinkat(link, "", Vec::new())?.into_bytes(),
                    );
                    send_entry(&mut writer, path, Change::Link { target })?;
                }
            }
            FileKind::File | FileKind::Special => {
                if let Some(file) = skip_if_unreadable(open_regular_file(&full_path))? {
                    send_file(&mut writer, path, &file)?;
                }
            }
        }
    }
    message::send(&mut writer, &None::<TreeEntry>)?;
    writer.flush()
}

/// Sends a tree that consists of one file with this content.
pub(crate) fn send_single_file(content: &[u8], writer: &mut impl Write) -> io::Result<()> {
    let change = Change::File {
        mode: 0o644,
        size: content.len() as u64,
        modified: (0, UTIME_NOW),
        sparse: false,
    };
    send_entry(writer, Path::new(""), change)?;
    writer.write_all(content)?;
    message::send(writer, &None::<TreeEntry>)
}

/// Compares metadata, ignoring a directory's inode number, which the guest's overlay changes from
/// time to time.
fn is_unchanged_in_guest(original: &EntryMetadata, current: &EntryMetadata) -> bool {
    original == current
        || (original.is_directory() && current.is_directory() && original.mode == current.mode)
}

fn send_entry(writer: &mut impl Write, path: &Path, change: Change) -> io::Result<()> {
    message::send(
        writer,
        &Some(TreeEntry {
            path: path.into(),
            change,
        }),
    )
}

fn send_file(writer: &mut impl Write, path: &Path, file: &File) -> io::Result<()> {
    let metadata = file.metadata()?;
    let size = metadata.len();
    let is_sparse = metadata.blocks().saturating_mul(STAT_BLOCK_BYTES) < size;
    let modified = (metadata.mtime(), metadata.mtime_nsec());
    send_entry(
        writer,
        path,
        Change::File {
            mode: metadata.mode() & PERMISSION_BITS,
            size,
            modified,
            sparse: is_sparse,
        },
    )?;

    if !is_sparse {
        return sparse::copy_range(file, 0..size, writer);
    }
    sparse::for_each_extent(file, size, |range| {
        message::send(
            writer,
            &Some(Extent {
                offset: range.start,
                length: range.end - range.start,
            }),
        )?;
        sparse::copy_range(file, range, writer)
    })?;
    message::send(writer, &None::<Extent>)
}

/// Reads a stream from an untrusted sender. It validates each path, and enforces `vm.tree_entries`
/// and `resources.disk`.
pub(crate) struct TreeReader<'a, R> {
    reader: BufReader<R>,
    limits: &'a Limits,
    /// The number of further removals that do not count as entries, so that a tree that is entirely
    /// replaced still fits.
    free_removals: usize,
    entries: usize,
    bytes: u64,
}

impl<'a, R: Read> TreeReader<'a, R> {
    /// Creates a reader for the changes to a tree that had `original_entries` entries.
    pub(crate) fn new(reader: R, original_entries: usize, limits: &'a Limits) -> Self {
        let reader = BufReader::with_capacity(BUFFER_BYTES, reader);
        TreeReader {
            reader,
            limits,
            free_removals: original_entries,
            entries: 0,
            bytes: 0,
        }
    }

    /// Reads the next entry, whose path is guaranteed to stay within the tree. After a file's
    /// entry, call [`TreeReader::read_file`].
    pub(crate) fn next_entry(&mut self) -> io::Result<Option<TreeEntry>> {
        let Some(entry) = message::receive::<Option<TreeEntry>>(&mut self.reader, self.limits)?
        else {
            return Ok(None);
        };
        if !is_normal_relative_path(&entry.path) {
            return Err(message::malformed());
        }
        match &entry.change {
            Change::Removed if self.free_removals > 0 => self.free_removals -= 1,
            Change::Link { target } if target.is_empty() || !is_valid_path(target) => {
                return Err(message::malformed());
            }
            _ => self.entries += 1,
        }
        self.limits
            .check(TREE_ENTRIES, self.entries)
            .map_err(io::Error::other)?;
        Ok(Some(entry))
    }

    /// Writes the data that follows `change` into the empty `file`, and sets the file's
    /// modification time.
    pub(crate) fn read_file(&mut self, change: &Change, file: &File) -> io::Result<()> {
        let &Change::File {
            size,
            modified: (tv_sec, tv_nsec),
            sparse,
            ..
        } = change
        else {
            return Err(message::malformed());
        };
        if sparse {
            self.read_extents(size, file)?;
        } else {
            self.count_bytes(size)?;
            self.copy_data(size, file)?;
        }

        let times = Timestamps {
            last_access: Timespec {
                tv_sec: 0,
                tv_nsec: UTIME_NOW,
            },
            last_modification: Timespec { tv_sec, tv_nsec },
        };
        // The copy is still good on a file system that does not store times.
        let _ = rustix::fs::futimens(file, &times);
        Ok(())
    }

    /// Reads the extents of a sparse file, which must be in order, not empty, and within `size`.
    fn read_extents(&mut self, size: u64, mut file: &File) -> io::Result<()> {
        let mut previous_end = 0;
        while let Some(Extent { offset, length }) = message::receive(&mut self.reader, self.limits)?
        {
            let end = offset.checked_add(length).ok_or_else(message::malformed)?;
            if offset < previous_end || length == 0 || end > size {
                return Err(message::malformed());
            }
            previous_end = end;
            self.count_bytes(length.max(DISK_BLOCK_BYTES))?;
            file.seek(SeekFrom::Start(offset))?;
            self.copy_data(length, file)?;
        }
        file.set_len(size)
    }

    fn count_bytes(&mut self, bytes: u64) -> io::Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        self.limits
            .check_within(DISK, self.bytes, self.limits.get(DISK))
            .map_err(io::Error::other)
    }

    fn copy_data(&mut self, length: u64, mut file: &File) -> io::Result<()> {
        if io::copy(&mut (&mut self.reader).take(length), &mut file)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }
}

/// Returns whether `path` is empty, or consists only of ordinary names with single slashes between
/// them.
fn is_normal_relative_path(path: &OsStr) -> bool {
    let is_ordinary_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..");
    path.is_empty()
        || (is_valid_path(path)
            && path
                .as_bytes()
                .split(|byte| *byte == b'/')
                .all(is_ordinary_name))
}

/// Returns whether the kernel would accept `path` as a path.
fn is_valid_path(path: &OsStr) -> bool {
    path.len() < libc::PATH_MAX as usize && !path.as_bytes().contains(&0)
}
