//! This module reads the secrets of the model and the tool servers, and prepares the operator's
//! commands. Both happen on the host, outside any sandbox.

use std::io;
use std::path::PathBuf;

use weir_limits::Limits;
use weir_limits::delegate::SECRET_BYTES;
use weir_secrets::{HostCommand, SecretReadError, SecretSource, SecretString};

use crate::config::{Config, FileCheck};

/// The context in which the operator file's secrets are read and its commands run.
#[derive(Clone)]
pub(crate) struct HostEnvironment {
    /// The operator file's directory, which relative paths are resolved against.
    directory: PathBuf,
    check_file: Option<FileCheck>,
    limits: Limits,
}

/// An error from reading a secret. It names the secret's source, and never holds what was read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {description}: {source}")]
pub(crate) struct SecretError {
    description: String,
    source: SecretReadError,
}

impl HostEnvironment {
    pub(crate) fn new(config: &Config, limits: &Limits) -> Self {
        Self {
            directory: config.directory(),
            check_file: config.check_file,
            limits: limits.clone(),
        }
    }

    /// Reads a secret from its source. Nothing is cached.
    pub(crate) async fn read_secret(
        &self,
        secret: &SecretSource,
    ) -> Result<SecretString, SecretError> {
        let result = self.read_source(secret).await;
        result.map_err(|source| SecretError {
            description: secret.describe(&self.directory),
            source,
        })
    }

    /// Prepares one of the operator's commands. Fails unless every file that it names passes
    /// [`Config::check_file`].
    pub(crate) fn command(&self, words: &[String]) -> io::Result<HostCommand> {
        let command = HostCommand::new(words, &self.directory);
        if let Some(check) = self.check_file {
            for file in command.referenced_files() {
                check(&file).map_err(|error| {
                    io::Error::other(format!("cannot use {}: {error}", file.display()))
                })?;
            }
        }
        Ok(command)
    }

    async fn read_source(&self, secret: &SecretSource) -> Result<SecretString, SecretReadError> {
        match secret {
            SecretSource::Env(name) => {
                weir_secrets::read_variable(std::env::var_os(name), SECRET_BYTES, &self.limits)
            }
            SecretSource::File(path) => {
                let path = self.directory.join(path);
                let limits = self.limits.clone();
                let read = move || weir_secrets::read_file(&path, SECRET_BYTES, &limits);
                self.limits.file_workers().run("secret files", read).await?
            }
            SecretSource::Command(words) => {
                weir_secrets::read_command_output(&self.command(words)?, SECRET_BYTES, &self.limits)
                    .await
            }
        }
    }
}
