//! This module defines the error of the [`Advisor`](crate::Advisor)'s operations.
//!
//! The advisor adds rules to a running policy in two ways. Under `--ask`, a denied request waits as
//! a *question* until the operator (the person who runs weir) answers it. The AI agent in the
//! sandbox can also submit a *proposal*, which the operator approves or rejects.

use weir_limits::Exceeded;
use weir_text::escape_to_ascii;

use crate::edit::EditError;
use crate::proposal::ProposalStatus;
use crate::store::PolicyStoreError;
use crate::submission::ProposalError;

/// Explains why a question could not be answered, a proposal could not be handled, or a rule could
/// not be added.
#[derive(Debug, thiserror::Error)]
pub enum AdvisorError {
    /// The advisor has not been given a policy store.
    #[error("this supervisor's policy cannot be changed")]
    NoPolicyStore,
    /// The policy was reloaded after the new text had been prepared from it.
    #[error("the policy changed while the rule was being added; try again")]
    PolicyChanged,
    /// No waiting question has this id.
    #[error("no question with the id {} is waiting", escape_to_ascii(.0))]
    UnknownQuestion(String),
    /// The operator answered `always`, which adds a rule to the policy, but the request cannot be
    /// expressed as a rule.
    #[error("this request cannot be expressed as a rule")]
    NoRuleForRequest,
    /// No stored proposal has this id.
    #[error("there is no proposal {}", escape_to_ascii(.0))]
    UnknownProposal(String),
    /// The proposal was evicted from the bounded list of decided proposals while it was being
    /// handled.
    #[error("the proposal is no longer stored")]
    ProposalEvicted,
    /// The proposal is no longer pending.
    #[error("proposal {id} has been {status} already")]
    AlreadyDecided {
        /// Identifies the proposal.
        id: String,
        /// Gives the earlier decision.
        status: ProposalStatus,
    },
    /// The proposal with this id would now have another effect than the one that the operator was
    /// shown.
    #[error(
        "the policy has changed, so this proposal now has a different effect: \
         see `weir proposals show {0}`"
    )]
    ReviewOutdated(String),
    /// The proposal is malformed, or asks for something that nobody may approve.
    #[error(transparent)]
    InvalidProposal(#[from] ProposalError),
    /// The rules could not be written into the policy's text.
    #[error(transparent)]
    Edit(#[from] EditError),
    /// The policy store rejected the new text, or failed to apply it.
    #[error(transparent)]
    Store(PolicyStoreError),
    /// A limit was exceeded.
    #[error(transparent)]
    Limit(#[from] Exceeded),
}
