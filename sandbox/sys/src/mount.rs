//! Keeping trusted files read-only while the sandbox runs.
//!
//! A file is frozen by a mount on it, and a rename over it on the host takes that mount away.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, StatVfsMountFlags};
use rustix::mount::{MoveMountFlags, OpenTreeFlags};
use rustix::thread::ThreadNameSpaceType;

use super::process::ChildProcess;
use super::run::NativeSandbox;
use crate::sys;

/// `F_SETSIG`, which is the same on every architecture that weir runs on.
const SET_SIGNAL: libc::c_int = 10;

/// The trusted files that a running sandbox could otherwise write.
pub struct ReadOnlyFiles {
    init: OwnedFd,
    /// By their paths inside.
    targets: Vec<CString>,
}

impl ReadOnlyFiles {
    pub(super) fn new(init: OwnedFd, targets: &[PathBuf]) -> ReadOnlyFiles {
        let targets = targets.iter().filter_map(|target| CString::new(target.clone().into_os_string().into_vec()).ok());
        ReadOnlyFiles { init, targets: targets.collect() }
    }

    /// Freezes those that have been replaced. The sandbox may have written or opened them in between.
    pub fn remount(&self) -> io::Result<()> {
        if self.targets.is_empty() {
            return Ok(());
        }
        let freeze_all = || {
            let failures = self.targets.iter().filter_map(|target| freeze(target).err()?.raw_os_error());
            failures.filter(|errno| *errno != libc::ENOENT).max().unwrap_or(0)
        };
        // SAFETY: the closure makes only system calls.
        unsafe { in_sandbox(&self.init, freeze_all) }
    }
}

impl NativeSandbox {
    /// The sandbox's first process and its root directory, with which another process can keep its mounts in place.
    pub(crate) fn handles(&self) -> (BorrowedFd<'_>, BorrowedFd<'_>) {
        (self.parts.init.process.pidfd.as_fd(), self.root.as_fd())
    }
}

/// Protects `target` again in the sandbox whose first process is `init`: with a copy of the symbolic link at `link`,
/// or else by making it read-only.
pub(crate) fn remount(init: &OwnedFd, target: &Path, link: Option<&Path>) -> io::Result<()> {
    let target = CString::new(target.as_os_str().as_bytes())?;
    let link = link.map(|link| CString::new(link.as_os_str().as_bytes())).transpose()?;
    let mount = || {
        let mounted = link.as_ref().map_or_else(|| freeze(&target), |link| cover(&target, link));
        mounted.err().and_then(|error| error.raw_os_error()).unwrap_or(0)
    };
    // SAFETY: the closure makes only system calls.
    unsafe { in_sandbox(init, mount) }
}

/// Runs `body`, which returns an `errno` or 0, in a child that has entered the sandbox's mount namespace.
///
/// # Safety
///
/// As for [`ChildProcess::fork`].
unsafe fn in_sandbox(init: &OwnedFd, body: impl FnOnce() -> i32) -> io::Result<()> {
    // Only a process with one thread can enter a user namespace.
    let enter = || {
        let spaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::MOUNT;
        match rustix::thread::move_into_thread_name_spaces(init.as_fd(), spaces) {
            Ok(()) => body(),
            Err(error) => error.raw_os_error(),
        }
    };
    // SAFETY: entering is one system call, and the caller vouches for the rest.
    match unsafe { ChildProcess::fork(0, None, enter) }?.wait() {
        Some(0) => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EINTR))),
    }
}

fn cover(target: &CStr, link: &CStr) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let at = rustix::fs::openat2(CWD, target, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    let copy =
        rustix::mount::open_tree(CWD, link, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_SYMLINK_NOFOLLOW)?;
    let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(&copy, c"", &at, c"", by_descriptor)?)
}

fn freeze(target: &CStr) -> io::Result<()> {
    let at =
        rustix::fs::openat2(CWD, target, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    if rustix::fs::fstatvfs(&at)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Ok(());
    }
    let copy = rustix::mount::open_tree(&at, c"", OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_EMPTY_PATH)?;
    sys::set_mount_attributes(copy.as_fd(), libc::MOUNT_ATTR_RDONLY, false, None)?;
    let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(&copy, c"", &at, c"", by_descriptor)?)
}

/// Whether some process has the file open for writing. Where the kernel won't say, as for another user's file, false.
pub fn is_being_written(file: &File) -> bool {
    let fd = file.as_raw_fd();
    // SAFETY: these take only numbers. A writer that comes while we hold the lease raises SIGURG, which is ignored.
    unsafe {
        if libc::fcntl(fd, SET_SIGNAL, libc::SIGURG) == -1 {
            return false;
        }
        let leased = sys::checked(libc::fcntl(fd, libc::F_SETLEASE, libc::F_RDLCK));
        libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK);
        // A network file system answers the same when it merely has no lease to give.
        let local = rustix::fs::fstatfs(file).is_ok_and(|found| !REMOTE.contains(&found.f_type));
        local && leased.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

/// NFS, and two versions of SMB.
const REMOTE: [rustix::fs::FsWord; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
