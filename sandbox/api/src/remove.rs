//! Ends a long-lived sandbox and deletes its files, from any state that a crash may have left it
//! in.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::process::{PidfdFlags, Signal};
use tokio::time::sleep;
use weir_limits::backend::STOP_WAIT;
use weir_limits::{Deadline, Limits};

use crate::directory::SandboxDir;
use crate::error::SandboxError;
use crate::socket::{RETRY_INTERVAL, SOCKET_NAME};

/// Removes the sandbox's record, stops its supervisor, and deletes its directory.
pub(crate) async fn remove_sandbox(dir: &SandboxDir, limits: &Limits) -> Result<(), SandboxError> {
    // A supervisor cannot start without the record (the stored spec), so that goes first.
    match run_blocking(dir, SandboxDir::remove_record).await {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(SandboxError::Unknown(dir.id.clone()));
        }
        Err(error) => return Err(SandboxError::State(error)),
    }

    let has_exited = stop_supervisor(dir, Signal::TERM, limits).await?
        || stop_supervisor(dir, Signal::KILL, limits).await?;
    if !has_exited {
        return Err(dir.unreachable("its supervisor does not end"));
    }

    // The sandbox's programs briefly outlive a supervisor that was killed, and may still be
    // writing, so this retries.
    let deadline = Deadline::total(limits, STOP_WAIT);
    while let Err(error) = run_blocking(dir, delete_directory).await {
        if deadline.run(sleep(RETRY_INTERVAL)).await.is_err() {
            return Err(SandboxError::State(error));
        }
    }
    Ok(())
}

/// Runs `work` on the blocking thread pool. The work starts at once, before the returned future is
/// polled.
pub(crate) fn run_blocking(
    dir: &SandboxDir,
    work: fn(&SandboxDir) -> io::Result<()>,
) -> impl Future<Output = io::Result<()>> {
    let dir = dir.clone();
    let task = tokio::task::spawn_blocking(move || work(&dir));
    async { task.await? }
}

/// Sends `signal` to the supervisor, if one is running. Returns whether it exited within
/// `backend.stop_wait`.
async fn stop_supervisor(
    dir: &SandboxDir,
    signal: Signal,
    limits: &Limits,
) -> Result<bool, SandboxError> {
    let lock_holder = || dir.lock_holder().map_err(SandboxError::State);
    if let Some(pid) = lock_holder()?.and_then(|holder| holder.pid)
        && let Ok(pidfd) = rustix::process::pidfd_open(pid, PidfdFlags::empty())
        // The pid may have been reused. The pidfd is the supervisor's only if that pid still holds
        // the lock.
        && lock_holder()?.is_some_and(|holder| holder.pid == Some(pid))
    {
        let _ = rustix::process::pidfd_send_signal(pidfd, signal);
    }

    let deadline = Deadline::total(limits, STOP_WAIT);
    while lock_holder()?.is_some() {
        if deadline.run(sleep(RETRY_INTERVAL)).await.is_err() {
            return Ok(false);
        }
    }
    Ok(true)
}

fn delete_directory(dir: &SandboxDir) -> io::Result<()> {
    // A cgroup cannot be removed while it has a process, so this fails until the sandbox's last
    // process has exited.
    ignore_not_found(fs::read_link(dir.cgroup_link()).and_then(fs::remove_dir))?;
    let _ = fs::remove_file(dir.path.join(SOCKET_NAME));
    while dir.path.exists() {
        let had_entries = remove_top_level(&dir.path)?;
        if !had_entries {
            break;
        }
    }
    ignore_not_found(fs::remove_dir(&dir.path))
}

/// Removes one level of the tree under `root`, and moves the directories of the next level up into
/// `root`. Returns `false` if `root` was already empty.
///
/// The sandbox chose the tree's depth and permissions. Unlike a recursive removal, this needs
/// neither long paths nor a descriptor for each level.
fn remove_top_level(root: &Path) -> io::Result<bool> {
    let mut had_entries = false;
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        had_entries = true;
        if !entry.file_type()?.is_dir() {
            fs::remove_file(entry.path())?;
            continue;
        }

        grant_owner_access(&entry.path())?;
        for child in fs::read_dir(entry.path())? {
            let child = child?;
            if child.file_type()?.is_dir() {
                grant_owner_access(&child.path())?;
                fs::rename(
                    child.path(),
                    root.join(format!("{:016x}", fastrand::u64(..))),
                )?;
            } else {
                fs::remove_file(child.path())?;
            }
        }
        fs::remove_dir(entry.path())?;
    }
    Ok(had_entries)
}

/// Sets a directory's mode to 0700. It goes through a descriptor, because a program that is still
/// exiting could replace the directory with a symbolic link.
fn grant_owner_access(path: &Path) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let directory = rustix::fs::open(path, flags, Mode::empty())?;
    fs::set_permissions(
        format!("/proc/self/fd/{}", directory.as_raw_fd()),
        Permissions::from_mode(0o700),
    )
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
