//! This module loads a policy file for the commands that inspect a policy without running a
//! supervisor.

use std::io::{self, ErrorKind};
use std::path::Path;

use weir_limits::Settings;
use weir_limits::policy::FILE_BYTES;
use weir_policy::Policy;

use crate::error::DaemonError;
use crate::files;
use crate::report::Reporter;

/// Reads and compiles a policy under the operator's limits, and reports its warnings.
///
/// With no `path`, it returns a policy that denies everything.
pub fn load(
    path: Option<&Path>,
    operator: &Settings,
    reporter: &Reporter,
) -> Result<Policy, DaemonError> {
    let Some(path) = path else {
        return Ok(Policy::deny_all(operator));
    };
    let name = path.display().to_string();
    let bytes = read(path, operator.get(FILE_BYTES))
        .map_err(DaemonError::cannot(format!("read the policy {name}")))?;
    let policy = Policy::parse(&name, &bytes, operator)?;
    reporter.diagnostics(policy.warnings());
    Ok(policy)
}

fn read(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    match files::read_within(path, FILE_BYTES, max_bytes) {
        Err(error) if error.kind() == ErrorKind::FileTooLarge => {
            let value = FILE_BYTES.quantity(max_bytes);
            let message = format!(
                "the file is too large: the limit {} is {value}",
                FILE_BYTES.id()
            );
            Err(io::Error::new(ErrorKind::FileTooLarge, message))
        }
        result => result,
    }
}
