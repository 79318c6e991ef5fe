//! Reading the secrets of the model and the tool servers, and starting the operator's programs.

use std::io;
use std::path::{Path, PathBuf};

use weir_limits::Limits;
use weir_limits::delegate::SECRET_BYTES;
use weir_secrets::{HostCommand, SecretReadError, SecretSource, SecretString};

use crate::Config;

/// Decides whether a file that a command names may be run. See [`Config::check_file`].
pub type FileCheck = fn(&Path) -> io::Result<()>;

/// The host, as the operator file's sources and commands see it.
#[derive(Clone)]
pub(crate) struct HostEnvironment {
    directory: PathBuf,
    check_file: Option<FileCheck>,
    limits: Limits,
}

impl HostEnvironment {
    pub(crate) fn new(config: &Config, limits: &Limits) -> Self {
        Self { directory: config.directory(), check_file: config.check_file, limits: limits.clone() }
    }

    /// Reads a secret afresh. An error names the source, and never holds what was read.
    pub(crate) async fn read_secret(&self, source: &SecretSource) -> Result<SecretString, String> {
        let outcome = self.try_read(source).await;
        outcome.map_err(|error| format!("cannot read {}: {error}", source.describe(&self.directory)))
    }

    /// A command of the operator's, once every file that it names has passed the check.
    pub(crate) fn command(&self, words: &[String]) -> io::Result<HostCommand> {
        let command = HostCommand::new(words, &self.directory);
        if let Some(check) = self.check_file {
            for file in command.referenced_files() {
                check(&file).map_err(|error| io::Error::other(format!("cannot use {}: {error}", file.display())))?;
            }
        }
        Ok(command)
    }

    async fn try_read(&self, source: &SecretSource) -> Result<SecretString, SecretReadError> {
        match source {
            SecretSource::Env(name) => weir_secrets::read_variable(std::env::var_os(name), SECRET_BYTES, &self.limits),
            SecretSource::File(path) => {
                let (path, limits) = (self.directory.join(path), self.limits.clone());
                let read = move || weir_secrets::read_file(&path, SECRET_BYTES, &limits);
                self.limits.file_workers().run("secret files", read).await?
            }
            SecretSource::Command(words) => {
                weir_secrets::read_command_output(&self.command(words)?, SECRET_BYTES, &self.limits).await
            }
        }
    }
}
