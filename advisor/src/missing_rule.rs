//! This module reduces a denied request or connection to the facts that an allow rule for it would
//! need.
//!
//! No query, header or argument is kept, because those may contain secrets.

use std::fmt;
use std::path::Path;

use weir_l7::graphql::{self, GraphqlQuery, OperationType};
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

/// No rule is written for a JSON-RPC method or a GraphQL name that is longer than this.
const MAX_NAME_BYTES: usize = 128;
/// A description for the operator shows at most this much of a method and of a path.
const METHOD_COLUMNS: usize = 32;
const PATH_COLUMNS: usize = 200;

/// A JSON-RPC method that starts with one of these is taken to be MCP.
const MCP_METHOD_PREFIXES: [&str; 6] = [
    "initialize",
    "server/discover",
    "tools/",
    "resources/",
    "prompts/",
    "notifications/",
];
/// A request with one of these headers is taken to be MCP too.
const MCP_HEADERS: [&str; 2] = ["mcp-protocol-version", "mcp-session-id"];

/// Describes traffic that the policy has no allow rule for.
#[derive(Clone, Debug)]
pub struct MissingRule {
    pub(crate) requester: Requester,
    pub(crate) destination: Authority,
    /// Describes the request, or is `None` for a connection that does not carry HTTP.
    pub(crate) request: Option<RequestSummary>,
}

/// Identifies the program that needs a rule, and the entry that the rule belongs in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Requester {
    /// Holds the program's path as a `binaries` pattern.
    pub(crate) program: String,
    /// Names the entry that allowed the connection but had no rule for the request.
    pub(crate) entry: Option<String>,
}

/// The parts of an HTTP request that a rule can match.
#[derive(Clone, Debug)]
pub(crate) struct RequestSummary {
    pub(crate) method: String,
    /// Holds the path as it is sent upstream.
    pub(crate) path: String,
    /// Lists the other ways in which a server may interpret the path. Rules must allow those too.
    pub(crate) other_readings: Vec<String>,
    pub(crate) body: BodySummary,
}

/// The parts of a request's body that a rule can match.
#[derive(Clone, Debug)]
pub(crate) enum BodySummary {
    /// The request has nothing that a body rule could match.
    Opaque,
    /// The request may be the GET that opens an MCP stream or the DELETE that ends an MCP session.
    /// Only the other requests to its path can show whether it is.
    McpTransport,
    /// The request makes calls or runs operations, which these rules would allow.
    Calls {
        protocol: BodyProtocol,
        rules: Vec<RuleDraft>,
        body_bytes: usize,
    },
}

/// A protocol whose rules match request bodies.
///
/// MCP calls are also JSON-RPC calls, so one path may appear to use both. The variant that sorts
/// later then wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BodyProtocol {
    JsonRpc,
    Mcp,
    GraphQl,
}

impl BodyProtocol {
    fn of(inspection: &BodyInspection) -> Self {
        if inspection.is_mcp() {
            Self::Mcp
        } else if inspection.is_graphql() {
            Self::GraphQl
        } else {
            Self::JsonRpc
        }
    }

    /// Returns the value of an endpoint's `protocol` key.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::JsonRpc => "json-rpc",
            Self::Mcp => "mcp",
            Self::GraphQl => "graphql",
        }
    }
}

impl MissingRule {
    /// Describes a connection. Without a `program`, the rule is for every program. `entry` names
    /// the entry that allowed the connection, if one did.
    pub fn new(program: Option<&Path>, destination: &Authority, entry: Option<&str>) -> Self {
        let requester = Requester {
            program: binary_pattern(program),
            entry: entry.map(Into::into),
        };
        Self {
            requester,
            destination: destination.clone(),
            request: None,
        }
    }

    /// Returns whether the body is worth reading: it may hold calls, and it is small enough for a
    /// rule to inspect.
    pub fn wants_body(request: &Request) -> bool {
        let inspectable_sizes = 1..=MCP_BODY_BYTES.row().ceiling;
        matches!(request.framing, Framing::Length(length) if inspectable_sizes.contains(&length))
            && request.method.as_str() == "POST"
            && request
                .fields
                .media_type()
                .eq_ignore_ascii_case(b"application/json")
    }

    /// Returns the most memory that [`MissingRule::with_request`] needs to parse this request.
    pub fn scratch_bytes(request: &Request, body: &[u8], limits: &Limits) -> usize {
        let length = body.len() + request.target.as_str().len();
        graphql::scratch_bytes(length, limits).max(jsonrpc::scratch_bytes(length, limits))
    }

    /// Adds the description of a request.
    ///
    /// `body` is empty if it was not read. `inspection` says how the policy parses the body, if the
    /// policy does.
    pub fn with_request(
        mut self,
        request: &Request,
        body: &[u8],
        inspection: Option<&BodyInspection>,
        limits: &Limits,
    ) -> Result<Self, TargetError> {
        let resolved = request.target.without_dot_segments()?;
        let readings = resolved.as_ref().unwrap_or(&request.target).readings()?;
        let path = readings.raw().to_owned();
        // The first reading is the raw path itself.
        let other_readings: Vec<_> = readings
            .for_allow_rules()
            .skip(1)
            .map(str::to_owned)
            .collect();

        // Body rules belong to an endpoint with one `path`, which could not cover several readings.
        let has_whole_body = request.framing.is_empty() || !body.is_empty();
        let body = if other_readings.is_empty() && !request.websocket && has_whole_body {
            summarize_body(
                request,
                &path,
                body,
                inspection.map(BodyProtocol::of),
                limits,
            )
        } else {
            BodySummary::Opaque
        };

        self.request = Some(RequestSummary {
            method: request.method.as_str().into(),
            path,
            other_readings,
            body,
        });
        Ok(self)
    }
}

/// Returns the `binaries` pattern for one program, or for every program if it is not known.
pub(crate) fn binary_pattern(program: Option<&Path>) -> String {
    let Some(path) = program.map(Path::to_string_lossy) else {
        return ANY_PROGRAM.into();
    };
    // A path counts as a glob only if it contains `*`. Bytes that are not UTF-8 can be matched only
    // by a wildcard.
    if path.contains(['*', char::REPLACEMENT_CHARACTER]) {
        escape_glob(&path).replace(char::REPLACEMENT_CHARACTER, "*")
    } else {
        path.into()
    }
}

/// Parses the body as the `declared` protocol of its endpoint, or else as whichever protocol it
/// appears to be.
fn summarize_body(
    request: &Request,
    path: &str,
    body: &[u8],
    declared: Option<BodyProtocol>,
    limits: &Limits,
) -> BodySummary {
    // Any `?query=` may happen to parse as GraphQL, and its value must not end up in a rule.
    let may_be_graphql =
        !body.is_empty() || declared == Some(BodyProtocol::GraphQl) || path.contains("graphql");
    let mut parsed = call_rules(request, body, declared, limits);
    if parsed.is_none() && may_be_graphql {
        parsed = operation_rules(request, body, limits).map(|rules| (BodyProtocol::GraphQl, rules));
    }

    if let Some((protocol, rules)) = parsed
        && limits
            .check(NAMES, rules.iter().map(RuleDraft::name_count).sum())
            .is_ok()
    {
        BodySummary::Calls {
            protocol,
            rules,
            body_bytes: body.len(),
        }
    } else if McpMessage::parse_bodiless(request, body).is_ok() {
        BodySummary::McpTransport
    } else {
        BodySummary::Opaque
    }
}

/// Returns a rule for each JSON-RPC or MCP call in the body, or `None` if the body is not such
/// calls.
fn call_rules(
    request: &Request,
    body: &[u8],
    declared: Option<BodyProtocol>,
    limits: &Limits,
) -> Option<(BodyProtocol, Vec<RuleDraft>)> {
    let messages = RpcMessages::parse_post(request, body, limits).ok()?;
    let methods = || messages.all.iter().map(|message| message.method.as_deref());
    if declared == Some(BodyProtocol::GraphQl) || !methods().flatten().all(is_literal_name) {
        return None;
    }

    // A message without a method is a response, which only MCP clients send.
    let is_mcp_method = |method: &str| {
        MCP_METHOD_PREFIXES
            .iter()
            .any(|prefix| method.starts_with(prefix))
    };
    let looks_like_mcp = MCP_HEADERS
        .iter()
        .any(|name| request.fields.get(name).is_some())
        || methods().any(|method| method.is_none_or(is_mcp_method));
    let is_mcp = declared.map_or(looks_like_mcp, |protocol| protocol == BodyProtocol::Mcp);
    if !is_mcp {
        return Some((
            BodyProtocol::JsonRpc,
            methods().flatten().map(RuleDraft::call).collect(),
        ));
    }

    let strict_tool_names = true;
    let calls = McpMessage::parse_all(&request.fields, &messages, strict_tool_names).ok()?;
    let to_rule = |call: &McpMessage<'_>| {
        let tool = call.tool.as_deref().unwrap_or_default().into();
        Some(RuleDraft {
            tool,
            ..RuleDraft::call(call.method?)
        })
    };
    Some((
        BodyProtocol::Mcp,
        calls.iter().filter_map(to_rule).collect(),
    ))
}

/// Returns a rule for each GraphQL operation in the request, or `None` if any of them cannot be
/// written as a rule.
fn operation_rules(request: &Request, body: &[u8], limits: &Limits) -> Option<Vec<RuleDraft>> {
    let queries = graphql::parse_request(request, body, limits).ok()?;
    queries.iter().map(operation_rule).collect()
}

fn operation_rule(query: &GraphqlQuery) -> Option<RuleDraft> {
    let GraphqlQuery::Inline(operation) = query else {
        return None;
    };
    if !operation
        .name
        .iter()
        .chain(&operation.root_fields)
        .all(|name| is_literal_name(name))
    {
        return None;
    }
    let operation_type = match operation.operation_type {
        OperationType::Query => "query",
        OperationType::Mutation => "mutation",
        OperationType::Subscription => "subscription",
    };
    Some(RuleDraft {
        operation_type: operation_type.into(),
        operation_name: operation.name.as_deref().unwrap_or_default().into(),
        fields: operation
            .root_fields
            .iter()
            .map(ToString::to_string)
            .collect(),
        ..RuleDraft::default()
    })
}

/// Returns whether `name` can go into a rule unescaped and match nothing but itself.
fn is_literal_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-./:$".contains(&byte))
}

/// Describes the traffic for the operator, such as
/// `POST api.test:443/mcp, to call the tool search`.
impl fmt::Display for MissingRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(RequestSummary {
            method, path, body, ..
        }) = &self.request
        else {
            return write!(
                f,
                "a connection to {} that shows no HTTP request",
                self.destination
            );
        };
        write!(
            f,
            "{} {}{}",
            clipped(method, METHOD_COLUMNS),
            self.destination,
            clipped(path, PATH_COLUMNS)
        )?;
        if let BodySummary::Calls { rules, .. } = body
            && !rules.is_empty()
        {
            let descriptions: Vec<_> = rules.iter().map(RuleDraft::describe).collect();
            write!(f, ", to {}", descriptions.join(", and "))?;
        }
        Ok(())
    }
}
