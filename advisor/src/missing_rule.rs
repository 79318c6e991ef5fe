//! What one denied request or connection needed, in the terms that rules have. No query, header or argument is kept.

use std::fmt;
use std::path::Path;

use weir_l7::graphql::{self, GraphqlQuery, Operation, OperationType};
use weir_l7::http::{Framing, Request};
use weir_l7::jsonrpc::{self, RpcMessages};
use weir_l7::mcp::McpMessage;
use weir_l7::{Authority, TargetError};
use weir_limits::Limits;
use weir_limits::advisor::NAMES;
use weir_limits::policy::MCP_BODY_BYTES;
use weir_policy::{BodyInspection, escape_glob};

use crate::draft::{ANY_PROGRAM, RuleDraft};
use crate::text::clipped;

const NAME_BYTES: usize = 128;
const MCP_METHODS: [&str; 6] = ["initialize", "server/discover", "tools/", "resources/", "prompts/", "notifications/"];

/// Who needed what.
#[derive(Clone, Debug)]
pub struct MissingRule {
    pub(crate) who: Who,
    pub(crate) to: Authority,
    /// `None` for a connection that does not carry HTTP.
    pub(crate) request: Option<Asked>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Who {
    /// As `binaries` would have it.
    pub(crate) program: String,
    /// The entry that let the program connect, and lacked the rule.
    pub(crate) entry: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Asked {
    pub(crate) method: String,
    /// The path as it is sent.
    pub(crate) path: String,
    /// The other ways in which a server may read it, which rules must allow too.
    pub(crate) other_readings: Vec<String>,
    pub(crate) content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    /// Nothing that a rule on bodies could judge.
    Opaque,
    /// The GET that opens an MCP stream, or the DELETE that ends a session, if the path turns out to be MCP's.
    Upkeep,
    Calls {
        protocol: Protocol,
        rules: Vec<RuleDraft>,
        bytes: usize,
    },
}

/// Calls that are MCP's are JSON-RPC too, so one path may show both, and then the later one here stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Protocol {
    JsonRpc,
    Mcp,
    GraphQl,
}

impl MissingRule {
    /// Of a connection. With no `program`, it is every program's. `entry` is the one whose rules fell short.
    pub fn new(program: Option<&Path>, to: &Authority, entry: Option<&str>) -> Self {
        Self { who: Who { program: binary(program), entry: entry.map(Into::into) }, to: to.clone(), request: None }
    }

    /// Whether the body might say more than the head does, and is small enough for a rule to judge.
    pub fn wants_body(request: &Request) -> bool {
        matches!(request.framing, Framing::Length(length) if (1..=MCP_BODY_BYTES.row().ceiling).contains(&length))
            && request.method.as_str() == "POST"
            && request.fields.media_type().eq_ignore_ascii_case(b"application/json")
    }

    /// The most memory that [`MissingRule::with_request`] takes.
    pub fn scratch_bytes(request: &Request, body: &[u8], limits: &Limits) -> usize {
        let length = body.len() + request.target.as_str().len();
        graphql::scratch_bytes(length, limits).max(jsonrpc::scratch_bytes(length, limits))
    }

    /// Of a request. `body` is empty if it was not read, and `inspection` is how the policy would read it.
    pub fn with_request(
        mut self,
        request: &Request,
        (body, inspection): (&[u8], Option<&BodyInspection>),
        limits: &Limits,
    ) -> Result<Self, TargetError> {
        let resolved = request.target.without_dot_segments()?;
        let readings = resolved.as_ref().unwrap_or(&request.target).readings()?;
        let path = readings.raw().to_owned();
        let other_readings: Vec<_> = readings.for_allow_rules().skip(1).map(str::to_owned).collect();
        let declared = inspection.map(|inspection| match inspection {
            _ if inspection.is_mcp() => Protocol::Mcp,
            _ if inspection.is_graphql() => Protocol::GraphQl,
            _ => Protocol::JsonRpc,
        });
        // Rules on bodies belong to an endpoint with one `path`, which could not cover several readings.
        let is_whole =
            other_readings.is_empty() && !request.websocket && (request.framing.is_empty() || !body.is_empty());
        // Any `?query=` may happen to parse as GraphQL, and its value must not end up in a rule.
        let may_be_graphql = !body.is_empty() || declared == Some(Protocol::GraphQl) || path.contains("graphql");
        let graphql = || may_be_graphql.then(|| operations(request, body, limits))?;
        let read = || calls(request, body, declared, limits).or_else(graphql);
        let is_short = |(_, rules): &(Protocol, Vec<RuleDraft>)| {
            limits.check(NAMES, rules.iter().map(|rule| rule.fields.len().max(1)).sum()).is_ok()
        };
        let content = match is_whole.then(read).flatten().filter(is_short) {
            Some((protocol, rules)) => Content::Calls { protocol, rules, bytes: body.len() },
            None if is_whole && McpMessage::parse_bodiless(request, body).is_ok() => Content::Upkeep,
            None => Content::Opaque,
        };
        self.request = Some(Asked { method: request.method.as_str().into(), path, other_readings, content });
        Ok(self)
    }
}

/// The `binaries` item for one program.
pub(crate) fn binary(program: Option<&Path>) -> String {
    match program.map(Path::to_string_lossy) {
        None => ANY_PROGRAM.into(),
        Some(path) if path.contains(['*', '\u{fffd}']) => escape_glob(&path).replace('\u{fffd}', "*"),
        Some(path) => path.into(),
    }
}

fn calls(
    request: &Request,
    body: &[u8],
    declared: Option<Protocol>,
    limits: &Limits,
) -> Option<(Protocol, Vec<RuleDraft>)> {
    let messages =
        RpcMessages::parse_post(request, body, limits).ok().filter(|_| declared != Some(Protocol::GraphQl))?;
    let methods = || messages.all.iter().map(|message| message.method.as_deref());
    if !methods().flatten().all(is_name) {
        return None;
    }
    let is_mcps = |method: &str| MCP_METHODS.iter().any(|start| method.starts_with(start));
    let seems_mcp = ["mcp-protocol-version", "mcp-session-id"].iter().any(|name| request.fields.get(name).is_some())
        || methods().any(|method| method.is_none_or(is_mcps));
    if !declared.map_or(seems_mcp, |protocol| protocol == Protocol::Mcp) {
        return Some((Protocol::JsonRpc, methods().flatten().map(|method| RuleDraft::request(method, "")).collect()));
    }
    let rule = |call: &McpMessage<'_>| {
        Some(RuleDraft {
            tool: call.tool.as_deref().unwrap_or_default().into(),
            ..RuleDraft::request(call.method?, "")
        })
    };
    Some((
        Protocol::Mcp,
        McpMessage::parse_all(&request.fields, &messages, true).ok()?.iter().filter_map(rule).collect(),
    ))
}

fn operations(request: &Request, body: &[u8], limits: &Limits) -> Option<(Protocol, Vec<RuleDraft>)> {
    let rule = |query| {
        let GraphqlQuery::Inline(Operation { operation_type: kind, name, root_fields: fields }) = query else {
            return None;
        };
        let operation_type = match kind {
            OperationType::Query => "query",
            OperationType::Mutation => "mutation",
            OperationType::Subscription => "subscription",
        };
        name.iter().chain(&fields).all(|name| is_name(name)).then(|| RuleDraft {
            operation_type: operation_type.into(),
            operation_name: name.as_deref().unwrap_or_default().into(),
            fields: fields.iter().map(ToString::to_string).collect(),
            ..RuleDraft::default()
        })
    };
    let rules: Option<_> = graphql::parse_request(request, body, limits).ok()?.into_iter().map(rule).collect();
    Some((Protocol::GraphQl, rules?))
}

/// Whether a rule can hold it as it is, and match nothing else.
fn is_name(name: &str) -> bool {
    (1..=NAME_BYTES).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-./:$".contains(&b))
}

impl Protocol {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::JsonRpc => "json-rpc",
            Self::Mcp => "mcp",
            Self::GraphQl => "graphql",
        }
    }
}

/// Such as `POST api.test:443/mcp, to call the tool search`.
impl fmt::Display for MissingRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Asked { method, path, content, .. }) = &self.request else {
            return write!(f, "a connection to {} that shows no HTTP request", self.to);
        };
        write!(f, "{} {}{}", clipped(method, 32), self.to, clipped(path, 200))?;
        match content {
            Content::Calls { rules, .. } if !rules.is_empty() => {
                write!(f, ", to {}", rules.iter().map(RuleDraft::words).collect::<Vec<_>>().join(", and "))
            }
            _ => Ok(()),
        }
    }
}
