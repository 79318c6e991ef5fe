//! The advisor turns denials into policy rules.
//!
//! The supervisor reduces a denied request to a [`MissingRule`]. Under `--learn` the [`Advisor`]
//! collects these, and under `--ask` it makes each request wait for the operator's [`Answer`]. An
//! agent in the sandbox may also submit a [`Proposal`] through `http://policy.local`. All three
//! paths produce an [`EntryDraft`], which [`add_entry`] writes into the policy's text and
//! [`ChangeReview`] explains in plain words.
//!
//! The advisor also keeps the recent traffic that `weir top` shows. Nothing in this crate opens a
//! file or a socket.

mod draft;
mod edit;
mod error;
mod learn;
mod missing_rule;
mod operator;
mod proposal;
mod question;
mod review;
mod service;
mod store;
mod submission;
#[cfg(test)]
mod tests;
mod text;
mod traffic;
mod yaml_value;

pub use crate::draft::{EndpointDraft, EntryDraft, RuleDraft};
pub use crate::edit::{AmendedPolicy, EditError, add_entry};
pub use crate::error::AdvisorError;
pub use crate::learn::LearnedPolicy;
pub use crate::missing_rule::MissingRule;
pub use crate::operator::{LimitGauge, OperatorRequest, OperatorResponse, StatusSnapshot};
pub use crate::proposal::{Proposal, ProposalStatus};
pub use crate::question::{Answer, Question};
pub use crate::review::ChangeReview;
pub use crate::service::{Advisor, AdvisorMode, LocalResponse, POLICY_LOCAL_HOST, denial_guidance};
pub use crate::store::{OperatorContext, PolicyStore, PolicyStoreError};
pub use crate::submission::{ProposalError, Submission, is_forbidden_host};
pub use crate::text::{clipped, counted};
pub use crate::traffic::{RecentDenial, TrafficCounts};
