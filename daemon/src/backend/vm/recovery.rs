//! The messages about copying a VM's changes back to the host. `weir run` shares them with
//! `weir recover`, which finishes a copy that was cut short.

use weir_vm::ConflictReport;

use crate::backend::error::BackendError;
use crate::error::{BoxError, DaemonError};
use crate::report::Reporter;

/// Returns the sentence that tells the user how to recover or discard an unfinished run.
pub fn recovery_hint(run_id: &str) -> String {
    format!(
        "`weir recover {run_id}` brings its changes back, and \
         `weir recover --discard {run_id}` deletes them"
    )
}

/// Wraps the error that ended a run, adding that its disk is kept and how to recover it.
pub fn disk_kept_error(run_id: &str, source: impl Into<BoxError>) -> DaemonError {
    BackendError::DiskKept {
        source: source.into(),
        hint: recovery_hint(run_id),
    }
    .into()
}

/// Reports the changes that a copy back did not apply, and fails if any of them could not be
/// written.
pub fn report_conflicts(
    conflicts: &ConflictReport,
    reporter: &Reporter,
) -> Result<(), DaemonError> {
    // The text is either empty, or whole lines that already have their prefixes.
    if let Some(lines) = conflicts.to_string().strip_suffix('\n') {
        reporter.diagnostic(lines);
    }
    match conflicts.failed {
        0 => Ok(()),
        count => Err(BackendError::ChangesNotWritten(count).into()),
    }
}
