//! The state that is shared by the phases of copying a guest's changes back to the host. Each phase
//! adds its own methods to [`Transaction`], in its own file.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;
use weir_git_guard::config::Settings;

use super::attempt::Attempt;
use super::conflict_store::ConflictStore;
use super::git::directories::GitDirectories;
use super::git::files::has_entry;
use super::host_files::Location;
use super::manifest::Manifest;
use super::report::{Conflict, ConflictReport};
use super::staging::Staging;
use super::version::GuestVersion;
use crate::tree::{EntryMetadata, open_no_symlinks};

/// A copy back in progress. Every path in it is an absolute path on the host.
pub(super) struct Transaction<'a> {
    pub(super) attempt: &'a Attempt<'a>,
    /// What the host is expected to have. It starts as the state of the files when they were copied
    /// into the guest, and is updated as changes are applied.
    pub(super) manifest: Manifest,
    pub(super) staging: Staging,
    /// The changes that are still to be applied.
    pub(super) changes: BTreeMap<PathBuf, GuestVersion>,
    /// The settings to merge into the existing configuration of each git directory.
    pub(super) settings: BTreeMap<PathBuf, Settings>,
    /// The changes that will not be applied, and that have not been saved and reported yet.
    pub(super) rejected: Vec<RejectedChange>,
    /// The files that both the guest and the host have removed.
    pub(super) removed_by_both: BTreeSet<PathBuf>,
    /// The changes that must wait for the removal of an entry of another type, at their own path or
    /// above it.
    pub(super) after_removals: BTreeSet<PathBuf>,
    pub(super) git_dirs: GitDirectories,
    pub(super) conflict_store: ConflictStore,
    pub(super) report: ConflictReport,
}

/// A change that will not be applied, with the reason.
pub(super) struct RejectedChange {
    pub(super) path: PathBuf,
    pub(super) version: GuestVersion,
    pub(super) conflict: Conflict,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(attempt: &'a Attempt<'a>, manifest: Manifest) -> Self {
        Transaction {
            attempt,
            manifest,
            staging: Staging::new(attempt.run_id, attempt.scratch_dir),
            changes: BTreeMap::new(),
            settings: BTreeMap::new(),
            rejected: Vec::new(),
            removed_by_both: BTreeSet::new(),
            after_removals: BTreeSet::new(),
            git_dirs: GitDirectories::default(),
            conflict_store: ConflictStore::new(attempt.conflicts_dir.clone()),
            report: ConflictReport::new(attempt.conflicts_dir.clone(), attempt.backup_dir.clone()),
        }
    }

    /// Moves the change at `path` from the pending changes to the rejected ones.
    pub(super) fn reject(&mut self, path: &Path, conflict: Conflict) {
        if let Some((path, version)) = self.changes.remove_entry(path) {
            self.rejected.push(RejectedChange {
                path,
                version,
                conflict,
            });
        }
    }

    /// Opens the parent directory of `path`, and checks that it is still the very directory that
    /// the manifest records.
    pub(super) fn locate<'p>(&self, path: &'p Path) -> Result<Location<'p>, Conflict> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Conflict::ReadOnly);
        };
        let directory = match open_no_symlinks(parent, OFlags::PATH | OFlags::DIRECTORY) {
            Ok(directory) => directory,
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
                ) =>
            {
                return Err(Conflict::ChangedOnHost);
            }
            Err(error) => return Err(Conflict::Io(error)),
        };

        // The parent of a tree's root is not in the manifest.
        let current =
            EntryMetadata::from_stat(&rustix::fs::fstat(&directory).map_err(io::Error::from)?);
        if !self.manifest.is_root(path) && !self.manifest.matches(parent, Some(current)) {
            return Err(Conflict::ChangedOnHost);
        }
        Ok(Location { directory, name })
    }

    /// Returns whether `git_dir` will no longer be a repository once the changes are applied.
    pub(super) fn removes_repository(&self, git_dir: &Path) -> bool {
        match self.changes.get(&git_dir.join("HEAD")) {
            Some(version) => version.is_absent(),
            None => !has_entry(git_dir, "HEAD"),
        }
    }
}
