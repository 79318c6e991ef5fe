//! The first phase of copying a guest's changes back to the host. It reads the changes into
//! temporary staging directories, and rejects those to read-only paths.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::attempt::Phase;
use super::manifest::WritableTree;
use super::report::Conflict;
use super::transaction::{RejectedChange, Transaction};
use super::version::GuestVersion;
use crate::tree::{Change, PERMISSION_BITS, TreeEntry, TreeReader, join_relative, with_path};

impl Transaction<'_> {
    /// Reads the changes to every tree into `changes`, or into `rejected` if the sandbox's rules
    /// forbid them.
    pub(super) fn stage(&mut self) -> io::Result<()> {
        for tree in self.manifest.trees.clone() {
            let stream = self.attempt.source.changes(&tree.guest_path)?;
            for (path, version) in self.read_versions(&tree, stream)? {
                if !self.is_permitted(&tree, &path, &version) {
                    self.rejected.push(RejectedChange {
                        path,
                        version,
                        conflict: Conflict::ReadOnly,
                    });
                } else if let Entry::Vacant(entry) = self.changes.entry(path.clone()) {
                    entry.insert(version);
                } else {
                    // The guest had two copies of the path, as it does when the home directory is
                    // inside the project.
                    self.rejected.push(RejectedChange {
                        path,
                        version,
                        conflict: Conflict::ChangedTwice,
                    });
                }
            }
        }
        Ok(())
    }

    /// Returns whether a native sandbox's mounts would have allowed the change.
    fn is_permitted(&self, tree: &WritableTree, path: &Path, version: &GuestVersion) -> bool {
        if !tree.is_writable(path) {
            return false;
        }
        // A link above a read-only path would let the guest decide what is at that path.
        if matches!(version, GuestVersion::Link { .. }) && tree.contains_read_only(path) {
            return false;
        }
        if path != tree.root {
            return true;
        }
        // In a native sandbox the root of a tree is a mount point, which cannot be removed or
        // change its type.
        match version {
            GuestVersion::Directory { .. } => self.manifest.has_directory(path),
            GuestVersion::File { .. } => self.manifest.has_non_directory(path),
            GuestVersion::Absent | GuestVersion::Link { .. } => false,
        }
    }

    /// Reads a stream of entries to its end, and stages each file. Returns the guest's versions by
    /// their paths on the host.
    pub(super) fn read_versions(
        &mut self,
        tree: &WritableTree,
        stream: Box<dyn Read>,
    ) -> io::Result<BTreeMap<PathBuf, GuestVersion>> {
        let stream = InterruptibleReader {
            stream,
            checkpoint: self.attempt.checkpoint,
        };
        let mut reader = TreeReader::new(stream, self.manifest.entries.len(), self.attempt.limits);
        let mut versions = BTreeMap::new();
        while let Some(TreeEntry { path, change }) = reader.next_entry()? {
            let path = join_relative(&tree.root, path.as_ref());
            let version = match change {
                Change::Removed => GuestVersion::Absent,
                Change::Directory { mode } => GuestVersion::Directory {
                    mode: mode & PERMISSION_BITS,
                },
                Change::Link { target } => GuestVersion::Link { target },
                Change::File { mode, .. } => {
                    (self.attempt.checkpoint)(Phase::Stage)?;
                    let (staged, file) = self.staging.create_file(&tree.root)?;
                    reader.read_file(&change, &file).map_err(with_path(&path))?;
                    GuestVersion::File {
                        staged,
                        mode: mode & PERMISSION_BITS,
                    }
                }
            };
            versions.insert(path, version);
        }
        Ok(versions)
    }
}

/// A reader that calls `checkpoint`, which fails if the user has interrupted the copy, before each
/// read. So even the copy of one large file can be interrupted.
struct InterruptibleReader<'a> {
    stream: Box<dyn Read>,
    checkpoint: &'a dyn Fn(Phase) -> io::Result<()>,
}

impl Read for InterruptibleReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (self.checkpoint)(Phase::Stage)?;
        self.stream.read(buffer)
    }
}
