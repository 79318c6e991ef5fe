//! The report that tells the user which of a guest's changes were not copied back to the host, and
//! why.

use std::path::PathBuf;
use std::{fmt, io};

use weir_limits::Limits;
use weir_limits::vm::LISTED_CONFLICTS;

/// The changes that a copy back did not apply. `Display` prints a line for each, and nothing if
/// there are none.
#[derive(Debug)]
pub struct ConflictReport {
    /// The first `vm.listed_conflicts` conflicts, with the most important ones first.
    pub listed: Vec<(PathBuf, Conflict)>,
    /// The number of conflicts, including those that are not listed.
    pub count: u64,
    /// The number of conflicts that are errors of the host's file system.
    pub failed: u64,
    /// The directory that holds the guest's versions, each under its full path. It exists only if
    /// something was saved.
    conflicts_dir: PathBuf,
    /// The directory that holds backups of the host's files, if backups were asked for.
    backup_dir: Option<PathBuf>,
}

/// The reason that a change was not applied.
#[derive(Debug, thiserror::Error)]
pub enum Conflict {
    /// The path, or a directory above it, has changed on the host since it was copied into the
    /// guest.
    #[error("it changed on the host meanwhile")]
    ChangedOnHost,
    /// The directory holds entries that the guest could not see or could not remove.
    #[error("it still holds files")]
    NotEmpty,
    /// The sandbox may not write to the path.
    #[error("it is read-only for the sandbox")]
    ReadOnly,
    /// Two of the guest's trees contain the path, and the guest changed it in both.
    #[error("the sandbox changed two copies of it")]
    ChangedTwice,
    /// The path is a git hook, or another file that could make the host's git run a program.
    #[error("the change could make git on the host run a program")]
    CouldRunProgram,
    /// These settings of a git configuration could run a program. The file's other changes were
    /// applied.
    #[error("they could make git run a program. Set any that you want with `git config`")]
    UnsafeSettings(Vec<String>),
    /// The changes to a git directory were not applied, and the guest's whole git directory was
    /// saved.
    #[error("{cause}\n      {commits}")]
    Repository {
        /// The conflict that prevented the changes.
        cause: Box<Conflict>,
        /// A sentence that says where the guest's commits are.
        commits: String,
        /// Whether some of the changes may have been applied before the conflict was found.
        has_begun: bool,
    },
    /// The host's file system returned an error.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Conflict {
    fn is_io_error(&self) -> bool {
        match self {
            Conflict::Repository { cause, .. } => cause.is_io_error(),
            other => matches!(other, Conflict::Io(_)),
        }
    }
}

impl ConflictReport {
    pub(super) fn new(conflicts_dir: PathBuf, backup_dir: Option<PathBuf>) -> ConflictReport {
        ConflictReport {
            listed: Vec::new(),
            count: 0,
            failed: 0,
            conflicts_dir,
            backup_dir,
        }
    }

    pub(super) fn add(&mut self, path: PathBuf, conflict: Conflict, limits: &Limits) {
        self.count += 1;
        self.failed += u64::from(conflict.is_io_error());
        // A failed write or a whole repository goes first, so that it displaces a lesser conflict
        // from a full list.
        if conflict.is_io_error() || matches!(conflict, Conflict::Repository { .. }) {
            self.listed.insert(0, (path, conflict));
        } else {
            self.listed.push((path, conflict));
        }
        if limits.check(LISTED_CONFLICTS, self.listed.len()).is_err() {
            self.listed.pop();
        }
    }
}

impl fmt::Display for ConflictReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Paths and keys are quoted, because the guest chose them.
        for (path, conflict) in &self.listed {
            match conflict {
                Conflict::UnsafeSettings(keys) => {
                    writeln!(
                        f,
                        "weir: did not give {path:?} the settings {keys:?}: {conflict}"
                    )?;
                }
                Conflict::Repository {
                    has_begun: true, ..
                } => {
                    writeln!(
                        f,
                        "weir: left {path:?} with at most some of the sandbox's changes: {conflict}"
                    )?;
                }
                _ => writeln!(f, "weir: left {path:?} as it is: {conflict}")?,
            }
        }
        let unlisted = self.count - self.listed.len() as u64;
        if unlisted > 0 {
            writeln!(f, "      and {unlisted} more")?;
        }

        if self.conflicts_dir.exists() {
            writeln!(
                f,
                "      the sandbox's versions are under {}",
                self.conflicts_dir.display()
            )?;
        }
        if let Some(backup_dir) = &self.backup_dir
            && backup_dir.exists()
        {
            writeln!(
                f,
                "weir: the files that this replaced or removed are under {}",
                backup_dir.display()
            )?;
        }
        Ok(())
    }
}
