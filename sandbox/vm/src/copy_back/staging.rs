//! The staging directories on the host, which hold the files that a guest has changed until a
//! rename puts each in its place.
//!
//! Each tree that was copied into the guest has its own, at its root, so that the rename usually
//! stays within one file system. Staged files have only numbers for names, so nothing on the host
//! can mistake one for a git hook or a configuration.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::host_files::{create_private_file, open_file_at, sync_all};
use crate::tree::{open_no_symlinks, with_path};

const STAGING_PREFIX: &str = ".weir-staging-";

/// The staging directories of one attempt. Each is created when it is first needed.
pub(super) struct Staging {
    directory_name: String,
    scratch_dir: PathBuf,
    /// The directories, by the root of the tree that each one serves.
    directories: BTreeMap<PathBuf, Rc<StagingDirectory>>,
    last_file_number: u64,
    unsynced: Vec<PathBuf>,
}

struct StagingDirectory {
    path: PathBuf,
    handle: OwnedFd,
}

/// The name of a file in a staging directory.
#[derive(Clone)]
pub(super) struct StagedFile {
    directory: Rc<StagingDirectory>,
    pub(super) name: String,
}

/// Returns whether `name` is the name of any run's staging directory.
pub(crate) fn is_staging(name: &OsStr) -> bool {
    name.as_encoded_bytes()
        .starts_with(STAGING_PREFIX.as_bytes())
}

/// Returns the name of the staging directories of the run `run_id`.
pub(super) fn staging_name(run_id: &str) -> String {
    format!("{STAGING_PREFIX}{run_id}")
}

impl Staging {
    pub(super) fn new(run_id: &str, scratch_dir: &Path) -> Staging {
        Staging {
            directory_name: staging_name(run_id),
            scratch_dir: scratch_dir.into(),
            directories: BTreeMap::new(),
            last_file_number: 0,
            unsynced: Vec::new(),
        }
    }

    /// Returns an unused name in the staging directory of the tree at `root`.
    pub(super) fn reserve_name(&mut self, root: &Path) -> io::Result<StagedFile> {
        let directory = self.directory_for(root)?;
        self.last_file_number += 1;
        Ok(StagedFile {
            directory,
            name: self.last_file_number.to_string(),
        })
    }

    /// Creates an empty file in the staging directory of the tree at `root`.
    pub(super) fn create_file(&mut self, root: &Path) -> io::Result<(StagedFile, File)> {
        let staged = self.reserve_name(root)?;
        let file = create_private_file(staged.directory(), &staged.name)
            .map_err(with_path(&staged.directory.path))?;
        self.unsynced.push(staged.directory.path.join(&staged.name));
        Ok((staged, file))
    }

    /// Makes every file that has been staged so far durable.
    pub(super) fn sync(&mut self) -> io::Result<()> {
        sync_all(&std::mem::take(&mut self.unsynced))
    }

    fn directory_for(&mut self, root: &Path) -> io::Result<Rc<StagingDirectory>> {
        if let Some(directory) = self.directories.get(root) {
            return Ok(Rc::clone(directory));
        }
        // A tree cannot hold its own staging directory if it is a single file, or if its root is
        // read-only.
        let created = StagingDirectory::create(root, &self.directory_name)
            .or_else(|_| StagingDirectory::create(&self.scratch_dir, &self.directory_name));
        let directory = Rc::new(created.map_err(with_path(&self.scratch_dir))?);
        self.directories.insert(root.into(), Rc::clone(&directory));
        Ok(directory)
    }
}

impl StagingDirectory {
    fn create(parent: &Path, name: &str) -> io::Result<StagingDirectory> {
        let parent_handle = open_no_symlinks(parent, OFlags::PATH | OFlags::DIRECTORY)?;
        match rustix::fs::mkdirat(parent_handle, name, Mode::RWXU) {
            // Several trees may share the one in the scratch directory.
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        let path = parent.join(name);
        let handle = open_no_symlinks(&path, OFlags::DIRECTORY)?;

        // If weir is killed, this keeps `git add -A` from picking up the files that are left here.
        match create_private_file(&handle, ".gitignore") {
            Ok(mut gitignore) => gitignore.write_all(b"*\n")?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        Ok(StagingDirectory { path, handle })
    }
}

impl StagedFile {
    pub(super) fn directory(&self) -> &OwnedFd {
        &self.directory.handle
    }

    /// Opens the file for reading.
    pub(super) fn open(&self) -> io::Result<File> {
        open_file_at(self.directory(), self.name.as_ref())
    }
}
