//! A guest's writable disk: a sparse file that holds the upper half of its overlay.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::thread;
use std::time::Duration;

use tokio::time::Instant;
use weir_limits::Limits;
use weir_limits::backend::DISK;

use super::error::{StepContext, VmError};
use super::patient;
use super::tools::MKE2FS;

const LOCK_RETRY: Duration = Duration::from_millis(20);

/// The disk at `path`, made if it is missing. QEMU inherits the lock, so it holds until both have gone.
pub(super) fn open(path: &Path, limits: &Limits) -> Result<File, VmError> {
    if !path.exists() {
        let draft = path.with_extension("new");
        // A killed attempt's mke2fs may still be writing to the old one.
        let _ = fs::remove_file(&draft);
        let disk = File::create_new(&draft).step_at("make", &draft)?;
        format(&disk, limits)?;
        disk.sync_all().and_then(|()| rename_durably(&draft, path)).step_at("make", path)?;
    }
    let opened = weir_files::open(path).and_then(|_| File::options().read(true).write(true).open(path));
    let (disk, due) = (opened.step_at("open", path)?, patient::answer_deadline(limits));
    loop {
        match disk.try_lock() {
            // The QEMU of a supervisor that was killed takes a moment to follow it.
            Err(TryLockError::WouldBlock) if Instant::now() < due => thread::sleep(LOCK_RETRY),
            Err(TryLockError::WouldBlock) => return Err(patient::timeout_error(limits)).step_at("lock", path),
            locked => return locked.map(|()| disk).step_at("lock", path),
        }
    }
}

fn format(disk: &File, limits: &Limits) -> Result<(), VmError> {
    let handed = disk.set_len(limits.get(DISK)).and_then(|()| disk.try_clone()).step("size the guest's disk")?;
    // A new file reads as zeros already.
    let options = ["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "1", "-E", "lazy_itable_init=1,lazy_journal_init=1"];
    MKE2FS.run(|mke2fs| mke2fs.args(options).arg("/proc/self/fd/0").stdin(handed).stdout(io::stderr()))
}

fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    sync_directory_of(to)
}

pub(super) fn sync_directory_of(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
