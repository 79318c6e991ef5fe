//! This module opens the destination of an audit log. A regular file is rotated, while a pipe or a
//! device is simply written to.
#![expect(
    clippy::disallowed_methods,
    reason = "these waits block a thread, and no runtime's clock governs them"
)]

mod append;
pub(crate) mod directory;
mod expiry;
mod rotating;

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use weir_limits::Limits;
use weir_limits::process::AUDIT_PIPE_READER;

use self::append::{complete_lines_len, write_some};
use self::rotating::RotatingFile;
use crate::ocsf::loss::Loss;

/// This is the pause between two attempts to open a pipe that has no reader yet.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A path under one of these refers to a file that belongs to whoever redirected it, so it is never
/// rotated.
const DESCRIPTOR_PATHS: [&str; 4] = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];

/// Appends complete lines to the log `NAME`. When that file is full it becomes `NAME.1`, which
/// later becomes `NAME.2`, and so on.
pub struct LogFile(Destination);

enum Destination {
    /// The log is a pipe, a device or a redirected file, and is not rotated.
    Stream {
        file: File,
        /// Is set if a failed write left a line without its newline.
        has_partial_line: bool,
    },
    Rotating(Box<RotatingFile>),
}

impl LogFile {
    /// Opens or creates the log at `path`. Several processes may share one log.
    pub fn open(path: &Path, limits: &Limits) -> io::Result<Self> {
        let file = open_for_appending(path, limits)?;
        let is_redirected = DESCRIPTOR_PATHS
            .iter()
            .any(|prefix| path.starts_with(prefix));
        if is_redirected || !file.metadata()?.is_file() {
            return Ok(Self::stream(file));
        }
        Ok(Self(Destination::Rotating(Box::new(RotatingFile::new(
            file, path, limits,
        )?))))
    }

    /// Wraps an open file that is never rotated.
    pub(crate) fn stream(file: File) -> Self {
        Self(Destination::Stream {
            file,
            has_partial_line: false,
        })
    }

    /// Appends lines until a write fails, and returns the length of those that were written
    /// completely.
    pub(crate) fn append(&mut self, lines: &[u8]) -> usize {
        if lines.is_empty() {
            return 0;
        }
        match &mut self.0 {
            Destination::Rotating(log) => log.append(lines),
            Destination::Stream {
                file,
                has_partial_line,
            } => {
                if *has_partial_line && file.write_all(b"\n").is_err() {
                    return 0;
                }
                let written = write_some(file, lines);
                let complete = complete_lines_len(&lines[..written]);
                *has_partial_line = written > complete;
                complete
            }
        }
    }

    /// Does a slice of the work of deleting the oldest file, and returns what has been deleted
    /// since the last call.
    pub(crate) fn expire(&mut self) -> Loss {
        match &mut self.0 {
            Destination::Rotating(log) => log.expire(),
            Destination::Stream { .. } => Loss::default(),
        }
    }

    /// Returns whether [`Self::expire`] has more to do now.
    pub(crate) fn is_expiring(&self) -> bool {
        matches!(&self.0, Destination::Rotating(log) if log.is_expiring())
    }
}

/// Opens `path` for appending. A blocking open of a pipe could wait for a reader forever, so this
/// polls for at most `audit.pipe_reader`.
fn open_for_appending(path: &Path, limits: &Limits) -> io::Result<File> {
    let started = Instant::now();
    let mut options = OpenOptions::new();
    options
        .create(true)
        .append(true)
        .mode(0o600)
        .custom_flags(OFlags::NONBLOCK.bits().cast_signed());
    loop {
        match options.open(path) {
            Ok(file) => {
                // This clears `O_NONBLOCK` again.
                rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
                return Ok(file);
            }
            Err(error) if Errno::from_io_error(&error) != Some(Errno::NXIO) => return Err(error),
            Err(error) if !path.metadata()?.file_type().is_fifo() => return Err(error),
            // `ENXIO` from a pipe means that it has no reader yet.
            Err(_) if started.elapsed() < limits.time(AUDIT_PIPE_READER) => {
                std::thread::sleep(POLL_INTERVAL)
            }
            Err(_) => {
                return Err(io::Error::new(
                    ErrorKind::TimedOut,
                    "it is a pipe that nothing reads",
                ));
            }
        }
    }
}
