//! Reading a guest's changes into a staging directory, from which a rename can put each in its place.

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Mode, OFlags};

use super::{Conflict, GuestVersion, Phase, RejectedChange, Transaction, WritableTree, with_path};
use crate::tree::{self, Change, TreeEntry, TreeReader, join_relative};

const STAGING_PREFIX: &str = ".weir-staging-";
/// Past this many files, one `syncfs` is quicker than an `fsync` of each.
const MAX_INDIVIDUAL_FSYNCS: usize = 128;

/// The staging directories of one attempt. Each is made when it is first needed.
///
/// Files there have only numbers for names, so nothing on the host takes one for a hook or a setting.
pub(super) struct Staging {
    name: String,
    scratch: PathBuf,
    /// By the root of the tree that each serves.
    directories: BTreeMap<PathBuf, Rc<StagingDirectory>>,
    count: u64,
    unsynced: Vec<PathBuf>,
}

struct StagingDirectory {
    path: PathBuf,
    handle: OwnedFd,
}

/// A name in a staging directory.
#[derive(Clone)]
pub(super) struct StagedFile {
    directory: Rc<StagingDirectory>,
    pub(super) name: String,
}

/// Whether `name` is that of some run's staging directory.
pub(crate) fn is_staging(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(STAGING_PREFIX.as_bytes())
}

/// Removes whatever an attempt of the run `id` has staged.
pub(crate) fn remove_staging(id: &str, trees: &[WritableTree], scratch: &Path) {
    for place in trees.iter().map(|tree| tree.root.as_path()).chain([scratch]) {
        // Most trees have none, and one that stays is only clutter.
        let _ = fs::remove_dir_all(place.join(format!("{STAGING_PREFIX}{id}")));
    }
}

/// Makes files or directories durable. Those that have gone, or that the user may not open, are passed over.
pub(super) fn sync_all(paths: &[PathBuf]) -> io::Result<()> {
    let mut devices = BTreeSet::new();
    for path in paths {
        let Ok(handle) = tree::open_no_symlinks(path, OFlags::NONBLOCK) else { continue };
        let synced = if paths.len() <= MAX_INDIVIDUAL_FSYNCS {
            rustix::fs::fsync(&handle)
        } else if devices.insert(rustix::fs::fstat(&handle)?.st_dev) {
            rustix::fs::syncfs(&handle)
        } else {
            Ok(())
        };
        match synced {
            // Some file systems cannot sync a directory.
            Ok(()) | Err(rustix::io::Errno::INVAL) => {}
            Err(errno) => return Err(with_path(path)(errno.into())),
        }
    }
    Ok(())
}

impl Staging {
    pub(super) fn new(id: &str, scratch: &Path) -> Staging {
        let name = format!("{STAGING_PREFIX}{id}");
        Staging { name, scratch: scratch.into(), directories: BTreeMap::new(), count: 0, unsynced: Vec::new() }
    }

    /// A name that is free in the staging directory of the tree at `root`.
    pub(super) fn reserve(&mut self, root: &Path) -> io::Result<StagedFile> {
        let directory = match self.directories.get(root) {
            Some(directory) => Rc::clone(directory),
            None => {
                // The tree may be a single file, or its top may be read-only.
                let made = StagingDirectory::make(root, &self.name)
                    .or_else(|_| StagingDirectory::make(&self.scratch, &self.name));
                Rc::clone(
                    self.directories.entry(root.into()).or_insert(Rc::new(made.map_err(with_path(&self.scratch))?)),
                )
            }
        };
        self.count += 1;
        Ok(StagedFile { directory, name: self.count.to_string() })
    }

    /// Makes an empty file for the tree at `root`.
    pub(super) fn create(&mut self, root: &Path) -> io::Result<(StagedFile, File)> {
        let staged = self.reserve(root)?;
        let file = create_in(staged.directory(), staged.name.as_ref()).map_err(with_path(&staged.directory.path))?;
        self.unsynced.push(staged.directory.path.join(&staged.name));
        Ok((staged, file))
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        sync_all(&std::mem::take(&mut self.unsynced))
    }
}

impl StagingDirectory {
    fn make(parent: &Path, name: &str) -> io::Result<StagingDirectory> {
        let (above, path) = (tree::open_no_symlinks(parent, OFlags::PATH | OFlags::DIRECTORY)?, parent.join(name));
        match rustix::fs::mkdirat(above, name, Mode::RWXU) {
            // Two trees may share the one under the state directory.
            Ok(()) | Err(rustix::io::Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        let handle = tree::open_no_symlinks(&path, OFlags::DIRECTORY)?;
        // If weir is killed, `git add -A` does not pick up what is left here.
        match create_in(&handle, ".gitignore".as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            ignore => ignore?.write_all(b"*\n")?,
        }
        Ok(StagingDirectory { path, handle })
    }
}

/// Makes a new file that only its owner can open.
pub(super) fn create_in(directory: &OwnedFd, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

impl StagedFile {
    pub(super) fn directory(&self) -> &OwnedFd {
        &self.directory.handle
    }

    pub(super) fn open(&self) -> io::Result<File> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(self.directory(), &self.name, flags, Mode::empty())?.into())
    }
}

/// A stream that passes a checkpoint before each read, so that even a large file's copy can be stopped.
struct InterruptibleReader<'a> {
    stream: Box<dyn Read>,
    checkpoint: &'a dyn Fn(Phase) -> io::Result<()>,
}

impl Read for InterruptibleReader<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (self.checkpoint)(Phase::Stage)?;
        self.stream.read(into)
    }
}

impl Transaction<'_> {
    /// Reads the changes to every tree, and refuses those that the sandbox's rules forbid.
    pub(super) fn stage(&mut self) -> io::Result<()> {
        for tree in self.manifest.trees.clone() {
            let stream = self.attempt.source.changes(&tree.inside)?;
            for (path, version) in self.read_versions(&tree, stream)? {
                // Natively the top of a tree is a mount point, which stays what it is.
                let stays_same_kind = match (&version, self.manifest.known.get(&path)) {
                    (GuestVersion::Directory { .. }, Some(known)) => known.is_directory(),
                    (GuestVersion::File { .. }, Some(known)) => !known.is_directory(),
                    _ => false,
                };
                let redirects = matches!(version, GuestVersion::Link { .. }) && tree.leads_to_read_only(&path);
                if !tree.is_writable(&path) || redirects || (path == tree.root && !stays_same_kind) {
                    self.rejected.push(RejectedChange { path, version, conflict: Conflict::ReadOnly });
                } else if let btree_map::Entry::Vacant(free) = self.changes.entry(path.clone()) {
                    free.insert(version);
                } else {
                    // The guest had two copies of it, as with a home inside the project.
                    self.rejected.push(RejectedChange { path, version, conflict: Conflict::ChangedTwice });
                }
            }
        }
        Ok(())
    }

    /// Reads a stream of entries to its end, staging each file.
    pub(super) fn read_versions(
        &mut self,
        tree: &WritableTree,
        stream: Box<dyn Read>,
    ) -> io::Result<BTreeMap<PathBuf, GuestVersion>> {
        let stream = InterruptibleReader { stream, checkpoint: self.attempt.checkpoint };
        let mut reader = TreeReader::new(stream, self.manifest.known.len(), self.attempt.limits);
        let mut versions = BTreeMap::new();
        while let Some(TreeEntry { path, change }) = reader.next_entry()? {
            let path = join_relative(&tree.root, path.as_ref());
            let version = match change {
                Change::Removed => GuestVersion::Absent,
                Change::Directory { mode } => GuestVersion::Directory { mode: mode & 0o777 },
                Change::Link { target } => GuestVersion::Link { target },
                Change::File { mode, .. } => {
                    (self.attempt.checkpoint)(Phase::Stage)?;
                    let (staged, file) = self.staging.create(&tree.root)?;
                    reader.read_file(&change, &file).map_err(with_path(&path))?;
                    GuestVersion::File { staged, mode: mode & 0o777 }
                }
            };
            versions.insert(path, version);
        }
        Ok(versions)
    }
}
