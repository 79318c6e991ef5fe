//! This module describes the user's global git settings, which `weir-native` imports into a
//! sandbox.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The user's global git settings as a sandbox gets them, and the facts about them that the git
/// guard needs.
#[derive(Debug, Default)]
pub struct UserGitSettings {
    /// The content of `~/.gitconfig` inside the sandbox.
    pub text: Vec<u8>,
    /// The host paths that are shared, read-only, because a setting names them.
    pub shared_paths: Vec<PathBuf>,
    /// The user's home on the host, which `~` expands to.
    pub home: PathBuf,
    /// The files that the settings came from.
    pub sources: Vec<PathBuf>,
    /// The relative values of `core.hooksPath`, which git looks up in each repository's work tree.
    pub relative_hooks: Vec<PathBuf>,
    /// The absolute paths that settings name, whether or not they exist, and the links on the way
    /// to them.
    pub named_paths: Vec<PathBuf>,
    /// Whether a signing key is shared with the sandbox.
    pub can_sign: bool,
    /// Whether the user has set up Git LFS.
    pub uses_lfs: bool,
    /// Messages about what was left out, each of which the user is shown once.
    pub notices: Vec<String>,
}

/// Converts a setting's value to a path, replacing a leading `~/` with `home`.
pub fn expand_home(value: &[u8], home: &Path) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(value));
    path.strip_prefix("~")
        .map_or_else(|_| path.to_owned(), |rest| home.join(rest))
}
