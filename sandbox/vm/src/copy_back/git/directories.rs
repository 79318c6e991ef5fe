//! Finds the git directories that a guest's changes touch, so that those changes can be screened
//! before they are copied back to the host.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::files::{GIT_MARKERS, fold_case, has_entry, has_git_markers, is_named};
use crate::copy_back::manifest::Manifest;
use crate::copy_back::version::GuestVersion;

/// The names of the files that can make git run a program or read another repository.
const ACTIVE_FILE_NAMES: [&str; 6] = [
    ".git",
    "config",
    "config.worktree",
    "commondir",
    "alternates",
    "git-rebase-todo",
];

/// The directories above the changes that git could take for git directories, before, during or
/// after the copy back.
#[derive(Default)]
pub(in crate::copy_back) struct GitDirectories(BTreeSet<PathBuf>);

impl GitDirectories {
    /// Finds the git directories above `changes`, counting both the entries that the host has and
    /// those that the changes name.
    pub(super) fn find<'p>(
        changes: impl Iterator<Item = (&'p PathBuf, &'p GuestVersion)>,
        manifest: &Manifest,
    ) -> GitDirectories {
        // This maps each directory that contains a change to the markers (`HEAD`, `objects` and so
        // on) that the changes put directly in it.
        let mut candidates: BTreeMap<&Path, Vec<&str>> = BTreeMap::new();
        for (path, version) in changes {
            let innermost_directory = if version.is_directory() {
                Some(path.as_path())
            } else {
                path.parent()
            };
            for directory in innermost_directory.into_iter().flat_map(Path::ancestors) {
                if candidates.contains_key(directory) || manifest.tree_of(directory).is_none() {
                    break;
                }
                candidates.insert(directory, Vec::new());
            }
            if let Some(marker) = GIT_MARKERS
                .into_iter()
                .find(|marker| is_named(path, marker))
                && let Some(markers) = path.parent().and_then(|parent| candidates.get_mut(parent))
            {
                markers.push(marker);
            }
        }

        candidates.retain(|directory, markers| {
            is_named(directory, ".git")
                || has_git_markers(|name| markers.contains(&name) || has_entry(directory, name))
        });
        GitDirectories(candidates.into_keys().map(Path::to_owned).collect())
    }

    /// Returns all the git directories, each before those inside it.
    pub(super) fn iter(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.iter()
    }

    pub(super) fn contains(&self, directory: &Path) -> bool {
        self.0.contains(directory)
    }

    /// Returns the git directories at and under `directory`.
    pub(super) fn under<'a>(&'a self, directory: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
        self.0
            .range(directory.to_owned()..)
            .take_while(move |git_dir| git_dir.starts_with(directory))
    }

    /// Returns the git directories at and above `path`, innermost first. A submodule's or a
    /// worktree's is inside its repository's.
    pub(super) fn enclosing<'p>(&self, path: &'p Path) -> impl Iterator<Item = &'p Path> {
        path.ancestors()
            .filter(|ancestor| self.0.contains(*ancestor))
    }

    pub(in crate::copy_back) fn innermost<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        self.enclosing(path).next()
    }

    pub(super) fn outermost<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        self.enclosing(path).last()
    }

    /// Returns whether git might act on a saved copy of the file at `path`, if it were run among
    /// copies of the directories around it.
    pub(in crate::copy_back) fn could_affect_git(&self, path: &Path) -> bool {
        let Some(path_in_git_dir) = self
            .outermost(path)
            .and_then(|git_dir| path.strip_prefix(git_dir).ok())
        else {
            return is_named(path, ".git");
        };
        ACTIVE_FILE_NAMES.iter().any(|name| is_named(path, name))
            || path_in_git_dir
                .iter()
                .any(|component| fold_case(component) == "hooks")
    }
}
