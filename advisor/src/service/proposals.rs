//! This module stores proposals, which are policy entries that the AI agent in the sandbox asks
//! for, from their submission until a person approves or rejects them.

use sha2::{Digest, Sha256};
use weir_limits::advisor::{DECIDED_PROPOSALS, PENDING_PROPOSALS, PROPOSAL_PARTS};
use weir_limits::lock;

use super::advisor::{Advisor, new_id};
use crate::draft::EntryDraft;
use crate::edit::add_entry;
use crate::error::AdvisorError;
use crate::proposal::{Proposal, ProposalStatus};
use crate::review::ChangeReview;

/// The result of adding a proposed entry to a copy of the running policy.
struct DryRun {
    new_text: String,
    review: ChangeReview,
    /// Holds the value for [`Proposal::hashes`].
    hashes: [String; 2],
}

impl Advisor {
    /// Returns whether policy.local is served.
    pub fn accepts_proposals(&self) -> bool {
        self.limits.get(PENDING_PROPOSALS) > 0 && self.store().is_ok()
    }

    /// Returns all stored proposals, the oldest first.
    pub fn proposals(&self) -> Vec<Proposal> {
        lock(&self.proposals).clone()
    }

    /// Counts the proposals that are waiting for a decision.
    pub(super) fn pending_proposal_count(&self) -> usize {
        lock(&self.proposals)
            .iter()
            .filter(|proposal| proposal.is_pending())
            .count()
    }

    /// Returns a copy of the proposal `id`.
    pub(super) fn find_proposal(&self, id: &str) -> Result<Proposal, AdvisorError> {
        let found = lock(&self.proposals)
            .iter()
            .find(|proposal| proposal.id == id)
            .cloned();
        found.ok_or_else(|| AdvisorError::UnknownProposal(id.into()))
    }

    /// Stores a new proposal and returns its id. If the same entry is already pending, it returns
    /// that proposal's id.
    pub(super) async fn propose(
        &self,
        entry: EntryDraft,
        intent: &str,
    ) -> Result<String, AdvisorError> {
        if let Some(id) = self.find_pending_duplicate(&entry) {
            return Ok(id);
        }
        self.limits
            .check(PENDING_PROPOSALS, self.pending_proposal_count() + 1)?;
        self.limits.check(PROPOSAL_PARTS, entry.part_count())?;
        entry.validate_proposal()?;
        let DryRun { review, hashes, .. } = self.dry_run(&entry).await?;

        // Other proposals may have arrived during the dry run.
        if let Some(id) = self.find_pending_duplicate(&entry) {
            return Ok(id);
        }
        self.limits
            .check(PENDING_PROPOSALS, self.pending_proposal_count() + 1)?;

        let id = new_id();
        lock(&self.proposals).push(Proposal {
            id: id.clone(),
            status: ProposalStatus::Pending,
            intent: intent.into(),
            entry,
            review,
            rejection_reason: String::new(),
            hashes,
        });
        self.notify_proposals_changed();
        Ok(id)
    }

    fn find_pending_duplicate(&self, entry: &EntryDraft) -> Option<String> {
        let proposals = lock(&self.proposals);
        let duplicate = proposals
            .iter()
            .find(|proposal| proposal.is_pending() && proposal.entry == *entry)?;
        Some(duplicate.id.clone())
    }

    /// Returns the proposal `id`. If it is pending, its review is first updated against the current
    /// policy.
    pub async fn show(&self, id: &str) -> Result<Proposal, AdvisorError> {
        let proposal = self.find_proposal(id)?;
        if !proposal.is_pending() {
            return Ok(proposal);
        }

        let result = self.dry_run(&proposal.entry).await;
        self.update_proposal(id, |proposal| {
            // It may have been decided during the dry run.
            if !proposal.is_pending() {
                return;
            }
            match result {
                Ok(dry_run) => {
                    proposal.review = dry_run.review;
                    proposal.hashes = dry_run.hashes;
                }
                Err(error) => proposal.review.problem = Some(error.to_string()),
            }
        })
    }

    /// Adds the proposed entry to the running policy, unless its effect has changed since it was
    /// last shown.
    pub async fn approve(&self, id: &str) -> Result<Proposal, AdvisorError> {
        let _amend_guard = self.amend_lock.lock().await;
        let proposal = self.require_pending(id)?;
        let base_text = self.store()?.text();

        let DryRun {
            new_text,
            review,
            hashes,
        } = self.dry_run(&proposal.entry).await?;
        if review.changes != proposal.review.changes || review.warnings != proposal.review.warnings
        {
            return Err(AdvisorError::ReviewOutdated(id.into()));
        }
        // It may have been rejected during the dry run.
        self.require_pending(id)?;

        self.apply_policy(&base_text, new_text).await?;
        self.update_proposal(id, |proposal| {
            proposal.status = ProposalStatus::Approved;
            proposal.review = review;
            proposal.hashes = hashes;
        })
    }

    /// Marks a proposal as approved without changing the policy. This is for an entry that the
    /// gateway, the server that holds a fleet's policies, has already added.
    pub fn mark_approved(&self, id: &str) -> Result<Proposal, AdvisorError> {
        self.require_pending(id)?;
        self.update_proposal(id, |proposal| proposal.status = ProposalStatus::Approved)
    }

    /// Rejects a proposal, with a reason that the agent is shown.
    pub fn reject(&self, id: &str, reason: &str) -> Result<Proposal, AdvisorError> {
        self.require_pending(id)?;
        self.update_proposal(id, |proposal| {
            proposal.status = ProposalStatus::Rejected;
            proposal.rejection_reason = reason.into();
        })
    }

    fn require_pending(&self, id: &str) -> Result<Proposal, AdvisorError> {
        let proposal = self.find_proposal(id)?;
        if !proposal.is_pending() {
            return Err(AdvisorError::AlreadyDecided {
                id: id.into(),
                status: proposal.status,
            });
        }
        Ok(proposal)
    }

    /// Adds `entry` to a copy of the running policy, checks that the copy loads, and reviews the
    /// difference.
    async fn dry_run(&self, entry: &EntryDraft) -> Result<DryRun, AdvisorError> {
        let entry = entry.clone();
        self.run_on_worker(move |store| {
            let current_text = store.text();
            let amended = add_entry(&current_text, &entry)?;
            store.validate(&amended.text).map_err(AdvisorError::Store)?;
            Ok(DryRun {
                review: ChangeReview::new(&amended, &store.operator_context()),
                hashes: [sha256_hex(&current_text), sha256_hex(&amended.text)],
                new_text: amended.text,
            })
        })
        .await
    }

    /// Applies `change` to the proposal `id` and returns the result. If too many decided proposals
    /// are then stored, the oldest other one is evicted.
    fn update_proposal(
        &self,
        id: &str,
        change: impl FnOnce(&mut Proposal),
    ) -> Result<Proposal, AdvisorError> {
        let mut proposals = lock(&self.proposals);
        let proposal = proposals
            .iter_mut()
            .find(|proposal| proposal.id == id)
            .ok_or(AdvisorError::ProposalEvicted)?;
        change(proposal);
        let updated = proposal.clone();

        let decided_count = proposals
            .iter()
            .filter(|proposal| !proposal.is_pending())
            .count();
        if self.limits.check(DECIDED_PROPOSALS, decided_count).is_err()
            && let Some(oldest) = proposals
                .iter()
                .position(|proposal| !proposal.is_pending() && proposal.id != id)
        {
            proposals.remove(oldest);
        }
        drop(proposals);

        self.notify_proposals_changed();
        Ok(updated)
    }

    fn notify_proposals_changed(&self) {
        self.limits
            .level(PENDING_PROPOSALS, self.pending_proposal_count());
        self.notify_change();
    }
}

/// Returns the SHA-256 of `text` in lower-case hex.
pub(super) fn sha256_hex(text: &str) -> String {
    weir_text::hex(Sha256::digest(text))
}
