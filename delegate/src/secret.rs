//! Where a key comes from. It is read when it is first needed, and never enters a sandbox.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use weir_limits::Limits;
use weir_limits::delegate::SECRET_BYTES;

/// The source of a key or token.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Secret {
    /// A variable of weir's own environment.
    Env(String),
    /// A file.
    File(PathBuf),
    /// What a program prints.
    Command(Vec<String>),
}

impl Secret {
    /// The caller bounds the wait. An error names the source, and never holds what was read.
    pub(crate) async fn read(&self, directory: &Path, limits: &Limits) -> Result<String, String> {
        match self {
            Self::Env(name) => std::env::var(name).map_err(|_| format!("the variable {name} is not set")),
            Self::File(path) => {
                let path = directory.join(path);
                let reading = async { bounded(tokio::fs::File::open(&path).await?, limits).await };
                reading.await.map_err(|error| format!("cannot read {}: {error}", path.display()))
            }
            Self::Command(words) => {
                let running = async {
                    let mut child = command(words, directory)?.stdin(Stdio::null()).spawn()?;
                    let text = bounded(child.stdout.take().ok_or(std::io::ErrorKind::BrokenPipe)?, limits).await?;
                    let status = child.wait().await?;
                    if status.success() { Ok(text) } else { Err(std::io::Error::other(status.to_string())) }
                };
                running.await.map_err(|error| format!("its command failed: {error}"))
            }
        }
    }
}

/// A program from the operator file, which runs in that file's directory and dies with its handle.
pub(crate) fn command(words: &[String], directory: &Path) -> std::io::Result<Command> {
    let (program, arguments) = words.split_first().ok_or_else(|| std::io::Error::other("the command is empty"))?;
    let directory = std::path::absolute(Path::new(".").join(directory))?;
    let mut command = Command::new(if program.contains('/') { directory.join(program) } else { program.into() });
    command.args(arguments).current_dir(directory).stdout(Stdio::piped()).kill_on_drop(true);
    Ok(command)
}

async fn bounded(source: impl AsyncRead + Unpin, limits: &Limits) -> std::io::Result<String> {
    let mut text = String::new();
    source.take(limits.get(SECRET_BYTES) + 1).read_to_string(&mut text).await?;
    limits.check(SECRET_BYTES, text.len()).map_err(std::io::Error::other)?;
    Ok(text.trim().into())
}
