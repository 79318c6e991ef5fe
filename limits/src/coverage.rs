//! Records which limits the test suite really exceeds, so that CI can fail on a limit that no test reaches.
//!
//! `scripts/test` names a directory in `WEIR_LIMITS_REACHED`, and `scripts/limits-reached` compares its files with the
//! table. Only debug builds record anything.

use std::fs::File;
use std::path::Path;

use crate::table::Limit;

/// Creates an empty file named after the limit, if a directory for such files was given.
pub(crate) fn record(limit: Limit) {
    if let Some(directory) = std::env::var_os("WEIR_LIMITS_REACHED") {
        // A process that can't write there leaves the limit unrecorded, which the check then reports.
        let _ = File::create(Path::new(&directory).join(limit.id()));
    }
}
