//! Records which limits the test suite really exceeds, so that CI can fail on a limit that no test
//! reaches.
//!
//! `scripts/test` names a directory in `WEIR_LIMITS_REACHED`, and `scripts/limits-reached.py`
//! compares its files with the table. Only debug builds record anything.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::table::Limit;

/// Appends the running test's name to a file named after the limit, if a directory for such files
/// was given.
pub(crate) fn record(limit: Limit) {
    let Some(directory) = std::env::var_os("WEIR_LIMITS_REACHED") else {
        return;
    };
    // pytest names its test in a variable, and Rust's harness names each test's thread.
    let thread = std::thread::current();
    let test = std::env::var("PYTEST_CURRENT_TEST")
        .unwrap_or_else(|_| thread.name().unwrap_or_default().to_owned());

    // A process that can't write there leaves the limit unrecorded, which the check then reports.
    if let Ok(mut file) = File::options()
        .append(true)
        .create(true)
        .open(Path::new(&directory).join(limit.id()))
    {
        let _ = file.write_all(format!("{test}\n").as_bytes());
    }
}
