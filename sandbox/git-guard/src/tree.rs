//! This module copies and compares small directory trees, without following the symbolic links in
//! them.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

/// A listing of a directory at every depth, with each parent before its children. Pipes and devices
/// are left out.
pub(crate) struct FileTree {
    root: PathBuf,
    /// Each entry's path relative to `root`, and its metadata.
    entries: Vec<(PathBuf, Metadata)>,
}

impl FileTree {
    /// Lists the tree at `root`. Fails if it has more than `max_entries`, or if its files total
    /// more than `max_bytes`.
    pub(crate) fn list(root: &Path, max_entries: usize, max_bytes: u64) -> io::Result<FileTree> {
        let mut entries = Vec::new();
        let mut pending = vec![PathBuf::new()];
        let mut bytes = 0u64;
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(root.join(&directory))? {
                let entry = entry?;
                let path = directory.join(entry.file_name());
                let metadata = entry.metadata()?;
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
        entries.sort_by(|(left, _), (right, _)| left.cmp(right));
        Ok(FileTree {
            root: root.into(),
            entries,
        })
    }

    /// Copies the tree to `destination`, which must not exist yet.
    pub(crate) fn copy_to(&self, destination: &Path) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(destination.parent().unwrap_or(destination))?;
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

    /// Returns a hash of what git would track: every name, content and executable bit.
    pub(crate) fn fingerprint(&self) -> io::Result<u64> {
        let mut hasher = DefaultHasher::new();
        for (path, metadata) in &self.entries {
            (path, metadata.mode() & (libc::S_IFMT | libc::S_IXUSR)).hash(&mut hasher);
            if metadata.is_symlink() {
                fs::read_link(self.root.join(path))?.hash(&mut hasher);
            } else if metadata.is_file() {
                weir_files::read(self.root.join(path), metadata.len())?.hash(&mut hasher);
            }
        }
        Ok(hasher.finish())
    }

    fn open(&self, path: &Path) -> io::Result<File> {
        File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(self.root.join(path))
    }
}
