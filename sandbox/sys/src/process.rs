//! This module creates child processes in new namespaces, which `std::process` cannot do, and
//! changes the current process.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::{io, panic, process};

use rustix::process::{DumpableBehavior, Pid, PidfdGetfdFlags, Signal, WaitId, WaitIdOptions};
use rustix::thread::UnshareFlags;

use crate::crash::protect_memory;
use crate::syscall::checked;

/// The lowest descriptor that is not a standard stream.
pub(crate) const FIRST_EXTRA_FD: RawFd = 3;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A child process, which is killed and reaped when this value is dropped. The
/// [`spawn`](crate::spawn) module creates them.
#[derive(Debug)]
pub struct ChildProcess {
    pid: Pid,
    pidfd: OwnedFd,
}

impl ChildProcess {
    /// Forks a child in the new `namespaces` and, if given, in `cgroup`. The child runs `body` and
    /// exits with its result.
    ///
    /// # Safety
    ///
    /// `body` must not allocate or take a lock, because another thread may have held that lock at
    /// the time of the fork.
    pub(crate) unsafe fn fork(
        namespaces: libc::c_int,
        cgroup: Option<BorrowedFd<'_>>,
        body: impl FnOnce() -> i32,
    ) -> io::Result<ChildProcess> {
        let mut pidfd: libc::c_int = -1;
        let flags = u64::from((namespaces | libc::CLONE_PIDFD).cast_unsigned());
        let on_exit = u64::from(libc::SIGCHLD.cast_unsigned());

        // Only root can write the id maps of an undumpable child. The child is dumpable after
        // `exec`, but we do not wait for that.
        let unprotect = namespaces & libc::CLONE_NEWUSER != 0
            && rustix::process::dumpable_behavior() == Ok(DumpableBehavior::NotDumpable);
        if unprotect {
            rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        }

        // SAFETY: with no stack and no shared memory this is `fork`; the kernel writes one int to
        // `pidfd`.
        let pid = checked(unsafe {
            match cgroup {
                None => libc::syscall(
                    libc::SYS_clone,
                    flags | on_exit,
                    0usize,
                    &raw mut pidfd,
                    0usize,
                    0usize,
                ),
                // Moving a process into a cgroup afterwards waits for an RCU grace period, which
                // takes longer than all of start-up.
                Some(cgroup) => {
                    let mut arguments: libc::clone_args = std::mem::zeroed();
                    arguments.flags = flags | CLONE_INTO_CGROUP;
                    arguments.pidfd = (&raw mut pidfd) as u64;
                    arguments.exit_signal = on_exit;
                    arguments.cgroup = cgroup.as_raw_fd().unsigned_abs().into();
                    libc::syscall(
                        libc::SYS_clone3,
                        &raw const arguments,
                        size_of_val(&arguments),
                    )
                }
            }
        });
        if unprotect && !matches!(pid, Ok(0)) {
            protect_memory()?;
        }

        match i32::try_from(pid?).ok().and_then(Pid::from_raw) {
            Some(pid) => Ok(ChildProcess {
                pid,
                // SAFETY: the kernel has just made this descriptor for us.
                pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) },
            }),
            // SAFETY: `_exit` runs none of the parent's destructors or handlers.
            None => unsafe { libc::_exit(body()) },
        }
    }

    /// Returns the child's process id.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Returns the child's pidfd, which becomes readable when the child has exited.
    pub fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// Returns whether the kernel lets us duplicate the child's descriptors with `pidfd_getfd`.
    pub fn allows_fd_duplication(&self) -> bool {
        rustix::process::pidfd_getfd(&self.pidfd, 0, PidfdGetfdFlags::empty()).is_ok()
    }

    /// Kills the child if it still runs, and returns its exit code if it had one.
    ///
    /// If the child is pid 1 of a PID namespace, this returns only when every process in that
    /// namespace is gone.
    pub fn kill_and_wait(&self) -> Option<i32> {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
        self.wait()
    }

    /// Waits until the child has ended, and returns its exit code if it had one.
    pub(crate) fn wait(&self) -> Option<i32> {
        let wait =
            || rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED);
        rustix::io::retry_on_intr(wait).ok()??.exit_status()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill_and_wait();
    }
}

/// Forks the current process, which must be single-threaded, and returns the child's id.
///
/// The child runs `body`, and exits with 0 if that succeeds, or with 1 if it fails or panics. In
/// the child, `private_fd` is replaced by a copy of standard input, so that only the parent keeps
/// that file open.
pub fn fork_without_exec(
    private_fd: BorrowedFd<'_>,
    body: impl FnOnce() -> io::Result<()>,
) -> io::Result<Pid> {
    // SAFETY: this takes no pointer. It changes nothing in a single-threaded process, and fails in
    // any other.
    checked(unsafe { libc::unshare(libc::CLONE_THREAD) })?;
    // SAFETY: the process has one thread, so no lock is held by a thread that the child lacks.
    let forked = checked(unsafe { libc::fork() })?;
    if let Some(pid) = i32::try_from(forked).ok().and_then(Pid::from_raw) {
        return Ok(pid);
    }

    // SAFETY: the descriptor stays open under its number, and the child never returns to the
    // descriptor's owner.
    let replaced =
        checked(unsafe { libc::dup3(libc::STDIN_FILENO, private_fd.as_raw_fd(), libc::O_CLOEXEC) });
    let run =
        || panic::catch_unwind(panic::AssertUnwindSafe(body)).is_ok_and(|result| result.is_ok());
    let has_succeeded = replaced.is_ok() && run();
    process::exit(i32::from(!has_succeeded))
}

/// Moves the current process into new mount, network, IPC, UTS and cgroup namespaces.
pub fn unshare_namespaces() -> io::Result<()> {
    let namespaces = UnshareFlags::NEWNS
        | UnshareFlags::NEWNET
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWUTS
        | UnshareFlags::NEWCGROUP;
    // SAFETY: only unsharing the descriptor table makes this call unsafe, and that flag is not set.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// Leaves the parent's session, and drops the descriptors and ignored signals that were inherited
/// from it.
///
/// A background process outlives whatever started it, and must not keep a shell's pipe or lock
/// open. Call this before anything is opened, and before any thread starts.
pub fn detach() {
    // This fails only in a process group leader, which a process that weir started never is.
    let _ = rustix::process::setsid();
    // SAFETY: nothing owns a descriptor past the standard three yet, and no handler is installed.
    unsafe {
        libc::syscall(libc::SYS_close_range, FIRST_EXTRA_FD, u32::MAX, 0);
        for signal in [
            libc::SIGHUP,
            libc::SIGINT,
            libc::SIGQUIT,
            libc::SIGTERM,
            libc::SIGCHLD,
        ] {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
}

/// Copies memory from `address` in the process that `thread` belongs to. Returns the number of
/// bytes that were read.
pub fn read_memory(thread: Pid, address: usize, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    let remote = libc::iovec {
        iov_base: std::ptr::without_provenance_mut(address),
        iov_len: buffer.len(),
    };
    // SAFETY: the kernel writes at most `buffer.len()` bytes to `buffer`, and only the kernel
    // follows the remote address.
    let count =
        unsafe { libc::process_vm_readv(thread.as_raw_nonzero().get(), &local, 1, &remote, 1, 0) };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}
