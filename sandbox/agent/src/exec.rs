//! `exec`: a command with its streams relayed, and a terminal if the caller has one.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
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

use super::pipe::Pipe;
use super::{Launcher, ProcessGroup, errno_of, shell_status};

/// The agent's ends. A terminal is both `input` and `output`, and carries errors too.
struct ChildStreams {
    input: Pipe,
    output: Pipe,
    errors: Option<Pipe>,
}

pub(super) async fn run(
    launcher: &Launcher,
    exec: Exec,
    terms: &Terms,
    stream: impl AsyncRead + AsyncWrite,
) -> io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let (mut child, ChildStreams { input, output, errors }) = match start(launcher, &exec) {
        Ok(started) => started,
        Err(error) => return send(&mut writer, output::Kind::NotStarted(errno_of(&error))).await,
    };
    let group = ProcessGroup::of_child(&child);
    // The caller sends one piece, and waits until it has been taken.
    let ((input_sender, mut input_receiver), (ack_sender, mut ack_receiver)) = (mpsc::channel(1), mpsc::channel(1));
    let write_input = async {
        while let Some::<Bytes>(chunk) = input_receiver.recv().await
            && input.write_all(&chunk).await.is_ok()
        {
            let _ = ack_sender.send(()).await;
        }
        drop(input);
        std::future::pending::<()>().await;
    };
    let read_messages = async {
        let mut input_sender = Some(input_sender);
        while let Ok(Input { kind: Some(kind) }) = wire::receive(&mut reader, MAX_SMALL_FRAME_BYTES).await {
            match kind {
                input::Kind::Data(chunk) => {
                    drop(input_sender.as_ref().map(|input_sender| input_sender.try_send(chunk)))
                }
                input::Kind::End(_) => input_sender = None,
                input::Kind::Window(window) => resize(output.fd(), window),
                input::Kind::Signal(number) => {
                    Signal::from_named_raw(number).into_iter().for_each(|it| group.signal(it))
                }
            }
        }
    };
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
        for chunk in output.drain() {
            send(&mut writer, output::Kind::Stdout(chunk.into())).await?;
        }
        if let Some(errors) = &errors {
            for chunk in errors.drain() {
                send(&mut writer, output::Kind::Stderr(chunk.into())).await?;
            }
        }
        send(&mut writer, output::Kind::Exited(shell_status(status))).await
    };
    let finished = tokio::select! {
        result = send_output => result.is_ok(),
        () = read_messages => false,
        () = write_input => false,
    };
    [output].into_iter().chain(errors).for_each(Pipe::discard);
    if !finished {
        group.signal(Signal::HUP);
        if timeout(Duration::from_millis(terms.grace_ms), child.wait()).await.is_err() {
            group.signal(Signal::KILL);
        }
    }
    Ok(())
}

fn start(launcher: &Launcher, exec: &Exec) -> io::Result<(Child, ChildStreams)> {
    let mut words = exec.command.iter().map(|word| OsStr::from_bytes(word));
    let mut command = launcher.command(words.next().ok_or(io::ErrorKind::InvalidInput)?);
    command.args(words).current_dir(launcher.home.join(OsStr::from_bytes(&exec.directory)));
    for variable in &exec.variables {
        let mut parts = variable.splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        command.envs(parts.next().zip(parts.next()));
    }
    let streams = match exec.window {
        Some(window) => attach_terminal(&mut command, window)?,
        None => attach_pipes(&mut command)?,
    };
    Ok((command.spawn()?, streams))
}

fn attach_pipes(command: &mut Command) -> io::Result<ChildStreams> {
    let ((stdin, input), (output, stdout), (errors, stderr)) = (io::pipe()?, io::pipe()?, io::pipe()?);
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    Ok(ChildStreams { input: Pipe::new(input)?, output: Pipe::new(output)?, errors: Some(Pipe::new(errors)?) })
}

fn attach_terminal(command: &mut Command, window: Window) -> io::Result<ChildStreams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    resize(&master, window);
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };
    Ok(ChildStreams { input: Pipe::new(master.try_clone()?)?, output: Pipe::new(master)?, errors: None })
}

fn resize(terminal: &OwnedFd, window: Window) {
    let [ws_row, ws_col] = [window.rows, window.columns].map(|count| count.try_into().unwrap_or(u16::MAX));
    // A pipe has no size.
    let _ = termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
}

async fn send(writer: &mut (impl AsyncWrite + Unpin), kind: output::Kind) -> io::Result<()> {
    wire::send(writer, &Output { kind: Some(kind) }).await
}
