//! Reads the secrets of providers and inference routes from their sources: variables, files and
//! commands.
//!
//! A secret that cannot be read is recorded as a failure, and does not stop the others from being
//! read.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use weir_limits::credentials::SECRET_BYTES;
use weir_limits::process::CONFIG_BYTES;
use weir_limits::{Limit, Limits};
use weir_secrets::{HostCommand, SecretReadError, SecretSource};
use zeroize::Zeroizing;

use crate::config::{CredentialInputs, FileCheck};
use crate::error::{SetupError, SourceError};
use crate::secret::{MIN_REDACTED_BYTES, Secret};

/// The outcome of the latest run of each command that prints a secret.
///
/// Commands run separately from the rest of loading, so that a slow command does not delay a
/// reload.
#[derive(Clone, Default, PartialEq)]
pub struct CommandOutputs(HashMap<HostCommand, CommandOutcome>);

#[derive(Clone)]
enum CommandOutcome {
    Printed(Secret),
    Failed(Arc<SecretReadError>),
}

/// The files and commands that secrets have been read from.
#[derive(Default)]
pub(crate) struct UsedSources {
    /// The files and sockets that the sandbox must not see.
    pub(crate) secret_files: Vec<PathBuf>,
    /// The files that the sandbox must not change.
    pub(crate) trusted_files: Vec<PathBuf>,
    pub(crate) commands: Vec<HostCommand>,
}

/// Reads secrets, and records which sources it has used and which have failed.
pub(crate) struct SourceReader<'a> {
    pub(crate) inputs: &'a CredentialInputs<'a>,
    pub(crate) command_outputs: &'a CommandOutputs,
    pub(crate) check_file: FileCheck<'a>,
    pub(crate) used: UsedSources,
    pub(crate) failures: Vec<SetupError>,
}

impl CommandOutputs {
    /// Runs `command`, and stores the secret that it prints or the reason why it failed.
    pub async fn run(&mut self, command: &HostCommand, limits: &Limits) {
        let output = weir_secrets::read_command_output(command, SECRET_BYTES, limits).await;
        let outcome = match output.and_then(require_one_line) {
            Ok(text) => CommandOutcome::Printed(text.into()),
            Err(error) => CommandOutcome::Failed(Arc::new(error)),
        };
        self.0.insert(command.clone(), outcome);
    }
}

/// Two failures are equal if they would be reported with the same message.
impl PartialEq for CommandOutcome {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Printed(secret), Self::Printed(other)) => secret == other,
            (Self::Failed(error), Self::Failed(other)) => error.to_string() == other.to_string(),
            _ => false,
        }
    }
}

impl SourceReader<'_> {
    /// Reads one secret. Returns `None` if the source fails, which is recorded in `failures`, or if
    /// the source is a command that has not run yet.
    pub(crate) fn read(&mut self, source: &SecretSource) -> Option<Secret> {
        let directory = self.inputs.directory;
        let outcome = match source {
            SecretSource::Env(name) => self.read_variable(name).map(Some),
            SecretSource::File(path) => self.read_file(&directory.join(path)).map(Some),
            SecretSource::Command(words) => {
                self.read_command_output(HostCommand::new(words, directory))
            }
        };
        match outcome {
            Ok(secret) => secret,
            Err(error) => {
                let description = source.describe(directory);
                self.failures.push(SetupError::UnreadableSecret {
                    description,
                    source: error,
                });
                None
            }
        }
    }

    fn read_variable(&self, name: &str) -> Result<Secret, SourceError> {
        let value = (self.inputs.environment)(name);
        let text = weir_secrets::read_variable(value, SECRET_BYTES, self.inputs.limits)?;
        Ok(require_one_line(text)?.into())
    }

    fn read_file(&mut self, path: &Path) -> Result<Secret, SourceError> {
        self.used.secret_files.push(path.into());
        (self.check_file)(path).map_err(SourceError::RejectedFile)?;
        Ok(read_one_line(path, SECRET_BYTES, self.inputs.limits)?.into())
    }

    /// Checks the files that `command` names, and returns what it printed when it last ran. It does
    /// not run it.
    fn read_command_output(&mut self, command: HostCommand) -> Result<Option<Secret>, SourceError> {
        let files = command.referenced_files();
        self.used.trusted_files.extend(files.iter().cloned());
        for path in &files {
            (self.check_file)(path).map_err(|source| SourceError::RejectedCommandFile {
                path: path.clone(),
                source,
            })?;
        }

        let outcome = self.command_outputs.0.get(&command);
        if !self.used.commands.contains(&command) {
            self.used.commands.push(command);
        }
        match outcome {
            None => Ok(None),
            Some(CommandOutcome::Failed(error)) => Err(SourceError::Command(Arc::clone(error))),
            Some(CommandOutcome::Printed(secret)) => {
                // The file in `cat FILE` must be hidden just like the one in `{ file = "FILE" }`.
                self.used
                    .secret_files
                    .extend(files.into_iter().filter(|path| file_contains(path, secret)));
                Ok(Some(secret.clone()))
            }
        }
    }
}

/// Reads the single line in a regular file, without the whitespace around it.
pub fn read_secret_file(
    path: &Path,
    limit: Limit,
    limits: &Limits,
) -> Result<String, SecretReadError> {
    Ok(read_one_line(path, limit, limits)?
        .expose_secret()
        .to_owned())
}

fn read_one_line(
    path: &Path,
    limit: Limit,
    limits: &Limits,
) -> Result<SecretString, SecretReadError> {
    // Opening rejects anything but a regular file. Every reload reads the file again, which a pipe
    // would not allow.
    let _regular_file = weir_files::open(path)?;
    require_one_line(weir_secrets::read_file(path, limit, limits)?)
}

/// Rejects control characters. These secrets go into headers, where a line break would start
/// another header.
fn require_one_line(text: SecretString) -> Result<SecretString, SecretReadError> {
    if text.expose_secret().contains(char::is_control) {
        Err(SecretReadError::NotOneLine)
    } else {
        Ok(text)
    }
}

/// Returns whether the file contains `secret`. A file that is larger than an operator file may be
/// is not searched.
fn file_contains(path: &Path, secret: &Secret) -> bool {
    let Ok(content) = weir_files::read(path, CONFIG_BYTES.row().default).map(Zeroizing::new) else {
        return false;
    };
    let needle = secret.expose().as_bytes();
    // A shorter secret could occur in an unrelated file by chance.
    needle.len() >= MIN_REDACTED_BYTES && memchr::memmem::find(&content, needle).is_some()
}
