//! Walks a directory tree that is copied between the host and a guest, and records the metadata of
//! every entry, within the limits on a tree's size.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Dir, OFlags, Stat};
use weir_limits::Limits;
use weir_limits::backend::DISK;
use weir_limits::vm::TREE_ENTRIES;

use super::metadata::{EntryMetadata, FileKind, STAT_BLOCK_BYTES, lstat_at};
use super::paths::{join_relative, open_no_symlinks, skip_if_unreadable};

/// The entries of a tree at one moment, by path. Parents sort before their contents.
///
/// In the result of [`scan`], paths are relative, and the root has the empty path.
pub(crate) type TreeListing = BTreeMap<PathBuf, EntryMetadata>;

/// Lists the files, symbolic links and directories at and under `root`.
///
/// `include` is given the full path of each entry below the root, and can exclude it with its
/// contents. The scan fails if the tree exceeds `vm.tree_entries` or `resources.disk`.
pub(crate) fn scan(
    root: &Path,
    include: impl Fn(&Path) -> bool,
    limits: &Limits,
) -> io::Result<TreeListing> {
    let mut scanner = Scanner {
        listing: TreeListing::new(),
        unread_directories: Vec::new(),
        bytes: 0,
        limits,
    };
    if let Some(stat) = lstat_at(CWD, root.as_os_str())? {
        scanner.add(PathBuf::new(), &stat)?;
    }

    while let Some(parent) = scanner.unread_directories.pop() {
        let parent_path = join_relative(root, &parent);
        let Some(directory) =
            skip_if_unreadable(open_no_symlinks(&parent_path, OFlags::DIRECTORY))?
        else {
            continue;
        };
        for entry in Dir::read_from(&directory)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." || !include(&parent_path.join(name)) {
                continue;
            }
            // An entry that is unreadable, or has vanished since it was listed, is left out.
            if let Some(stat) = skip_if_unreadable(lstat_at(&directory, name))?.flatten() {
                scanner.add(parent.join(name), &stat)?;
            }
        }
    }
    Ok(scanner.listing)
}

/// The state of a scan in progress.
struct Scanner<'a> {
    listing: TreeListing,
    unread_directories: Vec<PathBuf>,
    /// The total size of the files so far, not counting holes.
    bytes: u64,
    limits: &'a Limits,
}

impl Scanner<'_> {
    fn add(&mut self, path: PathBuf, stat: &Stat) -> io::Result<()> {
        let metadata = EntryMetadata::from_stat(stat);
        match metadata.kind {
            FileKind::Special => return Ok(()),
            FileKind::Directory => self.unread_directories.push(path.clone()),
            FileKind::File | FileKind::Link => {}
        }
        self.listing.insert(path, metadata);

        let allocated_bytes = stat
            .st_blocks
            .cast_unsigned()
            .saturating_mul(STAT_BLOCK_BYTES);
        self.bytes = self
            .bytes
            .saturating_add(metadata.size.min(allocated_bytes));
        self.limits
            .check(TREE_ENTRIES, self.listing.len())
            .map_err(io::Error::other)?;
        self.limits
            .check_within(DISK, self.bytes, self.limits.get(DISK))
            .map_err(io::Error::other)
    }
}
