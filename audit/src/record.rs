//! A record describes one decision or event for the audit log.
//!
//! It has no field for a body, a header, a query or a peer's error text, so none of those can reach
//! the log.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use weir_l7::{Authority, Host, Target};
use weir_limits::Limit;

/// Describes one decision or event. It borrows from the connection that it is about, so creating
/// one does not allocate.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    /// Says what happened.
    pub activity: Activity<'a>,
    /// Says whether the traffic was allowed.
    pub outcome: Outcome,
    /// Gives the client's address.
    pub source: SocketAddr,
    /// Gives the host and port that the client asked for, once they are known.
    pub destination: Option<&'a Authority>,
    /// Lists the calling process, followed by its ancestors. It is empty if the caller is unknown.
    pub programs: &'a [CallerProcess],
    /// Identifies the part of the policy that decided.
    pub rule: RuleInfo<'a>,
    /// Gives the reason for a denial, a violation or a failure. It must not contain text that a
    /// peer wrote.
    pub cause: Option<&'a dyn Display>,
    /// Names the limit that was exceeded, if any.
    pub limit: Option<Limit>,
}

impl<'a> Record<'a> {
    /// Returns the HTTP request that the record or its finding is about.
    pub(crate) fn request(&self) -> Option<RequestInfo<'a>> {
        match self.activity {
            Activity::Request(request) | Activity::Finding(_, Some(request)) => Some(request),
            _ => None,
        }
    }
}

/// Identifies a change, which is traffic that may have had a side effect at its destination, such
/// as a POST.
///
/// The log keeps the records of changes longest, and gives all records of one change the same
/// `metadata.correlation_uid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChangeId(pub(crate) u64);

/// Says what kind of event a record describes.
#[derive(Clone, Copy)]
pub enum Activity<'a> {
    /// A client asked for a connection.
    Open,
    /// weir closed a connection that it had allowed.
    Reset,
    /// A client sent an HTTP request.
    Request(RequestInfo<'a>),
    /// Middleware found something, or could not inspect something, in the given request if there is
    /// one. A finding is not a decision.
    Finding(&'a Finding, Option<RequestInfo<'a>>),
    /// A client sent a DNS query for something other than an address.
    DnsQuery {
        /// Gives the name that was queried.
        name: &'a Host,
        /// Gives the type of record, such as `SRV`.
        record_type: &'static str,
    },
}

/// Describes something that middleware found. Its text comes from weir or the operator, and never
/// from traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// Names the type of finding, such as `regex.openai` or `openshell.middleware.failure`.
    pub kind: String,
    /// Holds a fixed label for people.
    pub title: &'static str,
    /// Counts the occurrences.
    pub count: u32,
    /// Says how serious the finding is.
    pub severity: Severity,
    /// Says how confident the middleware is.
    pub confidence: Option<Severity>,
    /// Holds the name and the value of one further number that goes with the finding.
    pub detail: Option<(&'static str, u64)>,
    /// Gives the position in its session of the WebSocket message that the finding is about.
    pub sequence: Option<u64>,
}

/// The severity of a finding, on OCSF's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants have OCSF's names")]
pub enum Severity {
    Informational,
    Low,
    Medium,
    High,
}

impl Finding {
    /// Creates a finding without any of the optional fields.
    pub fn new(kind: String, title: &'static str, count: u32, severity: Severity) -> Self {
        Self {
            kind,
            title,
            count,
            severity,
            confidence: None,
            detail: None,
            sequence: None,
        }
    }
}

/// The parts of an HTTP request that are recorded.
#[derive(Clone, Copy)]
pub struct RequestInfo<'a> {
    /// Gives the HTTP method.
    pub method: &'a str,
    /// Says whether the request was sent over TLS.
    pub tls: bool,
    /// Holds the request target, of which only the path is recorded.
    pub target: &'a Target,
    /// Gives the status code that the client received, if any.
    pub status: Option<u16>,
}

/// Says what became of the traffic that a record describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// The traffic was allowed.
    Allowed,
    /// The traffic broke a rule of an endpoint in audit mode, and was forwarded.
    Violation,
    /// The traffic was denied.
    Denied,
    /// The traffic was denied, and looks like an attempt to bypass the policy.
    Suspicious,
    /// The traffic was allowed, but failed because of a peer.
    Failed,
}

/// Identifies the process behind a connection, or one of its ancestors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallerProcess {
    /// Gives the process id, in the caller's PID namespace.
    pub pid: u32,
    /// Gives the path of the executable, as the caller sees it.
    pub path: Arc<Path>,
    /// Gives the executable's SHA-256, in hex.
    pub sha256: Arc<str>,
}

/// Identifies the part of the policy that made a decision.
#[derive(Clone, Copy, Hash)]
pub struct RuleInfo<'a> {
    /// Gives the key of the policy entry.
    pub entry: Option<&'a str>,
    /// Gives the line in the policy file.
    pub line: Option<u32>,
    /// Names the check that decided, such as `l7` or `ssrf`.
    pub engine: &'static str,
}
