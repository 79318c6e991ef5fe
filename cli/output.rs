//! This module writes to standard output and standard error.
//!
//! A failed write is remembered, and [`exit_status`] turns it into a failure at exit, so callers
//! need not check writes.

use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::pin::Pin;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use rustix::io::Errno;
use serde_json::Value;
use tokio::io::{AsyncWrite, Stdout};
use weir_daemon::{Report, Reporter};

/// The message for the first write that failed.
static FIRST_WRITE_ERROR: OnceLock<String> = OnceLock::new();

/// A [`Write`] or [`AsyncWrite`] for standard output or standard error, whose failures are
/// remembered.
pub(crate) struct CheckedWriter<T>(pub(crate) T);

impl<T: AsFd> Write for CheckedWriter<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let stream = self.0.as_fd();
        match weir_sys::file::write_all(stream, bytes) {
            Ok(()) => Ok(bytes.len()),
            Err(errno) => {
                let error = errno.into();
                remember_failed_write(stream, &error);
                Err(error)
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsyncWrite for CheckedWriter<Stdout> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.0).poll_write(context, bytes));
        Poll::Ready(written.inspect_err(|error| remember_failed_write(self.0.as_fd(), error)))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = ready!(Pin::new(&mut self.0).poll_flush(context));
        Poll::Ready(flushed.inspect_err(|error| remember_failed_write(self.0.as_fd(), error)))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}

fn remember_failed_write(stream: BorrowedFd<'_>, error: &io::Error) {
    // It is not a failure if the reader has exited, as `head` does, or if the terminal has hung up.
    let errno = Errno::from_io_error(error);
    let has_hung_up =
        errno == Some(Errno::IO) && matches!(rustix::termios::tcgetattr(stream), Err(Errno::IO));
    if errno != Some(Errno::PIPE) && !has_hung_up {
        let name = if stream.as_raw_fd() == io::stderr().as_raw_fd() {
            "error"
        } else {
            "output"
        };
        remember_failure(format!("cannot write to standard {name}: {error}"));
    }
}

/// Makes [`exit_status`] report `cause` and fail, unless an earlier write has already failed.
fn remember_failure(cause: String) {
    FIRST_WRITE_ERROR.get_or_init(|| cause);
}

/// Returns `status`, unless some output could not be written. In that case it prints the cause and
/// returns `failed`.
pub(crate) fn exit_status(status: ExitCode, failed: ExitCode) -> ExitCode {
    let Some(failure) = FIRST_WRITE_ERROR.get() else {
        return status;
    };
    note(failure);
    failed
}

/// Returns whether a write has failed.
pub(crate) fn has_failed() -> bool {
    FIRST_WRITE_ERROR.get().is_some()
}

/// Writes `text` to standard output or standard error, with no newline added.
pub(crate) fn print(stream: impl AsFd, text: &str) {
    let _ = CheckedWriter(stream).write_all(text.as_bytes());
}

/// Prints one line to standard error, after the program's name.
pub(crate) fn note(text: impl std::fmt::Display) {
    print(io::stderr(), &format!("weir: {text}\n"));
}

/// Returns a reporter that prints the daemon's messages to standard error.
pub(crate) fn reporter() -> Reporter {
    Reporter::new(|report| match report {
        Report::Note(text) => note(text),
        Report::Diagnostic(text) => print(io::stderr(), &format!("{text}\n")),
        Report::AuditWriteFailed => remember_failure("a write to the audit log failed".into()),
    })
}

/// Writes bytes that came from a sandbox or from the network. If `stream` is a terminal, control
/// characters are escaped so that the terminal does not act on them.
///
/// An error is remembered like any other. It is returned only so that a caller with more to write
/// can stop.
pub(crate) fn write_untrusted(stream: impl AsFd, bytes: &[u8]) -> io::Result<()> {
    if !stream.as_fd().is_terminal() {
        return CheckedWriter(stream).write_all(bytes);
    }
    let mut escaped = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        if weir_text::is_terminal_control(character) {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    CheckedWriter(stream).write_all(escaped.as_bytes())
}

/// Pretty-prints a JSON value to standard output.
pub(crate) fn print_json(value: &Value) {
    let _ = write_untrusted(io::stdout(), format!("{value:#}\n").as_bytes());
}

/// Returns the time that has passed since `since` in its largest whole unit, such as `5m` or `2d`.
pub(crate) fn format_age(since: SystemTime) -> String {
    match since.elapsed().unwrap_or_default().as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..86_400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
