//! Deleting a log's oldest file without losing its records of changes.
//!
//! They move to `NAME.changes`. When that holds half of `audit.file_bytes` it replaces `NAME.changes.1`, so only later
//! changes push a change out. The work is done in slices, between which new records are written. How far it has come is
//! kept on disk, so whichever process has the log's lock can do the next slice.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use weir_limits::Limits;
use weir_limits::reload::{AUDIT_FILES, LOG_LINE_BYTES};

use crate::file::directory::{CHANGES, EXPIRING, Folder, OLDER_CHANGES, PROGRESS};
use crate::file::{append_lines, file_bytes, fitting};
use crate::ocsf::{Loss, is_change};

const SLICE_BYTES: u64 = 1024 * 1024;
const READ_BYTES: usize = 64 * 1024;

/// The version of the progress file. One of another version is ignored, and the work starts over.
const VERSION: u64 = 1;

/// How much of `NAME.expiring` is done with.
#[derive(Clone, Copy, Default)]
struct Progress {
    offset: u64,
    /// The records so far that go with the file.
    removed: Loss,
}

/// Makes the file with this suffix the expiring one.
pub(crate) fn begin(folder: &Folder, oldest: &str) -> io::Result<()> {
    match folder.remove(PROGRESS) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => folder.rename(oldest, EXPIRING),
    }
}

/// Does one slice of the work, and adds what that deletes to `loss`. Returns whether there is more to do.
pub(crate) fn step(folder: &Folder, limits: &Limits, loss: &mut Loss) -> io::Result<bool> {
    let mut source = match folder.read(EXPIRING) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        source => BufReader::with_capacity(READ_BYTES, source?),
    };
    let progress_file = folder.overwrite(PROGRESS)?;
    let mut progress = Progress::load(&progress_file);
    // On a full disk this fails before anything is copied that could not be noted.
    progress.store(&progress_file)?;

    source.seek(SeekFrom::Start(progress.offset))?;
    let slice_end = progress.offset.saturating_add(SLICE_BYTES);
    let (mut line, mut changes, mut after_each_change) = (Vec::new(), Vec::new(), Vec::new());
    while progress.offset < slice_end && read_line(&mut source, &mut line, limits)? {
        progress.offset += line.len() as u64;
        if is_change(&line) {
            changes.extend_from_slice(&line);
            after_each_change.push((changes.len(), progress));
        } else {
            progress.removed.count(&line);
        }
    }
    let mut saved = 0;
    while saved < changes.len() {
        saved += save_some(folder, &changes[saved..], limits, loss)?;
        if let Some((_, reached)) = after_each_change.iter().find(|(length, _)| *length == saved) {
            reached.store(&progress_file)?;
        }
    }
    if progress.offset >= slice_end {
        progress.store(&progress_file)?;
        return Ok(true);
    }
    folder.remove(EXPIRING)?;
    limits.hit(AUDIT_FILES);
    loss.add(progress.removed);
    folder.remove(PROGRESS)?;
    Ok(false)
}

/// Saves the changes that fit and returns their length, which is 0 if it has made room instead.
fn save_some(folder: &Folder, changes: &[u8], limits: &Limits, loss: &mut Loss) -> io::Result<usize> {
    let file = folder.append_to(CHANGES)?;
    let length = fitting(changes, file.metadata()?.len(), file_bytes(limits) / 2);
    if length > 0 {
        let written = append_lines(&file, &changes[..length], true)?;
        file.sync_data()?;
        return Ok(written);
    }
    let mut replaced = Loss::default();
    if let Ok(oldest) = folder.read(OLDER_CHANGES) {
        let (mut oldest, mut line) = (BufReader::with_capacity(READ_BYTES, oldest), Vec::new());
        while read_line(&mut oldest, &mut line, limits)? {
            replaced.count(&line);
        }
    }
    folder.rename(CHANGES, OLDER_CHANGES)?;
    loss.add(replaced);
    Ok(0)
}

/// Replaces `line` with the next one, and returns false at the end of the file.
fn read_line(source: &mut impl BufRead, line: &mut Vec<u8>, limits: &Limits) -> io::Result<bool> {
    line.clear();
    Ok(source.take(limits.get(LOG_LINE_BYTES)).read_until(b'\n', line)? > 0)
}

impl Progress {
    fn load(file: &File) -> Self {
        let mut words = [[0; 8]; 4];
        match file.read_exact_at(words.as_flattened_mut(), 0).map(|()| words.map(u64::from_le_bytes)) {
            Ok([VERSION, offset, records, changes]) => Self { offset, removed: Loss { records, changes } },
            _ => Self::default(),
        }
    }

    fn store(&self, file: &File) -> io::Result<()> {
        let words = [VERSION, self.offset, self.removed.records, self.removed.changes];
        file.write_all_at(words.map(u64::to_le_bytes).as_flattened(), 0)
    }
}
