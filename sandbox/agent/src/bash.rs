//! This module implements the `run_bash` call, which runs each script in a new shell.
//!
//! It is part of the agent, the process inside a long-lived sandbox that serves calls from the
//! host. A call's [`Terms`] are its timeouts and size limits.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::process::Stdio;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::Signal;
use tokio::process::Command;
use tokio::time::timeout;
use weir_proto::control::{Bash, Ending, Terms, reply};

use crate::launcher::{Launcher, ProcessGroup, shell_status};
use crate::pipe::OutputCapture;

/// The longest script that is passed as an argument. This is half of what the kernel allows for one
/// argument.
const MAX_ARGUMENT_BYTES: usize = 64 << 10;
/// This command reads a longer script from standard input. A syntax error in such a script has no
/// line number.
const STDIN_LOADER: &str =
    r#"IFS= read -rd '' BASH_EXECUTION_STRING; exec </dev/null; eval -- "$BASH_EXECUTION_STRING""#;

/// Runs `script`, and returns when the shell exits. A server that the script left in the background
/// keeps running.
///
/// When `stop` completes, the shell is interrupted, and then killed after the grace period.
pub(super) async fn run(
    launcher: &Launcher,
    script: &str,
    terms: &Terms,
    stop: impl Future,
) -> io::Result<reply::Kind> {
    let (stdout, stdout_writer) = OutputCapture::new()?;
    let (stderr, stderr_writer) = OutputCapture::new()?;
    stdout.start(terms.output_bytes);
    stderr.start(terms.output_bytes);
    let mut child = shell_command(launcher, script)?
        .stdout(stdout_writer)
        .stderr(stderr_writer)
        .spawn()?;
    let group = ProcessGroup::of_child(&child);

    let ending = tokio::select! {
        _ = child.wait() => Ending::Finished,
        _ = stop => {
            group.signal(Signal::INT);
            let stopped = timeout(Duration::from_millis(terms.grace_ms), child.wait()).await.is_ok();
            // A shell's background jobs ignore the interrupt.
            group.signal(Signal::KILL);
            if stopped { Ending::Interrupted } else { Ending::Killed }
        }
    };

    let status = shell_status(child.wait().await?);
    Ok(reply::Kind::Bash(Bash {
        stdout: Some(stdout.take()),
        stderr: Some(stderr.take()),
        status,
        ending: ending.into(),
    }))
}

fn shell_command(launcher: &Launcher, script: &str) -> io::Result<Command> {
    // The shell would run what comes before a NUL, and silently drop the rest.
    if script.contains('\0') {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut command = launcher.command("bash");
    if script.len() <= MAX_ARGUMENT_BYTES {
        command.args(["-c", "--", script]).stdin(Stdio::null());
        return Ok(command);
    }

    let mut script_file = File::from(memfd_create("script", MemfdFlags::CLOEXEC)?);
    script_file.write_all(script.as_bytes())?;
    script_file.rewind()?;
    command.args(["-c", STDIN_LOADER]).stdin(script_file);
    Ok(command)
}
