//! This module writes to a log file that is rotated at a bounded size, and that several processes
//! may share.
//!
//! Each write takes a file lock, and checks that the log's name still refers to the open file,
//! since another process may have rotated it.
//!
//! The oldest file is not simply deleted. It *expires*: `expiry` first copies out the records that
//! must be kept longer, in slices between writes. If a sandbox can write to the log's directory,
//! the older files are in a *protected* directory, `NAME.d`, that is hidden from the sandbox.
#![expect(
    clippy::disallowed_methods,
    reason = "these waits block a thread, and no runtime's clock governs them"
)]

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind, Seek};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use weir_limits::Limits;
use weir_limits::process::AUDIT_LOCK;
use weir_limits::reload::{AUDIT_FILE_BYTES, AUDIT_FILES};

use super::append::{WriteAccess, append_lines, fitting_len, max_file_bytes};
use super::directory::{CURRENT, EXPIRING, LogDirectory, numbered_suffix};
use super::expiry;
use crate::ocsf::loss::Loss;

/// This is the pause between two attempts to take the lock.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A write fails after it has switched files this many times in a row without finding space.
const MAX_REOPENS: u32 = 16;

/// An open log file that is rotated when it is full.
pub(super) struct RotatingFile {
    file: File,
    /// Holds the log's path, with symbolic links resolved.
    path: PathBuf,
    directory: LogDirectory,
    limits: Limits,
    /// Is set while another process holds the lock for longer than `audit.lock_wait`.
    lock_is_stuck: bool,
    /// Is set while the expiry of the oldest file has slices that can be done now. The next
    /// rotation does any others.
    expiring: bool,
    /// Counts the records that expiry has deleted since [`Self::expire`] last returned.
    removed: Loss,
}

impl RotatingFile {
    /// Takes over `file`, a regular file that was opened at `path`.
    pub(super) fn new(file: File, path: &Path, limits: &Limits) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let directory = LogDirectory::containing(&path)?;
        // Read access shows whether the last line is complete, but the log may be write-only.
        let file = directory.open_append(CURRENT).unwrap_or(file);
        // A process that was killed may have left an expiry unfinished.
        let expiring = directory
            .protected()
            .as_ref()
            .unwrap_or(&directory)
            .exists(EXPIRING);
        Ok(Self {
            file,
            path,
            directory,
            limits: limits.clone(),
            lock_is_stuck: false,
            expiring,
            removed: Loss::default(),
        })
    }

    /// Does one slice of the expiry, if one is in progress, and returns what has been deleted since
    /// the last call.
    pub(super) fn expire(&mut self) -> Loss {
        if self.expiring {
            // After an error, the rest is left to the next rotation.
            self.expiring = self.expire_slice().unwrap_or(false);
        }
        std::mem::take(&mut self.removed)
    }

    /// Returns whether [`Self::expire`] has work to do or deletions to report.
    pub(super) fn is_expiring(&self) -> bool {
        self.expiring || self.removed.records > 0
    }

    /// Appends lines, rotating as necessary, until a write fails. It returns the length of the
    /// lines that were written.
    pub(super) fn append(&mut self, lines: &[u8]) -> usize {
        let mut written = 0;
        let mut reopens = 0;
        while written < lines.len() && reopens < MAX_REOPENS {
            match self.append_some(&lines[written..]) {
                Ok(0) => reopens += 1,
                Ok(length) => {
                    written += length;
                    reopens = 0;
                }
                Err(_) => break,
            }
        }
        written
    }

    /// Appends the lines that fit, and returns their length. It returns 0 if it has switched to
    /// another file instead.
    fn append_some(&mut self, lines: &[u8]) -> io::Result<usize> {
        let protected = self.directory.protected();
        let lock = self.lock(protected.as_ref())?;
        if !self.directory.is_current_file(&self.file) {
            self.reopen()?;
            return Ok(0);
        }

        let (access, max_bytes) = match lock {
            Some(_) => (WriteAccess::Exclusive, max_file_bytes(&self.limits)),
            // The process that holds the lock may be rotating, so the file may grow to twice its
            // size while that finishes.
            None => (
                WriteAccess::Shared,
                max_file_bytes(&self.limits).saturating_mul(2),
            ),
        };
        let length = fitting_len(lines, self.file.metadata()?.len(), max_bytes);
        if length == 0 {
            self.rotate(protected.as_ref())?;
            return Ok(0);
        }
        append_lines(&self.file, &lines[..length], access)
    }

    /// Does one slice of the expiry, and returns whether there is more to do now.
    fn expire_slice(&mut self) -> io::Result<bool> {
        let protected = self.directory.protected();
        let Some(_lock) = self.lock(protected.as_ref())? else {
            return Ok(false);
        };
        if !self.directory.is_current_file(&self.file) {
            self.reopen()?;
            return Ok(true);
        }
        expiry::step(
            protected.as_ref().unwrap_or(&self.directory),
            &self.limits,
            &mut self.removed,
        )
    }

    /// Takes the lock that serializes writing and rotation, or returns `None` if another process
    /// does not release it.
    ///
    /// The lock is on the protected directory if there is one, since a sandbox that can read the
    /// log could lock the log itself.
    fn lock(&mut self, protected: Option<&LogDirectory>) -> io::Result<Option<LockGuard>> {
        let file = protected
            .map_or(&self.file, |protected| &protected.handle)
            .try_clone()?;
        let started = Instant::now();
        // Any other error means a file system without locks, where there is nothing to wait for.
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            if self.lock_is_stuck || started.elapsed() >= self.limits.time(AUDIT_LOCK) {
                self.limits.hit(AUDIT_LOCK);
                self.lock_is_stuck = true;
                return Ok(None);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        self.lock_is_stuck = false;
        Ok(Some(LockGuard(file)))
    }

    /// Opens the log by name again, after a rotation or after the file or its directory was
    /// deleted.
    fn reopen(&mut self) -> io::Result<()> {
        self.file = match self.directory.open_append(CURRENT) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.directory = LogDirectory::containing(&self.path)?;
                self.directory.open_append(CURRENT)?
            }
            file => file?,
        };
        Ok(())
    }

    /// Shifts each older file to the next number, and makes the current file `NAME.1`. If no number
    /// is free, the oldest file starts to expire.
    fn rotate(&mut self, protected: Option<&LogDirectory>) -> io::Result<()> {
        let archive = protected.unwrap_or(&self.directory);
        // An earlier expiry must finish before another can start.
        while expiry::step(archive, &self.limits, &mut self.removed)? {}

        let oldest = self.limits.get(AUDIT_FILES) - 1;
        let free_age = (1..=oldest).find(|age| !archive.exists(&numbered_suffix(*age)));
        if free_age.is_none() {
            expiry::begin(archive, &numbered_suffix(oldest))?;
            self.expiring = true;
        }
        for age in (1..free_age.unwrap_or(oldest)).rev() {
            archive.rename(&numbered_suffix(age), &numbered_suffix(age + 1))?;
        }

        match protected {
            Some(protected) => copy_and_truncate(&self.file, protected)?,
            None => archive.rename(CURRENT, &numbered_suffix(1))?,
        }
        self.limits.hit(AUDIT_FILE_BYTES);
        Ok(())
    }
}

/// Rotates a log by copying it. A sandbox has the log mounted read-only, and that mount would not
/// cover a new file of the same name.
fn copy_and_truncate(mut log: &File, protected: &LogDirectory) -> io::Result<()> {
    let mut copy = protected.create_new(&numbered_suffix(1))?;
    let result = log.rewind().and_then(|()| io::copy(&mut log, &mut copy));
    let result = result
        .and_then(|_| copy.sync_data())
        .and_then(|()| log.set_len(0));
    if result.is_err() {
        protected.remove(&numbered_suffix(1))?;
    }
    result
}

/// Keeps other processes from writing to the log or rotating it, until it is dropped.
struct LockGuard(File);

impl Drop for LockGuard {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
