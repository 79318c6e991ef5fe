//! These are the messages that `weir top`, `weir answer` and `weir proposals` exchange with a
//! running supervisor.
//!
//! They are sent as JSON over the supervisor's Unix socket. The two ends may be different versions
//! of weir, so variants and fields can be added, but their serialized names must never change.

use serde::{Deserialize, Serialize};

use crate::proposal::Proposal;
use crate::question::{Answer, Question};
use crate::traffic::{RecentDenial, TrafficCounts};

/// A request from an operator's command to a supervisor.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(
    missing_docs,
    reason = "the comment on each variant describes its fields"
)]
pub enum OperatorRequest {
    /// Asks for a [`StatusSnapshot`].
    Status,
    /// Asks for the supervisor's metrics.
    Metrics,
    /// Answers the question `id`.
    Answer { id: String, answer: Answer },
    /// Asks for all stored proposals.
    Proposals,
    /// Asks for the proposal `id`, reviewed against the current policy.
    Show { id: String },
    /// Approves the proposal `id`.
    Approve { id: String },
    /// Rejects the proposal `id`, with a reason that the agent is shown.
    Reject { id: String, reason: String },
}

/// A supervisor's response to an [`OperatorRequest`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OperatorResponse {
    /// Responds to `Status`.
    Status(Box<StatusSnapshot>),
    /// Responds to `Metrics` with Prometheus text.
    Metrics(String),
    /// Responds to `Proposals`, or with a single proposal to `Show`.
    Proposals(Vec<Proposal>),
    /// Reports that the request succeeded, with a message for the operator.
    Done(String),
    /// Reports that the request failed, with the reason.
    Failed(String),
}

/// The state of a supervisor at one moment, which is what `weir top` shows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StatusSnapshot {
    /// Identifies the supervisor's sandbox.
    pub id: String,
    /// Gives the command line that started the supervisor.
    pub command: String,
    /// Is `--learn`, `--ask` or empty.
    pub mode: String,
    /// Gives the supervisor's uptime.
    #[serde(rename = "seconds")]
    pub uptime_seconds: u64,
    /// Lists the traffic by `host:port`, the busiest destination first.
    pub destinations: Vec<(String, TrafficCounts)>,
    /// Lists the recent denials, the newest first.
    pub denials: Vec<RecentDenial>,
    /// Lists the waiting questions, the oldest first.
    pub questions: Vec<Question>,
    /// Counts the pending proposals.
    pub proposals: usize,
    /// Has a gauge for every budget and pool, and for any other limit that is in use or has been
    /// hit.
    pub gauges: Vec<LimitGauge>,
}

/// The usage of one limit, in the unit of that limit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LimitGauge {
    /// Identifies the limit, such as `egress.connections`.
    pub id: String,
    /// Gives the limit's configured value.
    #[serde(rename = "figure")]
    pub value: u64,
    /// Gives the amount that is in use now.
    pub in_use: u64,
    /// Gives the largest amount that has been in use.
    pub peak: u64,
    /// Counts the callers that are waiting for a permit.
    pub waiting: u64,
    /// Counts how often the limit has been exceeded.
    pub hits: u64,
}
