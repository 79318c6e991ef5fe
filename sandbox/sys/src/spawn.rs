//! This module spawns the processes that weir runs in new user namespaces: a sandbox's init, a
//! namespace holder for idmapped mounts, and a jailed program such as QEMU.
//!
//! The code that runs between `fork` and `exec` must not allocate, so everything that it needs is
//! prepared first.

use std::ffi::{CStr, CString, c_char};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io, process, ptr};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{PidfdFlags, Signal};
use rustix::thread::CapabilitySet;

use crate::process::{ChildProcess, FIRST_EXTRA_FD};
use crate::seccomp::install_filter;
use crate::signal::set_signal_mask;
use crate::syscall::checked;

/// The `argv[0]` that marks a process as a sandbox's init.
const INIT_NAME: &CStr = c"weir-init";
/// The descriptor at which init finds its channel to the supervisor.
const INIT_CHANNEL_FD: RawFd = FIRST_EXTRA_FD;
/// The capabilities that init needs, in its own user namespace, to build the sandbox.
const INIT_CAPABILITIES: [CapabilitySet; 7] = [
    CapabilitySet::SYS_ADMIN,
    CapabilitySet::NET_ADMIN,
    CapabilitySet::SETUID,
    CapabilitySet::SETGID,
    CapabilitySet::SETPCAP,
    CapabilitySet::DAC_OVERRIDE,
    CapabilitySet::DAC_READ_SEARCH,
];

/// Executes this binary again as pid 1 of new user and PID namespaces and, if given, in `cgroup`.
///
/// The child gets no environment variable and no descriptor except `channel`, which it finds with
/// [`take_init_channel`]. If a step before `exec` fails, the child's exit code is the `errno`.
pub fn spawn_init(
    channel: &UnixStream,
    cgroup: Option<BorrowedFd<'_>>,
) -> io::Result<ChildProcess> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let body = || {
        exec_init(channel.as_fd(), null.as_fd())
            .err()
            .and_then(|error| error.raw_os_error())
            .unwrap_or(1)
    };
    // SAFETY: `exec_init` makes only system calls.
    unsafe { ChildProcess::fork(libc::CLONE_NEWUSER | libc::CLONE_NEWPID, cgroup, body) }
}

/// Returns the channel to the supervisor if [`spawn_init`] started this process. Only the first
/// call returns it.
pub fn take_init_channel() -> Option<UnixStream> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    let is_init = process::id() == 1 && env::args_os().next()?.as_bytes() == INIT_NAME.to_bytes();
    if !is_init || IS_TAKEN.swap(true, Ordering::SeqCst) {
        return None;
    }
    // SAFETY: `exec_init` put the channel at this number, and nothing else owns it.
    Some(unsafe { UnixStream::from_raw_fd(INIT_CHANNEL_FD) })
}

fn exec_init(channel: BorrowedFd<'_>, null: BorrowedFd<'_>) -> io::Result<()> {
    // We are not uid 0 in the new namespace, so only ambient capabilities survive `exec`.
    let mut sets = rustix::thread::capabilities(None)?;
    sets.inheritable = sets.permitted;
    rustix::thread::set_capabilities(None, sets)?;
    for capability in INIT_CAPABILITIES {
        rustix::thread::configure_capability_in_ambient_set(capability, true)?;
    }

    let arguments = [INIT_NAME.as_ptr(), ptr::null()];
    let environment = [ptr::null()];
    // SAFETY: this copy of the process uses no descriptor again, and both arrays end in a null
    // pointer.
    unsafe {
        for standard in 0..FIRST_EXTRA_FD {
            checked(libc::dup2(null.as_raw_fd(), standard))?;
        }
        checked(libc::dup2(channel.as_raw_fd(), INIT_CHANNEL_FD))?;
        checked(libc::fcntl(INIT_CHANNEL_FD, libc::F_SETFD, 0))?;
        checked(libc::syscall(
            libc::SYS_close_range,
            INIT_CHANNEL_FD + 1,
            u32::MAX,
            0,
        ))?;
        checked(libc::execve(
            c"/proc/self/exe".as_ptr(),
            arguments.as_ptr(),
            environment.as_ptr(),
        ))?;
    }
    Ok(())
}

/// Spawns a process that does nothing but keep a new user namespace alive, until it is dropped or
/// this thread ends.
pub fn spawn_namespace_holder() -> io::Result<ChildProcess> {
    let parent = rustix::process::getpid();
    let body = || {
        let dies_with_parent =
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).is_ok();
        if dies_with_parent && rustix::process::getppid() == Some(parent) {
            rustix::event::pause();
        }
        0
    };
    // SAFETY: the closure makes only system calls.
    unsafe { ChildProcess::fork(libc::CLONE_NEWUSER, None, body) }
}

/// A program to run in its own user, PID, network and IPC namespaces, with no capabilities and no
/// environment.
pub struct JailedCommand {
    /// The program's path, followed by its arguments.
    pub arguments: Vec<CString>,
    /// The Landlock ruleset that restricts the program.
    pub landlock_ruleset: OwnedFd,
    /// The seccomp filter that restricts the program.
    pub seccomp_filter: Vec<libc::sock_filter>,
}

impl JailedCommand {
    /// Starts the program, which is killed when the calling thread ends.
    ///
    /// The program keeps the descriptors in `inherited` under their numbers. Its standard output
    /// and standard error go to `output`.
    pub fn spawn(&self, inherited: &[RawFd], output: BorrowedFd<'_>) -> io::Result<ChildProcess> {
        let argv: Vec<_> = self
            .arguments
            .iter()
            .map(|word| word.as_ptr())
            .chain([ptr::null()])
            .collect();
        let parent = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?;
        let null = File::open("/dev/null")?;

        let namespaces =
            libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC;
        let body = || {
            let result = isolate(&parent, &null, output).and_then(|()| self.exec(&argv, inherited));
            result
                .err()
                .and_then(|error| error.raw_os_error())
                .unwrap_or(libc::EINVAL)
        };
        // SAFETY: `isolate` and `exec` make only system calls.
        unsafe { ChildProcess::fork(namespaces, None, body) }
    }

    /// Confines the child and executes the program. No uid is mapped in its namespace, so `exec`
    /// drops every capability.
    fn exec(&self, argv: &[*const c_char], inherited: &[RawFd]) -> io::Result<()> {
        // SAFETY: flags change only on descriptors that this copy of the process does not use
        // again, and both arrays end in a null pointer.
        unsafe {
            checked(libc::syscall(
                libc::SYS_close_range,
                FIRST_EXTRA_FD,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            ))?;
            for &fd in inherited {
                checked(libc::fcntl(fd, libc::F_SETFD, 0))?;
            }
            checked(libc::syscall(
                libc::SYS_landlock_restrict_self,
                self.landlock_ruleset.as_raw_fd(),
                0,
            ))?;
            install_filter(&self.seccomp_filter)?;
            checked(libc::execve(argv[0], argv.as_ptr(), [ptr::null()].as_ptr()))?;
        }
        Ok(())
    }
}

/// Ties a jailed child's life to its parent's, and cuts it off from the parent's terminal and
/// streams.
fn isolate(parent: &OwnedFd, null: &File, output: BorrowedFd<'_>) -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // The parent may have died before the death signal was set.
    if rustix::event::poll(
        &mut [PollFd::new(parent, PollFlags::IN)],
        Some(&Timespec::default()),
    )? > 0
    {
        return Err(rustix::io::Errno::SRCH.into());
    }

    // A new session keeps the terminal's Ctrl-C from reaching the child.
    rustix::process::setsid()?;
    rustix::stdio::dup2_stdin(null)?;
    rustix::stdio::dup2_stdout(output)?;
    rustix::stdio::dup2_stderr(output)?;
    rustix::thread::set_no_new_privs(true)?;
    set_signal_mask(&[])
}
