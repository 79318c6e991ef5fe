//! What has been decided lately: counts by destination, and the latest denials.

use std::collections::VecDeque;
use std::sync::Mutex;

use lru::LruCache;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use weir_audit::{Activity, Outcome, Record};
use weir_l7::Authority;
use weir_limits::Limits;
use weir_limits::advisor::{DENIAL_BYTES, DENIALS, WATCHED_DESTINATIONS};

use crate::lock;
use crate::text::clipped;

const CUT: &str = "...[truncated]";
const COLUMNS: usize = 240;

pub(crate) struct Traffic {
    limits: Limits,
    destinations: Mutex<LruCache<Authority, TrafficCounts>>,
    /// The newest first, each with its line in the audit log's short form.
    denials: Mutex<VecDeque<(Instant, RecentDenial, String)>>,
}

/// What became of the traffic to one destination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrafficCounts {
    /// Connections that were allowed.
    pub connections: u64,
    /// Requests that were allowed.
    pub allowed: u64,
    /// Requests and connections that were refused.
    pub denied: u64,
    /// Those that were allowed, and that a peer failed.
    pub failed: u64,
}

/// One denial.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RecentDenial {
    /// How long ago.
    pub seconds: u64,
    /// The request or the destination.
    pub what: String,
    /// The caller's executable.
    pub program: String,
    /// The cause.
    pub why: String,
}

impl Traffic {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self { limits: limits.clone(), destinations: Mutex::new(LruCache::unbounded()), denials: Mutex::default() }
    }

    pub(crate) fn record(&self, record: &Record<'_>) {
        if let Some(to) = record.destination {
            let mut destinations = lock(&self.destinations);
            let counts = destinations.get_or_insert_mut_ref(to, TrafficCounts::default);
            *match (record.outcome, record.activity) {
                (Outcome::Denied | Outcome::Suspicious, _) => &mut counts.denied,
                (Outcome::Failed, _) => &mut counts.failed,
                (_, Activity::Request(_)) => &mut counts.allowed,
                _ => &mut counts.connections,
            } += 1;
            if self.limits.check(WATCHED_DESTINATIONS, destinations.len()).is_err() {
                destinations.pop_lru();
            }
        }
        if matches!(record.outcome, Outcome::Denied | Outcome::Suspicious) {
            self.denied(record);
        }
    }

    fn denied(&self, record: &Record<'_>) {
        let mut line = weir_audit::format_line(record);
        if let Err(exceeded) = self.limits.check(DENIAL_BYTES, line.len()) {
            let most = usize::try_from(exceeded.value()).unwrap_or(usize::MAX);
            line = [&line[..line.floor_char_boundary(most - CUT.len())], CUT].concat();
        }
        let to = record.destination.map_or_else(|| "a connection".into(), ToString::to_string);
        let what = match record.activity {
            Activity::Request(request) => format!("{} {to}{}", request.method, request.target.path()),
            _ => to,
        };
        let program = record.programs.first().map(|program| program.path.to_string_lossy()).unwrap_or_default();
        let why = record.cause.map(ToString::to_string).unwrap_or_default();
        let [what, program, why] = [&*what, &program, &why].map(|text| clipped(text, COLUMNS));
        let mut denials = lock(&self.denials);
        denials.truncate(self.limits.size(DENIALS) - 1);
        denials.push_front((Instant::now(), RecentDenial { seconds: 0, what, program, why }, line));
    }

    pub(crate) fn denial_lines(&self, last: usize) -> Vec<String> {
        lock(&self.denials).iter().take(last).map(|(.., line)| line.clone()).collect()
    }

    pub(crate) fn denials(&self) -> Vec<RecentDenial> {
        let aged = |(at, denied, _): &(Instant, RecentDenial, _)| RecentDenial {
            seconds: at.elapsed().as_secs(),
            ..denied.clone()
        };
        lock(&self.denials).iter().map(aged).collect()
    }

    /// The busiest first.
    pub(crate) fn destinations(&self) -> Vec<(String, TrafficCounts)> {
        let mut all: Vec<_> = lock(&self.destinations).iter().map(|(to, counts)| (to.to_string(), *counts)).collect();
        let total = |counts: &TrafficCounts| counts.connections + counts.allowed + counts.denied + counts.failed;
        all.sort_by(|(a, ours), (b, theirs)| total(theirs).cmp(&total(ours)).then(a.cmp(b)));
        all
    }
}
