//! Reading a guest's changes into a staging directory, from which a rename can put each in its place.

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Mode, OFlags};

use super::{Conflict, LentTree, Phase, Refusal, Transaction, Version, at};
use crate::vm::tree::{self, Change, Entry, Reader, under};

const PREFIX: &str = ".weir-staging-";
/// Past this many files, one `syncfs` is quicker than an `fsync` of each.
const SYNCED_SINGLY: usize = 128;

/// The staging directories of one attempt. Each is made when it is first needed.
///
/// Files there have only numbers for names, so nothing on the host takes one for a hook or a setting.
pub(super) struct Staging {
    name: String,
    scratch: PathBuf,
    /// By the root of the tree that each serves.
    directories: BTreeMap<PathBuf, Rc<Directory>>,
    count: u64,
    unsynced: Vec<PathBuf>,
}

struct Directory {
    path: PathBuf,
    handle: OwnedFd,
}

/// A name in a staging directory.
#[derive(Clone)]
pub(super) struct StagedFile {
    directory: Rc<Directory>,
    pub(super) name: String,
}

/// Whether `name` is that of some run's staging directory.
pub(in crate::vm) fn is_staging(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
}

/// Removes whatever an attempt of the run `id` has staged.
pub(in crate::vm) fn remove_staging(id: &str, trees: &[LentTree], scratch: &Path) {
    for place in trees.iter().map(|tree| tree.root.as_path()).chain([scratch]) {
        // Most trees have none, and one that stays is only clutter.
        let _ = fs::remove_dir_all(place.join(format!("{PREFIX}{id}")));
    }
}

/// Makes files or directories durable. Those that have gone, or that the user may not open, are passed over.
pub(super) fn sync_all(paths: &[PathBuf]) -> io::Result<()> {
    let mut devices = BTreeSet::new();
    for path in paths {
        let Ok(handle) = tree::open(path, OFlags::NONBLOCK) else { continue };
        let synced = if paths.len() <= SYNCED_SINGLY {
            rustix::fs::fsync(&handle)
        } else if devices.insert(rustix::fs::fstat(&handle)?.st_dev) {
            rustix::fs::syncfs(&handle)
        } else {
            Ok(())
        };
        match synced {
            // Some file systems cannot sync a directory.
            Ok(()) | Err(rustix::io::Errno::INVAL) => {}
            Err(errno) => return Err(at(path)(errno.into())),
        }
    }
    Ok(())
}

impl Staging {
    pub(super) fn new(id: &str, scratch: &Path) -> Staging {
        let name = format!("{PREFIX}{id}");
        Staging { name, scratch: scratch.into(), directories: BTreeMap::new(), count: 0, unsynced: Vec::new() }
    }

    /// A name that is free in the staging directory of the tree at `root`.
    pub(super) fn reserve(&mut self, root: &Path) -> io::Result<StagedFile> {
        let directory = match self.directories.get(root) {
            Some(directory) => Rc::clone(directory),
            None => {
                // The tree may be a single file, or its top may be read-only.
                let made = Directory::make(root, &self.name).or_else(|_| Directory::make(&self.scratch, &self.name));
                Rc::clone(self.directories.entry(root.into()).or_insert(Rc::new(made.map_err(at(&self.scratch))?)))
            }
        };
        self.count += 1;
        Ok(StagedFile { directory, name: self.count.to_string() })
    }

    /// Makes an empty file for the tree at `root`.
    pub(super) fn create(&mut self, root: &Path) -> io::Result<(StagedFile, File)> {
        let staged = self.reserve(root)?;
        let file = create_in(staged.directory(), staged.name.as_ref()).map_err(at(&staged.directory.path))?;
        self.unsynced.push(staged.directory.path.join(&staged.name));
        Ok((staged, file))
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        sync_all(&std::mem::take(&mut self.unsynced))
    }
}

impl Directory {
    fn make(parent: &Path, name: &str) -> io::Result<Directory> {
        let (above, path) = (tree::open(parent, OFlags::PATH | OFlags::DIRECTORY)?, parent.join(name));
        match rustix::fs::mkdirat(above, name, Mode::RWXU) {
            // Two trees may share the one under the state directory.
            Ok(()) | Err(rustix::io::Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        let handle = tree::open(&path, OFlags::DIRECTORY)?;
        // If weir is killed, `git add -A` does not pick up what is left here.
        match create_in(&handle, ".gitignore".as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            ignore => ignore?.write_all(b"*\n")?,
        }
        Ok(Directory { path, handle })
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
struct Checked<'a> {
    stream: Box<dyn Read>,
    checkpoint: &'a dyn Fn(Phase) -> io::Result<()>,
}

impl Read for Checked<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (self.checkpoint)(Phase::Stage)?;
        self.stream.read(into)
    }
}

impl Transaction<'_> {
    /// Reads the changes to every tree, and refuses those that the sandbox's rules forbid.
    pub(super) fn stage(&mut self) -> io::Result<()> {
        for tree in self.loan.trees.clone() {
            let stream = self.attempt.guest.changes(&tree.inside)?;
            for (path, version) in self.read_versions(&tree, stream)? {
                // Natively the top of a tree is a mount point, which stays what it is.
                let stays_same_kind = match (&version, self.loan.known.get(&path)) {
                    (Version::Directory { .. }, Some(known)) => known.is_directory(),
                    (Version::File { .. }, Some(known)) => !known.is_directory(),
                    _ => false,
                };
                let redirects = matches!(version, Version::Link { .. }) && tree.leads_to_read_only(&path);
                if !tree.is_writable(&path) || redirects || (path == tree.root && !stays_same_kind) {
                    self.refused.push(Refusal { path, version, conflict: Conflict::ReadOnly });
                } else if let btree_map::Entry::Vacant(free) = self.changes.entry(path.clone()) {
                    free.insert(version);
                } else {
                    // The guest had two copies of it, as with a home inside the project.
                    self.refused.push(Refusal { path, version, conflict: Conflict::Twice });
                }
            }
        }
        Ok(())
    }

    /// Reads a stream of entries to its end, staging each file.
    pub(super) fn read_versions(
        &mut self,
        tree: &LentTree,
        stream: Box<dyn Read>,
    ) -> io::Result<BTreeMap<PathBuf, Version>> {
        let stream = Checked { stream, checkpoint: self.attempt.checkpoint };
        let mut reader = Reader::new(stream, self.loan.known.len(), self.attempt.limits);
        let mut versions = BTreeMap::new();
        while let Some(Entry { path, change }) = reader.next_entry()? {
            let path = under(&tree.root, path.as_ref());
            let version = match change {
                Change::Removed => Version::Absent,
                Change::Directory { mode } => Version::Directory { mode: mode & 0o777 },
                Change::Link { target } => Version::Link { target },
                Change::File { mode, .. } => {
                    (self.attempt.checkpoint)(Phase::Stage)?;
                    let (staged, file) = self.staging.create(&tree.root)?;
                    reader.read_file(&change, &file).map_err(at(&path))?;
                    Version::File { staged, mode: mode & 0o777 }
                }
            };
            versions.insert(path, version);
        }
        Ok(versions)
    }
}
