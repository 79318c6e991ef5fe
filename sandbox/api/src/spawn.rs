//! Starts the supervisor process of a long-lived sandbox, and waits until it is ready.

use std::io;
use std::path::Path;
use std::process::Stdio;

use tokio::io::AsyncReadExt;
use tokio::process::{ChildStderr, Command};
use weir_proto::control::Ready;

use crate::claim::EXIT_ALREADY_CLAIMED;
use crate::sandboxes::StartKind;
use crate::wire::{self, MAX_SMALL_FRAME_BYTES};

/// The arguments of one run of `weir sandbox supervise`.
pub(crate) struct SupervisorCommand<'a> {
    pub(crate) weir_binary: &'a Path,
    pub(crate) state_dir: &'a Path,
    pub(crate) id: &'a str,
    /// Whether the sandbox has never run before.
    pub(crate) is_new: bool,
    /// Receives each warning that the supervisor prints while it starts.
    pub(crate) on_warning: fn(&str),
}

impl SupervisorCommand<'_> {
    /// Starts the supervisor and waits until it is ready. Returns `None` if another supervisor
    /// claimed the sandbox first.
    ///
    /// If the supervisor fails to start, the error's text is what it printed.
    pub(crate) async fn spawn(&self) -> io::Result<Option<StartKind>> {
        let mut command = Command::new(self.weir_binary);
        command.args(["sandbox", "supervise", self.id]);
        if self.is_new {
            command.arg("--new");
        }
        command
            .env("WEIR_STATE_DIR", self.state_dir)
            .current_dir("/");
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot run {}: {error}", self.weir_binary.display()),
            )
        })?;
        let mut stdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let stderr = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;

        // A supervisor that is ready writes one frame, and then closes both pipes.
        let (ready, printed) = tokio::join!(
            wire::receive::<Ready>(&mut stdout, MAX_SMALL_FRAME_BYTES),
            read_start_of(stderr)
        );
        if let Ok(ready) = ready {
            for line in printed.lines() {
                (self.on_warning)(strip_program_name(line));
            }
            for warning in &ready.warnings {
                (self.on_warning)(&format!("warning: {warning}"));
            }
            return Ok(Some(if ready.cold {
                StartKind::Cold
            } else {
                StartKind::Resumed
            }));
        }

        let status = child.wait().await?;
        if status.code() == Some(EXIT_ALREADY_CLAIMED.into()) {
            return Ok(None);
        }
        match printed.trim_end() {
            "" => Err(io::Error::other(format!("its supervisor ended ({status})"))),
            message => Err(io::Error::other(strip_program_name(message))),
        }
    }
}

/// Reads the pipe to its end, and returns only the start of what was written, so that memory stays
/// bounded.
async fn read_start_of(mut stderr: ChildStderr) -> String {
    let mut start = Vec::new();
    if (&mut stderr)
        .take(MAX_SMALL_FRAME_BYTES)
        .read_to_end(&mut start)
        .await
        .is_ok()
    {
        let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
    }
    String::from_utf8_lossy(&start).into_owned()
}

fn strip_program_name(message: &str) -> &str {
    message.strip_prefix("weir: ").unwrap_or(message)
}
