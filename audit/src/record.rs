//! What a record can say. There is no field for a body, a header, a query or a peer's own words.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::Path;

use weir_l7::{Authority, Host, Target};
use weir_limits::Limit;

/// One decision or event, borrowed from the connection that it is about.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    /// What happened.
    pub activity: Activity<'a>,
    /// How it ended.
    pub outcome: Outcome,
    /// The client's address.
    pub source: SocketAddr,
    /// Where the client wanted to go, once that is known.
    pub destination: Option<&'a Authority>,
    /// The calling program, then its ancestors. Empty when unknown.
    pub programs: &'a [CallerProcess],
    /// The part of the policy that decided.
    pub rule: RuleInfo<'a>,
    /// Why it was not plainly allowed: a closed type that holds nothing that a peer wrote.
    pub cause: Option<&'a dyn Display>,
    /// The bound that was hit.
    pub limit: Option<Limit>,
}

/// Traffic that may have changed something at its destination. The log keeps its records longest, and gives them one
/// `metadata.correlation_uid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChangeId(pub(crate) u64);

/// What a record is about.
#[derive(Clone, Copy)]
pub enum Activity<'a> {
    /// A connection was asked for.
    Open,
    /// A connection was cut after it had been allowed.
    Reset,
    /// A request, and the status that the client got.
    Request(RequestInfo<'a>),
    /// Something that middleware found or could not see, in a request if there is one. It decides nothing.
    Finding(&'a Finding, Option<RequestInfo<'a>>),
    /// A DNS query for something other than an address.
    DnsQuery {
        /// The name that was asked about.
        name: &'a Host,
        /// The type of record, such as `SRV`.
        record_type: &'static str,
    },
}

/// What middleware found, in weir's own words and the operator's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// Such as `regex.openai` or `openshell.middleware.failure`.
    pub kind: String,
    /// A fixed label.
    pub title: &'static str,
    /// How many there were.
    pub count: u32,
    /// How much it matters.
    pub severity: Severity,
    /// How sure the finder is.
    pub confidence: Option<Severity>,
    /// A figure that goes with it, and the figure's name.
    pub detail: Option<(&'static str, u64)>,
    /// The place in its session of the WebSocket message that it is about.
    pub sequence: Option<u64>,
}

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "these are OCSF's")]
pub enum Severity {
    Informational,
    Low,
    Medium,
    High,
}

impl Finding {
    /// One with nothing more to it.
    pub fn new(kind: String, title: &'static str, count: u32, severity: Severity) -> Self {
        Self { kind, title, count, severity, confidence: None, detail: None, sequence: None }
    }
}

/// The parts of a request that are recorded.
#[derive(Clone, Copy)]
pub struct RequestInfo<'a> {
    /// The method.
    pub method: &'a str,
    /// Whether it went over TLS.
    pub tls: bool,
    /// Only its path is recorded.
    pub target: &'a Target,
    /// The status that the client got, if any.
    pub status: Option<u16>,
}

/// How it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// It went through.
    Allowed,
    /// It broke a rule of an endpoint in audit mode, and went through.
    Violation,
    /// It was refused.
    Denied,
    /// It was refused, and looks like an attempt to get round the policy.
    Suspicious,
    /// It was allowed, but a peer failed.
    Failed,
}

/// A process, as observed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallerProcess {
    /// In the caller's PID namespace.
    pub pid: u32,
    /// Its executable, in the caller's view of the files.
    pub path: std::sync::Arc<Path>,
    /// The executable's SHA-256, in hex.
    pub sha256: std::sync::Arc<str>,
}

/// The part of the policy that decided.
#[derive(Clone, Copy, Hash)]
pub struct RuleInfo<'a> {
    /// The entry's key.
    pub entry: Option<&'a str>,
    /// The line in the policy file.
    pub line: Option<u32>,
    /// Which check it was, such as `l7` or `ssrf`.
    pub engine: &'static str,
}
