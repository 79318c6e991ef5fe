//! Starting the command, passing signals to it, and reaping the sandbox's orphans until it ends.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitOptions};

use super::{SupervisorChannel, agent, network, unexpected_message};
use crate::channel::{FromInit, InitConfig, ToInit};
use crate::error::{Error, SetupStep, StepContext};
use crate::sys;

pub(super) fn run(
    supervisor: &SupervisorChannel,
    config: &InitConfig,
    streams: Vec<OwnedFd>,
    terminal: Option<OwnedFd>,
    mut port_forward: Option<UnixStream>,
) -> Result<(), Error> {
    // With SIGTTOU blocked, the child can put itself in the terminal's foreground.
    sys::set_signal_mask(&[libc::SIGCHLD, libc::SIGTTOU]).during(SetupStep::Relay)?;
    let children = sys::signal_fd(libc::SIGCHLD).during(SetupStep::Relay)?;
    std::env::set_current_dir(&config.workdir).during_at(SetupStep::OpenTree, &config.workdir)?;
    let started = if config.has_agent {
        agent::spawn(config, streams)
    } else {
        spawn_command(config, streams, terminal.as_ref())
    };
    let command = match started {
        Ok(pid) => pid,
        Err(error) => return supervisor.send(&FromInit::NotStarted(error.raw_os_error().unwrap_or(libc::EINVAL))),
    };
    loop {
        let watched = [supervisor.0.as_fd(), children.as_fd(), port_forward.as_ref().unwrap_or(&supervisor.0).as_fd()];
        let mut ready = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None)).during(SetupStep::Relay)?;
        let [has_message, child_changed, wants_sockets] = ready.map(|fd| !fd.revents().is_empty());
        port_forward.take_if(|port_forward| wants_sockets && network::send_port_forward_sockets(port_forward).is_err());
        if has_message {
            match supervisor.receive()?.0 {
                ToInit::Signal(number) => {
                    forward_signal(Signal::from_named_raw(number).ok_or_else(unexpected_message)?, command)
                }
                ToInit::SignalAll(number) => {
                    // SAFETY: the call takes no pointer. In our PID namespace, -1 is the sandbox and nothing else.
                    unsafe { libc::kill(-1, number) };
                    supervisor.send(&FromInit::Ready)?;
                }
                _ => return Err(unexpected_message()),
            }
        }
        if child_changed {
            rustix::io::read(&children, &mut [0; size_of::<libc::signalfd_siginfo>()]).during(SetupStep::Relay)?;
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                if pid != command {
                    continue;
                }
                match status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)) {
                    Some(code) => return supervisor.send(&FromInit::Exited(u8::try_from(code).unwrap_or(u8::MAX))),
                    None if config.has_agent => {}
                    None => supervisor.send(&FromInit::Stopped)?,
                }
            }
        }
    }
}

fn forward_signal(signal: Signal, command: Pid) {
    // The command may just have ended, which the next turn will find.
    let _ = match signal {
        // A terminal sends these to the whole job.
        Signal::INT | Signal::QUIT | Signal::TSTP | Signal::CONT | Signal::HUP => {
            rustix::process::kill_process_group(command, signal)
                .or_else(|_| rustix::process::kill_process(command, signal))
        }
        _ => rustix::process::kill_process(command, signal),
    };
}

/// Starts the command as a job of init's session. As a session's leader it would be deaf to Ctrl-Z.
fn spawn_command(config: &InitConfig, streams: Vec<OwnedFd>, terminal: Option<&OwnedFd>) -> io::Result<Pid> {
    let mut streams = streams.into_iter();
    let mut next = |number: usize| match terminal {
        Some(terminal) if config.terminals[number] => terminal.try_clone(),
        _ => streams.next().ok_or_else(crate::channel::protocol_error),
    };
    let (program, arguments) = config.command.split_first().ok_or_else(crate::channel::protocol_error)?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(config.env.iter().cloned()).process_group(0);
    command.stdin(next(0)?).stdout(next(1)?).stderr(next(2)?);
    let terminal = terminal.map(OwnedFd::try_clone).transpose()?;
    let prepare = move || {
        if let Some(terminal) = &terminal {
            rustix::termios::tcsetpgrp(terminal, rustix::process::getpid())?;
        }
        sys::set_signal_mask(&[])
    };
    // SAFETY: init has one thread, and `prepare` makes only system calls.
    unsafe { command.pre_exec(prepare) };
    Ok(Pid::from_child(&command.spawn()?))
}
