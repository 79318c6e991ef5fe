//! This module handles the RPCs through which supervisors offer agents' policy proposals, and
//! people review them.
//!
//! A *proposal* is a policy entry that an AI agent has asked for. It comes with the supervisor's
//! *review*, which lists what the entry would allow, with warnings (flags). The gateway does not
//! trust that, and computes the review again from the stored policy.

use std::sync::Arc;

use tonic::Status;
use weir_advisor::{ChangeReview, OperatorContext};
use weir_limits::gateway::{PROPOSAL_BYTES, PROPOSALS, REPLY_BYTES, TEXT_BYTES};
use weir_store::fleet::{OfferedProposal, ProposalVerdict, RevisionId, StoredProposal};

use super::auth::Principal;
use super::error::{Result, invalid, too_large};
use super::policies::{DEFAULT_FILE_NAME, check_policy};
use super::state::GatewayState;
use super::validate::next_cursor;
use crate::proto::{
    Decision, Listing, Named, Offer, Proposal, Proposals, Pushed, Verdict, Verdicts,
};
use crate::text::{sha256_hex, truncate};

/// A proposal's id is this many digits of a digest. That keeps it within the limit on names.
const ID_DIGITS: usize = 19;

/// The result of adding a proposal's entry to its sandbox's effective policy, without storing
/// anything.
enum Amendment {
    /// The entry can be added to the revision `base`, which gives the policy `text`.
    Possible {
        base: RevisionId,
        text: String,
        review: ChangeReview,
    },
    /// The entry cannot be added, and `reason` tells the reviewer why.
    Impossible { reason: String },
}

/// Replaces a sandbox's pending proposals, and returns the verdicts on those that have been
/// decided.
pub(super) async fn offer_proposals(
    gateway: &GatewayState,
    principal: &Principal,
    offer: Offer,
) -> Result<Verdicts> {
    let token = principal.require_supervisor()?;
    gateway
        .limits
        .check(PROPOSALS, offer.proposals.len())
        .map_err(too_large("the offer"))?;

    let mut supervisor_ids = Vec::new();
    let mut offered = Vec::new();
    for json in offer.proposals {
        gateway
            .limits
            .check(PROPOSAL_BYTES, json.len())
            .map_err(too_large("a proposal"))?;
        let proposal = parse_proposal(&json)?;
        offered.push(OfferedProposal {
            id: gateway_id(&token.sandbox, &proposal),
            content: json.into(),
        });
        supervisor_ids.push(proposal.id);
    }

    let stored_verdicts = gateway
        .fleet
        .sync_proposals(&token.workspace, &token.sandbox, &offered)
        .await?;
    let verdicts = supervisor_ids
        .into_iter()
        .zip(stored_verdicts)
        .filter_map(|(id, verdict)| match verdict? {
            ProposalVerdict::Approved => Some(Verdict {
                id,
                approved: true,
                reason: String::new(),
            }),
            ProposalVerdict::Rejected(reason) => Some(Verdict {
                id,
                approved: false,
                reason,
            }),
        });
    Ok(Verdicts {
        verdicts: verdicts.collect(),
    })
}

/// Returns a page of the pending proposals, as they are stored.
pub(super) async fn list_proposals(
    gateway: &GatewayState,
    principal: &Principal,
    request: Listing,
) -> Result<Proposals> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    // A page of the largest possible proposals fills at most half of a reply.
    let max_page_size = gateway.limits.get(REPLY_BYTES) / gateway.limits.get(PROPOSAL_BYTES) / 2;
    let page_size = gateway
        .page_size(&request.after, request.size)?
        .min(max_page_size.try_into().unwrap_or(u32::MAX));

    let proposals = gateway
        .fleet
        .pending_proposals(&workspace, &request.after, page_size)
        .await?;
    Ok(Proposals {
        next: next_cursor(&proposals, page_size, |proposal| proposal.id.clone()),
        proposals: proposals.into_iter().map(Proposal::from).collect(),
    })
}

/// Returns one pending proposal with the gateway's own review. That review is stored, and a later
/// approval must match it.
pub(super) async fn get_proposal(
    gateway: &GatewayState,
    principal: &Principal,
    request: Named,
) -> Result<Proposal> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("proposal", &request.name)?;
    let stored = gateway
        .fleet
        .pending_proposal(&workspace, &request.name)
        .await?;
    let mut proposal = parse_proposal(&stored.content)?;

    let mut review = match amend_policy(gateway, &workspace, &stored.sandbox, &proposal).await? {
        Amendment::Possible { review, .. } => review,
        Amendment::Impossible { reason } => ChangeReview {
            problem: Some(reason),
            ..ChangeReview::default()
        },
    };
    // Only the supervisor knows its credentials and fixed host addresses, so its warnings are kept
    // beside the gateway's.
    let mut supervisor_flags = std::mem::take(&mut proposal.review.warnings);
    supervisor_flags.retain(|flag| !review.warnings.contains(flag));
    review.warnings.extend(supervisor_flags);
    proposal.review = review;

    let content = serde_json::to_vec(&proposal).map_err(invalid)?;
    gateway
        .limits
        .check(PROPOSAL_BYTES, content.len())
        .map_err(too_large("the proposal's review"))?;
    gateway
        .fleet
        .update_proposal(&workspace, &stored.id, &content)
        .await?;
    Ok(StoredProposal { content, ..stored }.into())
}

/// Rejects a proposal, or approves it by pushing a new revision for its sandbox.
pub(super) async fn decide_proposal(
    gateway: &Arc<GatewayState>,
    principal: &Principal,
    decision: Decision,
) -> Result<Pushed> {
    let workspace = principal.authorize_workspace(gateway, &decision.workspace)?;
    let id = &decision.id;
    gateway.validate_name("proposal", id)?;
    gateway.validate_text("the reason", &decision.reason)?;
    if !decision.approve {
        gateway
            .fleet
            .reject_proposal(&workspace, id, &decision.reason)
            .await?;
        return Ok(Pushed::default());
    }

    let stored = gateway.fleet.pending_proposal(&workspace, id).await?;
    let proposal = parse_proposal(&stored.content)?;
    let (base, text) = match amend_policy(gateway, &workspace, &stored.sandbox, &proposal).await? {
        Amendment::Possible { base, text, review } if matches_shown(&review, &proposal.review) => {
            (base, text)
        }
        Amendment::Possible { .. } => {
            let message =
                format!("this does not mean what it was said to: see `weir proposals show {id}`");
            return Err(Status::failed_precondition(message).into());
        }
        Amendment::Impossible { reason } => return Err(Status::failed_precondition(reason).into()),
    };

    let policy = check_policy(gateway, DEFAULT_FILE_NAME.into(), text.into()).await?;
    let revision = policy.to_revision(principal, format!("proposal {id}"));
    let version = gateway
        .fleet
        .approve_proposal(&workspace, &stored, base, &revision)
        .await?;
    gateway.hub.poll_now();
    Ok(Pushed {
        version,
        warnings: policy.warnings,
    })
}

/// Returns the id under which the gateway stores a proposal. It covers the proposed entry, so a
/// supervisor cannot swap the entry between a review and its approval.
fn gateway_id(sandbox: &str, proposal: &weir_advisor::Proposal) -> String {
    let identity = serde_json::json!([sandbox, proposal.id, proposal.entry]).to_string();
    truncate(&sha256_hex(identity.as_bytes()), ID_DIGITS).to_owned()
}

/// Returns whether the `current` review has the same changes as the one that the reviewer was
/// `shown`, and no new warning.
fn matches_shown(current: &ChangeReview, shown: &ChangeReview) -> bool {
    current.changes == shown.changes
        && current
            .warnings
            .iter()
            .all(|flag| shown.warnings.contains(flag))
}

/// Works out what approving `proposal` would do to the sandbox's effective policy.
async fn amend_policy(
    gateway: &GatewayState,
    workspace: &str,
    sandbox: &str,
    proposal: &weir_advisor::Proposal,
) -> Result<Amendment> {
    let Some(base) = gateway.fleet.effective_revision(workspace, sandbox).await? else {
        let reason = "the sandbox's policy is not the gateway's: \
                      approve it on its own machine, with --local";
        return Ok(Amendment::Impossible {
            reason: reason.into(),
        });
    };

    let entry = proposal.entry.clone();
    let max_reason_bytes = gateway.limits.size(TEXT_BYTES);
    let job = gateway.run_compile_job(move || {
        let impossible = |reason: String| Amendment::Impossible {
            reason: truncate(&reason, max_reason_bytes).into(),
        };
        if let Err(error) = entry.validate_proposal() {
            return impossible(error.to_string());
        }
        match weir_advisor::add_entry(&String::from_utf8_lossy(&base.content.text), &entry) {
            Ok(amended) => {
                let review = ChangeReview::new(&amended, &OperatorContext::default());
                Amendment::Possible {
                    base: base.id,
                    text: amended.text,
                    review,
                }
            }
            Err(error) => impossible(error.to_string()),
        }
    });
    job.await
        .map_err(|_| Status::internal("the proposal could not be tried").into())
}

fn parse_proposal(json: &[u8]) -> Result<weir_advisor::Proposal> {
    serde_json::from_slice(json).map_err(|_| invalid("a proposal is malformed"))
}
