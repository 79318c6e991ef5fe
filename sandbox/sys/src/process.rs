//! Child processes in new user namespaces, which `std::process` cannot make.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::{io, ptr};

use rustix::process::{DumpableBehavior, Pid, Signal, WaitId, WaitIdOptions};
use rustix::thread::CapabilitySet;

use crate::init::{CHANNEL_FD, NAME};
use crate::sys;

/// What init needs, in its own user namespace, to build the sandbox.
const CAPABILITIES: [CapabilitySet; 7] = [
    CapabilitySet::SYS_ADMIN,
    CapabilitySet::NET_ADMIN,
    CapabilitySet::SETUID,
    CapabilitySet::SETGID,
    CapabilitySet::SETPCAP,
    CapabilitySet::DAC_OVERRIDE,
    CapabilitySet::DAC_READ_SEARCH,
];

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A child that is killed and reaped when this is dropped.
#[derive(Debug)]
pub(crate) struct ChildProcess {
    pub(super) pid: Pid,
    pub(super) pidfd: OwnedFd,
}

impl ChildProcess {
    /// Executes this binary again as pid 1 of a new PID namespace, with no variable and no descriptor of ours.
    pub(super) fn spawn_init(channel: &UnixStream, group: Option<BorrowedFd<'_>>) -> io::Result<ChildProcess> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        // SAFETY: `become_init` makes only system calls.
        unsafe {
            ChildProcess::fork(libc::CLONE_NEWUSER | libc::CLONE_NEWPID, group, || {
                become_init(channel.as_fd(), null.as_fd()).err().and_then(|error| error.raw_os_error()).unwrap_or(1)
            })
        }
    }

    /// A process that only holds a new user namespace, until it is dropped or we die.
    pub(super) fn spawn_namespace_holder() -> io::Result<ChildProcess> {
        let parent = rustix::process::getpid();
        // SAFETY: the closure makes only system calls.
        unsafe {
            ChildProcess::fork(libc::CLONE_NEWUSER, None, || {
                let armed = rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).is_ok();
                if armed && rustix::process::getppid() == Some(parent) {
                    rustix::event::pause();
                }
                0
            })
        }
    }

    /// Runs `body` in a copy of this process, in the control group `group`, which exits with what it returns.
    ///
    /// # Safety
    ///
    /// `body` must not allocate or take a lock, which another thread may have held at the time of the copy.
    pub(crate) unsafe fn fork(
        namespaces: libc::c_int,
        group: Option<BorrowedFd<'_>>,
        body: impl FnOnce() -> i32,
    ) -> io::Result<ChildProcess> {
        let mut pidfd: libc::c_int = -1;
        let flags = u64::from((namespaces | libc::CLONE_PIDFD).cast_unsigned());
        let on_exit = u64::from(libc::SIGCHLD.cast_unsigned());
        // Only root can write the id maps of an undumpable child. It is dumpable after `exec`, but we do not wait for that.
        let unprotect = namespaces & libc::CLONE_NEWUSER != 0
            && rustix::process::dumpable_behavior() == Ok(DumpableBehavior::NotDumpable);
        if unprotect {
            rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        }
        // SAFETY: with no stack and no shared memory this is `fork`; the kernel writes one int to `pidfd`.
        let pid = sys::checked(unsafe {
            match group {
                None => libc::syscall(libc::SYS_clone, flags | on_exit, 0usize, &raw mut pidfd, 0usize, 0usize),
                // Moving a process into a group afterwards waits for every processor, for longer than all of start-up.
                Some(group) => {
                    let mut arguments: libc::clone_args = std::mem::zeroed();
                    arguments.flags = flags | CLONE_INTO_CGROUP;
                    arguments.pidfd = (&raw mut pidfd) as u64;
                    arguments.exit_signal = on_exit;
                    arguments.cgroup = group.as_raw_fd().unsigned_abs().into();
                    libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments))
                }
            }
        });
        if unprotect && !matches!(pid, Ok(0)) {
            crate::protect_memory()?;
        }
        match i32::try_from(pid?).ok().and_then(Pid::from_raw) {
            // SAFETY: the kernel has just made this descriptor for us.
            Some(pid) => Ok(ChildProcess { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } }),
            // SAFETY: `_exit` runs none of the parent's destructors or handlers.
            None => unsafe { libc::_exit(body()) },
        }
    }

    /// Whether the kernel lets us borrow the child's descriptors, as redirecting `connect` needs.
    pub(super) fn allows_fd_duplication(&self) -> bool {
        let borrowed = rustix::process::pidfd_getfd(&self.pidfd, 0, rustix::process::PidfdGetfdFlags::empty());
        borrowed.is_ok()
    }

    /// Kills the child if it still runs, and returns its exit code if it had one. For init, this returns only
    /// when every process in the sandbox is gone.
    pub(crate) fn kill_and_wait(&self) -> Option<i32> {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
        self.wait()
    }

    /// Waits until the child has ended, and returns its exit code if it had one.
    pub(super) fn wait(&self) -> Option<i32> {
        let wait = || rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED);
        rustix::io::retry_on_intr(wait).ok()??.exit_status()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill_and_wait();
    }
}

fn become_init(channel: BorrowedFd<'_>, null: BorrowedFd<'_>) -> io::Result<()> {
    // We are not uid 0 in the new namespace, so only ambient capabilities outlive `exec`.
    let mut sets = rustix::thread::capabilities(None)?;
    sets.inheritable = sets.permitted;
    rustix::thread::set_capabilities(None, sets)?;
    for capability in CAPABILITIES {
        rustix::thread::configure_capability_in_ambient_set(capability, true)?;
    }
    let (arguments, variables) = ([NAME.as_ptr(), ptr::null()], [ptr::null()]);
    // SAFETY: this copy of the process uses no descriptor again, and both arrays end in a null pointer.
    unsafe {
        for standard in 0..CHANNEL_FD {
            sys::checked(libc::dup2(null.as_raw_fd(), standard))?;
        }
        sys::checked(libc::dup2(channel.as_raw_fd(), CHANNEL_FD))?;
        sys::checked(libc::fcntl(CHANNEL_FD, libc::F_SETFD, 0))?;
        sys::checked(libc::syscall(libc::SYS_close_range, CHANNEL_FD + 1, u32::MAX, 0))?;
        sys::checked(libc::execve(c"/proc/self/exe".as_ptr(), arguments.as_ptr(), variables.as_ptr()))?;
    }
    Ok(())
}
