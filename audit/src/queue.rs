//! The queue between traffic, which never waits for the log, and the thread that writes it.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use weir_limits::Limits;
use weir_limits::lock;
use weir_limits::process::{AUDIT_FLUSH, AUDIT_QUEUE};

use crate::ocsf::{Encoder, now};
use crate::record::Record;

/// The writer rests this long after a write, so that under load one system call carries many records.
pub(crate) const BATCH_TIME: Duration = Duration::from_millis(5);

/// What an idle writer keeps of each of its two buffers.
const IDLE_BYTES: usize = 16 * 1024;

/// An audit log. Clones share it.
#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    limits: Limits,
    encoder: Encoder,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queued: Vec<u8>,
    /// Bytes that the writer has taken and not yet written. They still count against the bound.
    writing: usize,
    dropped: u64,
    /// Of those, how many the log itself has yet to mention.
    unreported: u64,
    writer_idle: bool,
    closing: bool,
    closed: bool,
}

impl Log {
    /// Starts the thread that writes `sandbox`'s records to `sink`.
    pub fn start(
        sink: impl Write + Send + 'static,
        sandbox: &str,
        hostname: &str,
        limits: &Limits,
    ) -> io::Result<Self> {
        let encoder = Encoder::new(sandbox, hostname);
        let log = Self(Arc::new(Shared {
            limits: limits.clone(),
            encoder,
            state: Mutex::default(),
            changed: Condvar::new(),
        }));
        let writer = log.clone();
        std::thread::Builder::new().name("audit".into()).spawn(move || writer.write_until_closed(sink))?;
        Ok(log)
    }

    /// Queues a record, or drops and counts it if the queue is full.
    pub fn record(&self, record: &Record<'_>) {
        self.queue(|encoder, out| encoder.record(record, now(), out));
    }

    /// Records a reload: the number of the generation now in force, and why the new one was refused if it was.
    pub fn reload(&self, generation: u64, refused: Option<&str>) {
        self.queue(|encoder, out| encoder.reload(generation, refused, now(), out));
    }

    fn queue(&self, encode: impl FnOnce(&Encoder, &mut Vec<u8>)) {
        let Shared { limits, encoder, changed, .. } = &*self.0;
        let mut state = self.state();
        let before = state.queued.len();
        encode(encoder, &mut state.queued);
        if limits.check(AUDIT_QUEUE, state.queued.len() + state.writing).is_err() {
            state.queued.truncate(before);
            state.lose(1);
        }
        limits.level(AUDIT_QUEUE, state.queued.len() + state.writing);
        if std::mem::take(&mut state.writer_idle) {
            changed.notify_all();
        }
    }

    /// How many records were lost, to a full queue or a failed write.
    pub fn dropped(&self) -> u64 {
        self.state().dropped
    }

    /// Writes what is queued, within `audit.final_flush`. Returns whether the log is complete.
    pub fn close(&self) -> bool {
        let Shared { limits, changed, .. } = &*self.0;
        let mut state = self.state();
        state.closing = true;
        changed.notify_all();
        let waited = changed.wait_timeout_while(state, limits.time(AUDIT_FLUSH), |state| !state.closed);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if !state.closed {
            limits.hit(AUDIT_FLUSH);
        }
        state.closed && state.dropped == 0
    }

    fn write_until_closed(&self, mut sink: impl Write) {
        let Shared { limits, encoder, changed, .. } = &*self.0;
        let (mut batch, mut torn) = (Vec::new(), false);
        let mut state = self.state();
        while !(state.closing && state.queued.is_empty() && state.unreported == 0) {
            if state.queued.is_empty() && !state.closing {
                state.writer_idle = true;
                state.queued.shrink_to(IDLE_BYTES);
                batch.shrink_to(IDLE_BYTES);
                let woken = changed.wait_while(state, |state| state.writer_idle && !state.closing);
                state = woken.unwrap_or_else(PoisonError::into_inner);
            }
            std::mem::swap(&mut batch, &mut state.queued);
            let (records, missing) = (batch.len(), std::mem::take(&mut state.unreported));
            state.writing = records;
            drop(state);

            if missing > 0 {
                encoder.gap(missing, now(), &mut batch);
            }
            // A failed write may have left half a line, which must not spoil the next record.
            let start: &[u8] = if torn { b"\n" } else { b"" };
            let written = sink.write_all(start).and_then(|()| sink.write_all(&batch)).and_then(|()| sink.flush());
            torn = written.is_err();

            state = self.state();
            state.writing = 0;
            limits.level(AUDIT_QUEUE, state.queued.len());
            if written.is_err() {
                state.lose(batch[..records].iter().filter(|byte| **byte == b'\n').count() as u64);
                state.unreported = if state.closing { 0 } else { state.unreported + missing };
            }
            batch.clear();
            let rested = changed.wait_timeout_while(state, BATCH_TIME, |state| !state.closing);
            state = rested.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.closed = true;
        changed.notify_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }
}

impl State {
    fn lose(&mut self, records: u64) {
        self.dropped += records;
        self.unreported += records;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use serde_json::Value;
    use weir_limits::{Layer, Settings};

    use super::*;
    use crate::record::{Activity, Outcome, Rule};

    /// Takes nothing until its gate is dropped.
    struct Gated {
        gate: mpsc::Receiver<()>,
        written: Arc<Mutex<Vec<u8>>>,
    }

    impl Write for Gated {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let _ = self.gate.recv();
            self.written.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn log(sink: impl Write + Send + 'static, final_flush: &str) -> (Log, Limits) {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, "audit.queue_bytes", "16KiB").unwrap();
        settings.set(Layer::Operator, "audit.final_flush", final_flush).unwrap();
        let limits = Limits::new(&settings);
        (Log::start(sink, "box", "host", &limits).unwrap(), limits)
    }

    fn record(log: &Log) {
        log.record(&Record {
            activity: Activity::Open,
            outcome: Outcome::Allowed,
            source: "127.0.0.1:9".parse().unwrap(),
            destination: None,
            programs: &[],
            rule: Rule { entry: None, line: None, engine: "opa" },
            cause: None,
            limit: None,
        });
    }

    #[test]
    fn a_full_queue_drops_and_counts() {
        let ((open, gate), written) = (mpsc::channel(), Arc::default());
        let (log, limits) = log(Gated { gate, written: Arc::clone(&written) }, "1m");
        (0..100).for_each(|_| record(&log));
        drop(open);
        assert!(!log.close());

        let written = String::from_utf8(written.lock().unwrap().clone()).unwrap();
        let events: Vec<Value> = written.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let kept = events.iter().filter(|event| event["class_uid"] == 4001).count() as u64;
        assert_eq!(kept, 16_384 / (written.lines().next().unwrap().len() as u64 + 1), "the queue was filled");
        assert_eq!((log.dropped(), limits.reading(AUDIT_QUEUE).hits), (100 - kept, 100 - kept));
        assert_eq!(events.iter().filter_map(|event| event["unmapped"]["dropped"].as_u64()).sum::<u64>(), 100 - kept);
    }

    #[test]
    fn a_stuck_sink_does_not_hold_up_the_exit() {
        let (_open, gate) = mpsc::channel();
        let (log, limits) = log(Gated { gate, written: Arc::default() }, "10ms");
        record(&log);
        assert!(!log.close());
        assert_eq!(limits.reading(AUDIT_FLUSH).hits, 1);
    }

    /// Takes ten bytes, fails once, and then recovers.
    struct Tearing(u32, Arc<Mutex<Vec<u8>>>);

    impl Write for Tearing {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += 1;
            match self.0 {
                1 => self.1.lock().unwrap().write(&bytes[..10]),
                2 => Err(io::ErrorKind::StorageFull.into()),
                _ => self.1.lock().unwrap().write(bytes),
            }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn half_a_line_spoils_no_other() {
        let written = Arc::default();
        let (log, _) = log(Tearing(0, Arc::clone(&written)), "1m");
        record(&log);
        while log.dropped() == 0 {
            std::thread::yield_now();
        }
        record(&log);
        log.close();
        let written = String::from_utf8(written.lock().unwrap().clone()).unwrap();
        let whole: Vec<_> = written.lines().map(|line| serde_json::from_str::<Value>(line).is_ok()).collect();
        assert_eq!(whole, [false, true, true], "the torn line, the next record and the gap");
    }

    #[test]
    fn a_failed_write_is_counted() {
        let (log, _) = log(std::fs::OpenOptions::new().write(true).open("/dev/full").unwrap(), "1m");
        (0..3).for_each(|_| record(&log));
        assert!(!log.close());
        assert_eq!(log.dropped(), 3);
    }
}
