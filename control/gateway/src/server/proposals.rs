//! Central review. A supervisor's account of what its proposal means is not trusted: the gateway works that out again.

use std::sync::Arc;

use tonic::Status;
use weir_advisor::{ChangeReview, OperatorContext};
use weir_limits::gateway::{PROPOSAL_BYTES, PROPOSALS, REPLY_BYTES};
use weir_store::fleet::{self, RevisionContent, RevisionId};

use super::GatewayState;
use super::auth::Principal;
use super::error::{Result, invalid, next_cursor, too_large};
use super::policies::compile;
use crate::proto::{Decision, Listing, Named, Offer, Proposal, Proposals, Pushed, Verdict, Verdicts};
use crate::{now_millis, sha256_hex, truncate};

/// A proposal added to the policy that its sandbox should enforce.
struct AmendedPolicy {
    base: RevisionId,
    text: String,
    review: ChangeReview,
}

pub(super) async fn offer_proposals(gateway: &GatewayState, caller: &Principal, offer: Offer) -> Result<Verdicts> {
    let (workspace, sandbox) = caller.require_supervisor()?;
    gateway.limits.check(PROPOSALS, offer.proposals.len()).map_err(too_large("the offer"))?;
    let (mut own_ids, mut offered) = (Vec::new(), Vec::new());
    for json in offer.proposals {
        gateway.limits.check(PROPOSAL_BYTES, json.len()).map_err(too_large("a proposal"))?;
        let proposal = parse_proposal(&json)?;
        // The id covers the rule, so that it cannot be swapped between a person's reading and their approval.
        let digest = sha256_hex(serde_json::json!([sandbox, proposal.id, proposal.entry]).to_string().as_bytes());
        offered.push((truncate(&digest, 19).to_owned(), json.into()));
        own_ids.push(proposal.id);
    }
    let verdicts = own_ids.into_iter().zip(gateway.fleet.sync_proposals(workspace, sandbox, &offered).await?);
    let verdicts = verdicts.filter_map(|(id, verdict)| match verdict? {
        fleet::ProposalVerdict::Approved => Some(Verdict { id, approved: true, reason: String::new() }),
        fleet::ProposalVerdict::Rejected(reason) => Some(Verdict { id, approved: false, reason }),
    });
    Ok(Verdicts { verdicts: verdicts.collect() })
}

pub(super) async fn list_proposals(gateway: &GatewayState, caller: &Principal, listing: Listing) -> Result<Proposals> {
    let workspace = caller.authorize_workspace(gateway, &listing.workspace)?;
    let fitting = gateway.limits.get(REPLY_BYTES) / gateway.limits.get(PROPOSAL_BYTES) / 2;
    let size = gateway.page_size(&listing.after, listing.size)?.min(fitting.try_into().unwrap_or(u32::MAX));
    let found = gateway.fleet.pending_proposals(&workspace, &listing.after, size).await?;
    Ok(Proposals {
        next: next_cursor(&found, size, |last| last.id.clone()),
        proposals: found.into_iter().map(proposal_to_proto).collect(),
    })
}

pub(super) async fn get_proposal(gateway: &Arc<GatewayState>, caller: &Principal, request: Named) -> Result<Proposal> {
    let workspace = caller.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("proposal", &request.name)?;
    let stored = gateway.fleet.pending_proposal(&workspace, &request.name).await?;
    let mut proposal = parse_proposal(&stored.content)?;
    // Only the supervisor knows its credentials and pinned hosts, so its warnings are kept beside ours.
    let supervisor_flags = std::mem::take(&mut proposal.review).flags;
    proposal.review = match amend_policy(gateway, &workspace, &stored.sandbox, &proposal).await? {
        Ok(trial) => trial.review,
        Err(problem) => ChangeReview { problem: Some(problem), ..ChangeReview::default() },
    };
    let more: Vec<_> = supervisor_flags.into_iter().filter(|flag| !proposal.review.flags.contains(flag)).collect();
    proposal.review.flags.extend(more);
    let content = serde_json::to_vec(&proposal).map_err(invalid)?;
    gateway.limits.check(PROPOSAL_BYTES, content.len()).map_err(too_large("the proposal's review"))?;
    gateway.fleet.update_proposal(&workspace, &stored.id, &content).await?;
    Ok(proposal_to_proto(fleet::StoredProposal { content, ..stored }))
}

pub(super) async fn decide_proposal(
    gateway: &Arc<GatewayState>,
    caller: &Principal,
    decision: Decision,
) -> Result<Pushed> {
    let (workspace, id) = (caller.authorize_workspace(gateway, &decision.workspace)?, &decision.id);
    gateway.validate_name("proposal", id)?;
    gateway.validate_text("the reason", &decision.reason)?;
    if !decision.approve {
        gateway.fleet.reject_proposal(&workspace, id, &decision.reason).await?;
        return Ok(Pushed::default());
    }
    let stored = gateway.fleet.pending_proposal(&workspace, id).await?;
    let proposal = parse_proposal(&stored.content)?;
    let trial =
        amend_policy(gateway, &workspace, &stored.sandbox, &proposal).await?.map_err(Status::failed_precondition)?;
    let (seen, now_means) = (&proposal.review, &trial.review);
    if now_means.changes != seen.changes || now_means.flags.iter().any(|flag| !seen.flags.contains(flag)) {
        let changed = format!("this does not mean what it was said to: see `weir proposals show {id}`");
        return Err(Status::failed_precondition(changed).into());
    }
    let (revision, warnings) = compile(gateway, "policy".into(), trial.text.into()).await?;
    let (author, note) = (caller.token().id.clone(), format!("proposal {id}"));
    let revision = RevisionContent { author, note, created: now_millis(), ..revision };
    let version = gateway.fleet.approve_proposal(&workspace, &stored, trial.base, &revision).await?;
    gateway.hub.poll_now();
    Ok(Pushed { version, warnings })
}

/// The inner error says why it cannot be added.
async fn amend_policy(
    gateway: &Arc<GatewayState>,
    workspace: &str,
    sandbox: &str,
    proposal: &weir_advisor::Proposal,
) -> Result<Result<AmendedPolicy, String>> {
    let Some(base) = gateway.fleet.effective_revision(workspace, sandbox).await? else {
        return Ok(
            Err("the sandbox's policy is not the gateway's: approve it on its own machine, with --local".into()),
        );
    };
    let (guard, entry) = (Arc::clone(&gateway.compile_lock).lock_owned().await, proposal.entry.clone());
    let trying = tokio::task::spawn_blocking(move || {
        let _guard = guard;
        entry.validate_proposal()?;
        let amended = weir_advisor::add_entry(&String::from_utf8_lossy(&base.content.text), &entry)?;
        Ok(AmendedPolicy {
            base: base.id,
            review: ChangeReview::new(&amended, &OperatorContext::default()),
            text: amended.text,
        })
    });
    let tried: Result<_, String> = trying.await.map_err(|_| Status::internal("the proposal could not be tried"))?;
    Ok(tried.map_err(|reason| truncate(&reason, gateway.limits.size(weir_limits::gateway::TEXT_BYTES)).into()))
}

fn parse_proposal(json: &[u8]) -> Result<weir_advisor::Proposal> {
    serde_json::from_slice(json).map_err(|_| invalid("a proposal is malformed"))
}

fn proposal_to_proto(fleet::StoredProposal { id, sandbox, content, .. }: fleet::StoredProposal) -> Proposal {
    Proposal { id, sandbox, json: content.into() }
}
