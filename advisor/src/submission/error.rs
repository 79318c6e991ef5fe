//! This module defines the reasons for rejecting a proposal, which is a policy entry that the AI
//! agent in the sandbox asks for. The messages are sent back to the agent.

use weir_policy::AllowFlagError;

use crate::text::clipped;

/// A message quotes at most this much of a host or of a JSON error.
const LONG_COLUMNS: usize = 300;
/// A message quotes at most this much of a path or of an address range.
const SHORT_COLUMNS: usize = 100;

/// Explains why a proposal is malformed, or asks for something that no proposal may have.
#[derive(Debug, thiserror::Error)]
pub enum ProposalError {
    /// The body is not JSON of the expected form.
    #[error("{}", clipped(&.0.to_string(), LONG_COLUMNS))]
    Json(#[from] serde_json::Error),
    /// The body proposes nothing.
    #[error("`operations` is empty")]
    NoOperations,
    /// An operation gives its entry no name.
    #[error("`addRule` needs `ruleName` or `rule.name`")]
    NoName,
    /// An operation has no endpoints.
    #[error("`rule.endpoints` is empty")]
    NoEndpoints,
    /// An endpoint has no host or no port.
    #[error("an endpoint needs `host`, and `port` or `ports`")]
    NoDestination,
    /// The path of an allow rule contains `?`.
    #[error("the `path` of a rule may not contain a query")]
    QueryInPath,
    /// This item of `binaries` is not an absolute path, so it could never match.
    #[error("a program is known by its absolute path, which {} is not", clipped(.0, SHORT_COLUMNS))]
    RelativeBinary(String),
    /// This host is one that [`is_forbidden_host`](crate::is_forbidden_host) rejects.
    #[error("{} is this machine's loopback or a blocked address, which no proposal opens", clipped(.0, LONG_COLUMNS))]
    ForbiddenHost(String),
    /// An endpoint's `host` is neither a host nor a valid pattern.
    #[error("{} is not a host: {source}", clipped(.host, LONG_COLUMNS))]
    InvalidHost {
        /// Holds the text that the agent sent.
        host: String,
        /// Says what is wrong with the text.
        source: AllowFlagError,
    },
    /// This item of `allowed_ips` is malformed, or includes addresses that are always blocked.
    #[error("{} is not an address range, or includes loopback or blocked addresses", clipped(.0, SHORT_COLUMNS))]
    InvalidRange(String),
    /// An endpoint's `access` is not a preset.
    #[error("`access` is read-only, read-write or full")]
    InvalidAccess,
    /// An endpoint lacks the mark that keeps its name from resolving to an internal address.
    #[error("each endpoint of a proposal has `proposed: true`")]
    NotMarkedProposed,
}
