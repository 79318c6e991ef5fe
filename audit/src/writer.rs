//! Handing batches of records to their sinks, and marking what the file does not take.

use std::fs::File;

use crate::file::LogFile;
use crate::ocsf::{self, Encoder, Loss, Lost, is_change, now};

/// Where a log's records go.
pub struct AuditSinks {
    /// The file, pipe or device.
    pub file: Option<LogFile>,
    /// Is given every line once, whatever becomes of the file.
    pub copy: Option<LineConsumer>,
}

type LineConsumer = Box<dyn FnMut(&[u8]) + Send>;

impl From<LogFile> for AuditSinks {
    fn from(file: LogFile) -> Self {
        Self { file: Some(file), copy: None }
    }
}

/// A file that is already open is never rotated.
impl From<File> for AuditSinks {
    fn from(file: File) -> Self {
        LogFile::stream(file).into()
    }
}

/// The writing thread's own state.
pub(crate) struct Writer<'a> {
    sinks: AuditSinks,
    encoder: &'a Encoder,
    /// Records of changes that a failed write left over.
    held_back: Vec<u8>,
    /// Losses that the file does not mention yet.
    unwritten: Loss,
    rotated: Loss,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(sinks: AuditSinks, encoder: &'a Encoder) -> Self {
        Self { sinks, encoder, held_back: Vec::new(), unwritten: Loss::default(), rotated: Loss::default() }
    }

    /// Writes `batch`, and a mark for the records that the queue `dropped`. If the file does not take them all, up to
    /// `most_held_back` bytes of changes wait for the next call. Returns how many records were lost instead.
    pub(crate) fn write(&mut self, batch: &[u8], dropped: Loss, most_held_back: usize) -> u64 {
        if let Some(copy) = &mut self.sinks.copy {
            copy(batch);
            copy(&mark(self.encoder, dropped, Lost::Unwritten));
        }
        let Some(file) = &mut self.sinks.file else { return 0 };
        let earlier = std::mem::take(&mut self.held_back);
        let earlier = &earlier[file.append(&earlier)..];
        let later = if earlier.is_empty() { &batch[file.append(batch)..] } else { batch };
        let mut lost = Loss::default();
        for line in [earlier, later].into_iter().flat_map(|lines| lines.split_inclusive(|byte| *byte == b'\n')) {
            if is_change(line) && self.held_back.len() + line.len() <= most_held_back {
                self.held_back.extend_from_slice(line);
            } else {
                lost.count(line);
            }
        }
        self.unwritten.add(dropped);
        self.unwritten.add(lost);
        self.rotated.add(file.expire());
        for (loss, why) in [(&mut self.unwritten, Lost::Unwritten), (&mut self.rotated, Lost::Rotated)] {
            if file.append(&mark(self.encoder, *loss, why)) > 0 {
                *loss = Loss::default();
            }
        }
        lost.records
    }

    /// The bytes that wait for another try.
    pub(crate) fn held_back(&self) -> usize {
        self.held_back.len()
    }

    /// Whether a failed write has left records or marks to write.
    pub(crate) fn is_behind(&self) -> bool {
        !self.held_back.is_empty() || self.unwritten.records > 0 || self.rotated.records > 0
    }

    /// Whether the next call has more of the oldest file to go through.
    pub(crate) fn is_expiring(&self) -> bool {
        self.sinks.file.as_ref().is_some_and(LogFile::is_expiring)
    }
}

/// The line that marks a loss, which is empty if nothing was lost.
fn mark(encoder: &Encoder, loss: Loss, why: Lost) -> Vec<u8> {
    let mut line = Vec::new();
    if loss.records > 0 {
        ocsf::loss(loss, why, &mut line);
        encoder.end(now(), None, &mut line);
    }
    line
}
