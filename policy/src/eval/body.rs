//! Judging a request by its body: planned from the head, and decided once the bytes are there.

use std::sync::Arc;

use weir_l7::http::Request;
use weir_l7::jsonrpc::{self, RequestIds, RpcMessages};
use weir_l7::mcp::{self, McpMessage, TOOLS_LIST};
use weir_l7::{ContentError, PathReadings, TargetError, graphql};
use weir_limits::{Limit, Limits, policy};

use crate::eval::decision::{DenyReason, RuleSource, Verdict};
use crate::eval::grant::Grant;
use crate::matcher::endpoint::{Endpoint, Protocol};
use crate::matcher::endpoint_group::precedence;
use crate::matcher::rule::Asked;

/// What is still to be judged of a request whose head has passed.
#[derive(Clone, Debug)]
pub struct BodyInspection {
    handler: Arc<Endpoint>,
    path: PathReadings<'static>,
}

/// The answer for one body.
pub struct BodyDecision {
    /// Whether it goes on. One refusal refuses a whole batch.
    pub verdict: Verdict,
    /// The rule that decided, or the endpoint if no rule did.
    pub source: RuleSource,
    /// The calls that can be answered with a JSON-RPC error, if the body is refused.
    pub request_ids: Option<RequestIds>,
    /// Whether the response may list tools, of which only those that [`Grant::offers`] accepts are to be passed on.
    pub lists_tools: bool,
}

impl BodyInspection {
    /// The row that bounds the body, and this endpoint's figure for it.
    pub fn body_limit(&self) -> (Limit, u64) {
        let limit = match self.protocol() {
            Some(Protocol::GraphQl) => policy::GRAPHQL_BODY_BYTES,
            Some(Protocol::Mcp) => policy::MCP_BODY_BYTES,
            _ => policy::JSON_RPC_BODY_BYTES,
        };
        (limit, self.handler.handling.body_bytes.unwrap_or_default())
    }

    /// The most memory that judging this request takes, beside its body.
    pub fn scratch_bytes(&self, request: &Request, body: &[u8], limits: &Limits) -> usize {
        match self.protocol() {
            Some(Protocol::GraphQl) => graphql::scratch_bytes(body.len() + request.target.as_str().len(), limits),
            _ => jsonrpc::scratch_bytes(body.len(), limits),
        }
    }

    /// Whether the body is GraphQL, and not JSON-RPC.
    pub fn is_graphql(&self) -> bool {
        self.protocol() == Some(Protocol::GraphQl)
    }

    /// Whether it is the JSON-RPC of MCP.
    pub fn is_mcp(&self) -> bool {
        self.protocol() == Some(Protocol::Mcp)
    }

    /// The check, as the audit log names it.
    pub fn engine(&self) -> &'static str {
        match self.protocol() {
            Some(Protocol::GraphQl) => "l7-graphql",
            Some(Protocol::Mcp) => "l7-mcp",
            _ => "l7-jsonrpc",
        }
    }

    fn protocol(&self) -> Option<Protocol> {
        self.handler.handling.protocol
    }

    fn unreadable(&self, error: ContentError) -> (Verdict, RuleSource) {
        (Verdict::Deny(DenyReason::InvalidContent(error)), self.handler.source.clone())
    }
}

impl Grant {
    /// Plans the inspection of a request whose head has been let through, if its body is to be judged.
    pub(crate) fn plan(
        &self,
        path: PathReadings<'_>,
        selected: Option<&Arc<Endpoint>>,
        verdict: Verdict,
        source: &RuleSource,
    ) -> Result<Option<BodyInspection>, TargetError> {
        let handler = match (&self.cli_allow, selected) {
            (None, _) => selected.filter(|endpoint| endpoint.reads_bodies()),
            // The file allows it by itself.
            (Some(flag), Some(own))
                if !own.reads_bodies()
                    && verdict == Verdict::Allow
                    && source != flag
                    && self.selects_alike(&path, selected) =>
            {
                None
            }
            // Beside `--allow`, a body is read only where something could forbid it.
            (Some(_), _) => {
                let mut guards = path.all().filter_map(|reading| self.body_guard(reading));
                let first = guards.next();
                // A body is read as one protocol, which must suit wherever the request may land.
                if first.is_some_and(|first| guards.any(|other| other.handling != first.handling)) {
                    return Err(TargetError::AmbiguousEndpoint);
                }
                first
            }
        };
        Ok(handler.map(|handler| BodyInspection { handler: Arc::clone(handler), path: path.into_owned() }))
    }

    /// The most specific endpoint, of any program's, that could forbid a body sent to `path`.
    fn body_guard(&self, path: &str) -> Option<&Arc<Endpoint>> {
        (self.groups.iter().chain(&*self.other_binaries))
            .flat_map(|bundle| bundle.guards.iter().map(|&at| &bundle.endpoints[at]))
            .filter(|guard| guard.reads_bodies() && guard.may_deny(path))
            .min_by_key(|guard| precedence(guard))
    }

    /// Judges a whole body under the head that goes with it. Nothing is kept, so a changed body can be judged again.
    pub fn evaluate_body(
        &self,
        inspection: &BodyInspection,
        request: &Request,
        evaluate_body: &[u8],
        limits: &Limits,
    ) -> BodyDecision {
        let ruled = |(verdict, source)| BodyDecision { verdict, source, request_ids: None, lists_tools: false };
        let (limit, most) = inspection.body_limit();
        let ruling = match limits.check_within(limit, evaluate_body.len() as u64, most) {
            Err(exceeded) => Err(exceeded.into()),
            Ok(()) if request.websocket => Err(ContentError::Method("no WebSocket upgrade")),
            Ok(()) if inspection.protocol() == Some(Protocol::GraphQl) => {
                let judge = |query| self.operation(&inspection.handler, &inspection.path, &query);
                graphql::parse_request(request, evaluate_body, limits)
                    .map(|all| ruled(most_severe(inspection, all.into_iter().map(judge))))
            }
            Ok(()) => self.calls(inspection, request, evaluate_body, limits),
        };
        let says_nothing = evaluate_body.is_empty() && request.target.query().is_none() && !request.websocket;
        ruling.unwrap_or_else(|error| match &self.cli_allow {
            Some(flag) if says_nothing => ruled((Verdict::Allow, flag.clone())),
            _ => ruled(inspection.unreadable(error)),
        })
    }

    /// Could any call of this tool go on? One that depends on its arguments could.
    pub fn may_call_tool(&self, inspection: &BodyInspection, tool: &str) -> bool {
        let BodyInspection { handler, path } = inspection;
        (mcp::is_strict_tool_name(tool) || !handler.handling.strict_tool_names)
            && !matches!(self.call(handler, path, Asked::Tool(tool)).0, Verdict::Deny(_))
    }

    fn calls(
        &self,
        inspection: &BodyInspection,
        request: &Request,
        body: &[u8],
        limits: &Limits,
    ) -> Result<BodyDecision, ContentError> {
        let BodyInspection { handler, path } = inspection;
        let is_mcp = inspection.protocol() == Some(Protocol::Mcp);
        let filters = is_mcp && handler.handling.enforce;
        if is_mcp && request.method.as_str() != "POST" {
            let (verdict, source) = self.call(handler, path, Asked::Mcp(&McpMessage::parse_bodiless(request, body)?));
            // The oldest transport answers on this stream, and the later ones resume on it.
            return Ok(BodyDecision {
                verdict,
                source,
                request_ids: None,
                lists_tools: filters && request.method.as_str() == "GET",
            });
        }
        let messages = RpcMessages::parse_post(request, body, limits)?;
        let methods = || messages.all.iter().map(|message| message.method.as_deref());
        let (verdict, source) = if is_mcp {
            match McpMessage::parse_all(&request.fields, &messages, handler.handling.strict_tool_names) {
                Ok(calls) => {
                    most_severe(inspection, calls.iter().map(|call| self.call(handler, path, Asked::Mcp(call))))
                }
                Err(error) => inspection.unreadable(error),
            }
        } else {
            let judge = |method: Option<&str>| match method {
                Some(method) => self.call(handler, path, Asked::Method(method)),
                None => inspection.unreadable(ContentError::Expected("a call, and not a response")),
            };
            most_severe(inspection, methods().map(judge))
        };
        let awaited = messages.request_ids();
        Ok(BodyDecision {
            verdict,
            source,
            request_ids: awaited,
            lists_tools: filters && methods().any(|m| m == Some(TOOLS_LIST)),
        })
    }
}

/// The first refusal, or else the first violation, or else the first.
fn most_severe(
    inspection: &BodyInspection,
    decisions: impl Iterator<Item = (Verdict, RuleSource)>,
) -> (Verdict, RuleSource) {
    let leniency = |(verdict, _): &(Verdict, RuleSource)| match verdict {
        Verdict::Deny(_) => 0,
        Verdict::Audit(_) => 1,
        Verdict::Allow => 2,
    };
    decisions.min_by_key(leniency).unwrap_or_else(|| inspection.unreadable(ContentError::Json))
}
