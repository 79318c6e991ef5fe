//! The variables that a sandbox is given: placeholders, and never a secret.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use weir_credentials::Credentials;

use crate::CliError;
use crate::config::OperatorConfig;

/// The placeholders, and then each `--env`. One that would pass a provider's variable in leaves its placeholder.
pub(crate) fn variables(
    config: &OperatorConfig,
    asked: &[impl AsRef<OsStr>],
) -> Result<Vec<(OsString, Option<OsString>)>, CliError> {
    let credentials = &config.credentials;
    let mut all: Vec<_> = credentials.variables().map(|(name, value)| (name.into(), Some(value.into()))).collect();
    for (name, value) in asked.iter().map(|setting| variable(setting.as_ref())) {
        if value.is_none() && credentials.variables().any(|(own, _)| name == *own) {
            continue;
        }
        let passed = value.clone().or_else(|| std::env::var_os(&name)).unwrap_or_default();
        if credentials.is_revealed_by(name.as_encoded_bytes()) {
            return Err(CliError::new("--env would hand a provider's secret to the sandbox"));
        }
        if credentials.is_revealed_by(passed.as_encoded_bytes()) {
            let name = name.display();
            return Err(CliError::new(format!("--env {name} would hand a provider's secret to the sandbox")));
        }
        all.push((name, value));
    }
    Ok(all)
}

/// One `--env`.
fn variable(setting: &OsStr) -> (OsString, Option<OsString>) {
    let mut parts = setting.as_bytes().splitn(2, |byte| *byte == b'=').map(|part| OsStr::from_bytes(part).to_owned());
    (parts.next().unwrap_or_default(), parts.next())
}

/// Refuses a command into which the caller's shell has expanded a secret.
pub(crate) fn check_command(config: &OperatorConfig, command: &[OsString]) -> Result<(), CliError> {
    match command.iter().any(|word| config.credentials.is_revealed_by(word.as_encoded_bytes())) {
        true => Err(CliError::new(
            "the command holds a provider's secret; let the sandbox expand the variable, as in: sh -c '... $NAME'",
        )),
        false => Ok(()),
    }
}

/// The placeholders as lines that a shell can source.
pub(crate) fn file(credentials: &Credentials) -> String {
    credentials.variables().map(line).collect()
}

/// A value is quoted only where it must be.
pub(crate) fn line((name, value): (String, String)) -> String {
    match value.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-.:/".contains(&c)) {
        true => format!("{name}={value}\n"),
        false => format!("{name}='{}'\n", value.replace('\'', r"'\''")),
    }
}
