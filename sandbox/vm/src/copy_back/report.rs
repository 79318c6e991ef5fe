//! What the user is told of the changes that were not applied.

use std::path::PathBuf;
use std::{fmt, io};

use weir_limits::Limits;
use weir_limits::vm::LISTED_CONFLICTS;

/// The changes that were not applied. `Display` gives a line for each, or nothing.
#[derive(Debug)]
pub struct ConflictReport {
    /// The first few.
    pub listed: Vec<(PathBuf, Conflict)>,
    /// All of them.
    pub count: u64,
    /// How many of them the host's file system refused.
    pub failed: u64,
    /// Where the files among them are saved, each under its whole path. Made only when there is one.
    pub conflicts_dir: PathBuf,
    backup_dir: Option<PathBuf>,
}

/// Why a change was not applied.
#[derive(Debug, thiserror::Error)]
pub enum Conflict {
    /// The path, or a directory above it, is no longer what the guest was given.
    #[error("it changed on the host meanwhile")]
    ChangedOnHost,
    /// The directory holds what the guest could not see or remove.
    #[error("it still holds files")]
    NotEmpty,
    /// The sandbox may not write there.
    #[error("it is read-only for the sandbox")]
    ReadOnly,
    /// Two of the guest's trees hold the path, and it changed in both.
    #[error("the sandbox changed two copies of it")]
    ChangedTwice,
    /// It is a hook, or something else that the host's git acts on unasked.
    #[error("the change could make git on the host run a program")]
    CouldRunProgram,
    /// These settings of a configuration file could run a program. Its other changes were applied.
    #[error("they could make git run a program. Set any that you want with `git config`")]
    UnsafeSettings(Vec<String>),
    /// A git directory's changes were not applied, and the guest's whole directory is saved.
    #[error("{cause}\n      {commits}")]
    Repository {
        /// What stood in the way.
        cause: Box<Conflict>,
        /// Where the guest's commits are, as a sentence.
        commits: String,
        /// Whether some of the changes may have been applied before that.
        has_begun: bool,
    },
    /// The file system refused.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Conflict {
    fn is_failure(&self) -> bool {
        match self {
            Conflict::Repository { cause, .. } => cause.is_failure(),
            other => matches!(other, Conflict::Io(_)),
        }
    }
}

impl ConflictReport {
    pub(super) fn new(conflicts_dir: PathBuf, backup_dir: Option<PathBuf>) -> ConflictReport {
        ConflictReport { listed: Vec::new(), count: 0, failed: 0, conflicts_dir, backup_dir }
    }

    pub(super) fn add(&mut self, path: PathBuf, conflict: Conflict, limits: &Limits) {
        self.count += 1;
        self.failed += u64::from(conflict.is_failure());
        // A whole repository or a failed write takes the place of a lesser conflict.
        if conflict.is_failure() || matches!(conflict, Conflict::Repository { .. }) {
            self.listed.insert(0, (path, conflict));
        } else {
            self.listed.push((path, conflict));
        }
        if limits.check(LISTED_CONFLICTS, self.listed.len()).is_err() {
            self.listed.pop();
        }
    }
}

/// Names are the guest's, so they are quoted.
impl fmt::Display for ConflictReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (path, conflict) in &self.listed {
            match conflict {
                Conflict::UnsafeSettings(keys) => {
                    writeln!(f, "weir: did not give {path:?} the settings {keys:?}: {conflict}")?
                }
                Conflict::Repository { has_begun: true, .. } => {
                    writeln!(f, "weir: left {path:?} with at most some of the sandbox's changes: {conflict}")?;
                }
                _ => writeln!(f, "weir: left {path:?} as it is: {conflict}")?,
            }
        }
        if let more @ 1.. = self.count - self.listed.len() as u64 {
            writeln!(f, "      and {more} more")?;
        }
        if self.conflicts_dir.exists() {
            writeln!(f, "      the sandbox's versions are under {}", self.conflicts_dir.display())?;
        }
        if let Some(backup_dir) = self.backup_dir.as_ref().filter(|path| path.exists()) {
            writeln!(f, "weir: the files that this replaced or removed are under {}", backup_dir.display())?;
        }
        Ok(())
    }
}
