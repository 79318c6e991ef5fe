//! These functions append complete lines to a log file, so that a failed write or a full file never
//! corrupts a later record.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;

use rustix::process::{Resource, getrlimit};
use weir_limits::Limits;
use weir_limits::reload::AUDIT_FILE_BYTES;

/// Says whether another process may append to the same file at the same time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WriteAccess {
    /// The caller holds the log's lock.
    Exclusive,
    /// The caller could not get the lock.
    Shared,
}

/// Returns the size at which a file is full, which is `audit.file_bytes` or a lower `ulimit -f`.
pub(super) fn max_file_bytes(limits: &Limits) -> u64 {
    limits
        .get(AUDIT_FILE_BYTES)
        .min(getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX))
}

/// Returns the length of the complete lines that keep a file of `size` bytes within `max_bytes`. An
/// empty file accepts at least one line.
pub(super) fn fitting_len(lines: &[u8], size: u64, max_bytes: u64) -> usize {
    let free_bytes = usize::try_from(max_bytes.saturating_sub(size)).unwrap_or(usize::MAX);
    match complete_lines_len(&lines[..lines.len().min(free_bytes)]) {
        0 if size == 0 => lines
            .iter()
            .position(|byte| *byte == b'\n')
            .map_or(lines.len(), |end| end + 1),
        length => length,
    }
}

/// Appends to a regular file, and returns the length of the lines that were written completely,
/// which is never 0.
///
/// A partial line that another process left is terminated first. A partial line from this call is
/// truncated away, if the caller has exclusive `access`.
pub(super) fn append_lines(
    mut file: &File,
    lines: &[u8],
    access: WriteAccess,
) -> io::Result<usize> {
    let mut size = file.metadata()?.len();
    let mut last_byte = [b'\n'];
    if size > 0 && file.read_at(&mut last_byte, size - 1).is_ok() && last_byte != *b"\n" {
        file.write_all(b"\n")?;
        size += 1;
    }

    let written = write_some(file, lines);
    let complete = complete_lines_len(&lines[..written]);
    if written > complete
        && access == WriteAccess::Exclusive
        && file
            .metadata()
            .is_ok_and(|metadata| metadata.len() == size + written as u64)
    {
        // If this fails too, the next write terminates the partial line.
        let _ = file.set_len(size + complete as u64);
    }
    if complete == 0 {
        Err(ErrorKind::WriteZero.into())
    } else {
        Ok(complete)
    }
}

/// Writes until all of `bytes` is written or a write fails, and returns how much was written.
pub(super) fn write_some(mut file: &File, bytes: &[u8]) -> usize {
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

/// Returns the length of `bytes` up to and including the last newline.
pub(super) fn complete_lines_len(bytes: &[u8]) -> usize {
    bytes
        .iter()
        .rposition(|byte| *byte == b'\n')
        .map_or(0, |last_byte| last_byte + 1)
}
