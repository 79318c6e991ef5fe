//! Pauses between tries.

use std::time::Duration;

use weir_limits::{Limit, Limits};

const FIRST: Duration = Duration::from_secs(1);

/// Doubles from a second to a limit.
pub(super) struct Backoff<'a> {
    limits: &'a Limits,
    most: Limit,
    jitter: bool,
    pause: Duration,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(limits: &'a Limits, most: Limit) -> Self {
        Self { limits, most, jitter: false, pause: FIRST }
    }

    /// Each pause is shortened by up to half, so that a fleet does not come back all at once.
    pub(super) fn with_jitter(limits: &'a Limits, most: Limit) -> Self {
        Self { jitter: true, ..Self::new(limits, most) }
    }

    pub(super) fn reset(&mut self) {
        self.pause = FIRST;
    }

    pub(super) fn next(&mut self) -> Duration {
        let most = self.limits.time(self.most);
        if self.pause > most {
            self.limits.hit(self.most);
        }
        let pause = self.pause.min(most);
        self.pause = pause * 2;
        if self.jitter { pause.mul_f64(1.0 - fastrand::f64() / 2.0) } else { pause }
    }
}
