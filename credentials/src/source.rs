//! Reading a secret from a variable, a file or a command.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use weir_limits::credentials::{COMMAND_WAIT, SECRET_BYTES};
use weir_limits::{Deadline, Exceeded, Limit, Limits};

use crate::secret::Secret;
use crate::set::{Files, Setup};

/// Where a secret comes from. It is never in the operator file itself.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Written")]
#[schemars(with = "Table")]
pub(crate) enum Source {
    Env(String),
    File(PathBuf),
    Command(String, Vec<String>),
}

/// Takes anything, since serde's own error would quote a secret that was written in place of its source.
#[derive(Deserialize)]
#[serde(untagged)]
enum Written {
    Source(Table),
    Other(serde::de::IgnoredAny),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Table {
    env: Option<String>,
    file: Option<PathBuf>,
    command: Option<Vec<String>>,
}

/// Why a secret was not read.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum SourceError {
    #[error("it is not set")]
    Unset,
    #[error("it is empty")]
    Empty,
    #[error("it is not one line of UTF-8 text")]
    NotOneLine,
    #[error("it is not a regular file")]
    NotAFile,
    #[error("it ended with {0}")]
    Failed(ExitStatus),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Limit(#[from] Exceeded),
}

impl TryFrom<Written> for Source {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        match written {
            Written::Source(Table { env: Some(name), file: None, command: None }) => Ok(Self::Env(name)),
            Written::Source(Table { env: None, file: Some(path), command: None }) => Ok(Self::File(path)),
            Written::Source(Table { env: None, file: None, command: Some(mut words) }) if !words.is_empty() => {
                Ok(Self::Command(words.remove(0), words))
            }
            _ => Err(r#"a secret's source is { env = "NAME" }, { file = "PATH" } or { command = ["PROGRAM", "ARG"] }"#),
        }
    }
}

impl Source {
    /// Also notes in `files` what it reads or runs.
    pub(crate) async fn read(&self, setup: &Setup<'_>, files: &mut Files) -> Result<Secret, crate::SetupError> {
        let (what, bytes) = match self {
            Self::Env(name) => {
                let value = (setup.environment)(name).map(|value| value.into_encoded_bytes());
                (format!("the variable {name}"), value.ok_or(SourceError::Unset))
            }
            Self::File(path) => {
                let path = setup.directory.join(path);
                files.secret.push(path.clone());
                (format!("the file {}", path.display()), read_file(&path, SECRET_BYTES, setup.limits))
            }
            Self::Command(program, arguments) => {
                // A script that the sandbox could change would be its way onto the host at the next start.
                let named = std::iter::once(program).chain(arguments).map(|word| setup.directory.join(word));
                files.trusted.extend(named.filter(|path| path.is_file()));
                (format!("the output of `{program}`"), output(program, arguments, setup).await)
            }
        };
        let line = bytes.and_then(|bytes| one_line(&bytes, setup.limits));
        line.map(Secret::new).map_err(|error| crate::SetupError::Source(what, error))
    }
}

/// The one line in a regular file, without the space around it.
pub fn read_secret_file(path: &Path, limit: Limit, limits: &Limits) -> Result<String, SourceError> {
    one_line(&read_file(path, limit, limits)?, limits)
}

pub(crate) fn read_file(path: &Path, limit: Limit, limits: &Limits) -> Result<Vec<u8>, SourceError> {
    // Opening a pipe would wait for its writer.
    if !path.metadata()?.is_file() {
        return Err(SourceError::NotAFile);
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(limits.get(limit) + 1).read_to_end(&mut bytes)?;
    limits.check(limit, bytes.len())?;
    Ok(bytes)
}

fn one_line(bytes: &[u8], limits: &Limits) -> Result<String, SourceError> {
    limits.check(SECRET_BYTES, bytes.len())?;
    match str::from_utf8(bytes).map(|text| text.trim_start_matches('\u{feff}').trim()) {
        Ok("") => Err(SourceError::Empty),
        Ok(line) if !line.contains(char::is_control) => Ok(line.into()),
        _ => Err(SourceError::NotOneLine),
    }
}

/// It runs beside the operator file, and not in a project whose files a sandbox may have written.
async fn output(program: &str, arguments: &[String], setup: &Setup<'_>) -> Result<Vec<u8>, SourceError> {
    let directory = std::path::absolute(setup.directory.join("."))?;
    let mut command = Command::new(if program.contains('/') { directory.join(program) } else { program.into() });
    command.args(arguments).current_dir(directory).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn()?;
    let finish = async {
        let mut bytes = Vec::new();
        if let Some(stdout) = child.stdout.take() {
            stdout.take(setup.limits.get(SECRET_BYTES) + 1).read_to_end(&mut bytes).await?;
        }
        setup.limits.check(SECRET_BYTES, bytes.len())?;
        let status = child.wait().await?;
        if status.success() { Ok(bytes) } else { Err(SourceError::Failed(status)) }
    };
    Deadline::total(setup.limits, COMMAND_WAIT).run(finish).await?
}
