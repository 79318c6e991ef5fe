//! The queue between traffic, which never waits for the log, and the thread that writes it.
#![expect(clippy::disallowed_methods, reason = "these waits block a thread, and no runtime's clock governs them")]

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use weir_limits::process::{AUDIT_FLUSH, AUDIT_FOLD_WINDOW, AUDIT_QUEUE};
use weir_limits::{Limits, lock};

use crate::fold::Folds;
use crate::ocsf::{self, Encoder, Loss, Progress, now};
use crate::record::{ChangeId, Record};
use crate::writer::{AuditSinks, Writer};

/// The writer rests this long after a write, so that under load one system call carries many records.
const BATCH_TIME: Duration = Duration::from_millis(5);

/// An idle writer that has left something undone looks again this often.
const RETRY_TIME: Duration = Duration::from_millis(250);

/// What an idle writer keeps of each of its two buffers.
const IDLE_BYTES: usize = 16 * 1024;

/// An audit log. Clones share it.
#[derive(Clone)]
pub struct AuditLog(Arc<Shared>);

struct Shared {
    limits: Limits,
    encoder: Encoder,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queued: Vec<u8>,
    folds: Folds,
    /// Bytes that the writer has taken and not yet written. They still count against the bound.
    writing: usize,
    dropped: u64,
    /// Whether a failed write has cost any of them.
    write_failed: bool,
    /// What a full queue has dropped since the writer last looked.
    unreported: Loss,
    writer_idle: bool,
    closing: bool,
    closed: bool,
}

impl AuditLog {
    /// Starts the thread that writes `sandbox`'s records to `sinks`.
    pub fn start(sinks: impl Into<AuditSinks>, sandbox: &str, hostname: &str, limits: &Limits) -> io::Result<Self> {
        // The standard library draws a hasher's key from the kernel.
        let encoder = Encoder::new(sandbox, hostname, RandomState::new().hash_one(std::process::id()));
        let log = Self(Arc::new(Shared {
            limits: limits.clone(),
            encoder,
            state: Mutex::default(),
            changed: Condvar::new(),
        }));
        let (shared, sinks) = (Arc::clone(&log.0), sinks.into());
        std::thread::Builder::new().name("audit".into()).spawn(move || shared.write_until_closed(sinks))?;
        Ok(log)
    }

    /// Names traffic that is about to be sent, and may change something at its destination.
    pub fn new_change(&self) -> ChangeId {
        ChangeId(self.0.encoder.new_id())
    }

    /// Queues a record, or drops and counts it if the queue is full. `change` is the one that it is about, if any.
    pub fn record(&self, record: &Record<'_>, change: Option<ChangeId>) {
        let (shared, time) = (&*self.0, now());
        let mut state = lock(&shared.state);
        let room = shared.capacity(None).saturating_sub(state.held());
        if change.is_none() && state.folds.absorb(record, time, room, &shared.limits) {
            return;
        }
        shared.queue(state, time, change, |out| ocsf::record(record, Progress::Decided, out));
    }

    /// Records a change that has not ended: a request that awaits its response, or a connection that became a tunnel.
    pub fn record_in_progress(&self, record: &Record<'_>, change: ChangeId) {
        self.0.queue(lock(&self.0.state), now(), Some(change), |out| ocsf::record(record, Progress::UnderWay, out));
    }

    /// Records a reload: the number of the generation now in force, and why the new one was refused if it was.
    pub fn record_reload(&self, generation: u64, refused: Option<&str>) {
        let change = refused.is_none().then(|| self.new_change());
        self.0.queue(lock(&self.0.state), now(), change, |out| ocsf::reload(generation, refused, out));
    }

    /// How many records were lost, to a full queue or a failed write.
    pub fn dropped(&self) -> u64 {
        lock(&self.0.state).dropped
    }

    /// Whether a record was lost to a failed write, as on a full disk.
    pub fn has_failed(&self) -> bool {
        lock(&self.0.state).write_failed
    }

    /// Writes what is queued, within `audit.final_flush`. Returns whether the log is complete.
    pub fn close(&self) -> bool {
        let Shared { limits, changed, state, .. } = &*self.0;
        let mut state = lock(state);
        state.closing = true;
        changed.notify_all();
        let waited = changed.wait_timeout_while(state, limits.time(AUDIT_FLUSH), |state| !state.closed);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if !state.closed {
            limits.hit(AUDIT_FLUSH);
        }
        state.held() == 0 && state.dropped == 0
    }
}

impl Shared {
    /// How much of the queue a record may fill. The last quarter is kept for changes.
    fn capacity(&self, change: Option<ChangeId>) -> usize {
        let whole = self.limits.size(AUDIT_QUEUE);
        if change.is_some() { whole } else { whole - whole / 4 }
    }

    fn queue(
        &self,
        mut state: MutexGuard<'_, State>,
        time: u64,
        change: Option<ChangeId>,
        body: impl FnOnce(&mut Vec<u8>),
    ) {
        let before = state.queued.len();
        body(&mut state.queued);
        self.encoder.end(time, change, &mut state.queued);
        if state.held() > self.capacity(change) {
            self.limits.hit(AUDIT_QUEUE);
            state.queued.truncate(before);
            state.dropped += 1;
            state.unreported.add(Loss { records: 1, changes: change.is_some().into() });
        }
        self.limits.level(AUDIT_QUEUE, state.held());
        if std::mem::take(&mut state.writer_idle) {
            self.changed.notify_all();
        }
    }

    fn write_until_closed(&self, sinks: AuditSinks) {
        let (mut writer, mut batch) = (Writer::new(sinks, &self.encoder), Vec::new());
        let mut window_began = Instant::now();
        let mut state = lock(&self.state);
        loop {
            if state.queued.is_empty() && state.unreported.records == 0 && !writer.is_expiring() {
                state.queued.shrink_to(IDLE_BYTES);
                batch.shrink_to(IDLE_BYTES);
                let undone = writer.is_behind() || !state.folds.is_empty();
                state = self.wait_for_records(state, undone);
                if !undone {
                    window_began = Instant::now();
                }
            }
            let (last, State { queued, folds, .. }) = (state.closing, &mut *state);
            if last || folds.is_empty() || window_began.elapsed() >= self.limits.time(AUDIT_FOLD_WINDOW) {
                folds.flush(&self.encoder, queued);
                window_began = Instant::now();
            }
            std::mem::swap(&mut batch, queued);
            state.writing += batch.len();
            let dropped = std::mem::take(&mut state.unreported);
            drop(state);

            // A failed write holds changes back for another try, and leaves half of the queue to what comes next.
            let held_back = if last { 0 } else { self.limits.size(AUDIT_QUEUE) / 2 };
            let lost = writer.write(&batch, dropped, held_back);
            batch.clear();

            state = lock(&self.state);
            state.writing = writer.held_back();
            state.dropped += lost;
            state.write_failed |= lost > 0;
            self.limits.level(AUDIT_QUEUE, state.held());
            if writer.is_expiring() {
                continue;
            }
            if last && state.held() == 0 {
                break;
            }
            let rested = self.changed.wait_timeout_while(state, BATCH_TIME, |state| !state.closing);
            state = rested.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.closed = true;
        self.changed.notify_all();
    }

    fn wait_for_records<'a>(&self, mut state: MutexGuard<'a, State>, undone: bool) -> MutexGuard<'a, State> {
        state.writer_idle = true;
        let idle = |state: &mut State| state.writer_idle && !state.closing;
        if undone {
            self.changed.wait_timeout_while(state, RETRY_TIME, idle).unwrap_or_else(PoisonError::into_inner).0
        } else {
            self.changed.wait_while(state, idle).unwrap_or_else(PoisonError::into_inner)
        }
    }
}

impl State {
    /// The bytes that count against `audit.queue_bytes`.
    fn held(&self) -> usize {
        self.queued.len() + self.writing + self.folds.bytes()
    }
}
