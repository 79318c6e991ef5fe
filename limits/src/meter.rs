//! The running form of the table: the figure in force and the same four readings for every row.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::lock;
use crate::settings::{Layer, Settings};
use crate::table::Limit;
use crate::table::bodies::BODIES;

/// The bounds of one process and their telemetry. Clones share both.
#[derive(Clone)]
pub struct Limits(Arc<[Meter]>);

#[derive(Default)]
pub(crate) struct Meter {
    value: AtomicU64,
    origin: Mutex<ValueOrigin>,
    pub(crate) in_use: AtomicU64,
    peak: AtomicU64,
    pub(crate) waiting: AtomicU64,
    hits: AtomicU64,
}

/// Where the figure in force comes from, which is where it can be raised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct ValueOrigin {
    layer: Layer,
    follows_bodies_pool: bool,
}

/// What has happened at one bound. `in_use` and `peak` are in the row's unit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MeterReading {
    /// What is held now. Always zero for a size, a count or a time.
    pub in_use: u64,
    /// The most that was held at once, the largest thing admitted, or the longest wait.
    pub peak: u64,
    /// How many wait for a budget, or under a deadline, now.
    pub waiting: u64,
    /// How often the terminal behaviour was applied.
    pub hits: u64,
}

/// A refusal by a bound. Making one counts a hit, so none goes uncounted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exceeded {
    limit: Limit,
    value: u64,
    origin: ValueOrigin,
}

impl Limits {
    /// Starts with `settings` in force and every reading at zero.
    pub fn new(settings: &Settings) -> Self {
        let limits = Self(Limit::all().map(|_| Meter::default()).collect());
        limits.apply(settings);
        limits
    }

    /// Puts other figures in force. Permits that are out stay out, and count against the new figure.
    pub fn apply(&self, settings: &Settings) {
        for limit in Limit::all() {
            self.meter(limit).value.store(settings.get(limit), Relaxed);
            let follows_bodies_pool = settings.follows_bodies_pool(limit);
            let layer = settings.layer(if follows_bodies_pool { BODIES } else { limit });
            *lock(&self.meter(limit).origin) = ValueOrigin { layer, follows_bodies_pool };
        }
    }

    /// The figure in force.
    pub fn get(&self, limit: Limit) -> u64 {
        self.meter(limit).value.load(Relaxed)
    }

    /// The figure in force, for a size or a count.
    pub fn size(&self, limit: Limit) -> usize {
        usize::try_from(self.get(limit)).unwrap_or(usize::MAX)
    }

    /// The figure in force, for a time.
    pub fn time(&self, limit: Limit) -> Duration {
        Duration::from_millis(self.get(limit))
    }

    /// Admits one thing of this size or count, or refuses it.
    pub fn check(&self, limit: Limit, amount: usize) -> Result<(), Exceeded> {
        self.check_within(limit, amount as u64, self.get(limit))
    }

    /// As [`Limits::check`], where one endpoint or stage has its own `figure` for the row.
    pub fn check_within(&self, limit: Limit, amount: u64, value: u64) -> Result<(), Exceeded> {
        if amount > value {
            return Err(self.hit_at(limit, value));
        }
        self.observe(limit, amount);
        Ok(())
    }

    /// Counts a use of the row's terminal behaviour.
    pub fn hit(&self, limit: Limit) -> Exceeded {
        self.hit_at(limit, self.get(limit))
    }

    pub(crate) fn hit_at(&self, limit: Limit, value: u64) -> Exceeded {
        self.meter(limit).hits.fetch_add(1, Relaxed);
        Exceeded { limit, value, origin: *lock(&self.meter(limit).origin) }
    }

    /// Reports how full a cache or a queue is.
    pub fn level(&self, limit: Limit, in_use: usize) {
        self.meter(limit).in_use.store(in_use as u64, Relaxed);
        self.observe(limit, in_use as u64);
    }

    /// The row's telemetry.
    pub fn reading(&self, limit: Limit) -> MeterReading {
        let meter = self.meter(limit);
        MeterReading {
            in_use: meter.in_use.load(Relaxed),
            peak: meter.peak.load(Relaxed),
            waiting: meter.waiting.load(Relaxed),
            hits: meter.hits.load(Relaxed),
        }
    }

    /// Notes a size or count that was admitted, for the peak.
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
        f.debug_map().entries(Limit::all().map(|limit| (limit, self.get(limit)))).finish()
    }
}

impl Exceeded {
    /// The row.
    pub fn limit(self) -> Limit {
        self.limit
    }

    /// The figure that was in force.
    pub fn value(self) -> u64 {
        self.value
    }

    /// Who gave the figure.
    pub fn layer(self) -> Layer {
        self.origin.layer
    }

    /// Whether the figure was half of `memory.bodies`, so that only raising that pool would raise it.
    pub fn follows_bodies_pool(self) -> bool {
        self.origin.follows_bodies_pool
    }
}

impl fmt::Display for Exceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the limit {} ({}) was reached", self.limit.id(), self.limit.quantity(self.value))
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
        assert_eq!(error.to_string(), "the limit http.request_head_bytes (16KiB) was reached");
        assert_eq!(
            limits.reading(REQUEST_HEAD_BYTES),
            MeterReading { peak: 16_384, hits: 1, ..MeterReading::default() }
        );
    }
}
