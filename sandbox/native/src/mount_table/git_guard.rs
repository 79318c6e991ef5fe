//! This module lets the git guard read a [`MountTable`], and add the mounts that keep a sandbox
//! from changing git's hooks and settings.

use std::path::{Path, PathBuf};

use weir_git_guard::{DirectoryBacking, SandboxMounts};

use super::entry::MountSource;
use super::table::MountTable;

impl SandboxMounts for MountTable {
    fn is_visible(&self, path: &Path) -> bool {
        MountTable::is_visible(self, path)
    }

    fn is_writable(&self, path: &Path) -> bool {
        MountTable::is_writable(self, path)
    }

    fn backing(&self, directory: &Path) -> DirectoryBacking {
        if MountTable::is_visible(self, directory) {
            return DirectoryBacking::Shared;
        }
        match self.covering_mount(directory) {
            Some((root, MountSource::Host { path, .. })) => match directory.strip_prefix(root) {
                Ok(relative) => DirectoryBacking::Stored(path.join(relative)),
                Err(_) => DirectoryBacking::Memory,
            },
            Some((_, MountSource::Tmpfs { writable: true })) => DirectoryBacking::Memory,
            _ => DirectoryBacking::ReadOnly,
        }
    }

    fn make_read_only(&mut self, path: &Path) {
        MountTable::make_read_only(self, path);
    }

    fn make_read_only_unpinned(&mut self, path: &Path) {
        MountTable::make_read_only_unpinned(self, path);
    }

    fn bind_writable(&mut self, target: &Path, source: &Path) {
        self.insert(target, MountSource::writable_as_owner(source));
    }

    fn add_symlink(&mut self, path: &Path, link_target: PathBuf) {
        self.insert(path, MountSource::Symlink(link_target));
    }

    fn overlay_symlink(&mut self, path: &Path, link_target: PathBuf) {
        MountTable::overlay_symlink(self, path, link_target);
    }

    fn overlay_empty_directory(&mut self, path: &Path) {
        self.insert(path, MountSource::Tmpfs { writable: false });
    }

    fn overlay_file(&mut self, path: &Path, text: Vec<u8>) {
        self.insert(path, MountSource::File(text));
    }

    fn add_empty_file(&mut self, path: &Path) {
        self.try_insert(path, MountSource::File(Vec::new()));
    }
}
