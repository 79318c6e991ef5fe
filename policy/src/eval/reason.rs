//! This module lists the reasons for which a policy denies traffic, with a stable code and a
//! message for each.

use std::fmt;

use weir_l7::{ContentError, TargetError};

/// Says why a policy denies traffic. No variant holds text from a peer, so a reason is always safe
/// to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DenyReason {
    /// No endpoint matches the host.
    HostNotListed,
    /// An endpoint matches the host, but none has this port.
    PortNotListed,
    /// An entry matches the destination, but none is for this program.
    BinaryNotListed,
    /// The entries for the destination name specific programs, and the caller could not be
    /// identified.
    CallerUnknown,
    /// The endpoint's `allowed_ips` has an item that is malformed or always blocked.
    InvalidAllowedIps,
    /// The request's path is outside the `path` of every endpoint.
    NoEndpointPath,
    /// A request to a `websocket` endpoint is not an upgrade.
    UpgradeRequired,
    /// A binary WebSocket message was sent where operation rules apply.
    BinaryMessage,
    /// No allow rule matches the method, path and query.
    NoRule,
    /// No allow rule matches a JSON-RPC or MCP method.
    NoMethodRule,
    /// No allow rule matches an MCP tool with these arguments.
    NoToolRule,
    /// The MCP revision is not among `mcp.versions`.
    RevisionNotListed,
    /// No allow rule covers a GraphQL operation.
    NoOperationRule,
    /// The endpoint does not know a persisted GraphQL query.
    UnregisteredQuery,
    /// A push would create or move a ref that `git.push` does not list.
    RefNotListed,
    /// A push would delete a ref that `git.delete` does not list.
    RefDeletion,
    /// A deny rule matches.
    DenyRule,
    /// The rules need the path or the query, and it is malformed or ambiguous.
    InvalidTarget(TargetError),
    /// The rules need the body, and it is malformed, ambiguous or over a limit.
    InvalidContent(ContentError),
}

impl DenyReason {
    /// Returns the stable code that appears in JSON output.
    pub fn code(self) -> &'static str {
        match self {
            Self::HostNotListed => "host_not_listed",
            Self::PortNotListed => "port_not_listed",
            Self::BinaryNotListed => "binary_not_listed",
            Self::CallerUnknown => "caller_unknown",
            Self::InvalidAllowedIps => "broken_allowed_ips",
            Self::NoEndpointPath => "no_endpoint_path",
            Self::UpgradeRequired => "upgrade_required",
            Self::BinaryMessage => "binary_message",
            Self::NoRule | Self::NoMethodRule | Self::NoToolRule | Self::NoOperationRule => {
                "no_rule"
            }
            Self::RevisionNotListed => "revision_not_listed",
            Self::UnregisteredQuery => "unregistered_query",
            Self::RefNotListed => "ref_not_listed",
            Self::RefDeletion => "ref_deletion",
            Self::DenyRule => "deny_rule",
            Self::InvalidTarget(_) => "bad_target",
            Self::InvalidContent(_) => "bad_content",
        }
    }

    /// Returns whether one more allow rule would permit the traffic. `--learn` and `--ask` apply
    /// only to such denials.
    pub fn is_missing_rule(self) -> bool {
        matches!(
            self,
            Self::HostNotListed
                | Self::PortNotListed
                | Self::BinaryNotListed
                | Self::CallerUnknown
                | Self::NoEndpointPath
                | Self::NoRule
                | Self::NoMethodRule
                | Self::NoToolRule
                | Self::NoOperationRule
        )
    }
}

impl fmt::Display for DenyReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = match self {
            Self::HostNotListed => "the policy does not list this host",
            Self::PortNotListed => "the policy lists this host, but not this port",
            Self::BinaryNotListed => {
                "the policy allows this destination only to other programs (see `binaries`)"
            }
            Self::CallerUnknown => {
                "the calling program could not be identified, \
                 and the policy allows this destination only to named `binaries`"
            }
            Self::InvalidAllowedIps => {
                "the endpoint's `allowed_ips` holds a malformed or always-blocked entry"
            }
            Self::NoEndpointPath => {
                "no endpoint for this destination has a `path` that covers the request"
            }
            Self::UpgradeRequired => {
                "this is a `websocket` endpoint, which takes only WebSocket upgrades"
            }
            Self::BinaryMessage => {
                "GraphQL operation rules apply here, and a binary message would get past them"
            }
            Self::NoRule => "no rule of the policy allows this method, path and query",
            Self::NoMethodRule => "no rule of the policy allows this JSON-RPC method",
            Self::NoToolRule => "no rule of the policy allows this tool with these arguments",
            Self::RevisionNotListed => {
                "this revision of MCP is not among the endpoint's `mcp.versions`"
            }
            Self::NoOperationRule => {
                "no rule of the policy allows this GraphQL operation with all of its root fields"
            }
            Self::UnregisteredQuery => {
                "a persisted query needs `persisted_queries: allow_registered` \
                 and an entry in `graphql_persisted_queries`"
            }
            Self::RefNotListed => "the policy's `git.push` does not list the ref",
            Self::RefDeletion => {
                "the policy's `git.delete` does not list the ref, so it may not be deleted"
            }
            Self::DenyRule => "a deny rule of the policy forbids this request",
            Self::InvalidTarget(error) => return error.fmt(f),
            Self::InvalidContent(error) => return error.fmt(f),
        };
        f.write_str(message)
    }
}
