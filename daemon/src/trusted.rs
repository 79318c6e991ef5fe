//! Files that weir trusts, where a sandbox could write them.
//!
//! Such a file is mounted read-only, but an editor that renames over it undoes that, and then nothing tells the
//! editor's changes from the sandbox's. So each run leaves a mark in the state directory, beside the last text that a
//! person is known to have written. While there is a mark, another text counts only if it is in the very file that
//! every marked run has frozen, or once `weir policy confirm` has shown it to a person.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use sha2::{Digest, Sha256};
use weir_limits::Limit;
use weir_limits::reload::TRUSTED_BYTES;

use crate::places::state_dir;
use crate::{CliError, files, note};

/// Under the state directory. The number is the version of what is in it.
const FOLDER: &str = "trusted/1";
const APPROVED: &str = "approved";
/// Written at each confirmation, for running supervisors to notice.
const CONFIRMED: &str = "confirmed";

/// What is kept about one file. Holding it keeps other processes from all such records.
pub(crate) struct TrustRecord {
    folder: PathBuf,
    _lock: File,
}

/// Says, for as long as it lives, that a sandbox is running that could write a file.
pub(crate) struct RunMarker {
    path: PathBuf,
    mark: PathBuf,
    /// Locked, which shows that the run has not crashed.
    _alive: File,
    /// Held open, so that no other file can be given its number.
    _frozen: File,
}

/// Reads a file of up to `most` bytes, which is the figure of `limit`, unless a sandbox may have written it.
pub(crate) fn read(path: &Path, limit: Limit, most: u64) -> io::Result<Vec<u8>> {
    let Some(record) = TrustRecord::find(path)? else { return files::read_within(path, limit, most) };
    let (_, bytes) = record.read(path)?;
    if bytes.len() as u64 > most { Err(files::too_large(limit, most)) } else { Ok(bytes) }
}

/// For a file that something else is about to read or run.
pub(crate) fn verify(path: &Path) -> io::Result<()> {
    TrustRecord::find(path)?.map_or(Ok(()), |record| record.read(path).map(drop))
}

/// A file that changes whenever a person confirms a change to `path`.
pub(crate) fn confirmation(path: &Path) -> Option<PathBuf> {
    folder(path).map(|folder| folder.join(CONFIRMED))
}

/// Changes a file's text from `old` to `new` on a person's word.
pub(crate) fn rewrite(path: &Path, old: &str, new: &str) -> io::Result<()> {
    let (file, bytes) = unverified(path)?;
    if !weir_policy::decode_text("", &bytes).is_ok_and(|text| text == old) {
        return Err(io::Error::other("it has changed since it was loaded"));
    }
    // Through the descriptor, so that it is the file that was just read. One that may not be written is refused here.
    let writable = OpenOptions::new().write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let Some(record) = TrustRecord::find(path)? else {
        return weir_files::replace(path.canonicalize()?, new, file.metadata()?.mode() & 0o7777);
    };

    // A sandbox shares this file's folder, and could write a new file renamed into its place. So the text goes into
    // the file that is mounted read-only, after room has been taken for it and a copy of it has been synced.
    let mut padded = new.as_bytes().to_vec();
    padded.resize(new.len().max(bytes.len()), b'\n');
    match rustix::fs::fallocate(&writable, FallocateFlags::KEEP_SIZE, 0, padded.len() as u64) {
        Ok(()) | Err(Errno::OPNOTSUPP) => {}
        Err(error) => return Err(error.into()),
    }
    record.approve(new.as_bytes())?;
    // With its padding, the file is a whole policy before it is cut to length as well as after.
    if let Err(error) = writable.write_all_at(&padded, 0) {
        writable.write_all_at(&bytes, 0)?;
        writable.set_len(bytes.len() as u64)?;
        record.approve(&bytes)?;
        return Err(error);
    }
    writable.set_len(new.len() as u64)?;
    writable.sync_data()
}

impl TrustRecord {
    /// The record of a file, if some run has marked it.
    pub(crate) fn find(path: &Path) -> io::Result<Option<Self>> {
        let Some(folder) = folder(path).filter(|folder| folder.exists()) else { return Ok(None) };
        Self::lock(folder).map(|record| record.folder.exists().then_some(record))
    }

    fn lock(folder: PathBuf) -> io::Result<Self> {
        let all = folder.parent().unwrap_or(&folder);
        DirBuilder::new().recursive(true).mode(0o700).create(all)?;
        let lock = File::open(all)?;
        lock.lock()?;
        Ok(Self { folder, _lock: lock })
    }

    /// The last text that a person is known to have written.
    pub(crate) fn approved(&self) -> Vec<u8> {
        weir_files::read(self.folder.join(APPROVED), TRUSTED_BYTES.row().default).unwrap_or_default()
    }

    /// Accepts a text that a person has been shown.
    pub(crate) fn confirm(&self, bytes: &[u8]) -> io::Result<()> {
        self.approve(bytes)?;
        weir_files::replace(self.folder.join(CONFIRMED), "\n", 0o600)
    }

    fn approve(&self, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        weir_files::replace(self.folder.join(APPROVED), bytes, 0o600)
    }

    /// Reads the file, and forgets the runs that have ended if it is to be trusted.
    pub(crate) fn read(&self, path: &Path) -> io::Result<(File, Vec<u8>)> {
        let (file, bytes) = unverified(path)?;
        let (mut ended, mut running) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(&self.folder).into_iter().flatten() {
            let mark = entry?.path();
            match weir_files::open(&mark)?.try_lock() {
                _ if mark.ends_with(APPROVED) || mark.ends_with(CONFIRMED) => {}
                Ok(()) => ended.push(mark),
                Err(_) => running.push(mark),
            }
        }
        let (found, approved) = (file.metadata()?, self.approved() == bytes);
        let froze_it = |mark: &PathBuf| found.nlink() == 1 && mark.file_stem() == Some(identity(&found).as_ref());
        if !(approved || (ended.is_empty() && running.iter().all(froze_it))) {
            let cause = "it was replaced while a sandbox that could write it was running";
            let remedy = format!("to see the change and accept it, run: weir policy confirm {}", path.display());
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("{cause}; {remedy}")));
        }
        if running.is_empty() {
            let _ = fs::remove_dir_all(&self.folder);
        } else {
            ended.iter().try_for_each(fs::remove_file)?;
            if !approved {
                self.approve(&bytes)?;
            }
        }
        Ok((file, bytes))
    }
}

impl RunMarker {
    /// To be made before the sandbox's command starts, and dropped after its last process has gone.
    pub(crate) fn new(path: &Path) -> Result<Self, CliError> {
        let marked = || {
            let record = TrustRecord::lock(folder(path).ok_or(io::ErrorKind::NotFound)?)?;
            let (frozen, bytes) = record.read(path)?;
            record.approve(&bytes)?;
            let mark = record.folder.join(format!("{}.{:x}", identity(&frozen.metadata()?), fastrand::u64(..)));
            let alive = File::create_new(&mark)?;
            alive.lock()?;
            io::Result::Ok(Self { path: path.into(), mark, _alive: alive, _frozen: frozen })
        };
        marked().map_err(CliError::cannot(format!("guard {}", path.display())))
    }
}

impl Drop for RunMarker {
    fn drop(&mut self) {
        let settled = TrustRecord::find(&self.path).and_then(|record| {
            let Some(record) = record else { return Ok(()) };
            record.read(&self.path)?;
            fs::remove_file(&self.mark)?;
            record.read(&self.path).map(drop)
        });
        if let Err(error) = settled {
            note(format_args!("{}: {error}", self.path.display()));
        }
    }
}

/// The file as it is now. A sandbox may have put a pipe or something endless in its place.
pub(crate) fn unverified(path: &Path) -> io::Result<(File, Vec<u8>)> {
    let (file, most) = (weir_files::open(path)?, TRUSTED_BYTES.row().default);
    let bytes = files::read_bounded(&file, most)?;
    if bytes.len() as u64 > most { Err(files::too_large(TRUSTED_BYTES, most)) } else { Ok((file, bytes)) }
}

/// Named for the place and not for what is there, which may be a link by now.
fn folder(path: &Path) -> Option<PathBuf> {
    let absolute = std::path::absolute(path).ok()?;
    let place = absolute.parent()?.canonicalize().ok()?.join(absolute.file_name()?);
    let name = weir_text::hex(Sha256::digest(place.as_os_str().as_bytes()));
    Some(state_dir().ok()?.join(FOLDER).join(name))
}

fn identity(found: &fs::Metadata) -> String {
    format!("{}-{}", found.dev(), found.ino())
}
