//! These functions add steps that a [`Command`]'s child runs between `fork` and `exec`.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit};

use crate::signal::set_signal_mask;

/// Makes the child the leader of a new session and process group.
pub fn start_new_session(command: &mut Command) {
    let step = || {
        rustix::process::setsid()?;
        Ok(())
    };
    // SAFETY: the step makes one system call, and does not allocate.
    unsafe { command.pre_exec(step) };
}

/// Limits the child's private memory (`RLIMIT_DATA`) to `bytes`.
pub fn limit_memory(command: &mut Command, bytes: u64) {
    let limit = Rlimit {
        current: Some(bytes),
        maximum: Some(bytes),
    };
    // SAFETY: the step makes one system call, and does not allocate.
    unsafe { command.pre_exec(move || Ok(rustix::process::setrlimit(Resource::Data, limit)?)) };
}

/// Makes the child's standard input its controlling terminal. It must come after
/// [`start_new_session`].
pub fn set_controlling_terminal(command: &mut Command) {
    // SAFETY: the step makes one system call, and does not allocate.
    unsafe { command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };
}

/// Makes the child's process group the foreground job of `terminal`. The caller must have SIGTTOU
/// blocked.
pub fn move_to_foreground(command: &mut Command, terminal: OwnedFd) {
    // SAFETY: the step makes only system calls, and does not allocate.
    unsafe {
        command.pre_exec(move || {
            Ok(rustix::termios::tcsetpgrp(
                &terminal,
                rustix::process::getpid(),
            )?)
        })
    };
}

/// Clears the signal mask that the child would otherwise inherit.
pub fn unblock_signals(command: &mut Command) {
    // SAFETY: `set_signal_mask` is async-signal-safe.
    unsafe { command.pre_exec(|| set_signal_mask(&[])) };
}
