//! This module provides advisory file locks between the processes of one host. The kernel releases
//! a lock when its holder dies.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::error::Error;

/// A lock that is held until it is dropped. The last holder deletes the lock file.
pub(crate) struct FileLock {
    file: File,
    path: PathBuf,
}

impl FileLock {
    /// Takes an exclusive lock, or returns `None` if anyone else holds the lock.
    pub(crate) fn try_exclusive(path: &Path) -> Result<Option<Self>, Error> {
        Self::try_acquire(path, File::try_lock).map_err(Error::file(path))
    }

    /// Takes a shared lock, or returns `None` if someone holds the lock exclusively.
    pub(crate) fn try_shared(path: &Path) -> Result<Option<Self>, Error> {
        Self::try_acquire(path, File::try_lock_shared).map_err(Error::file(path))
    }

    fn try_acquire(
        path: &Path,
        try_lock: fn(&File) -> Result<(), TryLockError>,
    ) -> io::Result<Option<Self>> {
        loop {
            let file = open_or_create(path)?;
            match try_lock(&file) {
                Ok(()) if is_linked(&file)? => {
                    return Ok(Some(Self {
                        file,
                        path: path.into(),
                    }));
                }
                // The last holder deleted the file after it was opened here, so this lock would
                // exclude nobody.
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        let is_last_holder = self.file.try_lock().is_ok();
        if is_last_holder && is_linked(&self.file).unwrap_or(false) {
            let _ = fs::remove_file(&self.path);
        }
        // Closing the file would not release the lock while a child that has forked, and not yet
        // called exec, shares the descriptor.
        let _ = self.file.unlock();
    }
}

/// Opens a file, and creates it and its directory if they are missing.
pub(crate) fn open_or_create(path: &Path) -> io::Result<File> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path.parent().unwrap_or(Path::new(".")))?;
    File::options().append(true).create(true).open(path)
}

/// Returns whether an open file still has a name.
fn is_linked(file: &File) -> io::Result<bool> {
    Ok(file.metadata()?.nlink() > 0)
}
