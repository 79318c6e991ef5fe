//! One client connection to a supervisor's control socket, and the mapping of its failures to
//! [`SandboxError`].
//!
//! The client sends *commands*, and the supervisor sends an *answer* to each
//! (`proto/control.proto`). The first command, `Attach`, is the handshake. When the socket fails,
//! the sandbox's directory tells why: its record file exists for as long as the sandbox does, and
//! its lock is held for as long as a supervisor runs.

use std::io;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::sleep;
use weir_limits::backend::{ANSWER_WAIT, LIFECYCLE_TIMEOUT};
use weir_limits::{Deadline, Limit, Limits};
use weir_proto::control::{
    Answer, Attach, Attached, Command, Request, Terms as CallLimits, answer, command, request,
};

use crate::directory::SandboxDir;
use crate::error::SandboxError;
use crate::socket::{self, RETRY_INTERVAL};
use crate::wire::{self, MAX_SMALL_FRAME_BYTES};

/// A connection to a running sandbox's supervisor, on which the handshake has completed.
pub(crate) struct ControlConnection {
    pub(crate) stream: BufReader<UnixStream>,
    /// The supervisor's answer to the handshake.
    attached: Attached,
}

/// Selects what opening a connection does to a suspended sandbox.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfSuspended {
    Resume,
    /// The sandbox stays suspended, and the error is [`SandboxError::Suspended`].
    Fail,
}

impl ControlConnection {
    /// Connects to the sandbox's supervisor, or returns `None` if no supervisor is running.
    ///
    /// It waits for a supervisor that is still starting or is exiting.
    pub(crate) async fn open(
        dir: &SandboxDir,
        if_suspended: IfSuspended,
        limits: &Limits,
    ) -> Result<Option<Self>, SandboxError> {
        let resume = if_suspended == IfSuspended::Resume;
        let deadline = Deadline::total(limits, LIFECYCLE_TIMEOUT);
        loop {
            let handshake = async {
                let mut stream = BufReader::new(socket::connect(&dir.path).await?);
                let answer =
                    send_command(&mut stream, command::Kind::Attach(Attach { resume }), None)
                        .await?;
                io::Result::Ok((stream, answer))
            };
            let outcome = Deadline::total(limits, ANSWER_WAIT)
                .run(handshake)
                .await
                .map_err(|timeout| {
                    dir.unreachable(format_args!("its supervisor does not answer; {timeout}"))
                })?;
            match outcome {
                Ok((stream, answer::Kind::Attached(attached))) => {
                    return Ok(Some(Self { stream, attached }));
                }
                Ok((_, other)) => return Err(error_for_answer(dir, other)),
                Err(error) if !is_disconnected(&error) => return Err(dir.unreachable(error)),
                Err(_) => {}
            }

            // Nothing is listening: the sandbox is gone, or has no supervisor, or has one that is
            // starting or exiting.
            dir.check_record()?;
            if dir.lock_holder().map_err(SandboxError::State)?.is_none() {
                return Ok(None);
            }
            deadline
                .run(sleep(RETRY_INTERVAL))
                .await
                .map_err(|timeout| dir.unreachable(timeout))?;
        }
    }

    /// Connects to a sandbox that must already be running. It never starts or resumes one.
    pub(crate) async fn open_running(
        dir: &SandboxDir,
        limits: &Limits,
    ) -> Result<Self, SandboxError> {
        match Self::open(dir, IfSuspended::Fail, limits).await? {
            Some(connection) => Ok(connection),
            // A sandbox that is suspended to disk has no supervisor.
            None if dir.snapshot_path().exists() => Err(SandboxError::Suspended(dir.id.clone())),
            None => Err(dir.unreachable("its supervisor is not running")),
        }
    }

    /// Returns the limits that the sandbox applies to each call.
    pub(crate) fn call_limits(&self) -> CallLimits {
        self.attached.terms.unwrap_or_default()
    }

    /// Returns the longest that a call can spend in the supervisor, beyond the operation's own
    /// timeout.
    pub(crate) fn max_call_overhead(&self) -> Duration {
        Duration::from_millis(self.attached.patience_ms)
    }

    /// Returns whether opening this connection resumed the sandbox.
    pub(crate) fn resumed_sandbox(&self) -> bool {
        self.attached.resumed
    }

    /// Returns whether an idle connection is still open. It asks the kernel, because the runtime
    /// may not yet have noticed that the supervisor exited.
    pub(crate) fn is_open(&self) -> bool {
        rustix::net::recv(
            self.stream.get_ref(),
            &mut [0],
            RecvFlags::PEEK | RecvFlags::DONTWAIT,
        ) == Err(Errno::AGAIN)
    }
}

/// Sends a command, followed by any request that it carries for the agent inside the sandbox, and
/// reads the supervisor's answer.
pub(crate) async fn send_command(
    stream: &mut BufReader<UnixStream>,
    command: command::Kind,
    request: Option<request::Kind>,
) -> io::Result<answer::Kind> {
    let mut frames = wire::append(
        Vec::new(),
        &Command {
            kind: Some(command),
        },
    )?;
    if request.is_some() {
        frames = wire::append(frames, &Request { kind: request })?;
    }
    // A supervisor that rejects the command stops reading, so the write may fail. Its answer says
    // why.
    let _ = stream.write_all(&frames).await;
    // The request may hold a large file, so it is freed before the wait for the answer.
    drop(frames);

    let answer: Answer = wire::receive(stream, MAX_SMALL_FRAME_BYTES).await?;
    answer
        .kind
        .ok_or_else(|| io::Error::other("its supervisor is another version of weir"))
}

/// Converts an answer other than the expected one into an error.
pub(crate) fn error_for_answer(dir: &SandboxDir, answer: answer::Kind) -> SandboxError {
    match answer {
        answer::Kind::Suspended(_) => SandboxError::Suspended(dir.id.clone()),
        answer::Kind::Exceeded(exceeded) => match Limit::find(&exceeded.limit) {
            Some(limit) => SandboxError::Exceeded {
                limit,
                figure: exceeded.figure,
            },
            None => dir.unreachable(format_args!("the limit {} was reached", exceeded.limit)),
        },
        answer::Kind::Failed(cause) => dir.unreachable(cause),
        _ => dir.unreachable("its supervisor sent an unexpected answer"),
    }
}

/// Explains a connection that broke before the supervisor answered, by looking at the sandbox's
/// state on disk.
pub(crate) fn error_for_broken_connection(dir: &SandboxDir, error: io::Error) -> SandboxError {
    match dir.check_record() {
        Err(gone) => gone,
        Ok(()) if dir.is_suspended() => SandboxError::Suspended(dir.id.clone()),
        Ok(()) if is_disconnected(&error) => dir.unreachable("it ended during the call"),
        Ok(()) => dir.unreachable(error),
    }
}

/// Returns whether the error means that no supervisor is at the other end of the socket.
fn is_disconnected(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    matches!(
        error.kind(),
        NotFound | ConnectionRefused | ConnectionReset | UnexpectedEof
    )
}
