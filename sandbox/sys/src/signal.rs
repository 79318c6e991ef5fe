//! This module wraps signal masks, dispositions and `signalfd`.

use std::os::fd::OwnedFd;
use std::{io, mem, ptr};

use crate::syscall::{checked, new_fd};

/// Blocks exactly `signals` in the calling thread. This is safe to call between `fork` and `exec`.
pub fn set_signal_mask(signals: &[i32]) -> io::Result<()> {
    let set = signal_set(signals);
    // SAFETY: `set` is initialised, and the old mask is not asked for.
    checked(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &raw const set, ptr::null_mut()) })?;
    Ok(())
}

/// Returns a descriptor that is readable while `signal`, which must be blocked, is pending.
pub fn signal_fd(signal: i32) -> io::Result<OwnedFd> {
    let set = signal_set(&[signal]);
    // SAFETY: `set` is initialised, and with -1 the call returns a new descriptor.
    unsafe { new_fd(libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC)) }
}

fn signal_set(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: a signal set is plain data, which `sigemptyset` initialises and `sigaddset` changes
    // in place.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&raw mut set);
        for &signal in signals {
            libc::sigaddset(&raw mut set, signal);
        }
        set
    }
}

/// Ignores `signal` in this process and in the programs that it starts.
pub fn ignore(signal: i32) {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(signal, libc::SIG_IGN) };
}

/// Sends `signal` to every other process that the caller may signal. For pid 1, that is the rest of
/// its PID namespace.
pub fn send_to_all(signal: i32) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(-1, signal) };
}

/// Stops this process as Ctrl-Z would, and with `whole_job` its process group too. Returns once the
/// process is continued.
pub fn suspend(whole_job: bool) {
    // SAFETY: only the two built-in dispositions are installed, and the handler that was there is
    // put back.
    unsafe {
        let mut handler: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGTSTP, ptr::null(), &raw mut handler);
        if whole_job {
            // Our own copy of the signal could go to another thread and stop us later, after the
            // terminal is raw again.
            libc::signal(libc::SIGTSTP, libc::SIG_IGN);
            libc::kill(0, libc::SIGTSTP);
        }
        libc::signal(libc::SIGTSTP, libc::SIG_DFL);
        libc::raise(libc::SIGTSTP);
        libc::sigaction(libc::SIGTSTP, &raw const handler, ptr::null_mut());
    }
}
