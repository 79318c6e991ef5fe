//! Log records on their way to the gateway. One leaves the queue only when the gateway has stored it.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, SetOnce};
use tokio::time::sleep;
use tonic::Code;
use weir_limits::Limits;
use weir_limits::gateway::{LOG_BUFFER, LOG_LINE_BYTES, LOG_QUEUE, LOG_QUEUE_BYTES, RECONNECT_BACKOFF};

use super::backoff::Backoff;
use crate::proto::LogBatch;
use crate::{CallError, lock};

/// A batch leaves when it has this many lines, or has waited this long.
const BATCH_LINES: usize = 50;
const LINGER: Duration = Duration::from_millis(500);
/// With one more line, still well within `gateway.message_bytes`.
const BATCH_BYTES: usize = 256 << 10;

pub(super) struct LogQueue {
    limits: Limits,
    state: Mutex<QueueState>,
    lines_added: Notify,
}

#[derive(Default)]
struct QueueState {
    lines: VecDeque<Bytes>,
    bytes: usize,
    /// Those that the gateway has not been told of.
    dropped: u64,
    disconnected: bool,
}

impl LogQueue {
    pub(super) fn new(limits: &Limits) -> Self {
        Self { limits: limits.clone(), state: Mutex::default(), lines_added: Notify::new() }
    }

    pub(super) fn push(&self, lines: &[u8]) {
        let (limits, mut state) = (&self.limits, lock(&self.state));
        for line in lines.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
            let count = if state.disconnected { LOG_BUFFER } else { LOG_QUEUE };
            let sizes = [
                (LOG_LINE_BYTES, line.len()),
                (count, state.lines.len() + 1),
                (LOG_QUEUE_BYTES, state.bytes + line.len()),
            ];
            if sizes.into_iter().all(|(limit, amount)| limits.check(limit, amount).is_ok()) {
                state.bytes += line.len();
                state.lines.push_back(Bytes::copy_from_slice(line));
            } else {
                state.dropped += 1;
            }
        }
        state.update_gauges(limits);
        self.lines_added.notify_one();
    }

    /// Sends one batch at a time. After `closing` it sends what is left, and says whether all of that arrived.
    pub(super) async fn deliver(
        &self,
        send: impl AsyncFn(LogBatch) -> Result<(), CallError>,
        closing: &SetOnce<()>,
    ) -> bool {
        let mut backoff = Backoff::with_jitter(&self.limits, RECONNECT_BACKOFF);
        loop {
            tokio::select! {
                () = self.wait_for_batch() => {}
                _ = closing.wait() => {}
            }
            let (last, batch) = (closing.initialized(), lock(&self.state).next_batch());
            let (lines, dropped) = (batch.lines.len(), batch.dropped);
            if (lines, dropped) == (0, 0) {
                return true;
            }
            match send(batch).await {
                Ok(()) => {
                    backoff.reset();
                    lock(&self.state).acknowledge(lines, dropped, &self.limits);
                    continue;
                }
                Err(error) if last || error.code() == Code::Unauthenticated => return false,
                Err(error) if error.is_transient() => lock(&self.state).disconnect(&self.limits),
                Err(_) => {
                    let mut state = lock(&self.state);
                    state.acknowledge(lines, 0, &self.limits);
                    state.dropped += lines as u64;
                }
            }
            let _ = tokio::time::timeout(backoff.next_delay(), closing.wait()).await;
        }
    }

    /// Waits until a batch is due.
    async fn wait_for_batch(&self) {
        let until = async |due: fn(&QueueState) -> bool| {
            while !due(&lock(&self.state)) {
                self.lines_added.notified().await;
            }
        };
        until(|state| !state.lines.is_empty() || state.dropped > 0).await;
        tokio::select! {
            () = until(|state| state.disconnected || state.lines.len() >= BATCH_LINES) => {}
            () = sleep(LINGER) => {}
        }
    }
}

impl QueueState {
    fn next_batch(&self) -> LogBatch {
        let mut bytes = 0;
        let fits = |line: &&Bytes| {
            let before = bytes;
            bytes += line.len();
            before < BATCH_BYTES
        };
        LogBatch {
            lines: self.lines.iter().take(BATCH_LINES).take_while(fits).cloned().collect(),
            dropped: self.dropped,
        }
    }

    /// The gateway has answered for the first `lines`, and has heard of `dropped`.
    fn acknowledge(&mut self, lines: usize, dropped: u64, limits: &Limits) {
        self.bytes -= self.lines.drain(..lines).map(|line| line.len()).sum::<usize>();
        (self.dropped, self.disconnected) = (self.dropped - dropped, false);
        self.update_gauges(limits);
    }

    fn disconnect(&mut self, limits: &Limits) {
        self.disconnected = true;
        for line in self.lines.drain(self.lines.len().min(limits.size(LOG_BUFFER))..) {
            (self.bytes, self.dropped) = (self.bytes - line.len(), self.dropped + 1);
            limits.hit(LOG_BUFFER);
        }
        self.update_gauges(limits);
    }

    fn update_gauges(&self, limits: &Limits) {
        limits.level(LOG_QUEUE, self.lines.len());
        limits.level(LOG_BUFFER, if self.disconnected { self.lines.len() } else { 0 });
        limits.level(LOG_QUEUE_BYTES, self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::ops::Range;

    use tokio::time::Instant;
    use tonic::Status;

    use super::*;

    fn numbers(range: Range<u32>) -> Vec<u8> {
        range.flat_map(|number| format!("{number}\n").into_bytes()).collect()
    }

    /// When each try was made, with its batch if it came after the outage.
    async fn attempts(queue: &LogQueue, outage: Duration, events: impl Future) -> Vec<(Duration, Option<LogBatch>)> {
        let (started, attempts, closing) = (Instant::now(), RefCell::new(Vec::new()), SetOnce::new());
        let send = async |batch| {
            let up = started.elapsed() >= outage;
            attempts.borrow_mut().push((started.elapsed(), up.then_some(batch)));
            if up { Ok(()) } else { Err(Status::unavailable("").into()) }
        };
        let (complete, _) = tokio::join!(queue.deliver(send, &closing), async { (events.await, closing.set(())) });
        assert!(complete);
        attempts.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_keeps_the_oldest_records_and_counts_the_rest() {
        let queue = LogQueue::new(&Limits::default());
        let events = async {
            queue.push(&numbers(0..300));
            sleep(Duration::from_secs(100)).await;
            queue.push(&numbers(300..500));
            sleep(Duration::from_secs(600)).await;
        };
        let attempts = attempts(&queue, Duration::from_secs(600), events).await;
        let arrived: Vec<_> = attempts.iter().filter_map(|(_, batch)| batch.as_ref()).collect();
        let lines = arrived.iter().flat_map(|batch| &batch.lines).flat_map(|line| [line, &b"\n"[..]].concat());
        assert_eq!(lines.collect::<Vec<_>>(), numbers(0..200));
        assert_eq!(arrived.iter().map(|batch| batch.dropped).collect::<Vec<_>>(), [300, 0, 0, 0]);

        let failed = attempts.windows(2).filter(|pair| pair[0].1.is_none());
        let pauses: Vec<_> = failed.map(|pair| (pair[1].0 - pair[0].0).as_secs_f64()).collect();
        for (pause, max_delay) in
            pauses.iter().zip([1.0, 2.0, 4.0, 8.0, 16.0].into_iter().chain(std::iter::repeat(30.0)))
        {
            assert!((max_delay / 2.0..=max_delay + 0.001).contains(pause), "{pauses:?}");
        }
        assert!(pauses[6..].iter().any(|pause| *pause != pauses[5]), "no jitter");
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_is_sent_at_fifty_lines_or_after_half_a_second_or_on_close() {
        let queue = LogQueue::new(&Limits::default());
        let events = async {
            queue.push(&numbers(0..99));
            sleep(Duration::from_secs(1)).await;
            queue.push(&numbers(0..1));
        };
        let attempts = attempts(&queue, Duration::ZERO, events).await;
        let sizes: Vec<_> =
            attempts.into_iter().map(|(at, batch)| (at.as_millis(), batch.unwrap().lines.len())).collect();
        assert_eq!(sizes, [(0, 50), (500, 49), (1000, 1)]);
    }

    #[test]
    fn the_log_queue_is_bounded_in_records_and_bytes() {
        let queued = |lines: &[u8]| {
            let queue = LogQueue::new(&Limits::default());
            queue.push(lines);
            let state = lock(&queue.state);
            (state.lines.len(), state.dropped, state.next_batch().lines.len())
        };
        assert_eq!(queued(&numbers(0..1025)), (1024, 1, 50));
        assert_eq!(queued(&[[&[b'x'; 65_536][..], b"\n"].concat().repeat(16), b"x".into()].concat()), (16, 1, 4));
        assert_eq!(queued(&[b'x'; 65_537]), (0, 1, 0));
    }
}
