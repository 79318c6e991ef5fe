//! This module reads skill folders from the host's disk, within the limits on the number and size
//! of their files.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use weir_limits::Limits;
use weir_limits::delegate::{SKILL_BYTES, SKILL_FILES};

use crate::error::Error;

/// A reader that counts files and bytes across all skills, because the limits apply to their total.
pub(super) struct SkillReader<'a> {
    limits: &'a Limits,
    entries_seen: usize,
    bytes_read: usize,
}

impl<'a> SkillReader<'a> {
    pub(super) fn new(limits: &'a Limits) -> Self {
        Self {
            limits,
            entries_seen: 0,
            bytes_read: 0,
        }
    }

    /// Returns a folder's entries in sorted order. Hidden ones, such as `.git` and `.env`, are left
    /// out.
    pub(super) fn list_folder(&mut self, folder: &Path) -> Result<Vec<PathBuf>, Error> {
        let mut paths = Vec::new();
        for entry in fs::read_dir(folder).map_err(Error::file(folder))? {
            let entry = entry.map_err(Error::file(folder))?;
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            }
            self.entries_seen += 1;
            self.limits
                .check(SKILL_FILES, self.entries_seen)
                .map_err(|exceeded| skill_error(folder, exceeded))?;
            paths.push(entry.path());
        }
        paths.sort();
        Ok(paths)
    }

    /// Reads every file under `root`, and returns the contents by relative path.
    pub(super) fn read_tree(&mut self, root: &Path) -> Result<BTreeMap<String, Vec<u8>>, Error> {
        let mut files = BTreeMap::new();
        let mut pending = self.list_folder(root)?;
        while let Some(path) = pending.pop() {
            let file_type = path
                .symlink_metadata()
                .map_err(Error::file(&path))?
                .file_type();
            if file_type.is_dir() {
                pending.extend(self.list_folder(&path)?);
                continue;
            }
            // Links are rejected, because one could copy any of the host's files into the sandbox.
            match path.strip_prefix(root).ok().and_then(Path::to_str) {
                Some(name) if file_type.is_file() => {
                    files.insert(name.to_owned(), self.read_file(&path)?)
                }
                _ => {
                    return Err(skill_error(
                        &path,
                        "a skill holds only folders and plain files, with UTF-8 names",
                    ));
                }
            };
        }
        Ok(files)
    }

    fn read_file(&mut self, path: &Path) -> Result<Vec<u8>, Error> {
        let remaining_bytes = self.limits.size(SKILL_BYTES) - self.bytes_read;
        match weir_files::read(path, remaining_bytes as u64) {
            Ok(content) => {
                self.bytes_read += content.len();
                Ok(content)
            }
            Err(error) if error.kind() == ErrorKind::FileTooLarge => {
                Err(skill_error(path, self.limits.hit(SKILL_BYTES)))
            }
            Err(error) => Err(Error::file(path)(error)),
        }
    }
}

/// Returns an [`Error::Skill`] about `path`.
pub(super) fn skill_error(path: &Path, cause: impl ToString) -> Error {
    Error::Skill {
        path: path.into(),
        cause: cause.to_string(),
    }
}
