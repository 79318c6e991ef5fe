//! The copy back brings the changes that a command made to its copies of the host's files, inside a
//! VM, back to the host. It is a transaction with three phases.
//!
//! 1. `stage` reads every change into a `staging` directory, within the limits, and syncs it.
//! 2. `git` rejects whatever could make the host's git run a program, and `check` rejects whatever
//!    the host has changed meanwhile. A git directory that cannot be applied whole is rejected
//!    whole. The `conflict_store` keeps the guest's version of everything that is rejected.
//! 3. `apply` renames the rest into place, and removes nothing until everything new is there.
//!
//! The guest's disk is the transaction's journal. It is kept until the last step has been synced,
//! and a change that is already in place is recognized by its content. So a transaction that stops
//! at any point is finished by running it again.

mod apply;
mod attempt;
mod check;
mod conflict_store;
mod git;
mod host_files;
mod manifest;
mod report;
mod stage;
mod staging;
#[cfg(test)]
mod tests;
mod transaction;
mod version;

use std::io;

pub(crate) use self::attempt::{Attempt, ChangeSource, Phase};
pub(crate) use self::git::files::{WEIR_GIT_SUBDIR, read_host_text};
pub(crate) use self::manifest::{Manifest, WritableTree, remove_staging};
pub use self::report::{Conflict, ConflictReport};
pub(crate) use self::staging::is_staging;
use self::transaction::Transaction;

impl Attempt<'_> {
    /// Runs the transaction, and returns the changes that it did not apply. Call [`remove_staging`]
    /// afterwards, whatever the outcome.
    pub(crate) fn run(&self, manifest: Manifest) -> io::Result<ConflictReport> {
        let mut transaction = Transaction::new(self, manifest);
        transaction.stage()?;

        (self.checkpoint)(Phase::Check)?;
        transaction.screen_git_files()?;
        transaction.check();
        let diverged = transaction.set_aside_diverged_repositories()?;
        transaction.save_rejected()?;
        transaction.staging.sync()?;

        transaction.fetch_commits_and_report(diverged)?;
        transaction.apply()?;
        transaction.apply_settings()?;
        // Applying the changes may have rejected more of them.
        transaction.save_rejected()?;
        Ok(transaction.report)
    }
}
