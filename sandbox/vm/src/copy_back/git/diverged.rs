//! Decides whether all of a guest's changes to a git directory can be applied to the host. If not,
//! the repository has diverged, and is set aside: the host's stays as it is, and the guest's is
//! saved separately.
//!
//! The files of a git directory depend on each other, so applying half of one side's changes can
//! lose a branch. The host's changes and the guest's are combined only if they touch different
//! files, and neither side has repacked or pruned while the other changed anything.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use super::files::{CONFIG_FILES, WEIR_GIT_SUBDIR};
use super::set_aside::DivergedRepository;
use crate::copy_back::manifest::entries_under;
use crate::copy_back::report::Conflict;
use crate::copy_back::transaction::Transaction;
use crate::copy_back::version::GuestVersion;
use crate::tree::{self, TreeListing, join_relative};

/// What one side did to a file.
#[derive(PartialEq)]
enum FileChange {
    Written,
    Removed,
}

/// The files that one side changed in a git directory.
type ChangedFiles = BTreeMap<PathBuf, FileChange>;

impl Transaction<'_> {
    /// Withdraws the changes to each repository that cannot be applied whole, and saves the guest's
    /// version of it.
    pub(in crate::copy_back) fn set_aside_diverged_repositories(
        &mut self,
    ) -> io::Result<Vec<DivergedRepository>> {
        let outermost: BTreeSet<PathBuf> = self
            .git_dirs
            .iter()
            .filter_map(|git_dir| self.git_dirs.outermost(git_dir))
            .map(Path::to_owned)
            .collect();
        let mut diverged = Vec::new();
        for git_dir in outermost {
            if let Some(cause) = self.find_divergence(&git_dir)? {
                // An earlier attempt may have applied some of the repository's changes.
                let has_begun = self.attempt.is_resumed;
                diverged.push(self.set_aside(git_dir, cause, has_begun)?);
            }
        }
        Ok(diverged)
    }

    /// Drops from `removals` the objects of each repository that the host has changed since the
    /// check, because a new ref there may need them.
    pub(in crate::copy_back) fn keep_objects_in_use(
        &self,
        removals: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        let git_dirs: BTreeSet<PathBuf> = removals
            .iter()
            .filter_map(|path| self.git_dirs.outermost(path))
            .map(Path::to_owned)
            .collect();
        for git_dir in git_dirs {
            if !self.changed_on_host(&git_dir)?.is_empty() {
                removals.retain(|path| !path.starts_with(&git_dir));
            }
        }
        Ok(())
    }

    /// Returns the conflict that prevents applying all of the changes to `git_dir`, if there is
    /// one.
    fn find_divergence(&mut self, git_dir: &Path) -> io::Result<Option<Conflict>> {
        // A rejected hook or setting does not count, because the repository is consistent without
        // it.
        let blocking_rejection = self.rejected.iter().position(|change| {
            change.path.starts_with(git_dir)
                && matches!(
                    change.conflict,
                    Conflict::ChangedOnHost
                        | Conflict::NotEmpty
                        | Conflict::ChangedTwice
                        | Conflict::Io(_)
                )
        });
        if let Some(index) = blocking_rejection {
            return Ok(Some(self.rejected.remove(index).conflict));
        }
        if self
            .git_dirs
            .under(git_dir)
            .any(|inner| self.activates_planted_files(inner))
        {
            return Ok(Some(Conflict::CouldRunProgram));
        }

        let guest = self.changed_in_guest(git_dir);
        if guest.is_empty() {
            return Ok(None);
        }
        let host = self.changed_on_host(git_dir)?;

        let both_removed_a_file = self
            .removed_by_both
            .iter()
            .any(|path| path.starts_with(git_dir));
        let host_has_locked_a_changed_file = host.keys().any(|path| {
            path.extension()
                .is_some_and(|extension| extension == "lock")
                && guest.contains_key(&path.with_extension(""))
        });
        let repacked_beside_changes =
            !host.is_empty() && (self.has_repacked(&guest) || self.has_repacked(&host));
        // Each side may have deleted a branch only because the other's branch still held its
        // commits.
        let both_removed_refs =
            self.has_removals_in(&guest, "refs") && self.has_removals_in(&host, "refs");

        if both_removed_a_file
            || host_has_locked_a_changed_file
            || repacked_beside_changes
            || both_removed_refs
        {
            return Ok(Some(Conflict::ChangedOnHost));
        }
        Ok(None)
    }

    /// Returns the interdependent files in `git_dir` that the guest has changed.
    fn changed_in_guest(&self, git_dir: &Path) -> ChangedFiles {
        let mut changed = ChangedFiles::new();
        for (path, version) in
            entries_under(&self.changes, git_dir).filter(|(path, _)| !self.is_independent(path))
        {
            let change = match version {
                GuestVersion::File { .. } | GuestVersion::Link { .. } => FileChange::Written,
                GuestVersion::Absent if self.manifest.has_non_directory(path) => {
                    FileChange::Removed
                }
                GuestVersion::Absent | GuestVersion::Directory { .. } => continue,
            };
            changed.insert(path.clone(), change);
        }
        changed
    }

    /// Scans `git_dir`, and returns the interdependent files that have changed since they were
    /// copied into the guest.
    fn changed_on_host(&self, git_dir: &Path) -> io::Result<ChangedFiles> {
        let is_writable = |path: &Path| {
            self.manifest
                .tree_of(path)
                .is_some_and(|tree| tree.is_writable(path))
        };
        let current: TreeListing = tree::scan(git_dir, is_writable, self.attempt.limits)?
            .into_iter()
            .map(|(relative_path, metadata)| (join_relative(git_dir, &relative_path), metadata))
            .collect();

        let mut changed = ChangedFiles::new();
        for (path, metadata) in entries_under(&self.manifest.entries, git_dir).chain(&current) {
            let is_relevant =
                !metadata.is_directory() && !self.is_independent(path) && is_writable(path);
            if is_relevant && !self.manifest.matches(path, current.get(path).copied()) {
                let change = if current.contains_key(path) {
                    FileChange::Written
                } else {
                    FileChange::Removed
                };
                changed.insert(path.clone(), change);
            }
        }
        Ok(changed)
    }

    /// Returns whether nothing else in a git directory depends on the file. That is so for hooks,
    /// and for settings, which are merged separately.
    fn is_independent(&self, path: &Path) -> bool {
        let Some(git_dir) = self.git_dirs.innermost(path) else {
            return false;
        };
        CONFIG_FILES
            .into_iter()
            .chain([WEIR_GIT_SUBDIR, "hooks"])
            .any(|name| path.starts_with(git_dir.join(name)))
    }

    /// Returns whether a side has rewritten something that all of a repository's branches share, as
    /// `git gc` does.
    fn has_repacked(&self, changed: &ChangedFiles) -> bool {
        changed
            .keys()
            .any(|path| path.ends_with("packed-refs") || path.ends_with("shallow"))
            || self.has_removals_in(changed, "objects")
    }

    /// Returns whether a side has removed a file under `subdirectory` of any git directory.
    fn has_removals_in(&self, changed: &ChangedFiles, subdirectory: &str) -> bool {
        let is_inside = |path: &Path| {
            self.git_dirs
                .enclosing(path)
                .any(|git_dir| path.starts_with(git_dir.join(subdirectory)))
        };
        changed
            .iter()
            .any(|(path, change)| *change == FileChange::Removed && is_inside(path))
    }
}
