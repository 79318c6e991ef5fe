//! Locks between the processes of one host. The kernel frees them when their holder dies.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::Error;

/// Held until it is dropped. Its last holder removes its file.
pub(crate) struct FileLock {
    file: File,
    path: PathBuf,
}

impl FileLock {
    /// `None` if anyone else holds it.
    pub(crate) fn try_exclusive(path: &Path) -> Result<Option<Self>, Error> {
        Self::try_acquire(path, File::try_lock).map_err(Error::file(path))
    }

    /// `None` if someone holds it alone.
    pub(crate) fn try_shared(path: &Path) -> Result<Option<Self>, Error> {
        Self::try_acquire(path, File::try_lock_shared).map_err(Error::file(path))
    }

    fn try_acquire(path: &Path, lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<Option<Self>> {
        loop {
            let file = create(path)?;
            match lock(&file) {
                Ok(()) if file.metadata()?.nlink() > 0 => return Ok(Some(Self { file, path: path.into() })),
                // It was removed between the opening and the locking.
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }
}

/// Opens the file, making it and its directory if need be.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(Path::new(".")))?;
    File::options().append(true).create(true).open(path)
}

impl Drop for FileLock {
    fn drop(&mut self) {
        if self.file.try_lock().is_ok() && self.file.metadata().is_ok_and(|file| file.nlink() > 0) {
            let _ = fs::remove_file(&self.path);
        }
        // Closing is not enough while a child that has been forked, and has yet to exec, shares the descriptor.
        let _ = self.file.unlock();
    }
}
