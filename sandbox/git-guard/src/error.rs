//! This module defines the errors of the git guard, which keeps a sandboxed command from planting
//! git hooks or settings.
//!
//! The guard's monitor process quarantines such a file by renaming it, and stops the command if it
//! cannot keep up.

use std::io;
use std::path::{Path, PathBuf};

use weir_limits::Exceeded;

/// The git guard could not start, had to stop the command, or could not save the command's work.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GitGuardError {
    /// git's files could not be protected before the command started.
    #[error("cannot protect git's files in {path}: {source}{}", hint(source).unwrap_or_default())]
    Protect {
        /// The git directory or the project.
        path: PathBuf,
        /// The underlying error.
        source: io::Error,
    },
    /// The run's record could not be written to the state directory.
    #[error("cannot keep a record of the project in {path}: {source}{}", hint(source).unwrap_or(STATE_DIR_HINT))]
    Record {
        /// The directory that was to be created.
        path: PathBuf,
        /// The underlying error.
        source: io::Error,
    },
    /// The command kept writing files that had to be quarantined.
    #[error(
        "the command was stopped, as it kept writing files \
         that your git would obey ({0})"
    )]
    TooManyQuarantines(Exceeded),
    /// The project left its path while the command ran.
    #[error("the command was stopped, as the project was moved or deleted")]
    ProjectMoved,
    /// A file that the command wrote could not be quarantined.
    #[error("the command was stopped, as a file of git's could not be set aside")]
    QuarantineFailed,
    /// The monitor process died while the command ran.
    #[error("the command was stopped, as the guard of git's files has died")]
    MonitorDied,
    /// The command's harmless settings could not be merged. The project's next run tries again.
    #[error("the command's git settings have not been saved")]
    SettingsNotSaved,
    /// The command's copy of a hooks directory could not be saved. The project's next run tries
    /// again.
    #[error("the command's hooks have not been saved")]
    HooksNotSaved,
}

impl GitGuardError {
    /// Returns a function for `map_err` that makes a [`GitGuardError::Protect`] about `path`.
    pub(crate) fn protecting(path: &Path) -> impl Fn(io::Error) -> GitGuardError {
        move |source| GitGuardError::Protect {
            path: path.into(),
            source,
        }
    }
}

const STATE_DIR_HINT: &str = "\nSet WEIR_STATE_DIR to a directory that you can write.";

/// Returns a line of advice for the errors that have a known fix.
fn hint(source: &io::Error) -> Option<&'static str> {
    match source.raw_os_error()? {
        libc::EFBIG => {
            Some("\nThe limit on a file's size is too low for a sandbox; raise `ulimit -f`.")
        }
        libc::ENOSYS => Some("\nweir needs Linux 5.19 or later."),
        _ => None,
    }
}
