//! This module collects the snapshot of a supervisor's traffic, questions and limit usage that
//! `weir top` shows.

use weir_limits::{Limit, LimitKind, LimitScope, Limits};

use super::advisor::{Advisor, AdvisorMode};
use crate::operator::{LimitGauge, StatusSnapshot};

impl Advisor {
    /// Returns the current status. The caller fills in `id` and `command`, which the advisor does
    /// not know.
    pub fn status(&self) -> StatusSnapshot {
        StatusSnapshot {
            mode: self.mode().map_or("", AdvisorMode::flag).into(),
            uptime_seconds: self.started.elapsed().as_secs(),
            destinations: self.traffic.destinations(),
            denials: self.traffic.denials(),
            questions: self.questions(),
            proposals: self.pending_proposal_count(),
            gauges: Limit::all()
                .filter_map(|limit| gauge(&self.limits, limit))
                .collect(),
            ..StatusSnapshot::default()
        }
    }
}

/// Returns the gauge of a sandbox-wide budget, or of any other limit that is in use or has been
/// hit.
fn gauge(limits: &Limits, limit: Limit) -> Option<LimitGauge> {
    let row = limit.row();
    let reading = limits.reading(limit);
    let is_budget = matches!(
        row.kind,
        LimitKind::Budget | LimitKind::Pool | LimitKind::Share
    );
    let is_always_shown = is_budget && row.scope == LimitScope::Sandbox;
    if !is_always_shown && reading.hits == 0 && reading.in_use == 0 {
        return None;
    }
    Some(LimitGauge {
        id: row.id.into(),
        value: limits.get(limit),
        in_use: reading.in_use,
        peak: reading.peak,
        waiting: reading.waiting,
        hits: reading.hits,
    })
}
