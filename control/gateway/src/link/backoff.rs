//! This module computes the delays between retries of a call to the gateway.

use std::time::Duration;

use weir_limits::{Limit, Limits};

const INITIAL_DELAY: Duration = Duration::from_secs(1);

/// An exponential backoff. The delay starts at one second, and doubles up to a limit.
pub(super) struct Backoff<'a> {
    limits: &'a Limits,
    max_delay: Limit,
    jitter: bool,
    delay: Duration,
}

impl<'a> Backoff<'a> {
    /// Creates a backoff with exact delays.
    pub(super) fn new(limits: &'a Limits, max_delay: Limit) -> Self {
        Self {
            limits,
            max_delay,
            jitter: false,
            delay: INITIAL_DELAY,
        }
    }

    /// Creates a backoff that shortens each delay at random by up to half, so that a fleet does not
    /// reconnect all at once.
    pub(super) fn with_jitter(limits: &'a Limits, max_delay: Limit) -> Self {
        Self {
            jitter: true,
            ..Self::new(limits, max_delay)
        }
    }

    /// Returns to the initial delay. Call it after a success.
    pub(super) fn reset(&mut self) {
        self.delay = INITIAL_DELAY;
    }

    /// Returns how long to wait before the next retry, and doubles the delay for the one after.
    pub(super) fn next_delay(&mut self) -> Duration {
        let max_delay = self.limits.time(self.max_delay);
        if self.delay > max_delay {
            // This counts, for the metrics, that the limit has capped a delay.
            self.limits.hit(self.max_delay);
        }
        let delay = self.delay.min(max_delay);
        self.delay = delay * 2;
        if self.jitter {
            delay.mul_f64(1.0 - fastrand::f64() / 2.0)
        } else {
            delay
        }
    }
}
