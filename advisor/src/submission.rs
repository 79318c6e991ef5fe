//! This module parses the rules that an agent proposes through `POST /v1/proposals`, and rejects
//! those that nobody may approve.

mod error;
mod parse;
mod validate;

pub use self::error::ProposalError;
pub use self::parse::Submission;
pub use self::validate::is_forbidden_host;
