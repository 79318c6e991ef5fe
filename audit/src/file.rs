//! The audit log's file, which several processes may share, and which gives way to a new one at a bounded size.
#![expect(clippy::disallowed_methods, reason = "these waits block a thread, and no runtime's clock governs them")]

pub(crate) mod directory;
pub(crate) mod expiry;

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use weir_limits::Limits;
use weir_limits::process::{AUDIT_LOCK, AUDIT_PIPE_READER};
use weir_limits::reload::{AUDIT_FILE_BYTES, AUDIT_FILES};

use crate::file::directory::{EXPIRING, Folder, numbered};
use crate::ocsf::Loss;

/// The pause between two tries for a lock, or for a pipe's reader.
const POLL_TIME: Duration = Duration::from_millis(1);

/// A write fails when the log's name has led to so many files in a row that had no room.
const MOST_REOPENINGS: u32 = 16;

/// Appends whole lines to `NAME`. When that is full it becomes `NAME.1`, which becomes `NAME.2`, and so on.
pub struct LogFile(Kind);

enum Kind {
    /// A pipe, a device, or a file that belongs to whoever redirected it. `torn` is set after half a line.
    Stream {
        file: File,
        torn: bool,
    },
    Rotating(Box<Rotating>),
}

struct Rotating {
    file: File,
    /// The log's path, with no link in it.
    path: PathBuf,
    folder: Folder,
    limits: Limits,
    /// Set while another process keeps the lock for longer than `audit.lock_wait`.
    lock_is_stuck: bool,
    /// Set while the oldest file has slices left that can be done now. A rotation does any others.
    expiring: bool,
    /// What expiry has deleted since it was last asked.
    removed: Loss,
}

impl LogFile {
    /// Opens or creates the file. Several processes may share one.
    pub fn open(path: &Path, limits: &Limits) -> io::Result<Self> {
        let file = open_for_appending(path, limits)?;
        let redirected = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|it| path.starts_with(it));
        if redirected || !file.metadata()?.is_file() {
            return Ok(Self::stream(file));
        }
        let path = path.canonicalize()?;
        let folder = Folder::of(&path)?;
        // Reading shows whether the last line is whole, but a log may be one that can only be written.
        let file = folder.append_to("").unwrap_or(file);
        // A process that was killed may have left the oldest file half done.
        let expiring = folder.guarded().as_ref().unwrap_or(&folder).has(EXPIRING);
        Ok(Self(Kind::Rotating(Box::new(Rotating {
            file,
            path,
            folder,
            limits: limits.clone(),
            lock_is_stuck: false,
            expiring,
            removed: Loss::default(),
        }))))
    }

    pub(crate) fn stream(file: File) -> Self {
        Self(Kind::Stream { file, torn: false })
    }

    /// Appends lines until one fails, and returns the length of those that were written whole.
    pub(crate) fn append(&mut self, lines: &[u8]) -> usize {
        match &mut self.0 {
            _ if lines.is_empty() => 0,
            Kind::Rotating(log) => log.append(lines),
            Kind::Stream { file, torn } => {
                if *torn && file.write_all(b"\n").is_err() {
                    return 0;
                }
                let written = write_some(file, lines);
                let whole = whole_lines(&lines[..written]);
                *torn = written > whole;
                whole
            }
        }
    }

    /// Does a slice of the work of deleting the oldest file, and returns what has been deleted since the last call.
    pub(crate) fn expire(&mut self) -> Loss {
        let Kind::Rotating(log) = &mut self.0 else { return Loss::default() };
        log.expiring = log.expiring && log.expire_slice().unwrap_or(false);
        std::mem::take(&mut log.removed)
    }

    /// Whether [`Self::expire`] has more to do now.
    pub(crate) fn is_expiring(&self) -> bool {
        matches!(&self.0, Kind::Rotating(log) if log.expiring || log.removed.records > 0)
    }
}

impl Rotating {
    fn append(&mut self, lines: &[u8]) -> usize {
        let (mut written, mut reopenings) = (0, 0);
        while written < lines.len() && reopenings < MOST_REOPENINGS {
            match self.append_some(&lines[written..]) {
                Ok(0) => reopenings += 1,
                Ok(length) => (written, reopenings) = (written + length, 0),
                Err(_) => break,
            }
        }
        written
    }

    /// Appends the lines that fit. Returns 0 if it has moved on to another file instead.
    fn append_some(&mut self, lines: &[u8]) -> io::Result<usize> {
        let guarded = self.folder.guarded();
        let lock = self.lock(guarded.as_ref())?;
        if !self.folder.holds(&self.file) {
            self.reopen()?;
            return Ok(0);
        }
        // Whoever keeps the lock may be rotating, and is given as much room again to finish in.
        let most = file_bytes(&self.limits).saturating_mul(if lock.is_some() { 1 } else { 2 });
        let length = fitting(lines, self.file.metadata()?.len(), most);
        if length == 0 {
            self.rotate(guarded.as_ref())?;
            return Ok(0);
        }
        append_lines(&self.file, &lines[..length], lock.is_some())
    }

    /// Returns whether there is more to do now.
    fn expire_slice(&mut self) -> io::Result<bool> {
        let guarded = self.folder.guarded();
        let Some(_lock) = self.lock(guarded.as_ref())? else { return Ok(false) };
        if !self.folder.holds(&self.file) {
            self.reopen()?;
            return Ok(true);
        }
        expiry::step(guarded.as_ref().unwrap_or(&self.folder), &self.limits, &mut self.removed)
    }

    /// Gives `None` if another process keeps the lock. It is on the guarded folder if there is one, since a sandbox
    /// that can read the log could lock that.
    fn lock(&mut self, guarded: Option<&Folder>) -> io::Result<Option<Lock>> {
        let file = guarded.map_or(&self.file, |guarded| &guarded.directory).try_clone()?;
        let began = Instant::now();
        // Any other error means a file system without locks, where there is nothing to wait for.
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            if self.lock_is_stuck || began.elapsed() >= self.limits.time(AUDIT_LOCK) {
                self.limits.hit(AUDIT_LOCK);
                self.lock_is_stuck = true;
                return Ok(None);
            }
            std::thread::sleep(POLL_TIME);
        }
        self.lock_is_stuck = false;
        Ok(Some(Lock(file)))
    }

    /// Follows the name, after a rotation or after the file or its folder was deleted.
    fn reopen(&mut self) -> io::Result<()> {
        self.file = match self.folder.append_to("") {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.folder = Folder::of(&self.path)?;
                self.folder.append_to("")?
            }
            file => file?,
        };
        Ok(())
    }

    fn rotate(&mut self, guarded: Option<&Folder>) -> io::Result<()> {
        let older = guarded.unwrap_or(&self.folder);
        while expiry::step(older, &self.limits, &mut self.removed)? {}
        let oldest = self.limits.get(AUDIT_FILES) - 1;
        let free = (1..=oldest).find(|age| !older.has(&numbered(*age)));
        if free.is_none() {
            expiry::begin(older, &numbered(oldest))?;
            self.expiring = true;
        }
        for age in (1..free.unwrap_or(oldest)).rev() {
            older.rename(&numbered(age), &numbered(age + 1))?;
        }
        match guarded {
            Some(guarded) => copy_and_truncate(&self.file, guarded)?,
            None => older.rename("", &numbered(1))?,
        }
        self.limits.hit(AUDIT_FILE_BYTES);
        Ok(())
    }
}

/// Rotates a log that a sandbox has mounted read-only, which would not hold for a new file of the same name.
fn copy_and_truncate(mut log: &File, guarded: &Folder) -> io::Result<()> {
    let mut copy = guarded.create_new(&numbered(1))?;
    let moved = log.rewind().and_then(|()| io::copy(&mut log, &mut copy));
    let moved = moved.and_then(|_| copy.sync_data()).and_then(|()| log.set_len(0));
    if moved.is_err() {
        guarded.remove(&numbered(1))?;
    }
    moved
}

/// Keeps other processes from writing to the log and from rotating it, until it is dropped.
struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Opening a pipe would wait for a reader for ever, so this waits for `audit.pipe_reader` at most.
fn open_for_appending(path: &Path, limits: &Limits) -> io::Result<File> {
    let (began, mut options) = (Instant::now(), OpenOptions::new());
    options.create(true).append(true).mode(0o600).custom_flags(OFlags::NONBLOCK.bits().cast_signed());
    loop {
        match options.open(path) {
            Ok(file) => {
                rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
                return Ok(file);
            }
            Err(error) if Errno::from_io_error(&error) != Some(Errno::NXIO) => return Err(error),
            Err(error) if !path.metadata()?.file_type().is_fifo() => return Err(error),
            Err(_) if began.elapsed() < limits.time(AUDIT_PIPE_READER) => std::thread::sleep(POLL_TIME),
            Err(_) => return Err(io::Error::new(ErrorKind::TimedOut, "it is a pipe that nothing reads")),
        }
    }
}

/// The size at which a file is full: `audit.file_bytes`, or less under `ulimit -f`.
pub(crate) fn file_bytes(limits: &Limits) -> u64 {
    limits.get(AUDIT_FILE_BYTES).min(getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX))
}

/// The length of the lines that take a file of `size` bytes no further than `most`. An empty file takes at least one.
pub(crate) fn fitting(lines: &[u8], size: u64, most: u64) -> usize {
    let room = usize::try_from(most.saturating_sub(size)).unwrap_or(usize::MAX);
    match whole_lines(&lines[..lines.len().min(room)]) {
        0 if size == 0 => lines.iter().position(|byte| *byte == b'\n').map_or(lines.len(), |end| end + 1),
        length => length,
    }
}

/// Appends to a regular file, and returns the length of the lines that were written whole, which is never 0.
///
/// Half a line that someone else left is ended first. Half a line of this call's is taken back if the caller is `alone`
/// in writing to the file.
pub(crate) fn append_lines(mut file: &File, lines: &[u8], alone: bool) -> io::Result<usize> {
    let (mut size, mut last) = (file.metadata()?.len(), [b'\n']);
    if size > 0 && file.read_at(&mut last, size - 1).is_ok() && last != *b"\n" {
        file.write_all(b"\n")?;
        size += 1;
    }
    let written = write_some(file, lines);
    let whole = whole_lines(&lines[..written]);
    if written > whole && alone && file.metadata().is_ok_and(|now| now.len() == size + written as u64) {
        let _ = file.set_len(size + whole as u64);
    }
    if whole == 0 { Err(ErrorKind::WriteZero.into()) } else { Ok(whole) }
}

/// Writes until all is written or a write fails, and returns how much was.
fn write_some(mut file: &File, bytes: &[u8]) -> usize {
    let mut written = 0;
    while written < bytes.len() {
        match file.write(&bytes[written..]) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => break,
            Ok(length) => written += length,
        }
    }
    written
}

fn whole_lines(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1)
}
