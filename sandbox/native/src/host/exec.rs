//! The caller's end of `exec`: this process's streams, terminal and signals, joined to a command behind an agent.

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

use super::escapes::EscapeFilter;
use super::run::{SignalStream, report_start_failure};
use super::streams;

const FORWARDED_SIGNALS: [i32; 7] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGHUP, libc::SIGWINCH];
/// The status of a command that lost its reader.
const BROKEN_PIPE_STATUS: u8 = 141;

/// A command to run behind an agent. It gets a terminal if all three of this process's streams are one.
#[derive(Debug, Default)]
pub struct ExecCommand {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Added to the sandbox's own.
    pub variables: Vec<(OsString, OsString)>,
    /// From the home.
    pub directory: PathBuf,
}

impl ExecCommand {
    /// What starts it.
    pub fn request(&self) -> control::Exec {
        let bytes = |text: &OsStr| Bytes::copy_from_slice(text.as_bytes());
        let window = has_terminal().then(window_size);
        let term = std::env::var_os("TERM").filter(|_| window.is_some()).map(|term| ("TERM".into(), term));
        let variables = term.iter().chain(&self.variables).map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        control::Exec {
            command: self.command.iter().map(|word| bytes(word)).collect(),
            window,
            variables: variables.map(|pair| pair.join(&b'=').into()).collect(),
            directory: bytes(self.directory.as_os_str()),
        }
    }

    /// Starts it on a new stream to an agent, and then does as [`ExecCommand::relay`].
    pub async fn run_on_agent(
        &self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        limits: &Limits,
    ) -> io::Result<u8> {
        wire::send(&mut stream, &wire::default_terms(limits)).await?;
        wire::send(&mut stream, &Request { kind: Some(request::Kind::Exec(self.request())) }).await?;
        self.relay(stream).await
    }

    /// Relays until the command ends, and returns its status as a shell would.
    pub async fn relay(&self, stream: impl AsyncRead + AsyncWrite) -> io::Result<u8> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut signals = SignalStream::new(&FORWARDED_SIGNALS)?;
        let raw = has_terminal().then(RawMode::enter).transpose()?;
        let (mut input_chunks, acknowledged) = (spawn_input_reader()?, Notify::new());
        let send_input = async {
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
                // If the command has ended, its last output is still to be read.
                if wire::send(&mut writer, &Input { kind: Some(kind) }).await.is_err() {
                    return std::future::pending().await;
                }
            }
        };
        let receive_output = async {
            let mut escapes = EscapeFilter::default();
            loop {
                let written = match wire::receive::<Output>(&mut reader, MAX_SMALL_FRAME_BYTES).await?.kind {
                    Some(output::Kind::Stdout(chunk)) => write_output(stdout(), chunk, &mut escapes).await?,
                    Some(output::Kind::Stderr(chunk)) => write_output(stderr(), chunk, &mut escapes).await?,
                    Some(output::Kind::Taken(_)) => {
                        acknowledged.notify_one();
                        continue;
                    }
                    Some(output::Kind::Exited(status)) => return Ok(Ok(status.try_into().unwrap_or(u8::MAX))),
                    Some(output::Kind::NotStarted(errno)) => return Ok(Err(io::Error::from_raw_os_error(errno))),
                    None => return Err(io::ErrorKind::InvalidData.into()),
                };
                match written {
                    Err(Errno::PIPE) => return Ok(Ok(BROKEN_PIPE_STATUS)),
                    written => written?,
                }
            }
        };
        let ended: io::Result<_> = tokio::select! { never = send_input => never, ended = receive_output => ended };
        drop(raw);
        let program = self.command.first().map_or(Path::new(""), Path::new);
        Ok(ended?.unwrap_or_else(|error| report_start_failure(program, &error, "")))
    }
}

fn has_terminal() -> bool {
    streams::standard_streams().iter().all(IsTerminal::is_terminal)
}

fn window_size() -> Window {
    let size = termios::tcgetwinsize(stdout());
    size.map_or_else(|_| Window::default(), |size| Window { rows: size.ws_row.into(), columns: size.ws_col.into() })
}

/// On a thread, since the host's streams are shared and must stay blocking.
fn spawn_input_reader() -> io::Result<mpsc::Receiver<Bytes>> {
    let (sender, input_chunks) = mpsc::channel(1);
    thread::Builder::new().name("weir-input".into()).spawn(move || {
        let mut buffer = vec![0; MAX_CHUNK_BYTES];
        loop {
            match rustix::io::read(stdin(), &mut buffer) {
                Ok(count @ 1..) if sender.blocking_send(Bytes::copy_from_slice(&buffer[..count])).is_ok() => {}
                Err(Errno::AGAIN) => drop(rustix::event::poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None)),
                Err(Errno::INTR) => {}
                _ => break,
            }
        }
    })?;
    Ok(input_chunks)
}

async fn write_output(
    stream: BorrowedFd<'static>,
    mut chunk: Bytes,
    escapes: &mut EscapeFilter,
) -> io::Result<Result<(), Errno>> {
    if stream.is_terminal() {
        chunk = escapes.filter(&chunk).into();
    }
    Ok(tokio::task::spawn_blocking(move || streams::write_all(stream, &chunk)).await?)
}

/// The terminal's modes, which are restored when this is dropped.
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
