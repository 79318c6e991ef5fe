//! The limits of a running process: each limit's current value, its metrics, and the error for
//! exceeding it.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;

use crate::settings::{Layer, Settings};
use crate::sync::lock;
use crate::table::Limit;
use crate::table::bodies::BODIES;

/// The current value and the metrics of every limit in one process. Clones share both.
#[derive(Clone)]
pub struct Limits(Arc<[Meter]>);

/// The value and the metrics of one limit. [`MeterReading`] describes the counters.
#[derive(Default)]
pub(crate) struct Meter {
    value: AtomicU64,
    /// Wakes the tasks that wait for a budget when a reload changes its capacity.
    pub(crate) value_changed: Notify,
    origin: Mutex<ValueOrigin>,
    pub(crate) in_use: AtomicU64,
    peak: AtomicU64,
    pub(crate) waiting: AtomicU64,
    hits: AtomicU64,
}

/// Records where a limit's value was set, so that an error can say where to raise it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct ValueOrigin {
    layer: Layer,
    follows_bodies_pool: bool,
}

/// A snapshot of one limit's metrics. `in_use` and `peak` are in the limit's unit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MeterReading {
    /// The amount in use now. It is always zero for a limit on a size, a count or a time.
    pub in_use: u64,
    /// The most that was in use at once, the largest amount admitted, or the longest wait.
    pub peak: u64,
    /// The number of tasks that are now waiting for this budget or under this timeout.
    pub waiting: u64,
    /// The number of times that the limit was exceeded.
    pub hits: u64,
}

/// The error for exceeding a limit. Only [`Limits`] can create one, and it counts a hit each time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exceeded {
    limit: Limit,
    value: u64,
    origin: ValueOrigin,
}

impl Limits {
    /// Creates the limits with the values in `settings` and every metric at zero.
    pub fn new(settings: &Settings) -> Self {
        let limits = Self(Limit::all().map(|_| Meter::default()).collect());
        limits.apply(settings);
        limits
    }

    /// Replaces every limit's value. Permits that are out stay valid, and count against the new
    /// value.
    pub fn apply(&self, settings: &Settings) {
        for limit in Limit::all() {
            let meter = self.meter(limit);
            let follows_bodies_pool = settings.follows_bodies_pool(limit);
            let layer = settings.layer(if follows_bodies_pool { BODIES } else { limit });
            *lock(&meter.origin) = ValueOrigin {
                layer,
                follows_bodies_pool,
            };

            let value = settings.get(limit);
            if meter.value.swap(value, Relaxed) != value {
                meter.value_changed.notify_waiters();
            }
        }
    }

    /// Returns the limit's current value, in its own unit.
    pub fn get(&self, limit: Limit) -> u64 {
        self.meter(limit).value.load(Relaxed)
    }

    /// Returns the current value of a limit on a size or a count.
    pub fn size(&self, limit: Limit) -> usize {
        usize::try_from(self.get(limit)).unwrap_or(usize::MAX)
    }

    /// Returns the current value of a limit on a time.
    pub fn time(&self, limit: Limit) -> Duration {
        Duration::from_millis(self.get(limit))
    }

    /// Checks a size or a count against the limit, and records it for the peak.
    pub fn check(&self, limit: Limit, amount: usize) -> Result<(), Exceeded> {
        self.check_within(limit, amount as u64, self.get(limit))
    }

    /// Works like [`Limits::check`], for an endpoint or a middleware stage that has its own `value`
    /// for the limit.
    pub fn check_within(&self, limit: Limit, amount: u64, value: u64) -> Result<(), Exceeded> {
        if amount > value {
            return Err(self.hit_at(limit, value));
        }
        self.observe(limit, amount);
        Ok(())
    }

    /// Counts a hit of the limit, and returns the error for it.
    pub fn hit(&self, limit: Limit) -> Exceeded {
        self.hit_at(limit, self.get(limit))
    }

    /// Works like [`Limits::hit`], for a caller that has its own `value` for the limit.
    pub(crate) fn hit_at(&self, limit: Limit, value: u64) -> Exceeded {
        let earlier_hits = self.meter(limit).hits.fetch_add(1, Relaxed);
        if cfg!(debug_assertions) && earlier_hits == 0 {
            crate::coverage::record(limit);
        }
        Exceeded {
            limit,
            value,
            origin: *lock(&self.meter(limit).origin),
        }
    }

    /// Sets the limit's `in_use` gauge to how full a cache or a queue now is.
    pub fn level(&self, limit: Limit, in_use: usize) {
        self.meter(limit).in_use.store(in_use as u64, Relaxed);
        self.observe(limit, in_use as u64);
    }

    /// Returns the limit's metrics. They are for reporting, and no decision may depend on them.
    pub fn reading(&self, limit: Limit) -> MeterReading {
        let meter = self.meter(limit);
        MeterReading {
            in_use: meter.in_use.load(Relaxed),
            peak: meter.peak.load(Relaxed),
            waiting: meter.waiting.load(Relaxed),
            hits: meter.hits.load(Relaxed),
        }
    }

    /// Records a size or a count that was admitted, for the peak.
    pub fn observe(&self, limit: Limit, amount: u64) {
        let peak = &self.meter(limit).peak;
        if amount > peak.load(Relaxed) {
            peak.fetch_max(amount, Relaxed);
        }
    }

    pub(crate) fn meter(&self, limit: Limit) -> &Meter {
        &self.0[limit.index]
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::new(&Settings::default())
    }
}

impl fmt::Debug for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map()
            .entries(Limit::all().map(|limit| (limit, self.get(limit))))
            .finish()
    }
}

impl Exceeded {
    /// Returns the limit that was exceeded.
    pub fn limit(self) -> Limit {
        self.limit
    }

    /// Returns the value that the limit had.
    pub fn value(self) -> u64 {
        self.value
    }

    /// Returns the layer that set the value.
    pub fn layer(self) -> Layer {
        self.origin.layer
    }

    /// Returns whether the value was half of `memory.bodies`, so that only raising that pool would
    /// raise it.
    pub fn follows_bodies_pool(self) -> bool {
        self.origin.follows_bodies_pool
    }
}

impl fmt::Display for Exceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the limit {} ({}) was reached",
            self.limit.id(),
            self.limit.quantity(self.value)
        )
    }
}

impl std::error::Error for Exceeded {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::REQUEST_HEAD_BYTES;

    #[test]
    fn a_check_admits_the_bound_and_counts_one_past_it() {
        let limits = Limits::default();
        assert_eq!(limits.check(REQUEST_HEAD_BYTES, 16_384), Ok(()));
        let error = limits.check(REQUEST_HEAD_BYTES, 16_385).unwrap_err();
        assert_eq!(
            error.to_string(),
            "the limit http.request_head_bytes (16KiB) was reached"
        );
        assert_eq!(
            limits.reading(REQUEST_HEAD_BYTES),
            MeterReading {
                peak: 16_384,
                hits: 1,
                ..MeterReading::default()
            }
        );
    }
}
