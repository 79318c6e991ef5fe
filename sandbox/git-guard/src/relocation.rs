//! Keeping a repository's configuration out of a sandbox's reach while the host's git goes on changing it.
//!
//! git changes `config` by renaming `config.lock` over it. In a directory that the sandbox can write, that rename
//! would remove the mount that covers the file, and the sandbox could tamper with the lock file too. But git follows
//! a symbolic link before it locks. So while any sandbox runs, the file is one level down, where none can see it:
//!
//! ```text
//! GIT/config        a link to weir/config
//! GIT/weir/         every run holds a shared lock on it, and the last to leave moves the file back
//!     config
//!     lock          orders the runs' own changes
//! ```

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use super::directory::{Directory, FileId};

/// The name of the directory.
pub(super) const DIRECTORY_NAME: &str = "weir";
const LINK_TARGET: &str = "weir/config";
const RETRY_DELAY: Duration = Duration::from_millis(2);

/// One process's hold on a repository's shelter.
#[derive(Debug)]
pub(super) struct ConfigRelocation {
    git: Directory,
    inner: Directory,
    shared_lock: File,
    timeout: Duration,
}

impl ConfigRelocation {
    /// Makes the shelter if no other run has, and moves the configuration into it.
    pub(super) fn acquire(git: &Path, timeout: Duration) -> io::Result<ConfigRelocation> {
        let git = Directory::open(git)?;
        if git.entry_metadata(DIRECTORY_NAME).is_some_and(|metadata| !metadata.is_dir()) {
            git.quarantine(DIRECTORY_NAME.as_ref())?;
        }
        let (inner, shared_lock) = retry(timeout, &git.path.join(DIRECTORY_NAME), || {
            git.create_child(DIRECTORY_NAME)?;
            let inner = git.child(DIRECTORY_NAME)?;
            let lock = File::open(inner.fd_path())?;
            lock.try_lock_shared()?;
            // The last run may have left, and removed the directory, before we had the lock.
            if git.entry_metadata(DIRECTORY_NAME).map(|metadata| FileId::of(&metadata))
                != Some(FileId::of(&inner.metadata()?))
            {
                return Err(ErrorKind::NotFound.into());
            }
            Ok((inner, lock))
        })?;
        let relocation = ConfigRelocation { git, inner, shared_lock, timeout };
        relocation.relocate()?;
        Ok(relocation)
    }

    /// Moves `config` in if it is a regular file. Where the file system has no links or cannot swap, it stays.
    pub(super) fn relocate(&self) -> io::Result<()> {
        let is_outside = || self.git.entry_metadata("config").is_some_and(|metadata| metadata.is_file());
        if !is_outside() {
            return Ok(());
        }
        let _lock = self.lock_exclusive()?;
        if is_outside() {
            let config = OsStr::new("config");
            let _ = fs::remove_file(self.inner.entry_path(config));
            let linked = self.inner.create(config, libc::S_IFLNK, LINK_TARGET.as_bytes());
            if linked.and_then(|()| self.inner.exchange(config, &self.git, config)).is_err() {
                let _ = fs::remove_file(self.inner.entry_path(config));
            }
        }
        Ok(())
    }

    /// Replaces the configuration as git does: the new text is written to the lock file, synced and renamed.
    pub(super) fn edit(&self, max_bytes: usize, change: impl FnOnce(&[u8]) -> Vec<u8>) -> io::Result<()> {
        let _lock = self.lock_exclusive()?;
        let holder = if is_relocated(&self.git) { &self.inner } else { &self.git };
        let lock = self.lock_config(holder)?;
        let replace = || {
            let unreadable = || io::Error::other("it is too large, or not a regular file");
            let text = holder.read("config", max_bytes).ok_or_else(unreadable)?;
            holder.write_and_sync(lock, holder.entry_path("config").symlink_metadata()?.mode(), &change(&text))?;
            fs::rename(holder.entry_path("config.lock"), holder.entry_path("config"))
        };
        replace().inspect_err(|_| drop(fs::remove_file(holder.entry_path("config.lock"))))?;
        File::open(holder.fd_path())?.sync_all()
    }

    fn lock_exclusive(&self) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(true).create(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let lock = options.open(self.inner.entry_path("lock"))?;
        retry(self.timeout, &self.inner.path.join("lock"), || Ok(lock.try_lock()?))?;
        Ok(lock)
    }

    fn lock_config(&self, holder: &Directory) -> io::Result<File> {
        let create = || File::options().write(true).create_new(true).mode(0o600).open(holder.entry_path("config.lock"));
        retry(self.timeout, &holder.path.join("config.lock"), create)
    }

    fn release(&self) -> io::Result<()> {
        self.shared_lock.unlock()?;
        self.shared_lock.try_lock()?;
        if self.git.entry_metadata(DIRECTORY_NAME).map(|metadata| FileId::of(&metadata))
            != Some(FileId::of(&self.inner.metadata()?))
        {
            return Ok(());
        }
        if is_relocated(&self.git) {
            // A git that is writing holds its lock for a moment. If it is slower, the next run tidies up.
            let create = || File::options().write(true).create_new(true).open(self.inner.entry_path("config.lock"));
            retry(50 * RETRY_DELAY, &self.inner.path, create)?;
            let moved = fs::rename(self.inner.entry_path("config"), self.git.entry_path("config"));
            moved.inspect_err(|_| drop(fs::remove_file(self.inner.entry_path("config.lock"))))?;
        } else if self.git.entry_metadata("config").is_none() && self.inner.entry_metadata("config").is_some() {
            // The user has renamed the link, so this is the only copy.
            fs::rename(self.inner.entry_path("config"), self.git.entry_path("config"))?;
        }
        // The directory goes with git's lock in it, so that a git which has followed the link cannot write there.
        let old = self.git.entry_path(format!("{DIRECTORY_NAME}-{:08x}", fastrand::u32(..)));
        fs::rename(self.git.entry_path(DIRECTORY_NAME), &old)?;
        fs::remove_dir_all(old)
    }
}

impl Drop for ConfigRelocation {
    fn drop(&mut self) {
        // This fails while another run is inside. git works just the same if the link stays.
        let _ = self.release();
    }
}

/// Moves the configuration of the git directory `git` back, if it is in a shelter that no run holds.
pub(super) fn restore_if_unused(git: &Path) {
    if Directory::open(git).is_ok_and(|git| is_relocated(&git)) {
        drop(ConfigRelocation::acquire(git, Duration::ZERO));
    }
}

/// Whether the configuration in the git directory `git` is the link into a shelter.
pub(super) fn is_relocated(git: &Directory) -> bool {
    fs::read_link(git.entry_path("config")).is_ok_and(|target| target == Path::new(LINK_TARGET))
}

/// The configuration of the git directory `git`, whether or not it is in a shelter.
pub(crate) fn read_config(git: &Path, max_bytes: usize) -> Option<Vec<u8>> {
    let git = Directory::open(git).ok()?;
    // Another run may move the file between two of these steps.
    (0..3).find_map(|_| {
        if is_relocated(&git) {
            git.child(DIRECTORY_NAME).ok()?.read("config", max_bytes)
        } else {
            git.read("config", max_bytes)
        }
    })
}

/// Repeats `attempt` while another process has the lock at `path`.
fn retry<T>(timeout: Duration, path: &Path, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = tokio::time::Instant::now() + timeout;
    loop {
        match attempt() {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::AlreadyExists | ErrorKind::NotFound) => {}
            outcome => return outcome,
        }
        if tokio::time::Instant::now() >= deadline {
            let cause = format!("{} stays locked; remove it if no git is running", path.display());
            return Err(io::Error::new(ErrorKind::TimedOut, cause));
        }
        std::thread::sleep(RETRY_DELAY.mul_f32(1.0 + 4.0 * fastrand::f32()));
    }
}
