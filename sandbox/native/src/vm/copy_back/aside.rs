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
use super::{Version, at};
use crate::vm::tree::sparse;

pub(super) struct Aside {
    root: PathBuf,
    /// What this attempt has written. It writes over an earlier attempt's files, which were the same.
    taken: BTreeSet<PathBuf>,
    unsynced: Vec<PathBuf>,
}

impl Aside {
    pub(super) fn new(root: PathBuf) -> Aside {
        Aside { root, taken: BTreeSet::new(), unsynced: Vec::new() }
    }

    /// Where the host's `path` is saved.
    pub(super) fn place(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// A link is saved as a file that holds its target.
    pub(super) fn save(&mut self, path: &Path, version: &Version, git: &GitDirectories) -> io::Result<()> {
        let mut place = self.place(path).into_os_string();
        let saved = match version {
            Version::Absent => return Ok(()),
            Version::Directory { .. } => return self.make_directory(place.as_ref()),
            Version::Link { target } => {
                place.push(".symlink");
                self.create(place.into(), 0o600).and_then(|mut file| file.write_all(target.as_encoded_bytes()))
            }
            Version::File { staged, mode } => {
                if git.might_obey(path) {
                    place.push(".from-sandbox");
                }
                self.create(place.into(), mode & 0o700 | 0o600).and_then(|file| sparse::copy(&staged.open()?, &file))
            }
        };
        saved.map_err(at(&self.root))
    }

    /// Writes a file of weir's own at the host's `path`.
    pub(super) fn write(&mut self, path: &Path, text: &[u8]) -> io::Result<()> {
        self.create(self.place(path), 0o600).and_then(|mut file| file.write_all(text)).map_err(at(&self.root))
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        let files = std::mem::take(&mut self.unsynced);
        let paths: BTreeSet<&Path> = files.iter().flat_map(|file| file.ancestors()).collect();
        let above = self.root.parent().unwrap_or(&self.root);
        sync_all(&Vec::from_iter(paths.into_iter().filter(|path| path.starts_with(above)).map(Path::to_owned)))
    }

    fn make_directory(&self, place: &Path) -> io::Result<()> {
        match DirBuilder::new().recursive(true).mode(0o700).create(place) {
            Err(error) if !is_about_the_name(&error) => Err(at(&self.root)(error)),
            _ => Ok(()),
        }
    }

    fn create(&mut self, mut place: PathBuf, mode: u32) -> io::Result<File> {
        let open = |place: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(place.parent().unwrap_or(place))?;
            File::options().write(true).create(true).truncate(true).mode(mode).open(place)
        };
        let opened = if self.taken.contains(&place) { Err(io::ErrorKind::AlreadyExists.into()) } else { open(&place) };
        let file = match opened {
            // The content matters more than its name.
            Err(error) if is_about_the_name(&error) => {
                place = self.root.join(format!("unnamed-{}", self.taken.len()));
                open(&place)?
            }
            opened => opened?,
        };
        self.unsynced.push(place.clone());
        self.taken.insert(place);
        Ok(file)
    }
}

fn is_about_the_name(error: &io::Error) -> bool {
    use io::ErrorKind::{AlreadyExists, InvalidFilename, IsADirectory, NotADirectory};
    matches!(error.kind(), AlreadyExists | InvalidFilename | IsADirectory | NotADirectory)
}
