//! This module writes batches of encoded records to their sinks.
//!
//! If the file does not accept a batch, the *changes* in it (the records of traffic that may have
//! had a side effect) are kept for a retry. The other records are counted as lost.

use std::fs::File;

use crate::file::LogFile;
use crate::ocsf::encoder::{Encoder, is_change, now_millis};
use crate::ocsf::loss::{Loss, LossCause, write_loss};

/// The destinations of an audit log's records.
pub struct AuditSinks {
    /// Receives the records in a file, a pipe or a device.
    pub file: Option<LogFile>,
    /// Receives every line exactly once, whatever happens to the file.
    pub copy: Option<LineConsumer>,
}

/// A callback that is given complete lines of the log.
type LineConsumer = Box<dyn FnMut(&[u8]) + Send>;

impl From<LogFile> for AuditSinks {
    fn from(file: LogFile) -> Self {
        Self {
            file: Some(file),
            copy: None,
        }
    }
}

/// Writes to a file that is already open, and never rotates it.
impl From<File> for AuditSinks {
    fn from(file: File) -> Self {
        LogFile::stream(file).into()
    }
}

/// The state that only the writer thread uses.
pub(crate) struct BatchWriter<'a> {
    sinks: AuditSinks,
    encoder: &'a Encoder,
    /// Holds the records of changes that a failed write left over, for a retry.
    retry_lines: Vec<u8>,
    /// Counts the records that were dropped or could not be written, and for which the file has no
    /// loss marker yet.
    unwritten: Loss,
    /// Counts the records that rotation deleted, and for which the file has no loss marker yet.
    rotated: Loss,
}

impl<'a> BatchWriter<'a> {
    pub(crate) fn new(sinks: AuditSinks, encoder: &'a Encoder) -> Self {
        Self {
            sinks,
            encoder,
            retry_lines: Vec::new(),
            unwritten: Loss::default(),
            rotated: Loss::default(),
        }
    }

    /// Writes `batch`, and a marker for the records that the queue `dropped`. It returns how many
    /// records a failed write has lost.
    ///
    /// Up to `max_retry_bytes` of changes are not lost, but kept for the next call.
    pub(crate) fn write(&mut self, batch: &[u8], dropped: Loss, max_retry_bytes: usize) -> u64 {
        if let Some(copy) = &mut self.sinks.copy {
            copy(batch);
            copy(&loss_marker(self.encoder, dropped, LossCause::Unwritten));
        }
        let Some(file) = &mut self.sinks.file else {
            return 0;
        };

        // The batch is written only if the retried records were, which keeps the log in order.
        let retried = std::mem::take(&mut self.retry_lines);
        let unwritten_retries = &retried[file.append(&retried)..];
        let unwritten_batch = if unwritten_retries.is_empty() {
            &batch[file.append(batch)..]
        } else {
            batch
        };

        let mut lost = Loss::default();
        for line in [unwritten_retries, unwritten_batch]
            .into_iter()
            .flat_map(|lines| lines.split_inclusive(|byte| *byte == b'\n'))
        {
            if is_change(line) && self.retry_lines.len() + line.len() <= max_retry_bytes {
                self.retry_lines.extend_from_slice(line);
            } else {
                lost.count_line(line);
            }
        }

        self.unwritten.add(dropped);
        self.unwritten.add(lost);
        self.rotated.add(file.expire());
        for (loss, cause) in [
            (&mut self.unwritten, LossCause::Unwritten),
            (&mut self.rotated, LossCause::Rotated),
        ] {
            if file.append(&loss_marker(self.encoder, *loss, cause)) > 0 {
                *loss = Loss::default();
            }
        }
        lost.records
    }

    /// Returns the size of the records that are waiting for a retry.
    pub(crate) fn retry_bytes(&self) -> usize {
        self.retry_lines.len()
    }

    /// Returns whether a failed write has left records or markers to be written.
    pub(crate) fn has_backlog(&self) -> bool {
        !self.retry_lines.is_empty() || self.unwritten.records > 0 || self.rotated.records > 0
    }

    /// Returns whether the next call will continue deleting the oldest file.
    pub(crate) fn is_expiring(&self) -> bool {
        self.sinks.file.as_ref().is_some_and(LogFile::is_expiring)
    }
}

/// Returns the line that marks a loss, which is empty if nothing was lost.
fn loss_marker(encoder: &Encoder, loss: Loss, cause: LossCause) -> Vec<u8> {
    let mut line = Vec::new();
    if loss.records > 0 {
        write_loss(loss, cause, &mut line);
        encoder.finish_event(now_millis(), None, &mut line);
    }
    line
}
