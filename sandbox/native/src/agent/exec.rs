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
use weir_backend::wire::{self, SMALL};
use weir_proto::control::{Empty, Exec, Input, Output, Terms, Window, input, output};

use super::pipe::Pipe;
use super::{Job, Launcher, errno, status};

/// The agent's ends. A terminal is both `input` and `output`, and carries errors too.
struct Ends {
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
    let (mut from, mut to) = tokio::io::split(stream);
    let (mut child, Ends { input, output, errors }) = match start(launcher, &exec) {
        Ok(started) => started,
        Err(error) => return send(&mut to, output::Kind::NotStarted(errno(&error))).await,
    };
    let job = Job::of(&child);
    // The caller sends one piece, and waits until it has been taken.
    let ((pieces, mut queued), (taken, mut acknowledgements)) = (mpsc::channel(1), mpsc::channel(1));
    let feed = async {
        while let Some::<Bytes>(piece) = queued.recv().await
            && input.write_all(&piece).await.is_ok()
        {
            let _ = taken.send(()).await;
        }
        drop(input);
        std::future::pending::<()>().await;
    };
    let listen = async {
        let mut pieces = Some(pieces);
        while let Ok(Input { kind: Some(kind) }) = wire::receive(&mut from, SMALL).await {
            match kind {
                input::Kind::Data(piece) => drop(pieces.as_ref().map(|pieces| pieces.try_send(piece))),
                input::Kind::End(_) => pieces = None,
                input::Kind::Window(window) => resize(output.fd(), window),
                input::Kind::Signal(number) => Signal::from_named_raw(number).into_iter().for_each(|it| job.signal(it)),
            }
        }
    };
    let speak = async {
        let ended = loop {
            let kind = tokio::select! {
                Some(piece) = output.next() => output::Kind::Stdout(piece.into()),
                Some(piece) = async { errors.as_ref()?.next().await } => output::Kind::Stderr(piece.into()),
                Some(()) = acknowledgements.recv() => output::Kind::Taken(Empty {}),
                ended = child.wait() => break ended?,
            };
            send(&mut to, kind).await?;
        };
        for piece in output.pending() {
            send(&mut to, output::Kind::Stdout(piece.into())).await?;
        }
        if let Some(errors) = &errors {
            for piece in errors.pending() {
                send(&mut to, output::Kind::Stderr(piece.into())).await?;
            }
        }
        send(&mut to, output::Kind::Exited(status(ended))).await
    };
    let finished = tokio::select! {
        spoken = speak => spoken.is_ok(),
        () = listen => false,
        () = feed => false,
    };
    [output].into_iter().chain(errors).for_each(Pipe::discard);
    if !finished {
        job.signal(Signal::HUP);
        if timeout(Duration::from_millis(terms.grace_ms), child.wait()).await.is_err() {
            job.signal(Signal::KILL);
        }
    }
    Ok(())
}

fn start(launcher: &Launcher, exec: &Exec) -> io::Result<(Child, Ends)> {
    let mut words = exec.command.iter().map(|word| OsStr::from_bytes(word));
    let mut command = launcher.command(words.next().ok_or(io::ErrorKind::InvalidInput)?);
    command.args(words).current_dir(launcher.home.join(OsStr::from_bytes(&exec.directory)));
    for variable in &exec.variables {
        let mut parts = variable.splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        command.envs(parts.next().zip(parts.next()));
    }
    let ends = match exec.window {
        Some(window) => on_terminal(&mut command, window)?,
        None => on_pipes(&mut command)?,
    };
    Ok((command.spawn()?, ends))
}

fn on_pipes(command: &mut Command) -> io::Result<Ends> {
    let ((stdin, input), (output, stdout), (errors, stderr)) = (io::pipe()?, io::pipe()?, io::pipe()?);
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    Ok(Ends { input: Pipe::new(input)?, output: Pipe::new(output)?, errors: Some(Pipe::new(errors)?) })
}

fn on_terminal(command: &mut Command, window: Window) -> io::Result<Ends> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    resize(&master, window);
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };
    Ok(Ends { input: Pipe::new(master.try_clone()?)?, output: Pipe::new(master)?, errors: None })
}

fn resize(terminal: &OwnedFd, window: Window) {
    let [ws_row, ws_col] = [window.rows, window.columns].map(|count| count.try_into().unwrap_or(u16::MAX));
    // A pipe has no size.
    let _ = termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
}

async fn send(to: &mut (impl AsyncWrite + Unpin), kind: output::Kind) -> io::Result<()> {
    wire::send(to, &Output { kind: Some(kind) }).await
}
