//! Reading a policy under the operator's figures.

use std::fs::File;
use std::io;
use std::path::Path;

use weir_limits::Settings;
use weir_limits::policy::FILE_BYTES;
use weir_policy::Policy;

use crate::{Failure, files, print};

/// Reads a policy and prints its warnings. No file means that nothing is allowed.
pub(crate) fn load(path: Option<&Path>, operator: &Settings) -> Result<Policy, Failure> {
    let Some(path) = path else { return Ok(Policy::deny_all(operator)) };
    let name = path.display().to_string();
    let read = File::open(path).and_then(|file| files::start_of(file, operator.get(FILE_BYTES)));
    parse(&name, &read.map_err(Failure::to(format!("read the policy {name}")))?, operator)
}

/// Prints the warnings.
pub(crate) fn parse(name: &str, bytes: &[u8], operator: &Settings) -> Result<Policy, Failure> {
    let policy = Policy::parse(name, bytes, operator)?;
    let warnings: String = policy.warnings().iter().map(|warning| format!("{warning}\n")).collect();
    print(io::stderr(), &warnings);
    Ok(policy)
}
