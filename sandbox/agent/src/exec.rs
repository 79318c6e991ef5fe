//! This module implements the `exec` call, which runs a command and relays its standard streams.
//! The command gets a pseudo-terminal if the caller has a terminal.
//!
//! It is part of the agent, the process inside a long-lived sandbox that serves calls from the
//! host. A call's [`Terms`] are its timeouts and size limits.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitStatus;
use std::time::Duration;

use prost::bytes::Bytes;
use rustix::process::Signal;
use rustix::pty::OpenptFlags;
use rustix::termios::{self, Winsize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::time::timeout;
use weir_backend::wire::{self, MAX_SMALL_FRAME_BYTES};
use weir_proto::control::{Empty, Exec, Input, Output, Terms, Window, input, output};

use crate::launcher::{Launcher, ProcessGroup, errno_of, shell_status};
use crate::pipe::Pipe;

/// The agent's ends of the command's standard streams.
struct ChildStreams {
    input: Pipe,
    output: Pipe,
    /// This is `None` for a terminal, whose one output carries standard error too.
    errors: Option<Pipe>,
}

/// Runs the command and relays its streams over `stream`, until the command exits or the caller
/// disconnects.
pub(super) async fn run(
    launcher: &Launcher,
    exec: Exec,
    terms: &Terms,
    stream: impl AsyncRead + AsyncWrite,
) -> io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let (
        mut child,
        ChildStreams {
            input,
            output,
            errors,
        },
    ) = match start(launcher, &exec) {
        Ok(started) => started,
        Err(error) => return send(&mut writer, output::Kind::NotStarted(errno_of(&error))).await,
    };
    let group = ProcessGroup::of_child(&child);

    // The caller sends one chunk of input, and waits for its acknowledgement before sending the
    // next.
    let (input_sender, input_receiver) = mpsc::channel(1);
    let (ack_sender, mut ack_receiver) = mpsc::channel(1);
    let send_output = async {
        let status = loop {
            let kind = tokio::select! {
                Some(chunk) = output.next_chunk() => output::Kind::Stdout(chunk.into()),
                Some(chunk) = async { errors.as_ref()?.next_chunk().await } => output::Kind::Stderr(chunk.into()),
                Some(()) = ack_receiver.recv() => output::Kind::Taken(Empty {}),
                status = child.wait() => break status?,
            };
            send(&mut writer, kind).await?;
        };
        send_exit(&mut writer, &output, errors.as_ref(), status).await
    };
    let has_finished = tokio::select! {
        result = send_output => result.is_ok(),
        () = receive_messages(&mut reader, input_sender, &output, group) => false,
        () = write_input(input, input_receiver, ack_sender) => false,
    };

    [output].into_iter().chain(errors).for_each(Pipe::discard);
    if !has_finished {
        group.signal(Signal::HUP);
        if timeout(Duration::from_millis(terms.grace_ms), child.wait())
            .await
            .is_err()
        {
            group.signal(Signal::KILL);
        }
    }
    Ok(())
}

/// Handles the caller's input, window sizes and signals. Returns when the caller disconnects.
async fn receive_messages(
    reader: &mut (impl AsyncRead + Unpin),
    input_sender: mpsc::Sender<Bytes>,
    terminal: &Pipe,
    group: ProcessGroup,
) {
    let mut input_sender = Some(input_sender);
    while let Ok(Input { kind: Some(kind) }) = wire::receive(reader, MAX_SMALL_FRAME_BYTES).await {
        match kind {
            input::Kind::Data(chunk) => {
                if let Some(sender) = &input_sender {
                    // This fails only if the caller did not wait for its acknowledgement, or the
                    // input is closed.
                    let _ = sender.try_send(chunk);
                }
            }
            input::Kind::End(_) => input_sender = None,
            input::Kind::Window(window) => resize(terminal.fd(), window),
            input::Kind::Signal(number) => {
                if let Some(signal) = Signal::from_named_raw(number) {
                    group.signal(signal);
                }
            }
        }
    }
}

/// Writes each chunk to the command and acknowledges it. This never returns, since the command
/// outlives its input.
async fn write_input(input: Pipe, mut chunks: mpsc::Receiver<Bytes>, acks: mpsc::Sender<()>) {
    while let Some(chunk) = chunks.recv().await
        && input.write_all(&chunk).await.is_ok()
    {
        let _ = acks.send(()).await;
    }
    drop(input);
    std::future::pending::<()>().await;
}

/// Sends the output that is still in the pipes, and then the command's exit status.
async fn send_exit(
    writer: &mut (impl AsyncWrite + Unpin),
    output: &Pipe,
    errors: Option<&Pipe>,
    status: ExitStatus,
) -> io::Result<()> {
    for chunk in output.drain() {
        send(writer, output::Kind::Stdout(chunk.into())).await?;
    }
    if let Some(errors) = errors {
        for chunk in errors.drain() {
            send(writer, output::Kind::Stderr(chunk.into())).await?;
        }
    }
    send(writer, output::Kind::Exited(shell_status(status))).await
}

fn start(launcher: &Launcher, exec: &Exec) -> io::Result<(Child, ChildStreams)> {
    let mut words = exec.command.iter().map(|word| OsStr::from_bytes(word));
    let mut command = launcher.command(words.next().ok_or(io::ErrorKind::InvalidInput)?);
    command
        .args(words)
        .current_dir(launcher.home.join(OsStr::from_bytes(&exec.directory)));
    for variable in &exec.variables {
        // Each variable has the form `NAME=VALUE`.
        let mut parts = variable
            .splitn(2, |byte| *byte == b'=')
            .map(OsStr::from_bytes);
        if let (Some(name), Some(value)) = (parts.next(), parts.next()) {
            command.env(name, value);
        }
    }
    let streams = match exec.window {
        Some(window) => attach_terminal(&mut command, window)?,
        None => attach_pipes(&mut command)?,
    };
    Ok((command.spawn()?, streams))
}

fn attach_pipes(command: &mut Command) -> io::Result<ChildStreams> {
    let (stdin, input) = io::pipe()?;
    let (output, stdout) = io::pipe()?;
    let (errors, stderr) = io::pipe()?;
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    Ok(ChildStreams {
        input: Pipe::new(input)?,
        output: Pipe::new(output)?,
        errors: Some(Pipe::new(errors)?),
    })
}

fn attach_terminal(command: &mut Command, window: Window) -> io::Result<ChildStreams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    resize(&master, window);

    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    command
        .stdin(terminal.try_clone()?)
        .stdout(terminal.try_clone()?)
        .stderr(terminal);
    weir_sys::command::set_controlling_terminal(command.as_std_mut());
    Ok(ChildStreams {
        input: Pipe::new(master.try_clone()?)?,
        output: Pipe::new(master)?,
        errors: None,
    })
}

fn resize(terminal: &OwnedFd, window: Window) {
    let [ws_row, ws_col] =
        [window.rows, window.columns].map(|count| count.try_into().unwrap_or(u16::MAX));
    // This fails for a pipe, which has no size.
    let _ = termios::tcsetwinsize(
        terminal,
        Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    );
}

async fn send(writer: &mut (impl AsyncWrite + Unpin), kind: output::Kind) -> io::Result<()> {
    wire::send(writer, &Output { kind: Some(kind) }).await
}
