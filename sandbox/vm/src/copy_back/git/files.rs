//! The names that git gives a special meaning to, and functions that read the small files in a git
//! directory.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use weir_git_guard::{max_config_bytes, read_config};
use weir_limits::Limits;

use super::index;
use crate::tree::open_regular_file;

/// The entries by which git recognizes a git directory.
pub(super) const GIT_MARKERS: [&str; 4] = ["HEAD", "objects", "refs", "commondir"];
/// The configuration files in a git directory.
pub(super) const CONFIG_FILES: [&str; 2] = ["config", "config.worktree"];
/// The subdirectory in which weir keeps its own files in a git directory, while a native sandbox
/// runs there.
pub(crate) const WEIR_GIT_SUBDIR: &str = "weir";

/// Returns whether a file of this name in a git directory must have [`read_original`] recorded
/// before it is copied into a guest.
pub(crate) fn needs_original(path: &Path) -> bool {
    path.ends_with("index") || CONFIG_FILES.iter().any(|name| path.ends_with(name))
}

/// Returns the digest of an index or the text of a configuration file, from which it can later be
/// told what each side changed.
pub(crate) fn read_original(path: &Path, limits: &Limits) -> Option<Vec<u8>> {
    if path.ends_with("index") {
        index::digest(&open_regular_file(path).ok()?)
    } else {
        read_host_text(path, limits)
    }
}

/// Reads one of git's small files on the host, or returns `None` if it is missing or too large.
pub(crate) fn read_host_text(path: &Path, limits: &Limits) -> Option<Vec<u8>> {
    match path.parent() {
        // While a native sandbox runs in a repository, its `config` is a link into weir's
        // subdirectory, which this follows.
        Some(git_dir) if path.ends_with("config") => read_config(git_dir, max_config_bytes(limits)),
        _ => read_text(open_regular_file(path).ok()?, limits),
    }
}

/// Reads a whole file, or returns `None` if it is larger than a git configuration may be.
pub(super) fn read_text(file: File, limits: &Limits) -> Option<Vec<u8>> {
    let max_bytes = max_config_bytes(limits);
    let mut text = Vec::new();
    file.take(max_bytes as u64 + 1)
        .read_to_end(&mut text)
        .ok()?;
    if text.len() <= max_bytes {
        Some(text)
    } else {
        None
    }
}

/// Returns whether git would take a directory for a git directory, given a test for which entries
/// it has.
pub(super) fn has_git_markers(has: impl Fn(&str) -> bool) -> bool {
    has("HEAD") && (has("commondir") || (has("objects") && has("refs")))
}

/// Returns whether the host has an entry of any type at `name` in `directory`.
pub(crate) fn has_entry(directory: &Path, name: &str) -> bool {
    directory.join(name).symlink_metadata().is_ok()
}

/// Returns whether the last component of `path` is `name`. It ignores case, because the host's file
/// system may.
pub(super) fn is_named(path: &Path, name: &str) -> bool {
    path.file_name()
        .is_some_and(|file_name| fold_case(file_name).eq_ignore_ascii_case(name))
}

/// Converts a name to lower case by way of upper case, which also folds characters such as `ſ` into
/// `s`.
pub(super) fn fold_case(name: &OsStr) -> String {
    name.to_string_lossy().to_uppercase().to_lowercase()
}
