//! This module moves a repository's `config` out of a sandbox's reach, while the host's git can
//! still change it.
//!
//! git changes `config` by renaming `config.lock` over it. In a directory that the sandbox can
//! write, that rename would remove the mount that covers the file, and the sandbox could tamper
//! with the lock file too. But git follows a symbolic link before it locks. So while any sandbox
//! runs, the file is relocated one level down, into a directory that no sandbox can see:
//!
//! ```text
//! GIT/config        a link to weir/config
//! GIT/weir/         every run holds a shared lock on it, and the last to leave moves the file back
//!     config
//!     lock          serialises the runs' own changes
//!     own-lock      a hard link to `config.lock` while weir holds that, so that a killed run's lock can be told from git's
//! ```

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use crate::directory::{Directory, FileId};

/// The name of the directory, in the git directory, that the configuration is moved to.
pub(crate) const DIRECTORY_NAME: &str = "weir";
const LINK_TARGET: &str = "weir/config";
const OWN_LOCK: &str = "own-lock";
const RETRY_DELAY: Duration = Duration::from_millis(2);
/// How long the last run waits for a git that is writing, before it leaves the relocation for the
/// next run to undo.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(100);

/// One process's share in a repository's relocation. Dropping the last share moves the
/// configuration back.
#[derive(Debug)]
pub(crate) struct ConfigRelocation {
    git: Directory,
    /// The `weir` directory in `git`.
    inner: Directory,
    shared_lock: File,
    timeout: Duration,
}

impl ConfigRelocation {
    /// Creates the `weir` directory if no other run has, and moves the configuration into it.
    pub(crate) fn acquire(git: &Path, timeout: Duration) -> io::Result<ConfigRelocation> {
        let git = Directory::open(git)?;
        if git
            .entry_metadata(DIRECTORY_NAME)
            .is_some_and(|metadata| !metadata.is_dir())
        {
            git.quarantine(DIRECTORY_NAME.as_ref())?;
        }

        let (inner, shared_lock) = retry(timeout, &git.path.join(DIRECTORY_NAME), || {
            git.create_child(DIRECTORY_NAME)?;
            let inner = git.child(DIRECTORY_NAME)?;
            let lock = File::open(inner.fd_path())?;
            lock.try_lock_shared()?;
            // The last run may have finished, and removed the directory, before we had the lock.
            if !is_still_in_place(&git, &inner)? {
                return Err(ErrorKind::NotFound.into());
            }
            Ok((inner, lock))
        })?;

        let relocation = ConfigRelocation {
            git,
            inner,
            shared_lock,
            timeout,
        };
        if relocation.inner.entry_metadata(OWN_LOCK).is_some()
            && let Ok(_lock) = relocation.lock_exclusive()
        {
            relocation.remove_own_lock();
        }
        relocation.relocate()?;
        Ok(relocation)
    }

    /// Moves `config` into the `weir` directory if it is a regular file. It stays where it is on a
    /// file system that has no symbolic links or cannot swap files.
    pub(crate) fn relocate(&self) -> io::Result<()> {
        let is_outside = || {
            self.git
                .entry_metadata("config")
                .is_some_and(|metadata| metadata.is_file())
        };
        if !is_outside() {
            return Ok(());
        }
        let _lock = self.lock_exclusive()?;
        if is_outside() {
            let config = OsStr::new("config");
            let _ = fs::remove_file(self.inner.entry_path(config));
            let linked = self
                .inner
                .create(config, libc::S_IFLNK, LINK_TARGET.as_bytes());
            if linked
                .and_then(|()| self.inner.exchange(config, &self.git, config))
                .is_err()
            {
                let _ = fs::remove_file(self.inner.entry_path(config));
            }
        }
        Ok(())
    }

    /// Replaces the configuration as git does: the new text is written to `config.lock`, synced and
    /// renamed.
    pub(crate) fn edit(
        &self,
        max_bytes: usize,
        change: impl FnOnce(&[u8]) -> Vec<u8>,
    ) -> io::Result<()> {
        let _lock = self.lock_exclusive()?;
        let holder = if is_relocated(&self.git) {
            &self.inner
        } else {
            &self.git
        };
        let lock = self.lock_config(holder, self.timeout)?;
        let replace = || {
            let unreadable = || io::Error::other("it is too large, or not a regular file");
            let text = holder.read("config", max_bytes).ok_or_else(unreadable)?;
            holder.write_and_sync(
                lock,
                holder.entry_path("config").symlink_metadata()?.mode(),
                &change(&text),
            )?;
            fs::rename(
                holder.entry_path("config.lock"),
                holder.entry_path("config"),
            )
        };
        let replaced = replace();
        if replaced.is_err() {
            let _ = fs::remove_file(holder.entry_path("config.lock"));
        }
        self.remove_own_lock();
        replaced?;
        File::open(holder.fd_path())?.sync_all()
    }

    /// Takes the lock that serialises weir's own changes. It is released when the returned file is
    /// closed.
    fn lock_exclusive(&self) -> io::Result<File> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .create(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let lock = options.open(self.inner.entry_path("lock"))?;
        retry(self.timeout, &self.inner.path.join("lock"), || {
            Ok(lock.try_lock()?)
        })?;
        Ok(lock)
    }

    /// Takes git's lock on the configuration in `holder`, by creating `config.lock`. No other run
    /// may be changing the configuration.
    fn lock_config(&self, holder: &Directory, timeout: Duration) -> io::Result<File> {
        self.remove_own_lock();
        let create = |path: &Path| {
            File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(path)
        };
        let own_lock = self.inner.entry_path(OWN_LOCK);
        let config_lock = holder.entry_path("config.lock");
        let file = create(&own_lock)?;

        let take = || match fs::hard_link(&own_lock, &config_lock) {
            Ok(()) => file.try_clone(),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(error),
            // The file system has no hard links.
            Err(_) => create(&config_lock),
        };
        retry(timeout, &holder.path.join("config.lock"), take)
            .inspect_err(|_| self.remove_own_lock())
    }

    /// Removes `own-lock`, and any `config.lock` that is the same file. No other run may be
    /// changing the configuration, so such a lock is left from a run that was killed.
    fn remove_own_lock(&self) {
        let Some(own_lock) = self.inner.entry_metadata(OWN_LOCK) else {
            return;
        };
        for holder in [&self.inner, &self.git] {
            if holder
                .entry_metadata("config.lock")
                .is_some_and(|lock| FileId::of(&lock) == FileId::of(&own_lock))
            {
                let _ = fs::remove_file(holder.entry_path("config.lock"));
            }
        }
        let _ = fs::remove_file(self.inner.entry_path(OWN_LOCK));
    }

    /// Gives up this process's share, and moves the configuration back. Fails while another process
    /// has a share.
    fn release(&self) -> io::Result<()> {
        self.shared_lock.unlock()?;
        self.shared_lock.try_lock()?;
        if !is_still_in_place(&self.git, &self.inner)? {
            return Ok(());
        }

        if is_relocated(&self.git) {
            self.lock_config(&self.inner, RELEASE_TIMEOUT)?;
            if let Err(error) = fs::rename(
                self.inner.entry_path("config"),
                self.git.entry_path("config"),
            ) {
                let _ = fs::remove_file(self.inner.entry_path("config.lock"));
                return Err(error);
            }
        } else if self.git.entry_metadata("config").is_none()
            && self.inner.entry_metadata("config").is_some()
        {
            // The user has renamed the link, so this is the only copy.
            fs::rename(
                self.inner.entry_path("config"),
                self.git.entry_path("config"),
            )?;
        }

        // The directory is removed with git's lock still in it, so that a git which has followed
        // the link cannot write there.
        let old = self
            .git
            .entry_path(format!("{DIRECTORY_NAME}-{:08x}", fastrand::u32(..)));
        fs::rename(self.git.entry_path(DIRECTORY_NAME), &old)?;
        fs::remove_dir_all(old)
    }
}

impl Drop for ConfigRelocation {
    fn drop(&mut self) {
        // This fails while another run is going. git works just the same if the link stays.
        let _ = self.release();
    }
}

/// Moves the configuration of the git directory `git` back, if it is relocated and no run is using
/// it.
pub(crate) fn restore_if_unused(git: &Path) {
    if Directory::open(git).is_ok_and(|git| is_relocated(&git)) {
        drop(ConfigRelocation::acquire(git, Duration::ZERO));
    }
}

/// Returns whether `config` in the git directory `git` is the link to a relocated configuration.
pub(crate) fn is_relocated(git: &Directory) -> bool {
    fs::read_link(git.entry_path("config")).is_ok_and(|target| target == Path::new(LINK_TARGET))
}

/// Reads the configuration of the git directory `git`, whether or not it is relocated.
pub fn read_config(git: &Path, max_bytes: usize) -> Option<Vec<u8>> {
    const MAX_ATTEMPTS: usize = 3;
    let git = Directory::open(git).ok()?;
    // Another run may move the file between two of these steps.
    (0..MAX_ATTEMPTS).find_map(|_| {
        if is_relocated(&git) {
            git.child(DIRECTORY_NAME).ok()?.read("config", max_bytes)
        } else {
            git.read("config", max_bytes)
        }
    })
}

/// Returns whether `inner` is still the `weir` directory of `git`.
fn is_still_in_place(git: &Directory, inner: &Directory) -> io::Result<bool> {
    let current = git
        .entry_metadata(DIRECTORY_NAME)
        .map(|metadata| FileId::of(&metadata));
    Ok(current == Some(FileId::of(&inner.metadata()?)))
}

/// Repeats `attempt`, with random delays, while another process has the lock at `path`.
fn retry<T>(
    timeout: Duration,
    path: &Path,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let deadline = tokio::time::Instant::now() + timeout;
    loop {
        match attempt() {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::WouldBlock | ErrorKind::AlreadyExists | ErrorKind::NotFound
                ) => {}
            outcome => return outcome,
        }
        if tokio::time::Instant::now() >= deadline {
            let cause = format!(
                "{} stays locked; remove it if no git is running",
                path.display()
            );
            return Err(io::Error::new(ErrorKind::TimedOut, cause));
        }
        std::thread::sleep(RETRY_DELAY.mul_f32(1.0 + 4.0 * fastrand::f32()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_killed_runs_config_lock_is_removed_and_gits_own_is_kept() {
        let scratch = tempfile::tempdir().unwrap();
        let git = scratch.path().canonicalize().unwrap();
        let config_lock = git.join("weir/config.lock");
        fs::write(git.join("config"), "old").unwrap();

        // A child that another test forks holds this process's file locks until it calls exec, so
        // locking may wait.
        let timeout = Duration::from_secs(3);

        // A run that is killed never removes the lock that it has taken.
        let killed = ConfigRelocation::acquire(&git, timeout).unwrap();
        killed.lock_config(&killed.inner, Duration::ZERO).unwrap();
        assert!(config_lock.exists());
        let next = ConfigRelocation::acquire(&git, timeout).unwrap();
        assert!(!config_lock.exists());

        fs::write(&config_lock, "").unwrap();
        assert_eq!(
            next.edit(100, |_| b"new".to_vec()).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        fs::remove_file(&config_lock).unwrap();
        next.edit(100, |_| b"new".to_vec()).unwrap();

        drop((killed, next));
        assert_eq!(fs::read(git.join("config")).unwrap(), b"new");
        assert_eq!(fs::read_dir(&git).unwrap().count(), 1);
    }
}
