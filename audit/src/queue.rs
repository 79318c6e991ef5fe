//! This module defines the bounded queue between traffic and the thread that writes the audit log.
//!
//! Traffic never waits for the log. When the queue is full, a record is dropped and counted. Part
//! of the queue is reserved for *changes*, the records of traffic that may have had a side effect,
//! such as a POST.
#![expect(
    clippy::disallowed_methods,
    reason = "these waits block a thread, and no runtime's clock governs them"
)]

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use weir_limits::process::{AUDIT_FLUSH, AUDIT_FOLD_WINDOW, AUDIT_QUEUE};
use weir_limits::{Limits, lock};

use crate::fold::DenialFolder;
use crate::ocsf::encoder::{Encoder, now_millis};
use crate::ocsf::loss::Loss;
use crate::ocsf::reload::write_reload;
use crate::ocsf::traffic::{Progress, write_record};
use crate::record::{ChangeId, Record};
use crate::writer::{AuditSinks, BatchWriter};

/// The writer pauses this long after a write, so that under load one system call carries many
/// records.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);

/// An idle writer that has unfinished work tries again at this interval.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// An idle writer shrinks each of its two buffers to this size.
const IDLE_BYTES: usize = 16 * 1024;

/// A handle to an audit log. Clones write to the same log.
#[derive(Clone)]
pub struct AuditLog(Arc<LogInner>);

/// The state that the handles share with the writer thread.
struct LogInner {
    limits: Limits,
    encoder: Encoder,
    state: Mutex<QueueState>,
    /// Wakes the writer when there is work, and wakes `close` when the writer has finished.
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    /// Holds the encoded lines that are waiting for the writer.
    queued: Vec<u8>,
    /// Counts repeated denials, which are written as one event for each window of time.
    folds: DenialFolder,
    /// Counts the bytes that the writer has taken but not yet written. They still count against the
    /// limit.
    writing: usize,
    /// Counts all records that have been lost.
    dropped: u64,
    /// Is set if any record was lost to a failed write.
    write_failed: bool,
    /// Counts what a full queue has dropped since the writer last took a batch.
    unreported: Loss,
    /// Is set while the writer sleeps, so that the next record wakes it.
    writer_idle: bool,
    /// Is set when `close` asks the writer to finish.
    closing: bool,
    /// Is set when the writer has finished.
    closed: bool,
}

impl AuditLog {
    /// Starts the thread that writes the records of the sandbox `sandbox` to `sinks`.
    pub fn start(
        sinks: impl Into<AuditSinks>,
        sandbox: &str,
        hostname: &str,
        limits: &Limits,
    ) -> io::Result<Self> {
        // A new hasher has a random key from the kernel, so its output makes a random prefix for
        // event ids.
        let encoder = Encoder::new(
            sandbox,
            hostname,
            RandomState::new().hash_one(std::process::id()),
        );
        let log = Self(Arc::new(LogInner {
            limits: limits.clone(),
            encoder,
            state: Mutex::default(),
            changed: Condvar::new(),
        }));
        let inner = Arc::clone(&log.0);
        let sinks = sinks.into();
        std::thread::Builder::new()
            .name("audit".into())
            .spawn(move || inner.write_until_closed(sinks))?;
        Ok(log)
    }

    /// Returns the id for traffic that is about to be sent and may have a side effect at its
    /// destination.
    pub fn new_change(&self) -> ChangeId {
        ChangeId(self.0.encoder.new_id())
    }

    /// Queues a record, or drops and counts it if the queue is full. `change` identifies the change
    /// that it is about, if any.
    pub fn record(&self, record: &Record<'_>, change: Option<ChangeId>) {
        let inner = &*self.0;
        let time = now_millis();
        let mut state = lock(&inner.state);
        let available_bytes = inner.capacity(None).saturating_sub(state.used_bytes());
        if change.is_none()
            && state
                .folds
                .try_fold(record, time, available_bytes, &inner.limits)
        {
            return;
        }
        inner.enqueue(state, time, change, |out| {
            write_record(record, Progress::Decided, out)
        });
    }

    /// Records a change that has not ended: a request that is waiting for its response, or a
    /// connection that became a tunnel.
    pub fn record_in_progress(&self, record: &Record<'_>, change: ChangeId) {
        self.0
            .enqueue(lock(&self.0.state), now_millis(), Some(change), |out| {
                write_record(record, Progress::InProgress, out)
            });
    }

    /// Records a reload. `generation` numbers the configuration that is now in force, and `failure`
    /// says why the new one was rejected, if it was.
    pub fn record_reload(&self, generation: u64, failure: Option<&str>) {
        let change = if failure.is_none() {
            Some(self.new_change())
        } else {
            None
        };
        self.0
            .enqueue(lock(&self.0.state), now_millis(), change, |out| {
                write_reload(generation, failure, out)
            });
    }

    /// Returns how many records have been lost, to a full queue or to a failed write.
    pub fn dropped(&self) -> u64 {
        lock(&self.0.state).dropped
    }

    /// Returns whether any record was lost to a failed write, as on a full disk.
    pub fn has_failed(&self) -> bool {
        lock(&self.0.state).write_failed
    }

    /// Waits up to `audit.final_flush` for the queue to be written. It returns whether the log is
    /// complete.
    pub fn close(&self) -> bool {
        let LogInner {
            limits,
            changed,
            state,
            ..
        } = &*self.0;
        let mut state = lock(state);
        state.closing = true;
        changed.notify_all();
        let waited =
            changed.wait_timeout_while(state, limits.time(AUDIT_FLUSH), |state| !state.closed);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if !state.closed {
            limits.hit(AUDIT_FLUSH);
        }
        state.used_bytes() == 0 && state.dropped == 0
    }
}

impl LogInner {
    /// Returns how much of the queue a record may fill. The last quarter is reserved for changes.
    fn capacity(&self, change: Option<ChangeId>) -> usize {
        let queue_bytes = self.limits.size(AUDIT_QUEUE);
        if change.is_some() {
            queue_bytes
        } else {
            queue_bytes - queue_bytes / 4
        }
    }

    /// Encodes one event directly into the queue, and removes it again if it does not fit.
    fn enqueue(
        &self,
        mut state: MutexGuard<'_, QueueState>,
        time: u64,
        change: Option<ChangeId>,
        write_body: impl FnOnce(&mut Vec<u8>),
    ) {
        let previous_len = state.queued.len();
        write_body(&mut state.queued);
        self.encoder.finish_event(time, change, &mut state.queued);
        if state.used_bytes() > self.capacity(change) {
            self.limits.hit(AUDIT_QUEUE);
            state.queued.truncate(previous_len);
            state.dropped += 1;
            state.unreported.add(Loss {
                records: 1,
                changes: change.is_some().into(),
            });
        }
        self.limits.level(AUDIT_QUEUE, state.used_bytes());
        if std::mem::take(&mut state.writer_idle) {
            self.changed.notify_all();
        }
    }

    /// Runs the writer thread, which swaps the queue for an empty buffer and writes it without
    /// holding the lock.
    fn write_until_closed(&self, sinks: AuditSinks) {
        let mut writer = BatchWriter::new(sinks, &self.encoder);
        let mut batch = Vec::new();
        let mut fold_window_start = Instant::now();
        let mut state = lock(&self.state);
        loop {
            if state.queued.is_empty() && state.unreported.records == 0 && !writer.is_expiring() {
                state.queued.shrink_to(IDLE_BYTES);
                batch.shrink_to(IDLE_BYTES);
                let has_unfinished_work = writer.has_backlog() || !state.folds.is_empty();
                state = self.wait_for_records(state, has_unfinished_work);
                if !has_unfinished_work {
                    fold_window_start = Instant::now();
                }
            }

            let is_closing = state.closing;
            let QueueState { queued, folds, .. } = &mut *state;
            if is_closing
                || folds.is_empty()
                || fold_window_start.elapsed() >= self.limits.time(AUDIT_FOLD_WINDOW)
            {
                folds.flush(&self.encoder, queued);
                fold_window_start = Instant::now();
            }
            std::mem::swap(&mut batch, queued);
            state.writing += batch.len();
            let dropped = std::mem::take(&mut state.unreported);
            drop(state);

            // After a failed write, changes are kept for a retry, in at most half of the queue.
            let max_retry_bytes = if is_closing {
                0
            } else {
                self.limits.size(AUDIT_QUEUE) / 2
            };
            let lost = writer.write(&batch, dropped, max_retry_bytes);
            batch.clear();

            state = lock(&self.state);
            state.writing = writer.retry_bytes();
            state.dropped += lost;
            state.write_failed |= lost > 0;
            self.limits.level(AUDIT_QUEUE, state.used_bytes());
            if writer.is_expiring() {
                continue;
            }
            if is_closing && state.used_bytes() == 0 {
                break;
            }
            let paused = self
                .changed
                .wait_timeout_while(state, BATCH_INTERVAL, |state| !state.closing);
            (state, _) = paused.unwrap_or_else(PoisonError::into_inner);
        }
        state.closed = true;
        self.changed.notify_all();
    }

    /// Sleeps until a record is queued or the log is closed. With unfinished work, it also wakes
    /// after [`RETRY_INTERVAL`].
    fn wait_for_records<'a>(
        &self,
        mut state: MutexGuard<'a, QueueState>,
        has_unfinished_work: bool,
    ) -> MutexGuard<'a, QueueState> {
        state.writer_idle = true;
        let is_idle = |state: &mut QueueState| state.writer_idle && !state.closing;
        if has_unfinished_work {
            let waited = self
                .changed
                .wait_timeout_while(state, RETRY_INTERVAL, is_idle);
            let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            state
        } else {
            self.changed
                .wait_while(state, is_idle)
                .unwrap_or_else(PoisonError::into_inner)
        }
    }
}

impl QueueState {
    /// Returns the bytes that count against `audit.queue_bytes`.
    fn used_bytes(&self) -> usize {
        self.queued.len() + self.writing + self.folds.bytes()
    }
}
