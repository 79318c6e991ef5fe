//! Proposals, from their arrival to a person's decision.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use weir_limits::advisor::{DECIDED_PROPOSALS, PENDING_PROPOSALS, PROPOSAL_PARTS};
use weir_text::escape_to_ascii;

use crate::draft::EntryDraft;
use crate::edit::{self, AmendedPolicy};
use crate::review::ChangeReview;
use crate::{Advisor, lock, new_id};

/// One entry that an agent would like the policy to have.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    /// Its `chunk_id`.
    pub id: String,
    /// Where it stands.
    pub status: ProposalStatus,
    /// Why the agent says that it wants it.
    pub intent: String,
    /// What it asked for.
    pub entry: EntryDraft,
    /// What that would change, as of when it came or was last shown.
    pub review: ChangeReview,
    /// What the person said, for the agent to read.
    pub rejection_reason: String,
    /// The SHA-256 of the policy that it was reviewed against, and of that policy with it.
    pub hashes: [String; 2],
}

/// Where a proposal stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProposalStatus {
    /// It waits for a person.
    Pending,
    /// It is in force.
    Approved,
    /// A person has refused it.
    Rejected,
}

impl Advisor {
    /// Whether policy.local is served.
    pub fn accepts_proposals(&self) -> bool {
        self.limits.get(PENDING_PROPOSALS) > 0 && self.book.get().is_some()
    }

    /// All that are kept, the oldest first.
    pub fn proposals(&self) -> Vec<Proposal> {
        lock(&self.proposals).clone()
    }

    pub(crate) fn pending(&self) -> usize {
        lock(&self.proposals).iter().filter(|proposal| proposal.status == ProposalStatus::Pending).count()
    }

    pub(crate) fn proposal(&self, id: &str) -> Result<Proposal, String> {
        let found = lock(&self.proposals).iter().find(|proposal| proposal.id == id).cloned();
        found.ok_or_else(|| format!("there is no proposal {}", escape_to_ascii(id)))
    }

    /// Gives its id, which is that of its twin if one is pending.
    pub(crate) async fn propose(&self, entry: EntryDraft, intent: &str) -> Result<String, String> {
        if let Some(twin) = self.twin_or_room(&entry)? {
            return Ok(twin);
        }
        self.limits.check(PROPOSAL_PARTS, entry.parts()).map_err(|long| long.to_string())?;
        entry.validate_proposal()?;
        let (_, review, hashes) = self.try_out(&entry).await?;
        // Other proposals may have come meanwhile.
        if let Some(twin) = self.twin_or_room(&entry)? {
            return Ok(twin);
        }
        let (id, intent, rejection_reason) = (new_id(), intent.into(), String::new());
        let proposal = Proposal {
            id: id.clone(),
            status: ProposalStatus::Pending,
            intent,
            entry,
            review,
            rejection_reason,
            hashes,
        };
        lock(&self.proposals).push(proposal);
        self.proposals_changed();
        Ok(id)
    }

    /// The id of a pending proposal with the same entry. If there is none, there must be room for one more.
    fn twin_or_room(&self, entry: &EntryDraft) -> Result<Option<String>, String> {
        let is_twin = |other: &&Proposal| other.status == ProposalStatus::Pending && other.entry == *entry;
        if let Some(twin) = lock(&self.proposals).iter().find(is_twin) {
            return Ok(Some(twin.id.clone()));
        }
        self.limits.check(PENDING_PROPOSALS, self.pending() + 1).map_err(|full| full.to_string())?;
        Ok(None)
    }

    /// The proposal, reviewed against the policy as that is now.
    pub async fn show(&self, id: &str) -> Result<Proposal, String> {
        let proposal = self.proposal(id)?;
        if proposal.status != ProposalStatus::Pending {
            return Ok(proposal);
        }
        let tried = self.try_out(&proposal.entry).await;
        self.update(id, |proposal| match tried {
            _ if proposal.status != ProposalStatus::Pending => {}
            Ok((_, review, hashes)) => (proposal.review, proposal.hashes) = (review, hashes),
            Err(problem) => proposal.review.problem = Some(problem),
        })
    }

    /// Puts it in force, unless the policy has since changed in a way that changes what it means.
    pub async fn approve(&self, id: &str) -> Result<Proposal, String> {
        let _alone = self.amending.lock().await;
        let (proposal, base) = (self.undecided(id)?, self.book()?.text());
        let (amended, review, hashes) = self.try_out(&proposal.entry).await?;
        if (&review.changes, &review.flags) != (&proposal.review.changes, &proposal.review.flags) {
            return Err(format!("the policy has changed, and so has what this means: see `weir proposals show {id}`"));
        }
        // It may have been rejected meanwhile.
        self.undecided(id)?;
        self.amend(&base, amended.text).await?;
        self.update(id, |proposal| {
            (proposal.status, proposal.review, proposal.hashes) = (ProposalStatus::Approved, review, hashes)
        })
    }

    /// For a proposal that has been put in force by other means.
    pub fn mark_approved(&self, id: &str) -> Result<Proposal, String> {
        self.undecided(id)?;
        self.update(id, |proposal| proposal.status = ProposalStatus::Approved)
    }

    /// The agent is shown `reason`.
    pub fn reject(&self, id: &str, reason: &str) -> Result<Proposal, String> {
        self.undecided(id)?;
        self.update(id, |proposal| {
            (proposal.status, proposal.rejection_reason) = (ProposalStatus::Rejected, reason.into())
        })
    }

    fn undecided(&self, id: &str) -> Result<Proposal, String> {
        match self.proposal(id)? {
            proposal if proposal.status == ProposalStatus::Pending => Ok(proposal),
            proposal => Err(format!("proposal {id} has been {} already", proposal.status)),
        }
    }

    async fn try_out(&self, entry: &EntryDraft) -> Result<(AmendedPolicy, ChangeReview, [String; 2]), String> {
        let entry = entry.clone();
        self.with_book(move |book| {
            let current = book.text();
            let amended = edit::add_entry(&current, &entry)?;
            book.validate(&amended.text)?;
            let (review, hashes) =
                (ChangeReview::new(&amended, &book.operator_context()), [&*current, &amended.text].map(hash));
            Ok((amended, review, hashes))
        })
        .await
    }

    fn update(&self, id: &str, change: impl FnOnce(&mut Proposal)) -> Result<Proposal, String> {
        let mut all = lock(&self.proposals);
        let place = all.iter().position(|proposal| proposal.id == id).ok_or("the proposal has gone")?;
        change(&mut all[place]);
        let changed = all[place].clone();
        let is_decided = |proposal: &Proposal| proposal.status != ProposalStatus::Pending;
        if self.limits.check(DECIDED_PROPOSALS, all.iter().filter(|proposal| is_decided(proposal)).count()).is_err()
            && let Some(oldest) = all.iter().position(|proposal| is_decided(proposal) && proposal.id != id)
        {
            all.remove(oldest);
        }
        drop(all);
        self.proposals_changed();
        Ok(changed)
    }

    fn proposals_changed(&self) {
        self.limits.level(PENDING_PROPOSALS, self.pending());
        self.changed.send_replace(());
    }
}

pub(crate) fn hash(text: &str) -> String {
    weir_text::hex(Sha256::digest(text))
}

impl Proposal {
    /// Its destinations, on one line.
    pub fn destinations(&self) -> String {
        escape_to_ascii(&self.entry.endpoints.iter().map(|endpoint| endpoint.place()).collect::<Vec<_>>().join(" "))
    }
}

impl fmt::Display for ProposalStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pending => "pending",
            Self::Approved => "approved",
            Self::Rejected => "rejected",
        })
    }
}

/// For a terminal.
impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ChangeReview { changes, flags, added, problem } = &self.review;
        writeln!(f, "Proposal {} ({}): {}", escape_to_ascii(&self.id), escape_to_ascii(&self.entry.name), self.status)?;
        let mut section = |title: &str, lines: Vec<&str>| {
            let lines: String = lines.iter().map(|line| format!("  {}\n", escape_to_ascii(line))).collect();
            if lines.trim().is_empty() { Ok(()) } else { write!(f, "\n{title}\n{lines}") }
        };
        section("The agent says, and weir has not checked:", vec![&self.intent])?;
        section("The policy gains:", added.lines().collect())?;
        section("With it:", changes.iter().map(String::as_str).collect())?;
        section("Take care:", flags.iter().map(String::as_str).collect())?;
        section("It cannot be approved as the policy is now:", problem.iter().flat_map(|why| why.lines()).collect())?;
        section("Rejected because:", vec![&self.rejection_reason])
    }
}
