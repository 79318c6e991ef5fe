//! This module describes the project that the git guard protects, and names it in the state
//! directory.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The longest part of a project's name that its key includes.
const MAX_NAME_CHARACTERS: usize = 32;

/// How a sandbox reaches the project's files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProjectAccess {
    /// The sandbox writes to the host's files directly, as a native sandbox does.
    Direct,
    /// The sandbox works on a copy, as a VM does. git's files are checked as they are copied back,
    /// so the guard only shows changes.
    Copy,
}

/// The user's project, which the sandbox can write to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Project {
    /// The top of the work tree, or the working directory if there is no repository.
    #[serde(with = "weir_sys::serde_path")]
    pub root: PathBuf,
    /// The git directory that all worktrees have in common, if the sandbox can write to it.
    #[serde(with = "weir_sys::serde_path")]
    pub git_dir: Option<PathBuf>,
    /// The paths among git's files that `--rw` names. The user has asked that the command may
    /// change these.
    #[serde(with = "weir_sys::serde_path")]
    pub exempt: Vec<PathBuf>,
    /// weir's state directory, which contains the sandbox's home.
    #[serde(with = "weir_sys::serde_path")]
    pub state_dir: PathBuf,
}

impl Project {
    /// Returns whether `path` is in the work tree or in the git directory.
    pub(crate) fn contains(&self, path: &Path) -> bool {
        path.starts_with(&self.root)
            || self
                .git_dir
                .as_ref()
                .is_some_and(|git| path.starts_with(git))
    }

    /// Returns whether the user has exempted `path` from the guard.
    pub(crate) fn is_exempt(&self, path: &Path) -> bool {
        self.exempt.iter().any(|exempt| path.starts_with(exempt))
    }

    /// Updates the project's paths after it has moved.
    pub(crate) fn follow_move(&mut self, moved: &ProjectMove) {
        let paths = [&mut self.root]
            .into_iter()
            .chain(&mut self.git_dir)
            .chain(&mut self.exempt);
        paths.for_each(|path| moved.apply(path));
    }
}

/// The old and new root of a project that the user has moved during a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProjectMove {
    #[serde(with = "weir_sys::serde_path")]
    pub(crate) from: PathBuf,
    #[serde(with = "weir_sys::serde_path")]
    pub(crate) to: PathBuf,
}

impl ProjectMove {
    /// Rewrites `path`, if it is in the project, to the project's new location.
    pub(crate) fn apply(&self, path: &mut PathBuf) {
        if let Ok(relative) = path.strip_prefix(&self.from) {
            *path = self.to.iter().chain(relative).collect();
        }
    }

    /// Returns `path` as [`ProjectMove::apply`] rewrites it.
    pub(crate) fn applied(&self, mut path: PathBuf) -> PathBuf {
        self.apply(&mut path);
        path
    }
}

/// Returns the name under which a project's files are stored in the state directory.
///
/// It consists of the project's own name, for people to recognise, and a hash of its path.
pub fn project_key(project: &Path) -> String {
    let name = project.file_name().unwrap_or_default().to_string_lossy();
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || "-_".contains(*c);
    let name: String = name
        .chars()
        .filter(is_plain)
        .take(MAX_NAME_CHARACTERS)
        .collect();
    format!(
        "{name}-{:016x}",
        stable_hash(project.as_os_str().as_bytes())
    )
}

/// Returns the 64-bit FNV-1a hash of `bytes`. Unlike the standard library's hash, it never changes
/// between versions.
pub fn stable_hash(bytes: &[u8]) -> u64 {
    const OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
    const PRIME: u64 = 0x100_0000_01b3;
    bytes.iter().fold(OFFSET_BASIS, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(PRIME)
    })
}
