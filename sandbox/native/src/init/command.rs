//! Starting the command, passing signals to it, and reaping the sandbox's orphans until it ends.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitOptions};

use super::{Supervisor, agent, network, out_of_turn};
use crate::channel::{Order, Report, Setup};
use crate::error::{During, Error, Step};
use crate::sys;

pub(super) fn run(
    supervisor: &Supervisor,
    setup: &Setup,
    streams: Vec<OwnedFd>,
    terminal: Option<OwnedFd>,
    mut inward: Option<UnixStream>,
) -> Result<(), Error> {
    // With SIGTTOU blocked, the child can put itself in the terminal's foreground.
    sys::block_only(&[libc::SIGCHLD, libc::SIGTTOU]).during(Step::Relay)?;
    let children = sys::signal_fd(libc::SIGCHLD).during(Step::Relay)?;
    std::env::set_current_dir(&setup.workdir).during_at(Step::OpenTree, &setup.workdir)?;
    let started = if setup.agent { agent::spawn(setup, streams) } else { spawn(setup, streams, terminal.as_ref()) };
    let command = match started {
        Ok(pid) => pid,
        Err(error) => return supervisor.report(&Report::NotStarted(error.raw_os_error().unwrap_or(libc::EINVAL))),
    };
    loop {
        let watched = [supervisor.0.as_fd(), children.as_fd(), inward.as_ref().unwrap_or(&supervisor.0).as_fd()];
        let mut ready = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None)).during(Step::Relay)?;
        let [ordered, changed, asked] = ready.map(|fd| !fd.revents().is_empty());
        inward.take_if(|inward| asked && network::lend_sockets(inward).is_err());
        if ordered {
            match supervisor.order()?.0 {
                Order::Signal(number) => pass_on(Signal::from_named_raw(number).ok_or_else(out_of_turn)?, command),
                Order::SignalAll(number) => {
                    // SAFETY: the call takes no pointer. In our PID namespace, -1 is the sandbox and nothing else.
                    unsafe { libc::kill(-1, number) };
                    supervisor.report(&Report::Ready)?;
                }
                _ => return Err(out_of_turn()),
            }
        }
        if changed {
            rustix::io::read(&children, &mut [0; size_of::<libc::signalfd_siginfo>()]).during(Step::Relay)?;
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                if pid != command {
                    continue;
                }
                match status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)) {
                    Some(code) => return supervisor.report(&Report::Exited(u8::try_from(code).unwrap_or(u8::MAX))),
                    None if setup.agent => {}
                    None => supervisor.report(&Report::Stopped)?,
                }
            }
        }
    }
}

fn pass_on(signal: Signal, command: Pid) {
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
fn spawn(setup: &Setup, streams: Vec<OwnedFd>, terminal: Option<&OwnedFd>) -> io::Result<Pid> {
    let mut streams = streams.into_iter();
    let mut next = |number: usize| match terminal {
        Some(terminal) if setup.terminals[number] => terminal.try_clone(),
        _ => streams.next().ok_or_else(crate::channel::out_of_turn),
    };
    let (program, arguments) = setup.command.split_first().ok_or_else(crate::channel::out_of_turn)?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(setup.env.iter().cloned()).process_group(0);
    command.stdin(next(0)?).stdout(next(1)?).stderr(next(2)?);
    let terminal = terminal.map(OwnedFd::try_clone).transpose()?;
    let prepare = move || {
        if let Some(terminal) = &terminal {
            rustix::termios::tcsetpgrp(terminal, rustix::process::getpid())?;
        }
        sys::block_only(&[])
    };
    // SAFETY: init has one thread, and `prepare` makes only system calls.
    unsafe { command.pre_exec(prepare) };
    Ok(Pid::from_child(&command.spawn()?))
}
