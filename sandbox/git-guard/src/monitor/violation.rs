//! This module decides whether a version of one of git's files, which the sandbox may have written,
//! could make the host run a program.
//!
//! The monitor process asks this about each file that changes during a run, and undoes the change
//! if the answer is a [`Violation`].
//!
//! There are three kinds of file: hooks, configuration, and pointers. A pointer is a `.git` file or
//! a `commondir`, whose text is the path of a git directory.

use std::collections::HashMap;
use std::path::PathBuf;

use super::git_file::{FileVersion, GitFile};
use super::git_paths::is_too_deep;
use super::trusted::TrustedVersions;
use crate::config::Settings;
use crate::harmless::{ConfigChanges, is_lfs_hook, is_preference};
use crate::project::Project;
use crate::report::format_settings;
use crate::repository;
use crate::sensitive::GitRole;

/// The reason why a file may not stay, and what is to replace it.
pub(crate) struct Violation {
    /// The version to put in the file's place. The offending file is quarantined either way, so
    /// with `None` nothing is left at its path.
    pub(crate) replacement: Option<FileVersion>,
    /// The offending settings, for the report.
    pub(crate) details: Vec<String>,
}

/// Returns what is wrong with the `current` version of a file, or `None` if it may stay.
///
/// `known` has the user's versions of the file. The harmless changes to a known configuration are
/// stored in `accepted`.
pub(crate) fn find_violation(
    file: &GitFile,
    current: &FileVersion,
    known: Option<&TrustedVersions>,
    project: &Project,
    accepted: &mut HashMap<PathBuf, Settings>,
) -> Option<Violation> {
    if known.is_some_and(|known| known.contains(current)) {
        return None;
    }
    // A file is empty for a moment whenever it is written.
    if current.is_file() && current.text.as_ref().is_some_and(Vec::is_empty) {
        return None;
    }

    // A pointer can resolve to another directory with its text unchanged, and restoring the same
    // text would not help.
    let latest = known.map(|known| &known.latest);
    let restorable =
        latest.filter(|latest| latest.text != current.text || latest.mode != current.mode);
    let revert_file = Violation {
        replacement: restorable.cloned(),
        details: Vec::new(),
    };
    match file.role {
        GitRole::Hook if current.is_file() && current.text.as_deref().is_some_and(is_lfs_hook) => {
            None
        }
        GitRole::Pointer if is_safe_pointer(file, current, project) => None,
        GitRole::Hook | GitRole::Pointer => Some(revert_file),
        GitRole::Config => {
            let Some(config) = current.config() else {
                return Some(revert_file);
            };
            let settings_at_start = known
                .and_then(|known| known.first.as_ref())
                .map(FileVersion::settings)
                .unwrap_or_default();
            let trusted_settings = known
                .map(|known| known.latest.settings())
                .unwrap_or_default();
            let git = file.path.parent()?;
            let ConfigChanges {
                harmless,
                mut other,
            } = ConfigChanges::between(&trusted_settings, &config.settings(), git, project);
            // A removal, a mere preference, or a return to the value from the start of the run
            // cannot do harm.
            other.retain(|key, values| {
                !values.is_empty()
                    && !is_preference(key)
                    && settings_at_start.get(key) != Some(values)
            });
            if known.is_some() {
                accepted.insert(file.path.clone(), harmless);
            }
            if other.is_empty() {
                return None;
            }

            // Only the offending settings are reverted, so the harmless ones stay.
            let undone = other.keys().map(|key| {
                (
                    key.clone(),
                    trusted_settings.get(key).cloned().unwrap_or_default(),
                )
            });
            let replacement = FileVersion {
                text: Some(config.with_changes(&undone.collect())),
                ..current.clone()
            };
            Some(Violation {
                replacement: Some(replacement),
                details: format_settings(&other),
            })
        }
    }
}

/// Returns whether a `.git` file or a `commondir` leads somewhere safe. Every repository in the
/// project is checked, so it may lead to any of them.
fn is_safe_pointer(file: &GitFile, current: &FileVersion, project: &Project) -> bool {
    let Some(text) = &current.text else {
        return false;
    };
    let Some(parent) = file.path.parent() else {
        return false;
    };
    let is_monitored = |target: &PathBuf| project.contains(target) && !is_too_deep(target, project);
    if file.name != ".git" {
        // git writes a `commondir` only in `worktrees/NAME`, and only with this text.
        let is_worktree = parent
            .parent()
            .is_some_and(|ancestor| ancestor.ends_with("worktrees"));
        return current.is_file()
            && text == b"../..\n"
            && is_worktree
            && current.target.as_ref().is_some_and(is_monitored);
    }
    // git rejects a `.git` file that lacks this prefix.
    if current.is_file() && !text.starts_with(b"gitdir: ") {
        return true;
    }

    // The user may add a worktree of another repository here. A git directory outside the project
    // is safe if it names this worktree in return, because the sandbox cannot write there to forge
    // that. weir's state directory is the exception, since it holds the sandbox's home.
    let points_back = |target: &PathBuf| {
        !target.starts_with(&project.state_dir) && repository::linked_git_dir(parent).is_some()
    };
    current.target.as_ref().is_some_and(|target| {
        is_monitored(target) || (!project.contains(target) && points_back(target))
    })
}
