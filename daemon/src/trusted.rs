//! This module detects whether a sandbox could have changed a file that weir trusts, such as a
//! policy in the project.
//!
//! Such a file is mounted read-only in the sandbox. But an editor that saves by renaming a new file
//! over it undoes the mount, and after that the editor's changes cannot be told from the sandbox's.
//! So each run leaves a [`RunMarker`] in the state directory, beside a copy of the last text that a
//! person is known to have written (the approved text). While a marker exists, a different text is
//! accepted only if it is in the same inode that every marked run has mounted read-only, or after a
//! person has reviewed it with `weir policy confirm`.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use weir_limits::Limit;
use weir_limits::reload::TRUSTED_BYTES;

use crate::error::DaemonError;
use crate::files;
use crate::paths::state_dir;
use crate::report::Reporter;

/// The directory of all records, under the state directory. The number is the version of their
/// format.
const RECORDS_DIR: &str = "trusted/1";
/// The file in a record that contains the approved text.
const APPROVED: &str = "approved";
/// The file in a record that is rewritten at each confirmation, so that running supervisors notice
/// and reload.
const CONFIRMED: &str = "confirmed";

/// Reads a file of up to `max_bytes`, which is the value of `limit`. It fails if a sandbox may have
/// written the file.
pub(crate) fn read(path: &Path, limit: Limit, max_bytes: u64) -> io::Result<Vec<u8>> {
    let Some(record) = TrustRecord::find(path)? else {
        return files::read_within(path, limit, max_bytes);
    };
    let (_, bytes) = record.read_verified(path)?;
    if bytes.len() as u64 > max_bytes {
        return Err(files::too_large(limit, max_bytes));
    }
    Ok(bytes)
}

/// Fails if a sandbox may have written the file. Call this just before other code reads or runs the
/// file.
pub(crate) fn verify(path: &Path) -> io::Result<()> {
    if let Some(record) = TrustRecord::find(path)? {
        record.read_verified(path)?;
    }
    Ok(())
}

/// Opens and reads a file without checking who wrote it.
///
/// The read is bounded, because a sandbox may have put a pipe or an endless device in the file's
/// place.
pub fn read_unverified(path: &Path) -> io::Result<(File, Vec<u8>)> {
    let file = weir_files::open(path)?;
    let max_bytes = TRUSTED_BYTES.row().default;
    let bytes = files::read_bounded(&file, max_bytes)?;
    if bytes.len() as u64 > max_bytes {
        return Err(files::too_large(TRUSTED_BYTES, max_bytes));
    }
    Ok((file, bytes))
}

/// Records that a person has accepted `text` as the content of `path`. It does nothing if no run
/// has marked the file.
pub fn confirm(path: &Path, text: &[u8]) -> io::Result<()> {
    let Some(record) = TrustRecord::find(path)? else {
        return Ok(());
    };
    record.set_approved(text)?;
    weir_files::replace(record.dir.join(CONFIRMED), "\n", 0o600)
}

/// Returns the approved text of a file whose current text needs confirmation, or `None` if the file
/// is trusted as it is.
pub fn approved_text_if_untrusted(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match TrustRecord::find(path)? {
        Some(record) if record.read_verified(path).is_err() => Ok(Some(record.approved())),
        _ => Ok(None),
    }
}

/// Returns the path of a file that changes whenever a person confirms a change to `path`.
pub(crate) fn confirmation_file(path: &Path) -> Option<PathBuf> {
    record_dir(path).map(|dir| dir.join(CONFIRMED))
}

/// Replaces a file's text `old` with `new`, which a person has approved. It fails if the file no
/// longer contains `old`.
pub(crate) fn rewrite(path: &Path, old: &str, new: &str) -> io::Result<()> {
    let (file, old_bytes) = read_unverified(path)?;
    // The first argument is a file name for an error that is not shown.
    let still_has_old_text = weir_policy::decode_text("", &old_bytes).is_ok_and(|text| text == old);
    if !still_has_old_text {
        return Err(io::Error::other("it has changed since it was loaded"));
    }

    // Reopening the descriptor guarantees that this is the file that was just read. It also fails
    // here if the user may not write to the file.
    let writable = OpenOptions::new()
        .write(true)
        .open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let Some(record) = TrustRecord::find(path)? else {
        return weir_files::replace(path.canonicalize()?, new, file.metadata()?.mode() & 0o7777);
    };

    // A sandbox shares this file's directory, and could write to a new file that was renamed into
    // its place. So the text is written in place, into the inode that is mounted read-only. That is
    // not atomic, so disk space is reserved and a copy of the text is synced first.
    let mut padded = new.as_bytes().to_vec();
    padded.resize(new.len().max(old_bytes.len()), b'\n');
    match rustix::fs::fallocate(&writable, FallocateFlags::KEEP_SIZE, 0, padded.len() as u64) {
        Ok(()) | Err(Errno::OPNOTSUPP) => {}
        Err(error) => return Err(error.into()),
    }
    record.set_approved(new.as_bytes())?;

    // The padding makes the file a complete policy both before and after it is truncated to its new
    // length.
    if let Err(error) = writable.write_all_at(&padded, 0) {
        writable.write_all_at(&old_bytes, 0)?;
        writable.set_len(old_bytes.len() as u64)?;
        record.set_approved(&old_bytes)?;
        return Err(error);
    }
    writable.set_len(new.len() as u64)?;
    writable.sync_data()
}

/// The directory that contains one trusted file's approved text and run markers.
///
/// While a value of this type exists, it holds a lock that excludes other processes from all
/// records.
struct TrustRecord {
    dir: PathBuf,
    _lock: File,
}

impl TrustRecord {
    /// Locks and returns the record of a file, or returns `None` if no run has marked the file.
    fn find(path: &Path) -> io::Result<Option<Self>> {
        let Some(dir) = record_dir(path).filter(|dir| dir.exists()) else {
            return Ok(None);
        };
        let record = Self::lock(dir)?;
        // Another process may have removed the record while this one waited for the lock.
        Ok(record.dir.exists().then_some(record))
    }

    fn lock(dir: PathBuf) -> io::Result<Self> {
        let records_dir = dir.parent().unwrap_or(&dir);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(records_dir)?;
        let lock = File::open(records_dir)?;
        lock.lock()?;
        Ok(Self { dir, _lock: lock })
    }

    fn approved(&self) -> Vec<u8> {
        weir_files::read(self.dir.join(APPROVED), TRUSTED_BYTES.row().default).unwrap_or_default()
    }

    fn set_approved(&self, text: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        weir_files::replace(self.dir.join(APPROVED), text, 0o600)
    }

    /// Opens and reads the file if it can be trusted, and then removes the markers of the runs that
    /// have ended.
    fn read_verified(&self, path: &Path) -> io::Result<(File, Vec<u8>)> {
        let (file, bytes) = read_unverified(path)?;

        // A run keeps its marker locked, so a marker that can be locked belongs to a run that has
        // ended.
        let mut ended = Vec::new();
        let mut running = Vec::new();
        for entry in fs::read_dir(&self.dir).into_iter().flatten() {
            let marker = entry?.path();
            match weir_files::open(&marker)?.try_lock() {
                _ if marker.ends_with(APPROVED) || marker.ends_with(CONFIRMED) => {}
                Ok(()) => ended.push(marker),
                Err(_) => running.push(marker),
            }
        }

        let metadata = file.metadata()?;
        let inode = inode_name(&metadata);
        // A second hard link would give a sandbox a path to the inode that is not mounted
        // read-only.
        let protects_inode =
            |marker: &PathBuf| metadata.nlink() == 1 && marker.file_stem() == Some(inode.as_ref());
        let was_always_read_only = ended.is_empty() && running.iter().all(protects_inode);
        let is_approved = self.approved() == bytes;
        if !is_approved && !was_always_read_only {
            let message = format!(
                "it was replaced while a sandbox that could write it was running; \
                 to see the change and accept it, run: weir policy confirm {}",
                path.display()
            );
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }

        if running.is_empty() {
            let _ = fs::remove_dir_all(&self.dir);
        } else {
            ended.iter().try_for_each(fs::remove_file)?;
            if !is_approved {
                self.set_approved(&bytes)?;
            }
        }
        Ok((file, bytes))
    }
}

/// A marker on disk which says that a sandbox that could write a trusted file is running. Dropping
/// it removes the marker.
pub struct RunMarker {
    trusted_file: PathBuf,
    marker_file: PathBuf,
    reporter: Reporter,
    /// The marker file, kept locked to show that the run has not crashed.
    _lock: File,
    /// The trusted file, kept open so that no other file can be given its inode number.
    _inode: File,
}

impl RunMarker {
    /// Marks `path`. Create the marker before the sandbox's command starts, and drop it after the
    /// last process exits.
    pub fn new(path: &Path, reporter: &Reporter) -> Result<Self, DaemonError> {
        Self::create(path, reporter)
            .map_err(DaemonError::cannot(format!("guard {}", path.display())))
    }

    fn create(path: &Path, reporter: &Reporter) -> io::Result<Self> {
        let record = TrustRecord::lock(record_dir(path).ok_or(io::ErrorKind::NotFound)?)?;
        let (file, bytes) = record.read_verified(path)?;
        record.set_approved(&bytes)?;

        let marker_file = record.dir.join(format!(
            "{}.{:x}",
            inode_name(&file.metadata()?),
            fastrand::u64(..)
        ));
        let lock = File::create_new(&marker_file)?;
        lock.lock()?;
        Ok(Self {
            trusted_file: path.into(),
            marker_file,
            reporter: reporter.clone(),
            _lock: lock,
            _inode: file,
        })
    }

    /// Removes the marker, unless the file can no longer be trusted. The marker then stays until a
    /// person confirms.
    fn remove(&self) -> io::Result<()> {
        let Some(record) = TrustRecord::find(&self.trusted_file)? else {
            return Ok(());
        };
        // This fails, and so keeps the marker, if the file was replaced during the run.
        record.read_verified(&self.trusted_file)?;
        fs::remove_file(&self.marker_file)?;
        // Verifying again deletes the record if this was its last marker.
        record.read_verified(&self.trusted_file)?;
        Ok(())
    }
}

impl Drop for RunMarker {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            self.reporter
                .note(format_args!("{}: {error}", self.trusted_file.display()));
        }
    }
}

/// Returns the directory of a file's record, which is named by a hash of the file's location.
///
/// The last component of the path is not resolved, because a sandbox may have replaced the file
/// with a symbolic link.
fn record_dir(path: &Path) -> Option<PathBuf> {
    let absolute = std::path::absolute(path).ok()?;
    let location = absolute
        .parent()?
        .canonicalize()
        .ok()?
        .join(absolute.file_name()?);
    let name = weir_text::hex(digest(&SHA256, location.as_os_str().as_bytes()));
    Some(state_dir().ok()?.join(RECORDS_DIR).join(name))
}

/// Returns `DEVICE-INODE`, which is the stem of a marker's file name.
fn inode_name(metadata: &fs::Metadata) -> String {
    format!("{}-{}", metadata.dev(), metadata.ino())
}
