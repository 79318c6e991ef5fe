//! What a policy answers.

use std::fmt;
use std::sync::Arc;

use weir_l7::{ContentError, Target, TargetError};

use crate::eval::body::BodyInspection;

/// The answer for one request.
#[derive(Clone, Debug)]
pub struct Decision {
    /// Whether it goes on.
    pub verdict: Verdict,
    /// The rule that decided, or the endpoint if no rule did.
    pub source: RuleSource,
    /// The target to send instead, where a path rule judged it and it had `.` or `..` segments to resolve.
    pub rewritten_target: Option<Target>,
    /// If set, only the head has passed: nothing may be sent until [`Grant::body`](crate::Grant::body) allows it too.
    pub inspection: Option<BodyInspection>,
}

impl Decision {
    /// A decision that changes nothing in the request, and leaves nothing to judge.
    pub(crate) fn new(verdict: Verdict, source: RuleSource) -> Self {
        Self { verdict, source, rewritten_target: None, inspection: None }
    }
}

/// Whether a request goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The policy allows it.
    Allow,
    /// It breaks the rules of an endpoint that is in audit mode: it goes on, and is logged as a violation.
    Audit(DenyReason),
    /// It is refused.
    Deny(DenyReason),
}

/// The refusal of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    /// Why.
    pub reason: DenyReason,
    /// The endpoint that came nearest to allowing it.
    pub source: Option<RuleSource>,
}

/// Where a decision was written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RuleSource {
    /// The entry's key in `network_policies`, or `--allow`.
    pub entry: Arc<str>,
    /// The line of the rule or the endpoint. The flag has none.
    pub line: Option<u32>,
    /// Whether the endpoint has an `access` preset, and so cannot be given `rules` as well.
    pub has_preset: bool,
}

impl RuleSource {
    /// A source that is no line of a file, such as a flag.
    pub fn named(name: &str) -> Self {
        Self { entry: name.into(), line: None, has_preset: false }
    }

    /// Whether this is `--allow`, and no entry of the file.
    pub fn is_allow_flag(&self) -> bool {
        *self.entry == *crate::matcher::allow_flag::ALLOW_FLAG
    }

    /// Another line of the same entry.
    pub(crate) fn at_line(&self, line: u32) -> Self {
        Self { line: Some(line), ..self.clone() }
    }
}

/// Why traffic is refused. None holds text of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DenyReason {
    /// No endpoint names the host.
    HostNotListed,
    /// Some endpoint names the host, but none with this port.
    PortNotListed,
    /// Some entry names the destination, but none for this program.
    BinaryNotListed,
    /// The entries for the destination name programs, and the caller is not known.
    CallerUnknown,
    /// The endpoint's `allowed_ips` has an entry that is malformed, or that is always blocked.
    InvalidAllowedIps,
    /// The path is outside the `path` of every endpoint.
    NoEndpointPath,
    /// An ordinary request to a `websocket` endpoint.
    UpgradeRequired,
    /// A binary WebSocket message where operation rules apply.
    BinaryMessage,
    /// No allow rule matches.
    NoRule,
    /// No allow rule matches a JSON-RPC or MCP method.
    NoMethodRule,
    /// No allow rule matches an MCP tool with these arguments.
    NoToolRule,
    /// The MCP revision is not among `mcp.versions`.
    RevisionNotListed,
    /// No allow rule covers a GraphQL operation.
    NoOperationRule,
    /// A persisted GraphQL query that the endpoint does not know.
    UnregisteredQuery,
    /// A push would create or move a ref that `git.push` does not list.
    RefNotListed,
    /// A push would delete a ref that `git.delete` does not list.
    RefDeletion,
    /// A deny rule matches.
    DenyRule,
    /// The rules need the path or the query, and it has no single reading.
    InvalidTarget(TargetError),
    /// The rules need the body, and it has no single reading or passes a bound.
    InvalidContent(ContentError),
}

impl DenyReason {
    /// A stable name, for programs.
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
            Self::NoRule | Self::NoMethodRule | Self::NoToolRule | Self::NoOperationRule => "no_rule",
            Self::RevisionNotListed => "revision_not_listed",
            Self::InvalidContent(_) => "bad_content",
            Self::UnregisteredQuery => "unregistered_query",
            Self::RefNotListed => "ref_not_listed",
            Self::RefDeletion => "ref_deletion",
            Self::DenyRule => "deny_rule",
            Self::InvalidTarget(_) => "bad_target",
        }
    }
}

impl fmt::Display for DenyReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::HostNotListed => "the policy does not list this host",
            Self::PortNotListed => "the policy lists this host, but not this port",
            Self::BinaryNotListed => "the policy allows this destination only to other programs (see `binaries`)",
            Self::CallerUnknown => {
                "the calling program could not be identified, and the policy allows this destination only to named `binaries`"
            }
            Self::InvalidAllowedIps => "the endpoint's `allowed_ips` holds a malformed or always-blocked entry",
            Self::NoEndpointPath => "no endpoint for this destination has a `path` that covers the request",
            Self::UpgradeRequired => "this is a `websocket` endpoint, which takes only WebSocket upgrades",
            Self::BinaryMessage => "GraphQL operation rules apply here, and a binary message would get past them",
            Self::NoRule => "no rule of the policy allows this method, path and query",
            Self::NoMethodRule => "no rule of the policy allows this JSON-RPC method",
            Self::NoToolRule => "no rule of the policy allows this tool with these arguments",
            Self::RevisionNotListed => "this revision of MCP is not among the endpoint's `mcp.versions`",
            Self::InvalidContent(error) => return error.fmt(f),
            Self::NoOperationRule => "no rule of the policy allows this GraphQL operation with all of its root fields",
            Self::UnregisteredQuery => {
                "a persisted query needs `persisted_queries: allow_registered` and an entry in `graphql_persisted_queries`"
            }
            Self::RefNotListed => "the policy's `git.push` does not list the ref",
            Self::RefDeletion => "the policy's `git.delete` does not list the ref, so it may not be deleted",
            Self::DenyRule => "a deny rule of the policy forbids this request",
            Self::InvalidTarget(error) => return error.fmt(f),
        })
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reason.fmt(f)
    }
}

impl std::error::Error for Denial {}
