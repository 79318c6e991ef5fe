//! This module counts decisions by outcome, for the metrics.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use weir_audit::{Activity, Outcome, Record};

/// The counters behind the supervisor's own metrics.
#[derive(Default)]
pub(crate) struct DecisionCounters {
    pub(super) connections: OutcomeCounters,
    pub(super) requests: OutcomeCounters,
    /// The number of findings that middleware has reported.
    pub(super) findings: AtomicU64,
    pub(super) last_reload_failed: AtomicBool,
}

/// One counter for each value of the `outcome` label.
#[derive(Default)]
pub(super) struct OutcomeCounters {
    allowed: AtomicU64,
    violation: AtomicU64,
    denied: AtomicU64,
    failed: AtomicU64,
}

impl DecisionCounters {
    /// Counts the decision that an audit record describes.
    pub(super) fn count(&self, record: &Record<'_>) {
        let counter = match record.activity {
            Activity::Request(_) => self.requests.for_outcome(record.outcome),
            Activity::Open | Activity::Reset => self.connections.for_outcome(record.outcome),
            Activity::Finding(..) => &self.findings,
            Activity::DnsQuery { .. } => return,
        };
        counter.fetch_add(1, Relaxed);
    }
}

impl OutcomeCounters {
    fn for_outcome(&self, outcome: Outcome) -> &AtomicU64 {
        match outcome {
            Outcome::Allowed => &self.allowed,
            Outcome::Violation => &self.violation,
            Outcome::Denied | Outcome::Suspicious => &self.denied,
            Outcome::Failed => &self.failed,
        }
    }

    /// Returns each label value with its count.
    pub(super) fn by_label(&self) -> [(&'static str, u64); 4] {
        [
            ("allowed", self.allowed.load(Relaxed)),
            ("violation", self.violation.load(Relaxed)),
            ("denied", self.denied.load(Relaxed)),
            ("failed", self.failed.load(Relaxed)),
        ]
    }
}
