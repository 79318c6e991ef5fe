//! Keeping trusted files read-only while the sandbox runs.
//!
//! A file is frozen by a mount on it, and a rename over it on the host takes that mount away.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, StatVfsMountFlags};
use rustix::mount::{MoveMountFlags, OpenTreeFlags};
use rustix::thread::ThreadNameSpaceType;

use super::process::Child;
use crate::sys;

/// `F_SETSIG`, which is the same on every architecture that weir runs on.
const SET_SIGNAL: libc::c_int = 10;

/// The trusted files that a running sandbox could otherwise write.
pub struct Frozen {
    init: OwnedFd,
    /// By their paths inside.
    targets: Vec<CString>,
}

impl Frozen {
    pub(super) fn new(init: OwnedFd, targets: &[PathBuf]) -> Frozen {
        let targets = targets.iter().filter_map(|target| CString::new(target.clone().into_os_string().into_vec()).ok());
        Frozen { init, targets: targets.collect() }
    }

    /// Freezes those that have been replaced. The sandbox may have written or opened them in between.
    pub fn renew(&self) -> io::Result<()> {
        if self.targets.is_empty() {
            return Ok(());
        }
        // Only a process with one thread can enter a user namespace.
        // SAFETY: the closure makes only system calls.
        let child = unsafe {
            Child::fork(0, None, || {
                let spaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::MOUNT;
                if let Err(error) = rustix::thread::move_into_thread_name_spaces(self.init.as_fd(), spaces) {
                    return error.raw_os_error();
                }
                let failures = self.targets.iter().filter_map(|target| freeze(target).err()?.raw_os_error());
                failures.filter(|errno| *errno != libc::ENOENT).max().unwrap_or(0)
            })
        }?;
        match child.wait() {
            Some(0) => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EINTR))),
        }
    }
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
