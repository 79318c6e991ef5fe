//! This module deletes a log's oldest file without losing its *changes*, which are the records of
//! traffic that may have had a side effect, such as a POST.
//!
//! Those records move to `NAME.changes`. When that file reaches half of `audit.file_bytes` it
//! replaces `NAME.changes.1`, so only later changes can push a change out. The work is done in
//! slices, and new records are written between them. The progress is stored on disk, so whichever
//! process holds the log's lock can do the next slice.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use weir_limits::Limits;
use weir_limits::reload::{AUDIT_FILES, LOG_LINE_BYTES};

use super::append::{WriteAccess, append_lines, fitting_len, max_file_bytes};
use super::directory::{CHANGES, EXPIRING, LogDirectory, OLDER_CHANGES, PROGRESS};
use crate::ocsf::encoder::is_change;
use crate::ocsf::loss::Loss;

/// One slice of the work reads about this much of the expiring file.
const SLICE_BYTES: u64 = 1024 * 1024;
const READ_BYTES: usize = 64 * 1024;

/// This is the version of the progress file. A file with another version is ignored, and the work
/// starts again.
const VERSION: u64 = 1;

/// Records how much of `NAME.expiring` has been processed. It is stored as four little-endian
/// 64-bit words.
#[derive(Clone, Copy, Default)]
struct ExpiryProgress {
    offset: u64,
    /// Counts the records so far that will be deleted with the file.
    removed: Loss,
}

/// Starts the expiry of the file with the suffix `oldest`.
pub(super) fn begin(directory: &LogDirectory, oldest: &str) -> io::Result<()> {
    match directory.remove(PROGRESS) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => directory.rename(oldest, EXPIRING),
    }
}

/// Does one slice of the work, and adds the records that it deletes to `loss`. It returns whether
/// there is more to do.
pub(super) fn step(directory: &LogDirectory, limits: &Limits, loss: &mut Loss) -> io::Result<bool> {
    let mut source = match directory.open_read(EXPIRING) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        source => BufReader::with_capacity(READ_BYTES, source?),
    };
    let progress_file = directory.open_in_place(PROGRESS)?;
    let mut progress = ExpiryProgress::load(&progress_file);
    // On a full disk this fails now, before anything is copied whose progress could not be stored.
    progress.store(&progress_file)?;

    source.seek(SeekFrom::Start(progress.offset))?;
    let slice_end = progress.offset.saturating_add(SLICE_BYTES);
    let mut line = Vec::new();
    let mut changes = Vec::new();
    // Each checkpoint pairs a length of `changes` with the progress to store once that much has
    // been saved.
    let mut checkpoints = Vec::new();
    while progress.offset < slice_end && read_line(&mut source, &mut line, limits)? {
        progress.offset += line.len() as u64;
        if is_change(&line) {
            changes.extend_from_slice(&line);
            checkpoints.push((changes.len(), progress));
        } else {
            progress.removed.count_line(&line);
        }
    }

    let mut saved = 0;
    while saved < changes.len() {
        saved += save_changes(directory, &changes[saved..], limits, loss)?;
        if let Some((_, reached)) = checkpoints.iter().find(|(length, _)| *length == saved) {
            reached.store(&progress_file)?;
        }
    }

    if progress.offset >= slice_end {
        progress.store(&progress_file)?;
        return Ok(true);
    }

    directory.remove(EXPIRING)?;
    limits.hit(AUDIT_FILES);
    loss.add(progress.removed);
    directory.remove(PROGRESS)?;
    Ok(false)
}

/// Appends as many of the `changes` as fit, and returns their length. If none fits, it rotates the
/// file of changes and returns 0.
fn save_changes(
    directory: &LogDirectory,
    changes: &[u8],
    limits: &Limits,
    loss: &mut Loss,
) -> io::Result<usize> {
    let file = directory.open_append(CHANGES)?;
    let length = fitting_len(changes, file.metadata()?.len(), max_file_bytes(limits) / 2);
    if length > 0 {
        let written = append_lines(&file, &changes[..length], WriteAccess::Exclusive)?;
        file.sync_data()?;
        return Ok(written);
    }

    let mut replaced = Loss::default();
    if let Ok(oldest) = directory.open_read(OLDER_CHANGES) {
        let mut oldest = BufReader::with_capacity(READ_BYTES, oldest);
        let mut line = Vec::new();
        while read_line(&mut oldest, &mut line, limits)? {
            replaced.count_line(&line);
        }
    }
    directory.rename(CHANGES, OLDER_CHANGES)?;
    loss.add(replaced);
    Ok(0)
}

/// Replaces `line` with the next line, and returns false at the end of the file.
fn read_line(source: &mut impl BufRead, line: &mut Vec<u8>, limits: &Limits) -> io::Result<bool> {
    line.clear();
    Ok(source
        .take(limits.get(LOG_LINE_BYTES))
        .read_until(b'\n', line)?
        > 0)
}

impl ExpiryProgress {
    fn load(file: &File) -> Self {
        let mut words = [[0; 8]; 4];
        match file
            .read_exact_at(words.as_flattened_mut(), 0)
            .map(|()| words.map(u64::from_le_bytes))
        {
            Ok([VERSION, offset, records, changes]) => Self {
                offset,
                removed: Loss { records, changes },
            },
            _ => Self::default(),
        }
    }

    fn store(&self, file: &File) -> io::Result<()> {
        let words = [
            VERSION,
            self.offset,
            self.removed.records,
            self.removed.changes,
        ];
        file.write_all_at(words.map(u64::to_le_bytes).as_flattened(), 0)
    }
}
