//! The five routes of `http://policy.local`, by which an agent reads its policy and denials, and proposes rules.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use weir_l7::Target;
use weir_limits::advisor::{DENIALS, LONG_POLL, LONG_POLL_MOST, OPERATIONS};
use weir_limits::{Deadline, Exceeded, Permit};

use crate::service::proposals::{Proposal, ProposalStatus, hash};
use crate::submission::Submission;
use crate::{Advisor, missing_rule};

/// The name that the routes are served under, on port 80.
pub const POLICY_LOCAL_HOST: &str = "policy.local";

const DEFAULT_DENIALS: usize = 10;
const PIECE_BYTES: usize = 4096;

/// A JSON answer.
pub struct LocalResponse {
    /// Its status.
    pub status: u16,
    document: Value,
    /// Takes the place of a document, and is never copied whole.
    policy: Option<Arc<str>>,
}

impl LocalResponse {
    fn new(status: u16, document: Value) -> Self {
        Self { status, document, policy: None }
    }

    fn error(status: u16, code: &str, detail: &str) -> Self {
        Self::new(status, json!({ "error": code, "detail": detail }))
    }

    fn over(exceeded: Exceeded, status: u16, code: &str) -> Self {
        Self::new(status, json!({ "error": code, "detail": exceeded.to_string(), "limit": exceeded.limit().id() }))
    }

    /// For a request that came with TLS, or to another port.
    pub fn wrong_scheme() -> Self {
        Self::error(400, "invalid_policy_local_scheme", "use http://policy.local, on port 80")
    }

    /// Its body.
    pub fn body_chunks(&self) -> impl Iterator<Item = String> + Send {
        let (first, last) = match self.policy {
            Some(_) => (r#"{"format":"yaml","policy_yaml":""#.into(), "\"}\n"),
            None => (format!("{:#}", self.document), "\n"),
        };
        let mut rest = self.policy.as_deref().unwrap_or_default();
        let escaped = std::iter::from_fn(move || {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            let quoted = Value::from(piece).to_string();
            (!piece.is_empty()).then(|| quoted[1..quoted.len() - 1].to_owned())
        });
        [first].into_iter().chain(escaped).chain([last.to_owned()])
    }
}

/// The keys that tell a denied agent about these routes.
pub fn denial_guidance() -> [(&'static str, Value); 2] {
    let url = |route: &str| format!("http://{POLICY_LOCAL_HOST}/v1/{route}");
    let steps = json!([
        { "action": "inspect_policy", "method": "GET", "url": url("policy/current") },
        { "action": "inspect_recent_denials", "method": "GET", "url": url("denials?last=5") },
        { "action": "submit_proposal", "method": "POST", "url": url("proposals"), "body_type": "PolicyMergeOperation" },
    ]);
    let guidance = "This is a decision, and not an outage: do not look for a way round it. If the task needs it, POST \
        the narrowest rule to http://policy.local/v1/proposals as JSON: {intent_summary, operations: [{addRule: \
        {ruleName, rule: {binaries: [{path}], endpoints: [{host, port, rules: [{allow: {method, path}}]}]}}}]}. Tell \
        the user, GET /v1/proposals/ID/wait, and try again once it is approved.";
    [("next_steps", steps), ("agent_guidance", guidance.into())]
}

impl Advisor {
    /// A place for one request to policy.local, to be held from before its body is read until it is answered.
    pub fn acquire_local_permit(&self, target: &Target) -> Result<Permit, Exceeded> {
        if target.path().ends_with("/wait") { &self.pollers } else { &self.local_requests }.try_acquire(1)
    }

    /// Answers one request, which `program` sent.
    pub async fn serve_local(
        &self,
        method: &str,
        target: &Target,
        body: &[u8],
        program: Option<&Path>,
    ) -> LocalResponse {
        let Some(book) = self.book.get().filter(|_| self.accepts_proposals()) else {
            return LocalResponse::error(
                404,
                "feature_disabled",
                "proposals are turned off: advisor.pending_proposals is 0",
            );
        };
        let number = |name: &str| {
            let (_, value) = target.query_pairs().flatten().find(|(key, _)| key == name)?;
            value.parse::<u64>().ok()
        };
        let state =
            |id: &str| self.proposal(id).map_err(|detail| LocalResponse::error(404, "chunk_not_found", &detail));
        match (method, &target.path().split('/').collect::<Vec<_>>()[..]) {
            ("GET", ["", "v1", "policy", "current"]) => {
                let text = Some(book.text()).filter(|text| !text.is_empty()).unwrap_or_else(|| "version: 1\n".into());
                LocalResponse { policy: Some(text), ..LocalResponse::new(200, Value::Null) }
            }
            ("GET", ["", "v1", "denials"]) => {
                let last = number("last").map_or(DEFAULT_DENIALS, |last| usize::try_from(last).unwrap_or(usize::MAX));
                let denials = self.traffic.denial_lines(last.clamp(1, self.limits.size(DENIALS)));
                LocalResponse::new(200, json!({ "denials": denials, "log_available": true }))
            }
            ("POST", ["", "v1", "proposals"]) => self.submit(body, program).await,
            ("GET", ["", "v1", "proposals", id]) => {
                state(id).map_or_else(|page| page, |proposal| LocalResponse::new(200, document(&proposal, false)))
            }
            ("GET", ["", "v1", "proposals", id, "wait"]) => {
                let timed_out = self.decision(id, number("timeout")).await.is_err();
                state(id).map_or_else(
                    |page| page,
                    |proposal| {
                        let mut document = document(&proposal, true);
                        if timed_out && proposal.status == ProposalStatus::Pending {
                            document["timed_out"] = true.into();
                        }
                        LocalResponse::new(200, document)
                    },
                )
            }
            _ => LocalResponse::error(
                404,
                "not_found",
                "the routes are GET /v1/policy/current, GET /v1/denials, POST /v1/proposals, GET /v1/proposals/ID and \
                 GET /v1/proposals/ID/wait",
            ),
        }
    }

    async fn submit(&self, body: &[u8], program: Option<&Path>) -> LocalResponse {
        let Submission { intent, entries } = match Submission::parse(body, &missing_rule::binary(program)) {
            Ok(submission) => submission,
            Err(detail) => return LocalResponse::error(400, "invalid_proposal", &detail),
        };
        if let Err(exceeded) = self.limits.check(OPERATIONS, entries.len()) {
            return LocalResponse::over(exceeded, 400, "invalid_proposal");
        }
        let (mut ids, mut reasons) = (Vec::new(), Vec::new());
        for entry in entries {
            self.propose(entry, &intent).await.map_or_else(|reason| reasons.push(reason), |id| ids.push(id));
        }
        let mut document = json!({
            "status": "submitted",
            "accepted_chunks": ids.len(),
            "rejected_chunks": reasons.len(),
            "rejection_reasons": reasons,
            "accepted_chunk_ids": ids,
        });
        if let Some(id) = ids.first() {
            document["message"] = format!("A person decides. Ask the user to run `weir proposals show {id}`.").into();
        }
        LocalResponse::new(202, document)
    }

    /// Waits until the proposal is no longer pending.
    async fn decision(&self, id: &str, seconds: Option<u64>) -> Result<(), Exceeded> {
        let asked = seconds.map_or(self.limits.time(LONG_POLL), Duration::from_secs);
        let patience = asked.clamp(Duration::from_secs(1), self.limits.time(LONG_POLL_MOST));
        if asked > patience {
            self.limits.hit(LONG_POLL_MOST);
        }
        let mut changes = self.changes();
        let decided =
            changes.wait_for(|()| !self.proposal(id).is_ok_and(|found| found.status == ProposalStatus::Pending));
        Deadline::within(&self.limits, LONG_POLL, patience).run(async { drop(decided.await) }).await
    }
}

fn document(proposal: &Proposal, waited: bool) -> Value {
    let Proposal { id, status, entry, review, rejection_reason, hashes: [current, candidate], .. } = proposal;
    let mut document = json!({
        "chunk_id": id,
        "status": status,
        "rule_name": entry.name,
        "binary": entry.binaries.first(),
        "rejection_reason": rejection_reason,
        // The flags are for the person: they tell of providers and pins, which the policy does not.
        "validation_result": if review.flags.is_empty() { "valid" } else { "valid, with notes for the reviewer" },
        "application_error": review.problem.as_deref().unwrap_or_default(),
        "review_token": hash(&[current.as_str(), candidate].concat()),
        "current_effective_policy_hash": current,
        "candidate_effective_policy_hash": candidate,
    });
    if *status == ProposalStatus::Approved {
        document["policy_reloaded"] = waited.into();
    }
    document
}
