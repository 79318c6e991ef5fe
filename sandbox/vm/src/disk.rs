//! A guest's writable disk: a sparse ext4 file that holds the upper layer of the guest's overlay
//! file system.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::thread;
use std::time::Duration;

use tokio::time::Instant;
use weir_limits::Limits;
use weir_limits::backend::DISK;

use crate::blocking;
use crate::error::{ErrorContext, VmError};
use crate::tools::MKE2FS;

const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Opens and locks the disk at `path`, creating it if it is missing.
///
/// QEMU inherits the descriptor, so the lock lasts until both this process and QEMU have exited.
pub(crate) fn open(path: &Path, limits: &Limits) -> Result<File, VmError> {
    if !path.exists() {
        create(path, limits)?;
    }
    // This first open rejects anything but a regular file.
    weir_files::open(path).context_at("open", path)?;
    let disk = File::options()
        .read(true)
        .write(true)
        .open(path)
        .context_at("open", path)?;
    lock(&disk, limits).context_at("lock", path)?;
    Ok(disk)
}

/// Formats a disk under a temporary name, and renames it into place once it is complete.
fn create(path: &Path, limits: &Limits) -> Result<(), VmError> {
    let temporary = path.with_extension("new");
    // The old file is not reused, because the mke2fs of a killed attempt may still be writing to
    // it.
    let _ = fs::remove_file(&temporary);
    let disk = File::create_new(&temporary).context_at("make", &temporary)?;
    disk.set_len(limits.get(DISK))
        .context("size the guest's disk")?;

    let stdin = disk.try_clone().context("size the guest's disk")?;
    MKE2FS.run(|mke2fs| {
        mke2fs.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "1"]);
        // A new file already reads as zeros, so the inode tables and the journal need no
        // initializing.
        mke2fs.args(["-E", "lazy_itable_init=1,lazy_journal_init=1"]);
        mke2fs
            .arg("/proc/self/fd/0")
            .stdin(stdin)
            .stdout(io::stderr())
    })?;

    disk.sync_all().context_at("make", path)?;
    rename_durably(&temporary, path).context_at("make", path)
}

/// Takes the disk's lock. It retries, because the QEMU of a killed supervisor takes a moment to
/// exit.
fn lock(disk: &File, limits: &Limits) -> io::Result<()> {
    let deadline = blocking::answer_deadline(limits);
    loop {
        match disk.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                thread::sleep(LOCK_RETRY_INTERVAL)
            }
            Err(TryLockError::WouldBlock) => return Err(blocking::timeout_error(limits)),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

/// Renames a file and syncs its directory, so that the new name survives a power failure.
pub(crate) fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    File::open(to.parent().unwrap_or(to))?.sync_all()
}
