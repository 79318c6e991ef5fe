//! Saving the guest's version of what is not applied, each file under its whole path.
//!
//! No link is made there, so none can be followed. Nor does any file there have a name that git would obey.

use std::collections::BTreeSet;
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::git::GitDirectories;
use super::stage::sync_all;
use super::{GuestVersion, with_path};
use crate::tree::sparse;

pub(super) struct ConflictStore {
    root: PathBuf,
    /// What this attempt has written. It writes over an earlier attempt's files, which were the same.
    written: BTreeSet<PathBuf>,
    unsynced: Vec<PathBuf>,
}

impl ConflictStore {
    pub(super) fn new(root: PathBuf) -> ConflictStore {
        ConflictStore { root, written: BTreeSet::new(), unsynced: Vec::new() }
    }

    /// Where the host's `path` is saved.
    pub(super) fn saved_path(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// A link is saved as a file that holds its target.
    pub(super) fn save(&mut self, path: &Path, version: &GuestVersion, git: &GitDirectories) -> io::Result<()> {
        let mut destination = self.saved_path(path).into_os_string();
        let saved = match version {
            GuestVersion::Absent => return Ok(()),
            GuestVersion::Directory { .. } => return self.make_directory(destination.as_ref()),
            GuestVersion::Link { target } => {
                destination.push(".symlink");
                self.create(destination.into(), 0o600).and_then(|mut file| file.write_all(target.as_encoded_bytes()))
            }
            GuestVersion::File { staged, mode } => {
                if git.might_be_executable_config(path) {
                    destination.push(".from-sandbox");
                }
                self.create(destination.into(), mode & 0o700 | 0o600)
                    .and_then(|file| sparse::copy(&staged.open()?, &file))
            }
        };
        saved.map_err(with_path(&self.root))
    }

    /// Writes a file of weir's own at the host's `path`.
    pub(super) fn write(&mut self, path: &Path, text: &[u8]) -> io::Result<()> {
        self.create(self.saved_path(path), 0o600)
            .and_then(|mut file| file.write_all(text))
            .map_err(with_path(&self.root))
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        let files = std::mem::take(&mut self.unsynced);
        let paths: BTreeSet<&Path> = files.iter().flat_map(|file| file.ancestors()).collect();
        let above = self.root.parent().unwrap_or(&self.root);
        sync_all(&Vec::from_iter(paths.into_iter().filter(|path| path.starts_with(above)).map(Path::to_owned)))
    }

    fn make_directory(&self, destination: &Path) -> io::Result<()> {
        match DirBuilder::new().recursive(true).mode(0o700).create(destination) {
            Err(error) if !is_name_error(&error) => Err(with_path(&self.root)(error)),
            _ => Ok(()),
        }
    }

    fn create(&mut self, mut destination: PathBuf, mode: u32) -> io::Result<File> {
        let open = |destination: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(destination.parent().unwrap_or(destination))?;
            File::options().write(true).create(true).truncate(true).mode(mode).open(destination)
        };
        let opened = if self.written.contains(&destination) {
            Err(io::ErrorKind::AlreadyExists.into())
        } else {
            open(&destination)
        };
        let file = match opened {
            // The content matters more than its name.
            Err(error) if is_name_error(&error) => {
                destination = self.root.join(format!("unnamed-{}", self.written.len()));
                open(&destination)?
            }
            opened => opened?,
        };
        self.unsynced.push(destination.clone());
        self.written.insert(destination);
        Ok(file)
    }
}

fn is_name_error(error: &io::Error) -> bool {
    use io::ErrorKind::{AlreadyExists, InvalidFilename, IsADirectory, NotADirectory};
    matches!(error.kind(), AlreadyExists | InvalidFilename | IsADirectory | NotADirectory)
}
