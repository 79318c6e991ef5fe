//! This module defines the `filesystem_policy` section of a policy, which the sandbox turns into
//! mounts and Landlock rules.

use std::path::PathBuf;

/// Lists the paths that a sandbox may access. All of them are absolute, and none contains `..`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilesystemSection {
    /// Lists the paths that can be read.
    pub read_only: Vec<PathBuf>,
    /// Lists the paths that can be read and written.
    pub read_write: Vec<PathBuf>,
    /// Says whether the working directory is writable too.
    pub include_workdir: bool,
    /// Lists those of the paths above that weir added because the policy has a network entry. One
    /// that does not exist on the host should be skipped, and not created.
    pub baseline: Vec<PathBuf>,
}

impl FilesystemSection {
    /// Returns the section as the file has it, without the paths that weir added.
    pub fn without_baseline(&self) -> Self {
        let written = |paths: &[PathBuf]| {
            paths
                .iter()
                .filter(|path| !self.baseline.contains(path))
                .cloned()
                .collect()
        };
        Self {
            read_only: written(&self.read_only),
            read_write: written(&self.read_write),
            include_workdir: self.include_workdir,
            baseline: Vec::new(),
        }
    }
}
