//! `run_bash`: a new shell for each call.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use tokio::time::timeout;
use weir_proto::control::{Bash, Ending, Terms, reply};

use super::pipe::Tap;
use super::{Job, Launcher, status};

/// Ends when the shell does: a server that it left in the background runs on.
pub(super) async fn run(
    launcher: &Launcher,
    script: &str,
    terms: &Terms,
    stop: impl Future,
) -> io::Result<reply::Kind> {
    let ((stdout, out), (stderr, err)) = (Tap::new()?, Tap::new()?);
    stdout.keep(terms.output_bytes);
    stderr.keep(terms.output_bytes);
    let mut child =
        launcher.command("bash").args(["-c", "--", script]).stdin(Stdio::null()).stdout(out).stderr(err).spawn()?;
    let job = Job::of(&child);
    let ending = tokio::select! {
        _ = child.wait() => Ending::Finished,
        _ = stop => {
            job.signal(Signal::INT);
            let stopped = timeout(Duration::from_millis(terms.grace_ms), child.wait()).await.is_ok();
            // A shell's background jobs ignore the interrupt.
            job.signal(Signal::KILL);
            if stopped { Ending::Interrupted } else { Ending::Killed }
        }
    };
    let status = status(child.wait().await?);
    Ok(reply::Kind::Bash(Bash {
        stdout: Some(stdout.take()),
        stderr: Some(stderr.take()),
        status,
        ending: ending.into(),
    }))
}
