//! This module queues a supervisor's audit records, and sends them to the gateway in batches.
//!
//! A record leaves the queue only once the gateway has answered for it. The queue is bounded, and
//! its bound is lower while the gateway is unreachable. Records that do not fit are dropped, and
//! the next batch says how many.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, SetOnce};
use tokio::time::sleep;
use weir_limits::gateway::{
    LOG_BUFFER, LOG_LINE_BYTES, LOG_QUEUE, LOG_QUEUE_BYTES, RECONNECT_BACKOFF,
};
use weir_limits::{Limits, lock};

use super::backoff::Backoff;
use crate::client::CallError;
use crate::proto::LogBatch;

/// A batch is sent as soon as it has this many lines.
const BATCH_LINES: usize = 50;
/// A smaller batch is sent after waiting this long for more lines.
const LINGER: Duration = Duration::from_millis(500);
/// A batch ends with the line that brings it to this size, which leaves it well within
/// `gateway.message_bytes`.
const BATCH_BYTES: usize = 256 << 10;

/// The audit records that are waiting to be sent.
pub(super) struct LogQueue {
    limits: Limits,
    state: Mutex<QueueState>,
    lines_added: Notify,
}

#[derive(Default)]
struct QueueState {
    lines: VecDeque<Bytes>,
    /// The total size of `lines`.
    bytes: usize,
    /// The number of dropped lines that the gateway has not been told about.
    dropped: u64,
    /// Whether the last send failed with a transient error.
    disconnected: bool,
}

impl LogQueue {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            state: Mutex::default(),
            lines_added: Notify::new(),
        }
    }

    /// Adds newline-separated records, and drops any that does not fit. It never blocks on the
    /// gateway.
    pub(super) fn push(&self, lines: &[u8]) {
        let limits = &self.limits;
        let mut state = lock(&self.state);
        let count_limit = if state.disconnected {
            LOG_BUFFER
        } else {
            LOG_QUEUE
        };
        for line in lines
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.is_empty())
        {
            let fits = limits.check(LOG_LINE_BYTES, line.len()).is_ok()
                && limits.check(count_limit, state.lines.len() + 1).is_ok()
                && limits
                    .check(LOG_QUEUE_BYTES, state.bytes + line.len())
                    .is_ok();
            if fits {
                state.bytes += line.len();
                state.lines.push_back(Bytes::copy_from_slice(line));
            } else {
                state.dropped += 1;
            }
        }
        state.update_gauges(limits);
        self.lines_added.notify_one();
    }

    /// Sends one batch at a time until `closing` is set, and then sends what is left without
    /// retrying.
    ///
    /// Returns whether the queue was emptied. It returns `false` early if the token is revoked.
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
            let is_closing = closing.initialized();
            let batch = lock(&self.state).next_batch();
            let line_count = batch.lines.len();
            let dropped = batch.dropped;
            if line_count == 0 && dropped == 0 {
                return true;
            }

            match send(batch).await {
                Ok(()) => {
                    backoff.reset();
                    lock(&self.state).acknowledge(line_count, dropped, &self.limits);
                    continue;
                }
                Err(error) if is_closing || error.is_revoked() => return false,
                Err(error) if error.is_transient() => lock(&self.state).disconnect(&self.limits),
                Err(error) => {
                    // The gateway will never accept this batch, so its lines count as dropped.
                    tracing::warn!(code = ?error.code(), line_count, "the gateway rejected a batch of logs");
                    let mut state = lock(&self.state);
                    state.acknowledge(line_count, 0, &self.limits);
                    state.dropped += line_count as u64;
                }
            }
            let _ = tokio::time::timeout(backoff.next_delay(), closing.wait()).await;
        }
    }

    /// Waits until there is something to send, and then for a full batch or for [`LINGER`]. A retry
    /// does not linger.
    async fn wait_for_batch(&self) {
        self.wait_until(|state| !state.lines.is_empty() || state.dropped > 0)
            .await;
        let batch_is_due =
            self.wait_until(|state| state.disconnected || state.lines.len() >= BATCH_LINES);
        tokio::select! {
            () = batch_is_due => {}
            () = sleep(LINGER) => {}
        }
    }

    async fn wait_until(&self, condition: fn(&QueueState) -> bool) {
        while !condition(&lock(&self.state)) {
            self.lines_added.notified().await;
        }
    }
}

impl QueueState {
    /// Returns the oldest lines as a batch, without removing them.
    fn next_batch(&self) -> LogBatch {
        let mut lines = Vec::new();
        let mut bytes = 0;
        for line in self.lines.iter().take(BATCH_LINES) {
            if bytes >= BATCH_BYTES {
                break;
            }
            bytes += line.len();
            lines.push(line.clone());
        }
        LogBatch {
            lines,
            dropped: self.dropped,
        }
    }

    /// Removes the oldest `line_count` lines, and subtracts the `dropped` count that the gateway
    /// has now received.
    fn acknowledge(&mut self, line_count: usize, dropped: u64, limits: &Limits) {
        self.bytes -= self
            .lines
            .drain(..line_count)
            .map(|line| line.len())
            .sum::<usize>();
        self.dropped -= dropped;
        self.disconnected = false;
        self.update_gauges(limits);
    }

    /// Marks the gateway as unreachable, and drops the newest lines that exceed the lower bound.
    fn disconnect(&mut self, limits: &Limits) {
        self.disconnected = true;
        let kept = self.lines.len().min(limits.size(LOG_BUFFER));
        for line in self.lines.drain(kept..) {
            self.bytes -= line.len();
            self.dropped += 1;
            limits.hit(LOG_BUFFER);
        }
        self.update_gauges(limits);
    }

    fn update_gauges(&self, limits: &Limits) {
        limits.level(LOG_QUEUE, self.lines.len());
        limits.level(
            LOG_BUFFER,
            if self.disconnected {
                self.lines.len()
            } else {
                0
            },
        );
        limits.level(LOG_QUEUE_BYTES, self.bytes);
    }
}
