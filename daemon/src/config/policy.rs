//! Reading a policy under the operator's figures.

use std::io::{self, ErrorKind};
use std::path::Path;

use weir_limits::Settings;
use weir_limits::policy::FILE_BYTES;
use weir_policy::Policy;

use crate::{CliError, files, print};

/// Reads a policy and prints its warnings. No file means that nothing is allowed.
pub(crate) fn load(path: Option<&Path>, operator: &Settings) -> Result<Policy, CliError> {
    let Some(path) = path else { return Ok(Policy::deny_all(operator)) };
    let bytes = files::read_within(path, FILE_BYTES, operator.get(FILE_BYTES));
    let bytes = bytes.map_err(|error| unreadable(path, &error, operator))?;
    let policy = Policy::parse(&path.display().to_string(), &bytes, operator)?;
    print_warnings(&policy);
    Ok(policy)
}

pub(crate) fn print_warnings(policy: &Policy) {
    let warnings: String = policy.warnings().iter().map(|warning| format!("{warning}\n")).collect();
    print(io::stderr(), &warnings);
}

fn unreadable(path: &Path, error: &io::Error, operator: &Settings) -> CliError {
    let failure = CliError::cannot(format!("read the policy {}", path.display()));
    if error.kind() == ErrorKind::FileTooLarge {
        let figure = FILE_BYTES.quantity(operator.get(FILE_BYTES));
        return failure(format!("the file is too large: the limit {} is {figure}", FILE_BYTES.id()));
    }
    failure(error.to_string())
}
