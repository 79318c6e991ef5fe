//! Reading a secret, within a bound on its size and on the wait for it.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use tokio::io::AsyncReadExt;
use tokio::runtime::Handle;
use weir_limits::credentials::COMMAND_WAIT;
use weir_limits::{Deadline, Exceeded, Limit, Limits};
use zeroize::Zeroizing;

use crate::HostCommand;

/// A secret without the space around it. It is never empty, and is wiped when it is dropped.
pub type SecretText = Zeroizing<String>;

/// Why a secret was not read.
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

/// The secret in a variable's value, whose size `limit` bounds.
pub fn read_variable(value: Option<OsString>, limit: Limit, limits: &Limits) -> Result<SecretText, SecretReadError> {
    let bytes = Zeroizing::new(value.ok_or(SecretReadError::Unset)?.into_encoded_bytes());
    limits.check(limit, bytes.len())?;
    trimmed(&bytes)
}

/// The secret in a file, whose size `limit` bounds. This blocks.
pub fn read_file(path: &Path, limit: Limit, limits: &Limits) -> Result<SecretText, SecretReadError> {
    match weir_files::read(path, limits.get(limit)) {
        Ok(bytes) => trimmed(&Zeroizing::new(bytes)),
        Err(error) if error.kind() == ErrorKind::FileTooLarge => Err(limits.hit(limit).into()),
        Err(error) => Err(error.into()),
    }
}

/// The secret that a command prints, whose size `limit` bounds, within `credentials.command_wait`.
pub async fn read_command_output(
    command: &HostCommand,
    limit: Limit,
    limits: &Limits,
) -> Result<SecretText, SecretReadError> {
    let (mut process, runtime) = (command.to_command()?, Handle::current());
    // Starting a program waits for its file, which may be on a stalled disk.
    let start = move || {
        let _context = runtime.enter();
        process.stdin(Stdio::null()).spawn()
    };
    let run = async {
        let mut child = limits.file_workers().run("secret commands", start).await??;
        // A buffer that never grows leaves no copy behind.
        let mut bytes = Zeroizing::new(vec![0; limits.size(limit) + 1]);
        let mut length = 0;
        while let Some(stdout) = &mut child.stdout {
            match stdout.read(&mut bytes[length..]).await? {
                0 => break,
                count => length += count,
            }
            limits.check(limit, length)?;
        }
        let status = child.wait().await?;
        if status.success() { trimmed(&bytes[..length]) } else { Err(SecretReadError::Failed(status)) }
    };
    Deadline::total(limits, COMMAND_WAIT).run(run).await?
}

fn trimmed(bytes: &[u8]) -> Result<SecretText, SecretReadError> {
    match str::from_utf8(bytes).map_err(|_| SecretReadError::NotText)?.trim_start_matches('\u{feff}').trim() {
        "" => Err(SecretReadError::Empty),
        text => Ok(Zeroizing::new(text.into())),
    }
}
