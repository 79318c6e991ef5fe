//! Ending a sandbox and deleting its files, from whatever state a crash left it in.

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

use crate::SandboxError;
use crate::client::POLL;
use crate::directory::SandboxDir;

pub(crate) async fn remove(folder: &SandboxDir, limits: &Limits) -> Result<(), SandboxError> {
    match blocking(folder, SandboxDir::forget).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Err(SandboxError::Unknown(folder.id.clone())),
        forgotten => forgotten.map_err(SandboxError::State)?,
    }
    if !stop(folder, Signal::TERM, limits).await? && !stop(folder, Signal::KILL, limits).await? {
        return Err(folder.unreachable("its supervisor does not end"));
    }
    // The programs of a supervisor that was killed outlive it by a moment, and may still be writing.
    let deadline = Deadline::total(limits, STOP_WAIT);
    while let Err(error) = blocking(folder, delete).await {
        deadline.run(sleep(POLL)).await.map_err(|_| SandboxError::State(error))?;
    }
    Ok(())
}

pub(crate) fn blocking(
    folder: &SandboxDir,
    work: fn(&SandboxDir) -> io::Result<()>,
) -> impl Future<Output = io::Result<()>> {
    let folder = folder.clone();
    let started = tokio::task::spawn_blocking(move || work(&folder));
    async { started.await? }
}

/// Whether the supervisor has gone.
async fn stop(folder: &SandboxDir, signal: Signal, limits: &Limits) -> Result<bool, SandboxError> {
    let supervisor = || folder.supervisor().map_err(SandboxError::State);
    if let Some(Some(pid)) = supervisor()?
        && let Ok(process) = rustix::process::pidfd_open(pid, PidfdFlags::empty())
        // Only if it still holds the lock is the descriptor sure to be the supervisor's.
        && supervisor()? == Some(Some(pid))
    {
        let _ = rustix::process::pidfd_send_signal(process, signal);
    }
    let deadline = Deadline::total(limits, STOP_WAIT);
    while supervisor()?.is_some() {
        if deadline.run(sleep(POLL)).await.is_err() {
            return Ok(false);
        }
    }
    Ok(true)
}

fn delete(folder: &SandboxDir) -> io::Result<()> {
    // A control group cannot be removed while it has a process, so this also waits for the last of them.
    unless_gone(fs::read_link(folder.cgroup()).and_then(fs::remove_dir))?;
    let _ = fs::remove_file(folder.path.join("control"));
    while folder.path.exists() && peel(&folder.path)? {}
    unless_gone(fs::remove_dir(&folder.path))
}

/// Removes what is in `top`, but for the directories two levels down, which move up. False if there was nothing.
///
/// The sandbox chose the tree's depth and modes, and this needs neither a path nor descriptors that grow with them.
fn peel(top: &Path) -> io::Result<bool> {
    let mut found = false;
    for entry in fs::read_dir(top)? {
        let entry = entry?;
        found = true;
        if !entry.file_type()?.is_dir() {
            fs::remove_file(entry.path())?;
            continue;
        }
        unlock(&entry.path())?;
        for inner in fs::read_dir(entry.path())? {
            let inner = inner?;
            if inner.file_type()?.is_dir() {
                unlock(&inner.path())?;
                fs::rename(inner.path(), top.join(format!("{:016x}", fastrand::u64(..))))?;
            } else {
                fs::remove_file(inner.path())?;
            }
        }
        fs::remove_dir(entry.path())?;
    }
    Ok(found)
}

/// By descriptor, as a program that is still dying could put a link in the directory's place.
fn unlock(path: &Path) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let directory = rustix::fs::open(path, flags, Mode::empty())?;
    fs::set_permissions(format!("/proc/self/fd/{}", directory.as_raw_fd()), Permissions::from_mode(0o700))
}

fn unless_gone(removed: io::Result<()>) -> io::Result<()> {
    removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
