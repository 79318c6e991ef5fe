//! This module is the main loop of init, the sandbox's first process. It starts the command,
//! forwards signals to it from the supervisor on the host, and reaps orphaned processes until the
//! command ends.
//!
//! In a long-lived sandbox, the agent, which serves calls from the host, takes the command's place.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitOptions};
use weir_sys::{message, signal};

use super::channel::{SupervisorChannel, unexpected_message};
use super::{agent, network};
use crate::error::{Error, StepContext};
use crate::protocol::{FromInit, InitConfig, ToInit};
use crate::setup_step::SetupStep;

/// A shell reports a command that signal `n` killed as this number plus `n`.
const SIGNAL_STATUS_BASE: i32 = 128;

/// Starts the command or the agent, and returns once its end has been reported to the supervisor.
pub(super) fn run(
    supervisor: &SupervisorChannel,
    config: &InitConfig,
    streams: Vec<OwnedFd>,
    terminal: Option<OwnedFd>,
    mut port_forward: Option<UnixStream>,
) -> Result<(), Error> {
    // With SIGTTOU blocked, the child can put itself in the terminal's foreground.
    signal::set_signal_mask(&[libc::SIGCHLD, libc::SIGTTOU]).during(SetupStep::Relay)?;
    let children = signal::signal_fd(libc::SIGCHLD).during(SetupStep::Relay)?;
    std::env::set_current_dir(&config.workdir).during_at(SetupStep::OpenTree, &config.workdir)?;

    let started = if config.has_agent {
        agent::spawn(supervisor, config, streams)
    } else {
        spawn_command(config, streams, terminal.as_ref())
    };
    let command = match started {
        Ok(pid) => pid,
        Err(error) => {
            return supervisor.send(&FromInit::NotStarted(
                error.raw_os_error().unwrap_or(libc::EINVAL),
            ));
        }
    };

    loop {
        // Without port forwarding, the channel fills the third slot too.
        let requests = port_forward
            .as_ref()
            .map_or(supervisor.as_fd(), AsFd::as_fd);
        let mut ready = [supervisor.as_fd(), children.as_fd(), requests]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))
            .during(SetupStep::Relay)?;
        let [has_message, child_changed, wants_sockets] = ready.map(|fd| !fd.revents().is_empty());

        if wants_sockets
            && let Some(socket) = &port_forward
            && network::send_port_forward_sockets(socket).is_err()
        {
            port_forward = None;
        }
        if has_message {
            handle_message(supervisor, command)?;
        }
        if child_changed {
            rustix::io::read(&children, &mut [0; size_of::<libc::signalfd_siginfo>()])
                .during(SetupStep::Relay)?;
            while let Ok(Some((pid, status))) =
                rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)
            {
                if pid != command {
                    continue;
                }
                let signal_status = status
                    .terminating_signal()
                    .map(|signal| SIGNAL_STATUS_BASE + signal);
                match status.exit_status().or(signal_status) {
                    Some(code) => {
                        return supervisor
                            .send(&FromInit::Exited(u8::try_from(code).unwrap_or(u8::MAX)));
                    }
                    // The agent stops only because the sandbox is being suspended.
                    None if config.has_agent => {}
                    None => supervisor.send(&FromInit::Stopped)?,
                }
            }
        }
    }
}

fn handle_message(supervisor: &SupervisorChannel, command: Pid) -> Result<(), Error> {
    let (message, _fds) = supervisor.receive()?;
    match message {
        ToInit::Signal(number) => {
            forward_signal(
                Signal::from_named_raw(number).ok_or_else(unexpected_message)?,
                command,
            );
            Ok(())
        }
        ToInit::SignalAll(number) => {
            signal::send_to_all(number);
            supervisor.send(&FromInit::Ready)
        }
        _ => Err(unexpected_message()),
    }
}

fn forward_signal(signal: Signal, command: Pid) {
    // The command may just have ended, which the main loop will notice.
    let _ = match signal {
        // A terminal sends these to the whole job.
        Signal::INT | Signal::QUIT | Signal::TSTP | Signal::CONT | Signal::HUP => {
            rustix::process::kill_process_group(command, signal)
                .or_else(|_| rustix::process::kill_process(command, signal))
        }
        _ => rustix::process::kill_process(command, signal),
    };
}

/// Starts the command as a job in init's session. As the leader of its own session, it would not be
/// stopped by Ctrl-Z.
fn spawn_command(
    config: &InitConfig,
    streams: Vec<OwnedFd>,
    terminal: Option<&OwnedFd>,
) -> io::Result<Pid> {
    let mut streams = streams.into_iter();
    let mut next_stream = |number: usize| match terminal {
        Some(terminal) if config.terminals[number] => terminal.try_clone(),
        _ => streams.next().ok_or_else(message::protocol_error),
    };

    let (program, arguments) = config
        .command
        .split_first()
        .ok_or_else(message::protocol_error)?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env_clear()
        .envs(config.env.iter().cloned())
        .process_group(0);
    command
        .stdin(next_stream(0)?)
        .stdout(next_stream(1)?)
        .stderr(next_stream(2)?);
    if let Some(terminal) = terminal {
        weir_sys::command::move_to_foreground(&mut command, terminal.try_clone()?);
    }
    weir_sys::command::unblock_signals(&mut command);
    Ok(Pid::from_child(&command.spawn()?))
}
