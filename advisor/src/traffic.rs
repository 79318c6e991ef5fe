//! This module keeps the proxy's recent decisions in memory. `weir top` shows them to the operator,
//! and `http://policy.local/v1/denials` shows the denials to the sandbox.

use std::collections::VecDeque;
use std::sync::Mutex;

use lru::LruCache;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use weir_audit::{Activity, Outcome, Record};
use weir_l7::Authority;
use weir_limits::advisor::{DENIAL_BYTES, DENIALS, WATCHED_DESTINATIONS};
use weir_limits::{Limits, lock};

use crate::text::clipped;

const TRUNCATION_MARK: &str = "...[truncated]";
/// Each text of a [`RecentDenial`] is cut to this width.
const DENIAL_COLUMNS: usize = 240;

/// Keeps the traffic counts of the most recently used destinations, and the latest denials.
pub(crate) struct RecentTraffic {
    limits: Limits,
    destinations: Mutex<LruCache<Authority, TrafficCounts>>,
    /// Holds the denials with the newest first.
    denials: Mutex<VecDeque<StoredDenial>>,
}

struct StoredDenial {
    time: Instant,
    summary: RecentDenial,
    /// Holds the denial in the one-line form of `weir logs`.
    audit_line: String,
}

/// Counts the traffic to one destination by outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrafficCounts {
    /// Counts the connections that were allowed.
    pub connections: u64,
    /// Counts the requests that were allowed.
    pub allowed: u64,
    /// Counts the requests and connections that were denied.
    pub denied: u64,
    /// Counts the requests and connections that were allowed but then failed because of a peer.
    pub failed: u64,
}

impl TrafficCounts {
    fn total(&self) -> u64 {
        self.connections + self.allowed + self.denied + self.failed
    }
}

/// Describes one denial in printable ASCII.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RecentDenial {
    /// Gives the time since the denial.
    #[serde(rename = "seconds")]
    pub age_seconds: u64,
    /// Describes the request, or the destination of a connection.
    #[serde(rename = "what")]
    pub attempt: String,
    /// Gives the caller's executable.
    pub program: String,
    /// Gives the reason for the denial.
    #[serde(rename = "why")]
    pub reason: String,
}

impl RecentTraffic {
    pub(crate) fn new(limits: &Limits) -> Self {
        // `record` bounds the cache, so that an eviction is counted as a hit on the limit.
        Self {
            limits: limits.clone(),
            destinations: Mutex::new(LruCache::unbounded()),
            denials: Mutex::default(),
        }
    }

    /// Counts a decision, and stores it if it is a denial.
    pub(crate) fn record(&self, record: &Record<'_>) {
        if let Some(destination) = record.destination {
            let mut destinations = lock(&self.destinations);
            let counts = destinations.get_or_insert_mut_ref(destination, TrafficCounts::default);
            match (record.outcome, record.activity) {
                (Outcome::Denied | Outcome::Suspicious, _) => counts.denied += 1,
                (Outcome::Failed, _) => counts.failed += 1,
                (_, Activity::Request(_)) => counts.allowed += 1,
                _ => counts.connections += 1,
            }
            if self
                .limits
                .check(WATCHED_DESTINATIONS, destinations.len())
                .is_err()
            {
                destinations.pop_lru();
            }
        }
        if matches!(record.outcome, Outcome::Denied | Outcome::Suspicious) {
            self.store_denial(record);
        }
    }

    fn store_denial(&self, record: &Record<'_>) {
        let mut audit_line = weir_audit::format_line(record);
        if self.limits.check(DENIAL_BYTES, audit_line.len()).is_err() {
            let kept_bytes = audit_line
                .floor_char_boundary(self.limits.size(DENIAL_BYTES) - TRUNCATION_MARK.len());
            audit_line = [&audit_line[..kept_bytes], TRUNCATION_MARK].concat();
        }

        let destination = record
            .destination
            .map_or_else(|| "a connection".into(), ToString::to_string);
        let attempt = match record.activity {
            Activity::Request(request) => {
                format!("{} {destination}{}", request.method, request.target.path())
            }
            _ => destination,
        };
        let program = record
            .programs
            .first()
            .map(|program| program.path.to_string_lossy())
            .unwrap_or_default();
        let reason = record.cause.map(ToString::to_string).unwrap_or_default();
        let summary = RecentDenial {
            age_seconds: 0,
            attempt: clipped(&attempt, DENIAL_COLUMNS),
            program: clipped(&program, DENIAL_COLUMNS),
            reason: clipped(&reason, DENIAL_COLUMNS),
        };

        let mut denials = lock(&self.denials);
        denials.truncate(self.limits.size(DENIALS) - 1);
        denials.push_front(StoredDenial {
            time: Instant::now(),
            summary,
            audit_line,
        });
    }

    /// Returns the audit lines of the latest `count` denials, the newest first.
    pub(crate) fn denial_lines(&self, count: usize) -> Vec<String> {
        lock(&self.denials)
            .iter()
            .take(count)
            .map(|denial| denial.audit_line.clone())
            .collect()
    }

    /// Returns the stored denials with their current ages, the newest first.
    pub(crate) fn denials(&self) -> Vec<RecentDenial> {
        let with_age = |denial: &StoredDenial| RecentDenial {
            age_seconds: denial.time.elapsed().as_secs(),
            ..denial.summary.clone()
        };
        lock(&self.denials).iter().map(with_age).collect()
    }

    /// Returns the counts for each `host:port`, the busiest first.
    pub(crate) fn destinations(&self) -> Vec<(String, TrafficCounts)> {
        let mut destinations: Vec<_> = lock(&self.destinations)
            .iter()
            .map(|(destination, counts)| (destination.to_string(), *counts))
            .collect();
        destinations
            .sort_by(|(name_a, a), (name_b, b)| b.total().cmp(&a.total()).then(name_a.cmp(name_b)));
        destinations
    }
}
