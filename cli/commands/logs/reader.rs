//! This module reads an audit log file line by line while it is being written, and follows it
//! through rotation.
//!
//! A log is rotated in one of two ways: it is renamed and a new file is created, or it is copied
//! and then truncated.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use weir_audit::RotatedFiles;
use weir_limits::Limits;
use weir_limits::reload::LOG_LINE_BYTES;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A reader for one log file, which returns only complete lines.
pub(super) struct LogReader {
    path: PathBuf,
    reader: BufReader<File>,
    /// The incomplete line read so far. At most one byte more than the limit `logs.line_bytes` is
    /// kept.
    line: Vec<u8>,
    line_number: u64,
    /// The file's first line, which identifies its content after the file has been copied and
    /// truncated.
    first_line: Vec<u8>,
}

impl LogReader {
    /// Opens a file, a pipe or a device for reading.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        // Without O_NONBLOCK, opening a named pipe would wait for a writer. Reads should block, so
        // it is then cleared.
        let file = File::options()
            .read(true)
            .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
            .open(path)?;
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
        Ok(Self {
            path: path.into(),
            reader: BufReader::new(file),
            line: Vec::new(),
            line_number: 0,
            first_line: Vec::new(),
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the number of lines that have been read.
    pub(super) fn line_number(&self) -> u64 {
        self.line_number
    }

    /// Returns the next line without its newline, or `None` if no complete line has been written
    /// yet.
    ///
    /// A line that is too long is cut to one byte more than the limit, so that the caller can
    /// detect it.
    pub(super) fn next_line(&mut self, limits: &Limits) -> io::Result<Option<Vec<u8>>> {
        let max_bytes = limits.size(LOG_LINE_BYTES) + 1;
        while self
            .reader
            .by_ref()
            .take(max_bytes as u64)
            .read_until(b'\n', &mut self.line)?
            > 0
        {
            let is_complete = self.line.pop_if(|last| *last == b'\n').is_some();
            self.line.truncate(max_bytes);
            if is_complete {
                return Ok(Some(self.take_line()));
            }
            // A device such as /dev/zero would never end the line.
            if self.line.len() == max_bytes && self.file().metadata()?.file_type().is_char_device()
            {
                return Err(io::Error::other("it is a device, and gives no lines"));
            }
        }
        Ok(None)
    }

    fn take_line(&mut self) -> Vec<u8> {
        let mut line = std::mem::take(&mut self.line);
        self.line_number += 1;
        if self.line_number == 1 {
            self.first_line.clone_from(&line);
            if line.starts_with(BYTE_ORDER_MARK) {
                line.drain(..BYTE_ORDER_MARK.len());
            }
        }
        line
    }

    /// Handles rotation by copy and truncate, where `log_path` is the path of the live log.
    ///
    /// If the file has been truncated, reading continues at the same offset in the copy. If no copy
    /// is found, it starts again at the beginning of the live log.
    pub(super) fn recover_from_truncation(&mut self, log_path: &Path) -> io::Result<()> {
        if !self.file().metadata()?.is_file() || self.has_same_first_line(self.file()) {
            return Ok(());
        }
        let newest_first = RotatedFiles::find(log_path).rotated.into_iter().rev();
        let copy = newest_first
            .filter_map(|path| Self::open(&path).ok())
            .find(|copy| self.has_same_first_line(copy.file()));
        match copy {
            Some(mut copy) => {
                copy.reader
                    .seek(SeekFrom::Start(self.reader.stream_position()?))?;
                self.path = copy.path;
                self.reader = copy.reader;
            }
            None => *self = Self::open(log_path)?,
        }
        Ok(())
    }

    /// Handles rotation by rename: opens the file that follows this one, or returns `None` if this
    /// is still the live log.
    pub(super) fn successor(&self, log_path: &Path) -> Option<Self> {
        let own_inode = self.file().metadata().ok()?.ino();
        let is_another_file =
            |path: &Path| fs::metadata(path).is_ok_and(|metadata| metadata.ino() != own_inode);
        if !is_another_file(log_path) {
            return None;
        }

        let oldest_first = RotatedFiles::find(log_path).rotated;
        let next = match oldest_first.iter().position(|path| !is_another_file(path)) {
            Some(own_index) => oldest_first.get(own_index + 1),
            // This file has been deleted, either by hand or because it was the oldest.
            None => oldest_first.iter().find(|path| self.is_older_than(path)),
        };
        Self::open(next.map_or(log_path, PathBuf::as_path)).ok()
    }

    fn file(&self) -> &File {
        self.reader.get_ref()
    }

    fn has_same_first_line(&self, file: &File) -> bool {
        let mut start = vec![0; self.first_line.len()];
        file.read_exact_at(&mut start, 0).is_ok() && start == self.first_line
    }

    fn is_older_than(&self, path: &Path) -> bool {
        let modified = |metadata: io::Result<fs::Metadata>| {
            metadata.and_then(|metadata| metadata.modified()).ok()
        };
        modified(self.file().metadata()) < modified(fs::metadata(path))
    }
}
