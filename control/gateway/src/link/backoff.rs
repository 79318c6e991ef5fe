//! Pauses between tries.

use std::time::Duration;

use weir_limits::{Limit, Limits};

const INITIAL_DELAY: Duration = Duration::from_secs(1);

/// Doubles from a second to a limit.
pub(super) struct Backoff<'a> {
    limits: &'a Limits,
    max_delay: Limit,
    jitter: bool,
    delay: Duration,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(limits: &'a Limits, max_delay: Limit) -> Self {
        Self { limits, max_delay, jitter: false, delay: INITIAL_DELAY }
    }

    /// Each pause is shortened by up to half, so that a fleet does not come back all at once.
    pub(super) fn with_jitter(limits: &'a Limits, max_delay: Limit) -> Self {
        Self { jitter: true, ..Self::new(limits, max_delay) }
    }

    pub(super) fn reset(&mut self) {
        self.delay = INITIAL_DELAY;
    }

    pub(super) fn next_delay(&mut self) -> Duration {
        let max_delay = self.limits.time(self.max_delay);
        if self.delay > max_delay {
            self.limits.hit(self.max_delay);
        }
        let delay = self.delay.min(max_delay);
        self.delay = delay * 2;
        if self.jitter { delay.mul_f64(1.0 - fastrand::f64() / 2.0) } else { delay }
    }
}
