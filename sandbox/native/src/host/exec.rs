//! This module is the client side of `exec`. It connects this process's streams, terminal and
//! signals to a command in a long-lived sandbox. The agent, a process in that sandbox which serves
//! calls from the host, runs the command.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread;

use prost::bytes::Bytes;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Notify, mpsc};
use weir_backend::wire::{self, MAX_CHUNK_BYTES, MAX_SMALL_FRAME_BYTES};
use weir_limits::Limits;
use weir_proto::control::{self, Empty, Input, Output, Request, Window, input, output, request};
use weir_sys::file::write_all;

use super::escape_filter::EscapeFilter;
use super::exit_status::{report_start_failure, signal_status};
use super::signals::SignalStream;
use super::stdio::standard_streams;

const FORWARDED_SIGNALS: [i32; 7] = [
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGHUP,
    libc::SIGWINCH,
];

/// A command for an agent to run. It gets a terminal if all three of this process's standard
/// streams are terminals.
#[derive(Debug, Default)]
pub struct ExecCommand {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Environment variables to add to the sandbox's own.
    pub variables: Vec<(OsString, OsString)>,
    /// The working directory, relative to the sandbox's home.
    pub directory: PathBuf,
}

/// How a remote command ended.
enum Ending {
    Exited(u8),
    NotStarted(io::Error),
}

impl ExecCommand {
    /// Returns the request that starts the command.
    pub fn request(&self) -> control::Exec {
        let bytes = |text: &OsStr| Bytes::copy_from_slice(text.as_bytes());
        let window = if has_terminal() {
            Some(window_size())
        } else {
            None
        };
        let mut term = None;
        if window.is_some() {
            term = std::env::var_os("TERM").map(|value| ("TERM".into(), value));
        }
        let variables = term
            .iter()
            .chain(&self.variables)
            .map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        control::Exec {
            command: self.command.iter().map(|word| bytes(word)).collect(),
            window,
            variables: variables.map(|pair| pair.join(&b'=').into()).collect(),
            directory: bytes(self.directory.as_os_str()),
        }
    }

    /// Starts the command over a new `stream` to an agent, and then calls [`ExecCommand::relay`].
    pub async fn run_on_agent(
        &self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        limits: &Limits,
    ) -> io::Result<u8> {
        wire::send(&mut stream, &wire::default_call_limits(limits)).await?;
        wire::send(
            &mut stream,
            &Request {
                kind: Some(request::Kind::Exec(self.request())),
            },
        )
        .await?;
        self.relay(stream).await
    }

    /// Relays streams and signals until the command ends, and returns its status as a shell would.
    pub async fn relay(&self, stream: impl AsyncRead + AsyncWrite) -> io::Result<u8> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut signals = SignalStream::new(&FORWARDED_SIGNALS)?;
        let raw_mode = if has_terminal() {
            Some(RawMode::enter()?)
        } else {
            None
        };
        let input_chunks = spawn_input_reader()?;
        let acknowledged = Notify::new();

        let ending = tokio::select! {
            never = send_input(&mut writer, input_chunks, &mut signals, &acknowledged) => match never {},
            ending = receive_output(&mut reader, &acknowledged) => ending,
        };
        drop(raw_mode);

        match ending? {
            Ending::Exited(status) => Ok(status),
            Ending::NotStarted(error) => {
                let program = self.command.first().map_or(Path::new(""), Path::new);
                let hint_if_missing = "";
                Ok(report_start_failure(program, &error, hint_if_missing))
            }
        }
    }
}

/// Sends standard input, window sizes and signals to the agent. Each chunk of input waits until the
/// last one is `acknowledged`.
async fn send_input(
    writer: &mut (impl AsyncWrite + Unpin),
    mut input_chunks: mpsc::Receiver<Bytes>,
    signals: &mut SignalStream,
    acknowledged: &Notify,
) -> std::convert::Infallible {
    let mut may_send = true;
    loop {
        let kind = tokio::select! {
            chunk = input_chunks.recv(), if may_send => {
                may_send = false;
                chunk.map_or(input::Kind::End(Empty {}), input::Kind::Data)
            }
            () = acknowledged.notified() => {
                may_send = true;
                continue;
            }
            number = signals.next() => match number {
                libc::SIGWINCH => input::Kind::Window(window_size()),
                number => input::Kind::Signal(number),
            },
        };
        // If the command has ended, its last output is still to be read, so a failure here is not
        // the end.
        if wire::send(writer, &Input { kind: Some(kind) })
            .await
            .is_err()
        {
            return std::future::pending().await;
        }
    }
}

/// Writes the command's output to this process's streams, until the command ends.
async fn receive_output(
    reader: &mut (impl AsyncRead + Unpin),
    acknowledged: &Notify,
) -> io::Result<Ending> {
    let mut escapes = EscapeFilter::default();
    loop {
        let written = match wire::receive::<Output>(reader, MAX_SMALL_FRAME_BYTES)
            .await?
            .kind
        {
            Some(output::Kind::Stdout(chunk)) => {
                write_output(stdout(), chunk, &mut escapes).await?
            }
            Some(output::Kind::Stderr(chunk)) => {
                write_output(stderr(), chunk, &mut escapes).await?
            }
            Some(output::Kind::Taken(_)) => {
                acknowledged.notify_one();
                continue;
            }
            Some(output::Kind::Exited(status)) => {
                return Ok(Ending::Exited(status.try_into().unwrap_or(u8::MAX)));
            }
            Some(output::Kind::NotStarted(errno)) => {
                return Ok(Ending::NotStarted(io::Error::from_raw_os_error(errno)));
            }
            None => return Err(io::ErrorKind::InvalidData.into()),
        };
        match written {
            // A local command would have died of SIGPIPE.
            Err(Errno::PIPE) => return Ok(Ending::Exited(signal_status(libc::SIGPIPE))),
            written => written?,
        }
    }
}

fn has_terminal() -> bool {
    standard_streams().iter().all(IsTerminal::is_terminal)
}

fn window_size() -> Window {
    let size = termios::tcgetwinsize(stdout());
    size.map_or_else(
        |_| Window::default(),
        |size| Window {
            rows: size.ws_row.into(),
            columns: size.ws_col.into(),
        },
    )
}

/// Reads standard input on a thread, because the host's streams are shared with other programs and
/// must stay blocking.
fn spawn_input_reader() -> io::Result<mpsc::Receiver<Bytes>> {
    let (sender, input_chunks) = mpsc::channel(1);
    thread::Builder::new()
        .name("weir-input".into())
        .spawn(move || {
            let mut buffer = vec![0; MAX_CHUNK_BYTES];
            loop {
                match rustix::io::read(stdin(), &mut buffer) {
                    Ok(count @ 1..)
                        if sender
                            .blocking_send(Bytes::copy_from_slice(&buffer[..count]))
                            .is_ok() => {}
                    Err(Errno::AGAIN) => {
                        let _ =
                            rustix::event::poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None);
                    }
                    Err(Errno::INTR) => {}
                    _ => break,
                }
            }
        })?;
    Ok(input_chunks)
}

/// Writes one chunk on a blocking thread, filtering it first if `stream` is a terminal. The inner
/// result is that of the write.
async fn write_output(
    stream: BorrowedFd<'static>,
    mut chunk: Bytes,
    escapes: &mut EscapeFilter,
) -> io::Result<Result<(), Errno>> {
    if stream.is_terminal() {
        chunk = escapes.filter(&chunk).into();
    }
    Ok(tokio::task::spawn_blocking(move || write_all(stream, &chunk)).await?)
}

/// Keeps the terminal in raw mode, and restores its saved modes when dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let saved = termios::tcgetattr(stdin())?;
        let mut modes = saved.clone();
        modes.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &modes)?;
        Ok(Self(saved))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only when the terminal is gone.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
