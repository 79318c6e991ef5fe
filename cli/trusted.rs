//! Files that weir trusts, where a sandbox could write them.
//!
//! Such a file is mounted read-only, but an editor that renames over it undoes that, and then nothing tells the
//! editor's changes from the sandbox's. So each run leaves a mark in the state directory, beside the last text that a
//! person is known to have written. While there is a mark, another text counts only if it is in the very file that
//! every marked run has frozen, or once `weir policy confirm` has shown it to a person.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use sha2::{Digest, Sha256};
use weir_limits::reload::TRUSTED_BYTES;

use crate::places::state_dir;
use crate::{Failure, note};

/// Under the state directory. The number is the version of what is in it.
const FOLDER: &str = "trusted/1";
const APPROVED: &str = "approved";
/// Written at each confirmation, for running supervisors to notice.
const CONFIRMED: &str = "confirmed";

/// What is kept about one file. Holding it keeps other processes from all such records.
pub(crate) struct Record {
    folder: PathBuf,
    _lock: File,
}

/// Says, for as long as it lives, that a sandbox is running that could write a file.
pub(crate) struct Mark {
    path: PathBuf,
    mark: PathBuf,
    /// Locked, which shows that the run has not crashed.
    _alive: File,
    /// Held open, so that no other file can be given its number.
    _frozen: File,
}

/// Reads up to one byte more than `most`, unless a sandbox may have written it.
pub(crate) fn read(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    match Record::find(path)? {
        Some(record) => record.read(path).map(|(_, bytes)| bytes),
        None => up_to(&File::open(path)?, most),
    }
}

/// For a file that something else reads.
pub(crate) fn verify(path: &Path) -> Result<(), Failure> {
    let read = Record::find(path).and_then(|record| record.map(|record| record.read(path)).transpose());
    read.map(drop).map_err(Failure::to(format!("use {}", path.display())))
}

/// A file that changes whenever a person confirms a change to `path`.
pub(crate) fn confirmation(path: &Path) -> Option<PathBuf> {
    folder(path).map(|folder| folder.join(CONFIRMED))
}

/// Changes a file's text from `old` to `new` on a person's word.
pub(crate) fn rewrite(path: &Path, old: &str, new: &str) -> io::Result<()> {
    let (file, new) = (regular(path, OpenOptions::new().read(true).write(true))?, new.as_bytes());
    if !weir_policy::decode("", &up_to(&file, TRUSTED_BYTES.row().default)?).is_ok_and(|text| text == old) {
        return Err(io::Error::other("it has changed since it was loaded"));
    }
    let Some(record) = Record::find(path)? else {
        let real = path.canonicalize()?;
        return replace(&real, new, file.metadata()?.permissions());
    };
    // In place, so that it stays frozen.
    record.approve(new)?;
    file.write_all_at(new, 0)?;
    file.set_len(new.len() as u64)?;
    file.sync_data()
}

impl Record {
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
        fs::read(self.folder.join(APPROVED)).unwrap_or_default()
    }

    /// Accepts a text that a person has been shown.
    pub(crate) fn confirm(&self, bytes: &[u8]) -> io::Result<()> {
        self.approve(bytes)?;
        fs::write(self.folder.join(CONFIRMED), "\n")
    }

    fn approve(&self, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(self.folder.parent().unwrap_or(&self.folder))?;
        draft.write_all(bytes)?;
        Ok(draft.persist(self.folder.join(APPROVED)).map(drop)?)
    }

    /// Reads the file, and forgets the runs that have ended if it is to be trusted.
    pub(crate) fn read(&self, path: &Path) -> io::Result<(File, Vec<u8>)> {
        let (file, bytes) = unverified(path)?;
        let (mut ended, mut running) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(&self.folder).into_iter().flatten() {
            let mark = entry?.path();
            match File::open(&mark)?.try_lock() {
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

impl Mark {
    /// To be made before the sandbox's command starts, and dropped after its last process has gone.
    pub(crate) fn new(path: &Path) -> Result<Self, Failure> {
        let marked = || {
            let record = Record::lock(folder(path).ok_or(io::ErrorKind::NotFound)?)?;
            let (frozen, bytes) = record.read(path)?;
            record.approve(&bytes)?;
            let mark = record.folder.join(format!("{}.{:x}", identity(&frozen.metadata()?), fastrand::u64(..)));
            let alive = File::create_new(&mark)?;
            alive.lock()?;
            io::Result::Ok(Self { path: path.into(), mark, _alive: alive, _frozen: frozen })
        };
        marked().map_err(Failure::to(format!("guard {}", path.display())))
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let settled = Record::find(&self.path).and_then(|record| {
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
    let (file, most) = (regular(path, OpenOptions::new().read(true))?, TRUSTED_BYTES.row().default);
    let bytes = up_to(&file, most)?;
    if bytes.len() as u64 > most {
        return Err(io::Error::other(format!(
            "it is larger than {} ({})",
            TRUSTED_BYTES.id(),
            TRUSTED_BYTES.figure(most)
        )));
    }
    Ok((file, bytes))
}

pub(crate) fn regular(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

fn up_to(file: &File, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(most + 1).read_to_end(&mut bytes).map(|_| bytes)
}

fn replace(path: &Path, bytes: &[u8], permissions: fs::Permissions) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    draft.write_all(bytes)?;
    draft.as_file().set_permissions(permissions)?;
    draft.as_file().sync_data()?;
    Ok(draft.persist(path).map(drop)?)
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
