//! This module serves `http://policy.local`, where the AI agent in a sandbox reads its policy and
//! its denials, and proposes rules.
//!
//! The routes and JSON keys are those of OpenShell, the sandbox whose formats weir is compatible
//! with. OpenShell calls a proposal a chunk.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use weir_l7::Target;
use weir_limits::advisor::{DENIALS, LONG_POLL, LONG_POLL_MOST, OPERATIONS};
use weir_limits::{Deadline, Exceeded, Permit};

use super::advisor::{Advisor, POLICY_LOCAL_HOST};
use super::local_response::LocalResponse;
use super::proposals::sha256_hex;
use crate::edit::EMPTY_POLICY;
use crate::missing_rule::binary_pattern;
use crate::proposal::{Proposal, ProposalStatus};
use crate::submission::Submission;

const DEFAULT_DENIAL_COUNT: usize = 10;
const MIN_LONG_POLL: Duration = Duration::from_secs(1);

const ROUTES_HELP: &str = "the routes are GET /v1/policy/current, GET /v1/denials, \
    POST /v1/proposals, GET /v1/proposals/ID and GET /v1/proposals/ID/wait";

const AGENT_GUIDANCE: &str = "This is a decision, and not an outage: \
    do not look for a way round it. If the task needs it, POST the narrowest rule to \
    http://policy.local/v1/proposals as JSON: {intent_summary, operations: [{addRule: \
    {ruleName, rule: {binaries: [{path}], endpoints: [{host, port, rules: [{allow: \
    {method, path}}]}]}}}]}. Tell the user, GET /v1/proposals/ID/wait, \
    and try again once it is approved.";

/// Returns the keys and values that a denial's JSON body gains in order to tell the agent about
/// policy.local.
pub fn denial_guidance() -> [(&'static str, Value); 2] {
    let url = |route: &str| format!("http://{POLICY_LOCAL_HOST}/v1/{route}");
    let next_steps = json!([
        { "action": "inspect_policy", "method": "GET", "url": url("policy/current") },
        { "action": "inspect_recent_denials", "method": "GET", "url": url("denials?last=5") },
        {
            "action": "submit_proposal",
            "method": "POST",
            "url": url("proposals"),
            "body_type": "PolicyMergeOperation",
        },
    ]);
    [
        ("next_steps", next_steps),
        ("agent_guidance", AGENT_GUIDANCE.into()),
    ]
}

impl Advisor {
    /// Acquires the permit for one request to policy.local. The caller keeps it from before it
    /// reads the body until it has sent the response.
    ///
    /// Long polls have a budget of their own, so that they cannot starve other requests.
    pub fn acquire_local_permit(&self, target: &Target) -> Result<Permit, Exceeded> {
        let budget = if target.path().ends_with("/wait") {
            &self.long_poll_budget
        } else {
            &self.local_request_budget
        };
        budget.try_acquire(1)
    }

    /// Handles one request to policy.local, which `program` sent.
    pub async fn serve_local(
        &self,
        method: &str,
        target: &Target,
        body: &[u8],
        program: Option<&Path>,
    ) -> LocalResponse {
        let store = match self.store() {
            Ok(store) if self.accepts_proposals() => store,
            _ => {
                let detail = "proposals are turned off: advisor.pending_proposals is 0";
                return LocalResponse::error(404, "feature_disabled", detail);
            }
        };

        let segments: Vec<_> = target.path().split('/').collect();
        match (method, &segments[..]) {
            ("GET", ["", "v1", "policy", "current"]) => {
                let text = store.text();
                LocalResponse::policy(if text.is_empty() {
                    EMPTY_POLICY.into()
                } else {
                    text
                })
            }
            ("GET", ["", "v1", "denials"]) => self.list_denials(numeric_parameter(target, "last")),
            ("POST", ["", "v1", "proposals"]) => self.submit_proposals(body, program).await,
            ("GET", ["", "v1", "proposals", id]) => {
                self.proposal_response(id, PollResult::NotPolled)
            }
            ("GET", ["", "v1", "proposals", id, "wait"]) => {
                let poll = self
                    .wait_for_decision(id, numeric_parameter(target, "timeout"))
                    .await;
                self.proposal_response(id, poll)
            }
            _ => LocalResponse::error(404, "not_found", ROUTES_HELP),
        }
    }

    fn list_denials(&self, requested_count: Option<u64>) -> LocalResponse {
        let count = requested_count.map_or(DEFAULT_DENIAL_COUNT, |count| {
            usize::try_from(count).unwrap_or(usize::MAX)
        });
        let denials = self
            .traffic
            .denial_lines(count.clamp(1, self.limits.size(DENIALS)));
        LocalResponse::json(200, json!({ "denials": denials, "log_available": true }))
    }

    async fn submit_proposals(&self, body: &[u8], program: Option<&Path>) -> LocalResponse {
        let Submission { intent, entries } = match Submission::parse(body, &binary_pattern(program))
        {
            Ok(submission) => submission,
            Err(error) => return LocalResponse::error(400, "invalid_proposal", error),
        };
        if let Err(exceeded) = self.limits.check(OPERATIONS, entries.len()) {
            return LocalResponse::limit_error(400, "invalid_proposal", exceeded);
        }

        let mut accepted_ids = Vec::new();
        let mut rejection_reasons = Vec::new();
        for entry in entries {
            match self.propose(entry, &intent).await {
                Ok(id) => accepted_ids.push(id),
                Err(error) => rejection_reasons.push(error.to_string()),
            }
        }

        let mut document = json!({
            "status": "submitted",
            "accepted_chunks": accepted_ids.len(),
            "rejected_chunks": rejection_reasons.len(),
            "rejection_reasons": rejection_reasons,
            "accepted_chunk_ids": accepted_ids,
        });
        if let Some(id) = accepted_ids.first() {
            document["message"] =
                format!("A person decides. Ask the user to run `weir proposals show {id}`.").into();
        }
        LocalResponse::json(202, document)
    }

    /// Waits until the proposal `id` is no longer pending, or until the timeout, which is clamped
    /// to the limits.
    async fn wait_for_decision(&self, id: &str, timeout_seconds: Option<u64>) -> PollResult {
        let requested = timeout_seconds.map_or(self.limits.time(LONG_POLL), Duration::from_secs);
        let timeout = requested.clamp(MIN_LONG_POLL, self.limits.time(LONG_POLL_MOST));
        if requested > timeout {
            self.limits.hit(LONG_POLL_MOST);
        }

        let mut changes = self.changes();
        let decided = changes.wait_for(|()| {
            !self
                .find_proposal(id)
                .is_ok_and(|proposal| proposal.is_pending())
        });
        match Deadline::within(&self.limits, LONG_POLL, timeout)
            .run(decided)
            .await
        {
            Ok(_) => PollResult::Finished,
            Err(_) => PollResult::TimedOut,
        }
    }

    fn proposal_response(&self, id: &str, poll: PollResult) -> LocalResponse {
        match self.find_proposal(id) {
            Ok(proposal) => LocalResponse::json(200, proposal_json(&proposal, poll)),
            Err(error) => LocalResponse::error(404, "chunk_not_found", error),
        }
    }
}

/// Says whether a request for a proposal was a long poll, and how the poll ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PollResult {
    NotPolled,
    Finished,
    TimedOut,
}

fn numeric_parameter(target: &Target, name: &str) -> Option<u64> {
    let (_, value) = target
        .query_pairs()
        .flatten()
        .find(|(key, _)| key == name)?;
    value.parse().ok()
}

fn proposal_json(proposal: &Proposal, poll: PollResult) -> Value {
    let [current_hash, candidate_hash] = &proposal.hashes;
    // The agent is not shown the warnings themselves, because they name credential providers and
    // internal addresses that its policy does not reveal.
    let validation_result = if proposal.review.warnings.is_empty() {
        "valid"
    } else {
        "valid, with notes for the reviewer"
    };
    let mut document = json!({
        "chunk_id": proposal.id,
        "status": proposal.status,
        "rule_name": proposal.entry.name,
        "binary": proposal.entry.binaries.first(),
        "rejection_reason": proposal.rejection_reason,
        "validation_result": validation_result,
        "application_error": proposal.review.problem.as_deref().unwrap_or_default(),
        "review_token": sha256_hex(&format!("{current_hash}{candidate_hash}")),
        "current_effective_policy_hash": current_hash,
        "candidate_effective_policy_hash": candidate_hash,
    });
    match proposal.status {
        ProposalStatus::Approved => {
            document["policy_reloaded"] = (poll != PollResult::NotPolled).into()
        }
        ProposalStatus::Pending if poll == PollResult::TimedOut => {
            document["timed_out"] = true.into()
        }
        _ => {}
    }
    document
}
