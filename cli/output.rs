//! Writing to standard output and standard error.
//!
//! A write that fails is remembered, and [`finish`] turns it into the exit status. So callers need not check.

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

/// What went wrong with the first write that failed.
static FIRST_WRITE_ERROR: OnceLock<String> = OnceLock::new();

/// Standard output or standard error, for code that wants a [`Write`] or an [`AsyncWrite`]. Its failures reach
/// [`finish`].
pub(crate) struct CheckedWriter<T>(pub(crate) T);

impl<T: AsFd> Write for CheckedWriter<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let stream = self.0.as_fd();
        let Err(errno) = weir_sys::file::write_all(stream, bytes) else { return Ok(bytes.len()) };
        let error = errno.into();
        remember_failed_write(stream, &error);
        Err(error)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsyncWrite for CheckedWriter<Stdout> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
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
    // A reader that has gone, as `head` does, or a terminal that has hung up, wants nothing more.
    let errno = Errno::from_io_error(error);
    let has_hung_up = errno == Some(Errno::IO) && rustix::termios::tcgetattr(stream).is_err_and(|why| why == Errno::IO);
    if errno != Some(Errno::PIPE) && !has_hung_up {
        let name = if stream.as_raw_fd() == io::stderr().as_raw_fd() { "error" } else { "output" };
        remember_failure(format!("cannot write to standard {name}: {error}"));
    }
}

/// Makes [`finish`] report `cause` and fail, unless another write has failed first.
fn remember_failure(cause: String) {
    FIRST_WRITE_ERROR.get_or_init(|| cause);
}

/// The exit status: `status`, or `failed` if some output could not be written.
pub(crate) fn exit_status(status: ExitCode, failed: ExitCode) -> ExitCode {
    let Some(failure) = FIRST_WRITE_ERROR.get() else { return status };
    note(failure);
    failed
}

/// Whether a write has failed, which [`finish`] will report.
pub(crate) fn has_failed() -> bool {
    FIRST_WRITE_ERROR.get().is_some()
}

pub(crate) fn print(stream: impl AsFd, text: &str) {
    let _ = CheckedWriter(stream).write_all(text.as_bytes());
}

/// One line on standard error, under weir's name.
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

/// Byte for byte, except to a terminal, which must not take a sandbox's text for commands.
///
/// The error only tells a caller with more to write that it can stop.
pub(crate) fn write_untrusted(stream: impl AsFd, bytes: &[u8]) -> io::Result<()> {
    if !stream.as_fd().is_terminal() {
        return CheckedWriter(stream).write_all(bytes);
    }
    let mut escaped = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        match character {
            _ if weir_text::is_terminal_control(character) => {
                escaped.extend(format!("\\u{:04x}", u32::from(character)).chars())
            }
            _ => escaped.push(character),
        }
    }
    CheckedWriter(stream).write_all(escaped.as_bytes())
}

pub(crate) fn print_json(value: &Value) {
    let _ = write_untrusted(io::stdout(), format!("{value:#}\n").as_bytes());
}

pub(crate) fn format_age(since: SystemTime) -> String {
    match since.elapsed().unwrap_or_default().as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..86_400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
