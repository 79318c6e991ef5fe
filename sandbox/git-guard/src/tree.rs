//! Copying and comparing small trees of files, without following a link in them.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

/// What a directory holds at any depth, with each parent before its children. Pipes and devices are left out.
pub(super) struct FileTree {
    root: PathBuf,
    /// Each by its path below `top`.
    entries: Vec<(PathBuf, Metadata)>,
}

impl FileTree {
    /// Fails if there are more than `max_entries`, or if their files come to more than `max_bytes`.
    pub(super) fn list(root: &Path, max_entries: usize, max_bytes: u64) -> io::Result<FileTree> {
        let (mut entries, mut pending, mut bytes) = (Vec::new(), vec![PathBuf::new()], 0u64);
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(root.join(&directory))? {
                let entry = entry?;
                let (path, metadata) = (directory.join(entry.file_name()), entry.metadata()?);
                if metadata.is_dir() {
                    pending.push(path.clone());
                } else if metadata.is_file() || metadata.is_symlink() {
                    bytes = bytes.saturating_add(metadata.len());
                } else {
                    continue;
                }
                entries.push((path, metadata));
                if entries.len() > max_entries || bytes > max_bytes {
                    return Err(ErrorKind::FileTooLarge.into());
                }
            }
        }
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(FileTree { root: root.into(), entries })
    }

    /// Makes the same tree at `destination`, which must not exist yet.
    pub(super) fn copy_to(&self, destination: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(destination.parent().unwrap_or(destination))?;
        fs::create_dir(destination)?;
        for (path, metadata) in &self.entries {
            let copy = destination.join(path);
            if metadata.is_dir() {
                fs::create_dir(copy)?;
            } else if metadata.is_symlink() {
                symlink(fs::read_link(self.root.join(path))?, copy)?;
            } else {
                let mut file = File::create_new(copy)?;
                io::copy(&mut self.open(path)?, &mut file)?;
                file.set_permissions(Permissions::from_mode(metadata.mode() & 0o777))?;
            }
        }
        Ok(())
    }

    /// A number that changes with any name, content or executable bit, as git would see a change.
    pub(super) fn fingerprint(&self) -> io::Result<u64> {
        let mut hasher = DefaultHasher::new();
        for (path, metadata) in &self.entries {
            (path, metadata.mode() & (libc::S_IFMT | 0o100)).hash(&mut hasher);
            if metadata.is_symlink() {
                fs::read_link(self.root.join(path))?.hash(&mut hasher);
            } else if metadata.is_file() {
                weir_files::read(self.root.join(path), metadata.len())?.hash(&mut hasher);
            }
        }
        Ok(hasher.finish())
    }

    fn open(&self, path: &Path) -> io::Result<File> {
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(self.root.join(path))
    }
}
