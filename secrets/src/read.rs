//! Reads a secret from each kind of source, with a limit on its size and a timeout for commands.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use secrecy::SecretString;
use tokio::io::AsyncReadExt;
use tokio::runtime::Handle;
use weir_limits::credentials::COMMAND_WAIT;
use weir_limits::{Deadline, Exceeded, Limit, Limits};
use zeroize::Zeroizing;

use crate::command::HostCommand;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// The reason why a secret could not be read. In the messages, "it" is the secret's source.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum SecretReadError {
    #[error("it is not set")]
    Unset,
    #[error("it is empty")]
    Empty,
    #[error("it is not UTF-8 text")]
    NotText,
    #[error("it is not one line of text")]
    NotOneLine,
    #[error("it ended with {0}")]
    Failed(ExitStatus),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Limit(#[from] Exceeded),
}

/// Returns the secret in `value`, which is an environment variable's. `limit` bounds its size.
pub fn read_variable(
    value: Option<OsString>,
    limit: Limit,
    limits: &Limits,
) -> Result<SecretString, SecretReadError> {
    let bytes = Zeroizing::new(value.ok_or(SecretReadError::Unset)?.into_encoded_bytes());
    limits.check(limit, bytes.len())?;
    parse_secret(&bytes)
}

/// Reads the secret in a file. `limit` bounds its size. This blocks on the file system.
pub fn read_file(
    path: &Path,
    limit: Limit,
    limits: &Limits,
) -> Result<SecretString, SecretReadError> {
    match weir_files::read(path, limits.get(limit)) {
        Ok(bytes) => parse_secret(&Zeroizing::new(bytes)),
        Err(error) if error.kind() == ErrorKind::FileTooLarge => Err(limits.hit(limit).into()),
        Err(error) => Err(error.into()),
    }
}

/// Runs a command and returns the secret that it prints. `limit` bounds its size, and the command
/// is killed if it runs for longer than `credentials.command_wait`.
pub async fn read_command_output(
    command: &HostCommand,
    limit: Limit,
    limits: &Limits,
) -> Result<SecretString, SecretReadError> {
    Deadline::total(limits, COMMAND_WAIT)
        .run(run_command(command, limit, limits))
        .await?
}

async fn run_command(
    command: &HostCommand,
    limit: Limit,
    limits: &Limits,
) -> Result<SecretString, SecretReadError> {
    // A worker starts the program, because that blocks on the program's file, which may be on a
    // stalled disk.
    let mut process = command.to_command()?;
    let runtime = Handle::current();
    let spawn = move || {
        let _context = runtime.enter();
        process.stdin(Stdio::null()).spawn()
    };
    let mut child = limits
        .file_workers()
        .run("secret commands", spawn)
        .await??;

    // The buffer never grows, so it leaves no copy of the secret in freed memory. The extra byte
    // reveals too long an output.
    let mut output = Zeroizing::new(vec![0; limits.size(limit) + 1]);
    let mut length = 0;
    while let Some(stdout) = &mut child.stdout {
        match stdout.read(&mut output[length..]).await? {
            0 => break,
            count => length += count,
        }
        limits.check(limit, length)?;
    }

    let status = child.wait().await?;
    if status.success() {
        parse_secret(&output[..length])
    } else {
        Err(SecretReadError::Failed(status))
    }
}

/// Decodes UTF-8, and removes a byte-order mark and the surrounding whitespace.
fn parse_secret(bytes: &[u8]) -> Result<SecretString, SecretReadError> {
    let text = str::from_utf8(bytes).map_err(|_| SecretReadError::NotText)?;
    match text.trim_start_matches(BYTE_ORDER_MARK).trim() {
        "" => Err(SecretReadError::Empty),
        secret => Ok(secret.into()),
    }
}
