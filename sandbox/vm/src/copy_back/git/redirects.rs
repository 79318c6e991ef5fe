//! Validates the files that redirect git to another directory: a `.git` file (a gitfile), and a
//! worktree's `commondir`.
//!
//! A guest needs these for submodules and worktrees. But if one that pointed at an ordinary
//! directory were copied back, the host's git would trust hooks and settings there that were never
//! screened.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::files::{has_entry, has_git_markers, read_host_text, read_text};
use crate::copy_back::transaction::Transaction;
use crate::copy_back::version::GuestVersion;

impl Transaction<'_> {
    /// Returns where a gitfile will point, but only if that is inside another git directory, as a
    /// submodule's or a worktree's is.
    pub(super) fn gitfile_target(&self, gitfile: &Path) -> Option<PathBuf> {
        let text = self.text_after_changes(gitfile)?;
        let target_text = text
            .strip_suffix(b"\n")
            .unwrap_or(&text)
            .strip_prefix(b"gitdir: ")?;
        let target = self.resolve_directory(gitfile.parent()?, target_text)?;

        let is_git_dir = |directory: &Path| {
            let is_bare_root = self.manifest.is_root(directory)
                && has_git_markers(|name| has_entry(directory, name));
            directory.ends_with(".git") || is_bare_root
        };
        if target.ancestors().skip(1).any(is_git_dir) {
            Some(target)
        } else {
            None
        }
    }

    /// Returns whether `path` will be `GIT_DIR/worktrees/NAME/commondir`, pointing back at
    /// `GIT_DIR`.
    pub(super) fn is_standard_commondir(&self, path: &Path) -> bool {
        let Some(worktrees) = path.ancestors().nth(2) else {
            return false;
        };
        worktrees.ends_with("worktrees")
            && worktrees
                .parent()
                .is_some_and(|git_dir| self.git_dirs.contains(git_dir))
            && self
                .text_after_changes(path)
                .is_some_and(|text| text == b"../..\n" || text == b"../..")
    }

    /// Resolves the path in `text` against `base`. Returns it only if it will be a directory of the
    /// guest's trees, reached through no symbolic link.
    pub(super) fn resolve_directory(&self, base: &Path, text: &[u8]) -> Option<PathBuf> {
        // git drops a carriage return, or whatever follows a NUL, and would then resolve a
        // different path.
        if text.iter().any(u8::is_ascii_control) {
            return None;
        }

        let mut path = base.to_owned();
        let mut has_descended = false;
        for component in Path::new(OsStr::from_bytes(text)).components() {
            match component {
                // The name before this `..` could be a link, which would lead somewhere else.
                Component::ParentDir if has_descended => return None,
                Component::ParentDir => {
                    path.pop();
                }
                Component::CurDir => {}
                _ => {
                    path.push(component);
                    has_descended = true;
                }
            }
        }

        let will_be_directory = match self.changes.get(&path) {
            Some(version) => version.is_directory(),
            None => self.manifest.has_directory(&path),
        };
        will_be_directory.then_some(path)
    }

    /// Returns the text that a small file will have once the changes are applied.
    pub(super) fn text_after_changes(&self, path: &Path) -> Option<Vec<u8>> {
        match self.changes.get(path) {
            Some(GuestVersion::File { staged, .. }) => {
                read_text(staged.open().ok()?, self.attempt.limits)
            }
            Some(_) => None,
            None => read_host_text(path, self.attempt.limits),
        }
    }
}
