//! Central review. A supervisor's account of what its proposal means is not trusted: the gateway works that out again.

use std::sync::Arc;

use tonic::Status;
use weir_advisor::{Review, Surroundings};
use weir_limits::gateway::{PROPOSAL_BYTES, PROPOSALS, REPLY_BYTES};
use weir_store::fleet::{self, NewRevision, RevisionId};

use super::Shared;
use super::caller::Caller;
use super::policies::compile;
use super::refusal::{Result, invalid, next, too_large};
use crate::proto::{Decision, Listing, Named, Offer, Proposal, Proposals, Pushed, Verdict, Verdicts};
use crate::{cut, now, sha256};

/// A proposal added to the policy that its sandbox should enforce.
struct Trial {
    base: RevisionId,
    text: String,
    review: Review,
}

pub(super) async fn offer_proposals(shared: &Shared, caller: &Caller, offer: Offer) -> Result<Verdicts> {
    let (workspace, sandbox) = caller.supervisor()?;
    shared.limits.check(PROPOSALS, offer.proposals.len()).map_err(too_large("the offer"))?;
    let (mut own_ids, mut offered) = (Vec::new(), Vec::new());
    for json in offer.proposals {
        shared.limits.check(PROPOSAL_BYTES, json.len()).map_err(too_large("a proposal"))?;
        let proposal = parse(&json)?;
        // The id covers the rule, so that it cannot be swapped between a person's reading and their approval.
        let digest = sha256(serde_json::json!([sandbox, proposal.id, proposal.entry]).to_string().as_bytes());
        offered.push((cut(&digest, 19).to_owned(), json.into()));
        own_ids.push(proposal.id);
    }
    let verdicts = own_ids.into_iter().zip(shared.fleet.offer(workspace, sandbox, &offered).await?);
    let verdicts = verdicts.filter_map(|(id, verdict)| match verdict? {
        fleet::Verdict::Approved => Some(Verdict { id, approved: true, reason: String::new() }),
        fleet::Verdict::Rejected(reason) => Some(Verdict { id, approved: false, reason }),
    });
    Ok(Verdicts { verdicts: verdicts.collect() })
}

pub(super) async fn list_proposals(shared: &Shared, caller: &Caller, listing: Listing) -> Result<Proposals> {
    let workspace = caller.workspace(shared, &listing.workspace)?;
    let fitting = shared.limits.get(REPLY_BYTES) / shared.limits.get(PROPOSAL_BYTES) / 2;
    let size = shared.page(&listing.after, listing.size)?.min(fitting.try_into().unwrap_or(u32::MAX));
    let found = shared.fleet.proposals(&workspace, &listing.after, size).await?;
    Ok(Proposals {
        next: next(&found, size, |last| last.id.clone()),
        proposals: found.into_iter().map(describe).collect(),
    })
}

pub(super) async fn get_proposal(shared: &Arc<Shared>, caller: &Caller, named: Named) -> Result<Proposal> {
    let workspace = caller.workspace(shared, &named.workspace)?;
    shared.name("proposal", &named.name)?;
    let stored = shared.fleet.proposal(&workspace, &named.name).await?;
    let mut proposal = parse(&stored.content)?;
    // Only the supervisor knows its credentials and pinned hosts, so its warnings are kept beside ours.
    let theirs = std::mem::take(&mut proposal.review).flags;
    proposal.review = match try_out(shared, &workspace, &stored.sandbox, &proposal).await? {
        Ok(trial) => trial.review,
        Err(problem) => Review { problem: Some(problem), ..Review::default() },
    };
    let more: Vec<_> = theirs.into_iter().filter(|flag| !proposal.review.flags.contains(flag)).collect();
    proposal.review.flags.extend(more);
    let content = serde_json::to_vec(&proposal).map_err(invalid)?;
    shared.limits.check(PROPOSAL_BYTES, content.len()).map_err(too_large("the proposal's review"))?;
    shared.fleet.shown(&workspace, &stored.id, &content).await?;
    Ok(describe(fleet::Proposal { content, ..stored }))
}

pub(super) async fn decide_proposal(shared: &Arc<Shared>, caller: &Caller, decision: Decision) -> Result<Pushed> {
    let (workspace, id) = (caller.workspace(shared, &decision.workspace)?, &decision.id);
    shared.name("proposal", id)?;
    shared.text("the reason", &decision.reason)?;
    if !decision.approve {
        shared.fleet.reject(&workspace, id, &decision.reason).await?;
        return Ok(Pushed::default());
    }
    let stored = shared.fleet.proposal(&workspace, id).await?;
    let proposal = parse(&stored.content)?;
    let trial = try_out(shared, &workspace, &stored.sandbox, &proposal).await?.map_err(Status::failed_precondition)?;
    let (seen, now_means) = (&proposal.review, &trial.review);
    if now_means.changes != seen.changes || now_means.flags.iter().any(|flag| !seen.flags.contains(flag)) {
        let changed = format!("this does not mean what it was said to: see `weir proposals show {id}`");
        return Err(Status::failed_precondition(changed).into());
    }
    let (revision, warnings) = compile(shared, "policy".into(), trial.text.into()).await?;
    let (author, note) = (caller.token().id.clone(), format!("proposal {id}"));
    let revision = NewRevision { author, note, created: now(), ..revision };
    let version = shared.fleet.approve(&workspace, &stored, trial.base, &revision).await?;
    shared.hub.look_now();
    Ok(Pushed { version, warnings })
}

/// The inner error says why it cannot be added.
async fn try_out(
    shared: &Arc<Shared>,
    workspace: &str,
    sandbox: &str,
    proposal: &weir_advisor::Proposal,
) -> Result<Result<Trial, String>> {
    let Some(base) = shared.fleet.effective(workspace, sandbox).await? else {
        return Ok(
            Err("the sandbox's policy is not the gateway's: approve it on its own machine, with --local".into()),
        );
    };
    let (turn, entry) = (Arc::clone(&shared.compiling).lock_owned().await, proposal.entry.clone());
    let trying = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        entry.vet()?;
        let amended = weir_advisor::add(&String::from_utf8_lossy(&base.content.text), &entry)?;
        Ok(Trial { base: base.id, review: Review::of(&amended, &Surroundings::default()), text: amended.text })
    });
    let tried: Result<_, String> = trying.await.map_err(|_| Status::internal("the proposal could not be tried"))?;
    Ok(tried.map_err(|why| cut(&why, shared.limits.size(weir_limits::gateway::TEXT_BYTES)).into()))
}

fn parse(json: &[u8]) -> Result<weir_advisor::Proposal> {
    serde_json::from_slice(json).map_err(|_| invalid("a proposal is malformed"))
}

fn describe(fleet::Proposal { id, sandbox, content, .. }: fleet::Proposal) -> Proposal {
    Proposal { id, sandbox, json: content.into() }
}
