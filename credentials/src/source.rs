//! Reading the secrets of providers and routes, each of which fails alone.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretString};
use weir_limits::credentials::SECRET_BYTES;
use weir_limits::process::CONFIG_BYTES;
use weir_limits::{Limit, Limits};
use weir_secrets::{HostCommand, SecretReadError, SecretSource};
use zeroize::Zeroizing;

use crate::credentials::CredentialInputs;
use crate::error::SetupError;
use crate::secret::{SHORTEST_SCRUBBED, Secret};

/// Decides whether a file may be used, before it is read or run. An error says why not.
pub type FileCheck<'a> = &'a dyn Fn(&Path) -> Result<(), String>;

/// What each secret's command printed when it last ran, or why it failed.
///
/// Commands are run apart from the loading of everything else, so that a slow one holds nothing up.
#[derive(Clone, Default, PartialEq)]
pub struct CommandOutputs(HashMap<HostCommand, Result<Secret, String>>);

/// The files and commands that secrets have come from.
#[derive(Default)]
pub(crate) struct Used {
    pub(crate) secret_files: Vec<PathBuf>,
    pub(crate) trusted_files: Vec<PathBuf>,
    pub(crate) commands: Vec<HostCommand>,
}

/// Reads sources, and keeps a list of what they use and of those that fail.
pub(crate) struct SourceReader<'a> {
    pub(crate) setup: &'a CredentialInputs<'a>,
    pub(crate) outputs: &'a CommandOutputs,
    pub(crate) check: FileCheck<'a>,
    pub(crate) used: Used,
    pub(crate) failures: Vec<SetupError>,
}

impl CommandOutputs {
    /// Runs a command, and keeps the outcome.
    pub async fn run(&mut self, command: &HostCommand, limits: &Limits) {
        let output = weir_secrets::read_command_output(command, SECRET_BYTES, limits).await.and_then(one_line);
        self.0.insert(command.clone(), output.map(Secret::from).map_err(|error| error.to_string()));
    }
}

impl SourceReader<'_> {
    /// Gives `None` if the source fails, which is noted in `failures`, or if it is a command that has yet to run.
    pub(crate) fn read(&mut self, source: &SecretSource) -> Option<Secret> {
        let CredentialInputs { directory, environment, limits, .. } = *self.setup;
        let outcome = match source {
            SecretSource::Env(name) => {
                let text = weir_secrets::read_variable(environment(name), SECRET_BYTES, limits).and_then(one_line);
                text.map(|text| Some(text.into())).map_err(|error| error.to_string())
            }
            SecretSource::File(path) => self.file(&directory.join(path)).map(Some),
            SecretSource::Command(words) => self.output(HostCommand::new(words, directory)),
        };
        outcome.unwrap_or_else(|cause| {
            self.failures.push(SetupError::Source(source.describe(directory), cause));
            None
        })
    }

    fn file(&mut self, path: &Path) -> Result<Secret, String> {
        self.used.secret_files.push(path.into());
        (self.check)(path)?;
        let text = read_line(path, SECRET_BYTES, self.setup.limits);
        text.map(Secret::from).map_err(|error| error.to_string())
    }

    fn output(&mut self, command: HostCommand) -> Result<Option<Secret>, String> {
        let files = command.referenced_files();
        self.used.trusted_files.extend(files.iter().cloned());
        for file in &files {
            (self.check)(file).map_err(|cause| format!("cannot use {}: {cause}", file.display()))?;
        }
        let output = self.outputs.0.get(&command).cloned();
        if !self.used.commands.contains(&command) {
            self.used.commands.push(command);
        }
        let secret = output.transpose()?;
        // The file of `cat FILE` is as secret as that of `{ file = "FILE" }`.
        if let Some(secret) = &secret {
            self.used.secret_files.extend(files.into_iter().filter(|file| holds(file, secret)));
        }
        Ok(secret)
    }
}

/// The one line in a regular file, without the space around it.
pub fn read_secret_file(path: &Path, limit: Limit, limits: &Limits) -> Result<String, SecretReadError> {
    read_line(path, limit, limits).map(|line| line.expose_secret().to_owned())
}

fn read_line(path: &Path, limit: Limit, limits: &Limits) -> Result<SecretString, SecretReadError> {
    // Every reload reads the file again, which a pipe would not allow.
    weir_files::open(path)?;
    weir_secrets::read_file(path, limit, limits).and_then(one_line)
}

/// These secrets go into headers, where a control character could start another.
fn one_line(text: SecretString) -> Result<SecretString, SecretReadError> {
    if text.expose_secret().contains(char::is_control) { Err(SecretReadError::NotOneLine) } else { Ok(text) }
}

/// Whether a file, no larger than an operator file may be, has the secret in it.
fn holds(file: &Path, secret: &Secret) -> bool {
    let Ok(content) = weir_files::read(file, CONFIG_BYTES.row().default).map(Zeroizing::new) else { return false };
    secret.expose().len() >= SHORTEST_SCRUBBED && memchr::memmem::find(&content, secret.expose().as_bytes()).is_some()
}
