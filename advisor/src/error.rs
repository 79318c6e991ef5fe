//! This module defines the error of the [`Advisor`](crate::Advisor)'s operations.

use weir_limits::Exceeded;
use weir_text::escape_to_ascii;

use crate::edit::EditError;
use crate::proposal::ProposalStatus;
use crate::store::PolicyStoreError;
use crate::submission::ProposalError;

/// Explains why a question could not be answered, a proposal could not be handled, or a rule could not be added.
#[derive(Debug, thiserror::Error)]
pub enum AdvisorError {
    /// The advisor has not been given a policy store.
    #[error("this supervisor's policy cannot be changed")]
    NoPolicyStore,
    /// The policy was reloaded after the new text had been prepared from it.
    #[error("the policy changed while the rule was being added; try again")]
    PolicyChanged,
    /// No waiting question has this id.
    #[error("no question {} waits", escape_to_ascii(.0))]
    UnknownQuestion(String),
    /// The operator answered `always`, but the request cannot be expressed as a rule.
    #[error("no rule can name this request")]
    NoRuleForRequest,
    /// No stored proposal has this id.
    #[error("there is no proposal {}", escape_to_ascii(.0))]
    UnknownProposal(String),
    /// The proposal was evicted while it was being handled.
    #[error("the proposal has gone")]
    ProposalEvicted,
    /// The proposal is no longer pending.
    #[error("proposal {id} has been {status} already")]
    AlreadyDecided {
        /// Identifies the proposal.
        id: String,
        /// Gives the earlier decision.
        status: ProposalStatus,
    },
    /// The proposal with this id would now have another effect than the one that the operator was shown.
    #[error("the policy has changed, and so has what this means: see `weir proposals show {0}`")]
    ReviewOutdated(String),
    /// The proposal is not acceptable.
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
