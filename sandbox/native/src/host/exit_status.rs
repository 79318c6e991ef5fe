//! These functions produce the exit statuses that a shell would give a command.

use std::io::{self, Write};
use std::path::Path;

const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const SIGNAL_BASE: i32 = 128;

/// Returns the status of a command that `signal` has killed.
pub(super) fn signal_status(signal: i32) -> u8 {
    u8::try_from(SIGNAL_BASE + signal).unwrap_or(u8::MAX)
}

/// Prints why `program` could not be started, and returns the status for that. `if_missing` is
/// added to the message if the program was not found.
pub(super) fn report_start_failure(program: &Path, error: &io::Error, if_missing: &str) -> u8 {
    let (code, cause) = match error.kind() {
        io::ErrorKind::NotFound => (NOT_FOUND, format!("not found in the sandbox{if_missing}")),
        _ => (NOT_EXECUTABLE, error.to_string()),
    };
    let _ = writeln!(io::stderr(), "weir: {}: {cause}", program.display());
    code
}
