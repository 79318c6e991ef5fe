//! A proposal is a policy entry that the AI agent in a sandbox has asked for, and that a person
//! approves or rejects.
//!
//! Proposals are sent to `weir proposals` as JSON, and are stored by the gateway (the optional
//! server for a fleet of sandboxes), so their serialized field names must not change.

use std::fmt;

use serde::{Deserialize, Serialize};
use weir_text::escape_to_ascii;

use crate::draft::{EndpointDraft, EntryDraft};
use crate::review::ChangeReview;

/// One entry that an agent would like the policy to have.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    /// Identifies the proposal. The policy.local API calls this `chunk_id`.
    pub id: String,
    /// Says whether the proposal has been decided.
    pub status: ProposalStatus,
    /// Holds the agent's explanation, which nobody has verified.
    pub intent: String,
    /// Holds the entry that the agent asked for.
    pub entry: EntryDraft,
    /// Describes the entry's effect, as of when the proposal arrived or was last shown.
    pub review: ChangeReview,
    /// Holds the reason that the operator gave for a rejection, which the agent can read.
    pub rejection_reason: String,
    /// Holds the SHA-256 of the policy that the review was made against, and then that of the
    /// policy with the entry added.
    pub hashes: [String; 2],
}

/// The state of a proposal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProposalStatus {
    /// The proposal is waiting for a decision.
    Pending,
    /// The entry has been added to the running policy.
    Approved,
    /// The operator has rejected the proposal.
    Rejected,
}

impl Proposal {
    /// Returns the destinations of the proposed entry, as one line of printable ASCII.
    pub fn destinations(&self) -> String {
        let destinations: Vec<_> = self
            .entry
            .endpoints
            .iter()
            .map(EndpointDraft::destination)
            .collect();
        escape_to_ascii(&destinations.join(" "))
    }

    /// Returns whether the proposal is still waiting for a decision.
    pub(crate) fn is_pending(&self) -> bool {
        self.status == ProposalStatus::Pending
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

/// Formats the proposal for `weir proposals show`. The output is safe to print on a terminal.
impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ChangeReview {
            changes,
            warnings: flags,
            added,
            problem,
        } = &self.review;
        let id = escape_to_ascii(&self.id);
        let name = escape_to_ascii(&self.entry.name);
        writeln!(f, "Proposal {id} ({name}): {}", self.status)?;

        write_section(
            f,
            "The agent says, and weir has not checked:",
            [&self.intent],
        )?;
        write_section(f, "The policy gains:", added.lines())?;
        write_section(f, "With it:", changes)?;
        write_section(f, "Take care:", flags)?;
        write_section(
            f,
            "It cannot be approved as the policy is now:",
            problem.as_deref().unwrap_or("").lines(),
        )?;
        write_section(f, "Rejected because:", [&self.rejection_reason])
    }
}

/// Writes a title followed by escaped, indented lines. It writes nothing if all the lines are
/// blank.
fn write_section(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    lines: impl IntoIterator<Item = impl AsRef<str>>,
) -> fmt::Result {
    let body: String = lines
        .into_iter()
        .map(|line| format!("  {}\n", escape_to_ascii(line.as_ref())))
        .collect();
    if body.trim().is_empty() {
        Ok(())
    } else {
        write!(f, "\n{title}\n{body}")
    }
}
