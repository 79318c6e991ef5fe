//! This module builds a sandbox's environment variables. They never contain a secret: each
//! credential provider's variable holds a placeholder, which the supervisor replaces with the
//! secret in outgoing requests.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use weir_credentials::Credentials;

use crate::config::operator::OperatorConfig;
use crate::error::DaemonError;

/// Returns the providers' placeholder variables, followed by the variables from `--env` flags.
///
/// A value of `None` means that the variable is inherited from this process. A flag that would
/// inherit a provider's variable is ignored, so the placeholder stays. A flag that would reveal a
/// secret in any other way is an error.
pub fn variables(
    config: &OperatorConfig,
    env_flags: &[impl AsRef<OsStr>],
) -> Result<Vec<(OsString, Option<OsString>)>, DaemonError> {
    let credentials = &config.credentials;
    let mut variables: Vec<_> = credentials
        .variables()
        .map(|(name, placeholder)| (name.into(), Some(placeholder.into())))
        .collect();

    for flag in env_flags {
        let (name, value) = parse_env_flag(flag.as_ref());
        if value.is_none()
            && credentials
                .variables()
                .any(|(provider_variable, _)| name == *provider_variable)
        {
            continue;
        }
        if credentials.is_revealed_by(name.as_encoded_bytes()) {
            return Err(DaemonError::SecretInVariableName);
        }
        let effective_value = value
            .clone()
            .or_else(|| std::env::var_os(&name))
            .unwrap_or_default();
        if credentials.is_revealed_by(effective_value.as_encoded_bytes()) {
            return Err(DaemonError::SecretInVariable(name));
        }
        variables.push((name, value));
    }
    Ok(variables)
}

/// Splits `NAME` or `NAME=VALUE` into the name and the optional value.
fn parse_env_flag(flag: &OsStr) -> (OsString, Option<OsString>) {
    let mut parts = flag
        .as_bytes()
        .splitn(2, |byte| *byte == b'=')
        .map(|part| OsStr::from_bytes(part).to_owned());
    let name = parts.next().unwrap_or_default();
    (name, parts.next())
}

/// Rejects a command line into which the user's shell has expanded a secret.
pub fn check_command(config: &OperatorConfig, command: &[OsString]) -> Result<(), DaemonError> {
    if command.iter().any(|argument| {
        config
            .credentials
            .is_revealed_by(argument.as_encoded_bytes())
    }) {
        return Err(DaemonError::SecretInCommand);
    }
    Ok(())
}

/// Returns the providers' placeholder variables as lines that a shell can source.
pub fn placeholder_assignments(credentials: &Credentials) -> String {
    credentials
        .variables()
        .map(|(name, placeholder)| shell_assignment(&name, &placeholder))
        .collect()
}

/// Returns the line `NAME=VALUE`, with the value quoted only if a shell needs that.
pub fn shell_assignment(name: &str, value: &str) -> String {
    if value
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte))
    {
        format!("{name}={value}\n")
    } else {
        format!("{name}='{}'\n", value.replace('\'', r"'\''"))
    }
}
