//! This module defines what the git guard needs from a sandbox's mount table, which `weir-native`
//! implements. The guard adds mounts that keep the sandbox from changing git's hooks and settings.

use std::path::{Path, PathBuf};

/// The mounts of a sandbox that has not started yet. A host path has the same path inside the
/// sandbox.
pub trait SandboxMounts {
    /// Returns whether the host's `path` is visible in the sandbox.
    fn is_visible(&self, path: &Path) -> bool;

    /// Returns whether the sandbox can write to the host's `path`.
    fn is_writable(&self, path: &Path) -> bool;

    /// Returns what stores the sandbox's `directory`.
    fn backing(&self, directory: &Path) -> DirectoryBacking;

    /// Makes the host's `path` read-only, and keeps the directories above it from being renamed.
    fn make_read_only(&mut self, path: &Path);

    /// Makes the host's `path` read-only, but still lets the directories above it be renamed.
    fn make_read_only_unpinned(&mut self, path: &Path);

    /// Mounts the host directory `source` at `target`, writable.
    fn bind_writable(&mut self, target: &Path, source: &Path);

    /// Creates a symbolic link at `path`, which must be in one of the sandbox's own directories.
    fn add_symlink(&mut self, path: &Path, link_target: PathBuf);

    /// Mounts a symbolic link over the host file at `path`.
    fn overlay_symlink(&mut self, path: &Path, link_target: PathBuf);

    /// Mounts an empty, read-only directory over the host directory at `path`.
    fn overlay_empty_directory(&mut self, path: &Path);

    /// Mounts a read-only file with the given text over the host file at `path`.
    fn overlay_file(&mut self, path: &Path, text: Vec<u8>);

    /// Makes an empty file appear at `path`, unless that would mean writing to the host.
    fn add_empty_file(&mut self, path: &Path);
}

/// What stores a directory that the sandbox sees.
pub enum DirectoryBacking {
    /// It is the host's directory at the same path.
    Shared,
    /// It exists only in the sandbox, and cannot be written.
    ReadOnly,
    /// It is private to the sandbox, and is in memory.
    Memory,
    /// It is private to the sandbox, and is stored at this host path.
    Stored(PathBuf),
}
