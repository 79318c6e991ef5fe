//! This module creates bind mounts with Linux's descriptor-based mount API, also inside a sandbox
//! that is already running.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, StatVfsMountFlags};
use rustix::mount::{MoveMountFlags, OpenTreeFlags};
use rustix::thread::ThreadNameSpaceType;

use crate::process::ChildProcess;
use crate::syscall::checked;

/// Returns a detached copy of the mounts at and below `path`. Fails if any part of `path` is a
/// symbolic link.
pub fn clone_tree(path: &Path) -> io::Result<OwnedFd> {
    // Callers pass resolved paths. A link that is in one now was put there since, perhaps by
    // another sandbox.
    let at = rustix::fs::openat2(
        CWD,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(rustix::mount::open_tree(at, "", flags)?)
}

/// Sets `MOUNT_ATTR_*` flags on one mount, and makes it private so that mount events on the host do
/// not reach it.
pub fn set_mount_attributes(mount: BorrowedFd<'_>, set: u64) -> io::Result<()> {
    mount_setattr(mount, libc::AT_EMPTY_PATH, private_attributes(set))
}

/// Does the same as [`set_mount_attributes`] for a mount and every mount below it.
pub fn set_tree_attributes(tree: BorrowedFd<'_>, set: u64) -> io::Result<()> {
    mount_setattr(
        tree,
        libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
        private_attributes(set),
    )
}

/// Makes a tree of mounts private, and has it map file owners through `user_namespace`.
pub fn idmap_tree(tree: BorrowedFd<'_>, user_namespace: BorrowedFd<'_>) -> io::Result<()> {
    let userns_fd = user_namespace.as_raw_fd().unsigned_abs().into();
    let attributes = libc::mount_attr {
        userns_fd,
        ..private_attributes(libc::MOUNT_ATTR_IDMAP)
    };
    mount_setattr(tree, libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, attributes)
}

fn private_attributes(set: u64) -> libc::mount_attr {
    libc::mount_attr {
        attr_set: set,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    }
}

fn mount_setattr(
    mount: BorrowedFd<'_>,
    flags: libc::c_int,
    attributes: libc::mount_attr,
) -> io::Result<()> {
    let fd = mount.as_raw_fd();
    let size = size_of_val(&attributes);
    // SAFETY: the path is a C string and `attributes` is `size` readable bytes; both outlive the
    // call.
    checked(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            flags,
            &raw const attributes,
            size,
        )
    })?;
    Ok(())
}

/// Bind-mounts each of `targets` read-only over itself, in the sandbox whose first process has the
/// pidfd `init`.
///
/// Targets that are missing, or are read-only already, are skipped.
pub fn remount_read_only(init: BorrowedFd<'_>, targets: &[PathBuf]) -> io::Result<()> {
    let targets: Vec<CString> = targets
        .iter()
        .filter_map(|target| c_path(target).ok())
        .collect();
    let mount_all = || {
        let errnos = targets
            .iter()
            .map(|target| errno_of(bind_read_only(target)));
        // A missing target is not an error. An exit code holds only one `errno`, so the highest
        // stands for all.
        errnos
            .filter(|errno| *errno != libc::ENOENT)
            .max()
            .unwrap_or(0)
    };
    // SAFETY: the closure makes only system calls.
    unsafe { run_in_mount_namespace(init, mount_all) }
}

/// Protects `target` in the sandbox whose first process has the pidfd `init`.
///
/// With `link`, it mounts the symbolic link at that path over `target`. Otherwise it makes `target`
/// read-only.
pub fn protect_path(init: BorrowedFd<'_>, target: &Path, link: Option<&Path>) -> io::Result<()> {
    let target = c_path(target)?;
    let link = link.map(c_path).transpose()?;
    let mount = || match &link {
        Some(link) => errno_of(bind_symlink(&target, link)),
        None => errno_of(bind_read_only(&target)),
    };
    // SAFETY: the closure makes only system calls.
    unsafe { run_in_mount_namespace(init, mount) }
}

/// Runs `body`, which returns an `errno` or 0, in a child that has entered the mount namespace of
/// `init`.
///
/// # Safety
///
/// `body` must meet the requirements of [`ChildProcess::fork`].
unsafe fn run_in_mount_namespace(
    init: BorrowedFd<'_>,
    body: impl FnOnce() -> i32,
) -> io::Result<()> {
    // This needs a child, because only a single-threaded process can enter a user namespace.
    let enter = || {
        let namespaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::MOUNT;
        match rustix::thread::move_into_thread_name_spaces(init, namespaces) {
            Ok(()) => body(),
            Err(error) => error.raw_os_error(),
        }
    };
    let no_new_namespaces = 0;
    // SAFETY: entering is one system call, and the caller guarantees the rest.
    let child = unsafe { ChildProcess::fork(no_new_namespaces, None, enter) }?;
    match child.wait() {
        Some(0) => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EINTR))),
    }
}

fn bind_symlink(target: &CStr, link: &CStr) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let target = rustix::fs::openat2(CWD, target, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    let tree = rustix::mount::open_tree(
        CWD,
        link,
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_SYMLINK_NOFOLLOW,
    )?;
    attach(&tree, &target)
}

fn bind_read_only(target: &CStr) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let target = rustix::fs::openat2(CWD, target, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    if rustix::fs::fstatvfs(&target)?
        .f_flag
        .contains(StatVfsMountFlags::RDONLY)
    {
        return Ok(());
    }
    let tree = rustix::mount::open_tree(
        &target,
        c"",
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_EMPTY_PATH,
    )?;
    set_mount_attributes(tree.as_fd(), libc::MOUNT_ATTR_RDONLY)?;
    attach(&tree, &target)
}

fn attach(tree: &OwnedFd, target: &OwnedFd) -> io::Result<()> {
    let by_descriptor =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(
        tree,
        c"",
        target,
        c"",
        by_descriptor,
    )?)
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

fn errno_of(result: io::Result<()>) -> i32 {
    result
        .err()
        .and_then(|error| error.raw_os_error())
        .unwrap_or(0)
}
