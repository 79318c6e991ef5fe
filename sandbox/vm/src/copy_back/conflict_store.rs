//! Keeps the changes of a guest that could not be applied to the host. The guest's version of each
//! is saved under `conflicts/ID` in the state directory, at its full host path.
//!
//! No symbolic link is ever created there, so none can be followed. No file there has a name that
//! would make git act on it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::git::directories::GitDirectories;
use super::host_files::{
    OWNER_BITS, OWNER_READ_WRITE, create_private_directories, mirror_under, sync_all,
};
use super::version::GuestVersion;
use crate::tree::{sparse, with_path};

/// The directory of one run's conflicts. It is created when the first one is saved.
pub(super) struct ConflictStore {
    root: PathBuf,
    /// The files that this attempt has written. An earlier attempt's files are overwritten, since
    /// they had the same content.
    written: BTreeSet<PathBuf>,
    unsynced: Vec<PathBuf>,
}

impl ConflictStore {
    pub(super) fn new(root: PathBuf) -> ConflictStore {
        ConflictStore {
            root,
            written: BTreeSet::new(),
            unsynced: Vec::new(),
        }
    }

    /// Returns where the guest's version of `host_path` is saved.
    pub(super) fn saved_path(&self, host_path: &Path) -> PathBuf {
        mirror_under(&self.root, host_path)
    }

    /// Saves the guest's version of `host_path`.
    ///
    /// A symbolic link becomes a `.symlink` file that holds its target, and a file that git might
    /// act on gets the suffix `.from-sandbox`.
    pub(super) fn save(
        &mut self,
        host_path: &Path,
        version: &GuestVersion,
        git_dirs: &GitDirectories,
    ) -> io::Result<()> {
        let mut destination = self.saved_path(host_path).into_os_string();
        let saved = match version {
            GuestVersion::Absent => Ok(()),
            GuestVersion::Directory { .. } => {
                match create_private_directories(destination.as_ref()) {
                    Err(error) if is_name_error(&error) => Ok(()),
                    created => created,
                }
            }
            GuestVersion::Link { target } => {
                destination.push(".symlink");
                self.write_file(destination.into(), target.as_encoded_bytes())
            }
            GuestVersion::File { staged, mode } => {
                if git_dirs.could_affect_git(host_path) {
                    destination.push(".from-sandbox");
                }
                let created =
                    self.create_file(destination.into(), (mode & OWNER_BITS) | OWNER_READ_WRITE);
                created.and_then(|file| sparse::copy(&staged.open()?, &file))
            }
        };
        saved.map_err(with_path(&self.root))
    }

    /// Saves text that weir itself has generated as the version of `host_path`.
    pub(super) fn save_generated(&mut self, host_path: &Path, text: &[u8]) -> io::Result<()> {
        self.write_file(self.saved_path(host_path), text)
            .map_err(with_path(&self.root))
    }

    /// Makes the files that have been saved so far durable, with their directories.
    pub(super) fn sync(&mut self) -> io::Result<()> {
        let files = std::mem::take(&mut self.unsynced);
        let top = self.root.parent().unwrap_or(&self.root);
        let paths: BTreeSet<&Path> = files
            .iter()
            .flat_map(|file| file.ancestors())
            .filter(|path| path.starts_with(top))
            .collect();
        sync_all(&paths.into_iter().map(Path::to_owned).collect::<Vec<_>>())
    }

    fn write_file(&mut self, destination: PathBuf, content: &[u8]) -> io::Result<()> {
        self.create_file(destination, OWNER_READ_WRITE)?
            .write_all(content)
    }

    /// Creates the file at `destination`. If that name cannot be used, the file gets a numbered
    /// one, because its content matters more than its name.
    fn create_file(&mut self, mut destination: PathBuf, mode: u32) -> io::Result<File> {
        let create = |path: &Path| {
            create_private_directories(path.parent().unwrap_or(path))?;
            File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(mode)
                .open(path)
        };
        let created = if self.written.contains(&destination) {
            Err(io::ErrorKind::AlreadyExists.into())
        } else {
            create(&destination)
        };
        let file = match created {
            Err(error) if is_name_error(&error) => {
                destination = self.root.join(format!("unnamed-{}", self.written.len()));
                create(&destination)?
            }
            created => created?,
        };
        self.unsynced.push(destination.clone());
        self.written.insert(destination);
        Ok(file)
    }
}

/// Returns whether the error means that a name is already taken or is too long.
fn is_name_error(error: &io::Error) -> bool {
    use io::ErrorKind::{AlreadyExists, InvalidFilename, IsADirectory, NotADirectory};
    matches!(
        error.kind(),
        AlreadyExists | InvalidFilename | IsADirectory | NotADirectory
    )
}
