//! Bringing a guest's changes back to the host, as a transaction.
//!
//! 1. `stage` reads every change into a staging directory, within the limits, and syncs it.
//! 2. `git` takes out what the host's git would obey, and `check` what the host has changed meanwhile. A git directory
//!    that cannot come back whole is taken out whole. `aside` saves all of that.
//! 3. `apply` renames the rest into place, and removes nothing until what is new is there.
//!
//! The guest's disk is the journal. It is kept until the last step has been synced, and a change that is in place
//! already is recognised by its content. So a transaction that stops at any point is finished by running it again.

mod apply;
mod aside;
mod check;
mod git;
mod loan;
#[cfg(test)]
mod property;
mod report;
#[cfg(test)]
mod rig;
mod stage;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use weir_git_guard::config::Settings;
use weir_limits::Limits;

use self::aside::ConflictStore;
use self::git::GitDirectories;
pub(super) use self::git::{WEIR_GIT_SUBDIR, read_host_text};
pub(super) use self::loan::{Manifest, WritableTree};
pub use self::report::{Conflict, ConflictReport};
use self::stage::{StagedFile, Staging};
pub(super) use self::stage::{is_staging, remove_staging};

/// What the host can ask of a guest whose command has ended. Nothing in an answer is trusted.
pub(super) trait ChangeSource {
    /// The entries of a tree that have changed.
    fn changes(&self, tree: &Path) -> io::Result<Box<dyn Read>>;

    /// All the entries at and under one directory of a tree.
    fn directory(&self, tree: &Path, directory: &Path) -> io::Result<Box<dyn Read>>;
}

/// The part of a transaction that its next step belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The guest's changes are being read.
    Stage,
    /// They are being compared with the host's files, none of which has been changed yet.
    Check,
    /// The host's files are being changed.
    Apply,
}

/// One attempt at bringing the changes back.
pub(super) struct Attempt<'a> {
    /// The run's id, which names its staging directories and the refs that hold its commits.
    pub(super) id: &'a str,
    pub(super) source: &'a dyn ChangeSource,
    /// Called before each step. An error stops the transaction there.
    pub(super) checkpoint: &'a dyn Fn(Phase) -> io::Result<()>,
    /// Whether an earlier attempt had begun to change the host's files.
    pub(super) is_resumed: bool,
    /// Where the guest's files go if they are not applied.
    pub(super) conflicts_dir: PathBuf,
    /// Where the host's files go when they are replaced or removed, if they are to be kept.
    pub(super) backup_dir: Option<PathBuf>,
    /// Holds the staging directory of a tree that cannot hold its own.
    pub(super) scratch_dir: &'a Path,
    pub(super) limits: &'a Limits,
}

/// What the guest has at a path.
#[derive(Clone)]
enum GuestVersion {
    Absent,
    Directory { mode: u32 },
    File { staged: StagedFile, mode: u32 },
    Link { target: OsString },
}

/// A change that will not be applied.
struct RejectedChange {
    path: PathBuf,
    version: GuestVersion,
    conflict: Conflict,
}

/// Every path in it is the host's, and absolute.
struct Transaction<'a> {
    attempt: &'a Attempt<'a>,
    /// Its survey is kept up to date as changes are applied.
    manifest: Manifest,
    staging: Staging,
    /// What is still to be applied.
    changes: BTreeMap<PathBuf, GuestVersion>,
    /// The settings that each git directory's configuration is to be given.
    settings: BTreeMap<PathBuf, Settings>,
    rejected: Vec<RejectedChange>,
    /// What the guest removed, and the host had removed too.
    removed_by_both: BTreeSet<PathBuf>,
    /// Changes that must wait for the removal of something of another kind, at their path or above it.
    blocked: BTreeSet<PathBuf>,
    git_dirs: GitDirectories,
    conflict_store: ConflictStore,
    conflicts: ConflictReport,
}

impl Attempt<'_> {
    /// Runs the transaction. The caller then calls [`remove_staging`], whatever the outcome.
    pub(super) fn run(&self, manifest: Manifest) -> io::Result<ConflictReport> {
        let mut transaction = Transaction {
            attempt: self,
            manifest,
            staging: Staging::new(self.id, self.scratch_dir),
            changes: BTreeMap::new(),
            settings: BTreeMap::new(),
            rejected: Vec::new(),
            removed_by_both: BTreeSet::new(),
            blocked: BTreeSet::new(),
            git_dirs: GitDirectories::default(),
            conflict_store: ConflictStore::new(self.conflicts_dir.clone()),
            conflicts: ConflictReport::new(self.conflicts_dir.clone(), self.backup_dir.clone()),
        };
        transaction.stage()?;

        (self.checkpoint)(Phase::Check)?;
        transaction.screen_git_files()?;
        transaction.check()?;
        let diverged = transaction.set_aside_diverged_repositories()?;
        transaction.save_rejected()?;
        transaction.staging.sync()?;

        transaction.rescue_commits(diverged)?;
        transaction.apply()?;
        transaction.apply_settings()?;
        transaction.save_rejected()?;
        Ok(transaction.conflicts)
    }
}

impl Transaction<'_> {
    fn reject(&mut self, path: &Path, conflict: Conflict) {
        if let Some((path, version)) = self.changes.remove_entry(path) {
            self.rejected.push(RejectedChange { path, version, conflict });
        }
    }

    fn save_rejected(&mut self) -> io::Result<()> {
        for RejectedChange { path, version, conflict } in std::mem::take(&mut self.rejected) {
            (self.attempt.checkpoint)(Phase::Check)?;
            // Tools such as husky write the same hooks again and again.
            if matches!(conflict, Conflict::ReadOnly | Conflict::CouldRunProgram) && self.is_on_host(&path, &version) {
                continue;
            }
            self.conflict_store.save(&path, &version, &self.git_dirs)?;
            self.conflicts.add(path, conflict, self.attempt.limits);
        }
        self.conflict_store.sync()
    }
}

/// The entries of `map` at and under `directory`.
fn entries_under<'m, V>(
    map: &'m BTreeMap<PathBuf, V>,
    directory: &'m Path,
) -> impl Iterator<Item = (&'m PathBuf, &'m V)> {
    map.range(directory.to_owned()..).take_while(move |(path, _)| path.starts_with(directory))
}

/// Adds a path to an error. The guest may have chosen it, so it is quoted.
fn with_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{path:?}: {error}"))
}
