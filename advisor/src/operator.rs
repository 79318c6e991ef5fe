//! What `weir top`, `weir answer` and `weir proposals` ask of a supervisor.

use serde::{Deserialize, Serialize};
use weir_limits::{Limit, LimitKind, LimitScope};

use crate::service::proposals::Proposal;
use crate::service::questions::{Answer, Question};
use crate::traffic::{RecentDenial, TrafficCounts};
use crate::{Advisor, AdvisorMode};

/// One thing that the operator asks. Names are only ever added, here and in [`OperatorResponse`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each is the method with its name, of the advisor or its supervisor")]
pub enum OperatorRequest {
    Status,
    Metrics,
    Answer { id: String, answer: Answer },
    Proposals,
    Show { id: String },
    Approve { id: String },
    Reject { id: String, reason: String },
}

/// What a call gives.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OperatorResponse {
    /// For `Status`.
    Status(Box<StatusSnapshot>),
    /// For `Metrics`.
    Metrics(String),
    /// For `Proposals`, and with one item for `Show`.
    Proposals(Vec<Proposal>),
    /// What was done, in words.
    Done(String),
    /// Why nothing was.
    Failed(String),
}

/// A supervisor at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StatusSnapshot {
    /// Its sandbox's id.
    pub id: String,
    /// The command that started it.
    pub command: String,
    /// `--learn`, `--ask` or nothing.
    pub mode: String,
    /// How long it has run.
    pub seconds: u64,
    /// The busiest first.
    pub destinations: Vec<(String, TrafficCounts)>,
    /// The newest first.
    pub denials: Vec<RecentDenial>,
    /// The oldest first.
    pub questions: Vec<Question>,
    /// How many proposals wait.
    pub proposals: usize,
    /// Every budget and pool, and any other bound that has been hit.
    pub gauges: Vec<LimitGauge>,
}

/// One bound's readings, in its row's unit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "they are those of `weir_limits::Reading`")]
pub struct LimitGauge {
    pub id: String,
    pub figure: u64,
    pub in_use: u64,
    pub peak: u64,
    pub waiting: u64,
    pub hits: u64,
}

impl Advisor {
    /// What `weir top` shows. The caller knows the id and the command.
    pub fn status(&self) -> StatusSnapshot {
        let gauge = |limit: Limit| {
            let (row, reading) = (limit.row(), self.limits.reading(limit));
            let is_budget = matches!(row.kind, LimitKind::Budget | LimitKind::Pool | LimitKind::Share)
                && row.scope == LimitScope::Sandbox;
            (is_budget || reading.hits > 0 || reading.in_use > 0).then(|| LimitGauge {
                id: row.id.into(),
                figure: self.limits.get(limit),
                in_use: reading.in_use,
                peak: reading.peak,
                waiting: reading.waiting,
                hits: reading.hits,
            })
        };
        StatusSnapshot {
            mode: self.mode().map_or("", AdvisorMode::flag).into(),
            seconds: self.started.elapsed().as_secs(),
            destinations: self.traffic.destinations(),
            denials: self.traffic.denials(),
            questions: self.questions(),
            proposals: self.pending(),
            gauges: Limit::all().filter_map(gauge).collect(),
            ..StatusSnapshot::default()
        }
    }
}
