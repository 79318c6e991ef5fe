//! Safe forms of the system calls that rustix does not wrap.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::{io, mem, ptr};

use rustix::mount::OpenTreeFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Turns the C convention, -1 and `errno`, into a result.
pub(crate) fn checked(returned: impl Into<i64>) -> io::Result<i64> {
    match returned.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Takes the descriptor that a system call returned.
///
/// # Safety
///
/// `returned` is -1, or a new descriptor that nothing else owns.
pub(crate) unsafe fn new_fd(returned: impl Into<i64>) -> io::Result<OwnedFd> {
    let fd = RawFd::try_from(checked(returned)?).map_err(io::Error::other)?;
    // SAFETY: the caller promises that the descriptor is open and has no owner.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Has the runtime say when `fd` is readable.
pub(crate) fn register_readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    register(fd, Interest::READABLE)
}

/// Has the runtime say when `fd` is ready for `interest`.
pub(crate) fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, under one number, for as long as the `AsyncFd` holds it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// A detached copy of the mounts at and below `path`.
pub(crate) fn clone_tree(path: &Path) -> io::Result<OwnedFd> {
    use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
    // The plan holds resolved paths. A link in one now was put there since, perhaps by another sandbox.
    let at = rustix::fs::openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(rustix::mount::open_tree(at, "", flags)?)
}

/// Sets `MOUNT_ATTR_*` flags on a mount, and cuts it off from mount events on the host.
pub(crate) fn set_mount_attributes(
    mount: BorrowedFd<'_>,
    set: u64,
    recursive: bool,
    idmap: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: set | idmap.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: idmap.map_or(0, |fd| fd.as_raw_fd().unsigned_abs().into()),
    };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the path is a C string and `attributes` is `size` readable bytes; both outlive the call.
    checked(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const attributes, size) })?;
    Ok(())
}

/// The Landlock ABI of the running kernel, or 0.
pub(crate) fn landlock_abi() -> i64 {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory and makes no descriptor.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0usize, VERSION) }.max(0)
}

/// The first Landlock ABI that guards Unix sockets by path.
pub(crate) const LANDLOCK_UNIX_ABI: i64 = 9;

/// Makes `signals` this thread's whole signal mask. Safe to call between `fork` and `exec`.
pub(crate) fn set_signal_mask(signals: &[i32]) -> io::Result<()> {
    let set = signal_set(signals);
    // SAFETY: `set` is initialised, and the old mask is not asked for.
    checked(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &raw const set, ptr::null_mut()) })?;
    Ok(())
}

/// A descriptor that is readable while the blocked `signal` is pending.
pub(crate) fn signal_fd(signal: i32) -> io::Result<OwnedFd> {
    let set = signal_set(&[signal]);
    // SAFETY: `set` is initialised, and with -1 the call returns a new descriptor.
    unsafe { new_fd(libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC)) }
}

fn signal_set(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: a signal set is plain data, which `sigemptyset` initialises and `sigaddset` changes in place.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&raw mut set);
        for &signal in signals {
            libc::sigaddset(&raw mut set, signal);
        }
        set
    }
}

/// Stops this process, and with `whole_job` its process group, as Ctrl-Z would. Returns once continued.
pub(crate) fn suspend(whole_job: bool) {
    // SAFETY: only the two built-in dispositions are installed, and the handler that was there is put back.
    unsafe {
        let mut handler: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGTSTP, ptr::null(), &raw mut handler);
        if whole_job {
            // Our own copy could go to another thread and stop us later, after the terminal is raw again.
            libc::signal(libc::SIGTSTP, libc::SIG_IGN);
            libc::kill(0, libc::SIGTSTP);
        }
        libc::signal(libc::SIGTSTP, libc::SIG_DFL);
        libc::raise(libc::SIGTSTP);
        libc::sigaction(libc::SIGTSTP, &raw const handler, ptr::null_mut());
    }
}
