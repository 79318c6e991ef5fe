//! This module evaluates the buffered body of a GraphQL, JSON-RPC or MCP request.
//!
//! It parses the body, has `message` evaluate each call or operation in it, and returns the most
//! severe verdict. The methods belong to [`Grant`], the policy's permission for one connection. The
//! `handler` is the endpoint that was selected for the request.

use weir_l7::http::Request;
use weir_l7::jsonrpc::{RequestIds, RpcMessages};
use weir_l7::mcp::{self, McpMessage, TOOLS_LIST};
use weir_l7::{ContentError, graphql};
use weir_limits::Limits;

use super::decision::Verdict;
use super::grant::Grant;
use super::inspection::BodyInspection;
use super::reason::DenyReason;
use crate::matcher::rule::CallFacts;
use crate::matcher::source::RuleSource;

/// The result of evaluating the body of one request.
pub struct BodyDecision {
    /// Says whether the request is allowed. One denied call denies a whole batch.
    pub verdict: Verdict,
    /// Identifies the rule that decided, or the endpoint if no rule did.
    pub source: RuleSource,
    /// Holds the ids of the calls, so that a denial can be sent as a JSON-RPC error.
    pub request_ids: Option<RequestIds>,
    /// Is set if the response may list tools. Those for which [`Grant::may_call_tool`] is false
    /// must be removed from it.
    pub lists_tools: bool,
}

impl BodyDecision {
    fn new(verdict: Verdict, source: RuleSource) -> Self {
        Self {
            verdict,
            source,
            request_ids: None,
            lists_tools: false,
        }
    }
}

impl Grant {
    /// Evaluates a complete body, together with its head. No state is kept, so a body that
    /// middleware has changed can be evaluated again.
    pub fn evaluate_body(
        &self,
        inspection: &BodyInspection,
        request: &Request,
        body: &[u8],
        limits: &Limits,
    ) -> BodyDecision {
        let error = match self.parse_and_evaluate(inspection, request, body, limits) {
            Ok(decision) => return decision,
            Err(error) => error,
        };

        // Under `--allow`, a request with no body and no query carries nothing that a deny rule
        // could match.
        let is_blank = body.is_empty() && request.target.query().is_none() && !request.websocket;
        let (verdict, source) = match &self.cli_allow {
            Some(flag) if is_blank => (Verdict::Allow, flag.clone()),
            _ => invalid_content(inspection, error),
        };
        BodyDecision::new(verdict, source)
    }

    /// Returns whether some call of the MCP tool `tool` could be allowed, given suitable arguments.
    pub fn may_call_tool(&self, inspection: &BodyInspection, tool: &str) -> bool {
        if inspection.handler.handling.strict_tool_names && !mcp::is_strict_tool_name(tool) {
            return false;
        }
        let (verdict, _) = self.evaluate_call(
            &inspection.handler,
            &inspection.path,
            CallFacts::ListedTool(tool),
        );
        !matches!(verdict, Verdict::Deny(_))
    }

    fn parse_and_evaluate(
        &self,
        inspection: &BodyInspection,
        request: &Request,
        body: &[u8],
        limits: &Limits,
    ) -> Result<BodyDecision, ContentError> {
        let (limit, max_bytes) = inspection.body_limit();
        limits.check_within(limit, body.len() as u64, max_bytes)?;
        if request.websocket {
            return Err(ContentError::Method("no WebSocket upgrade"));
        }

        if inspection.is_graphql() {
            let queries = graphql::parse_request(request, body, limits)?;
            let verdicts = queries
                .iter()
                .map(|query| self.evaluate_operation(&inspection.handler, &inspection.path, query));
            let (verdict, source) = most_severe(inspection, verdicts);
            Ok(BodyDecision::new(verdict, source))
        } else if inspection.is_mcp() {
            self.evaluate_mcp(inspection, request, body, limits)
        } else {
            self.evaluate_json_rpc(inspection, request, body, limits)
        }
    }

    fn evaluate_json_rpc(
        &self,
        inspection: &BodyInspection,
        request: &Request,
        body: &[u8],
        limits: &Limits,
    ) -> Result<BodyDecision, ContentError> {
        let messages = RpcMessages::parse_post(request, body, limits)?;
        let verdicts = messages
            .all
            .iter()
            .map(|message| match message.method.as_deref() {
                Some(method) => self.evaluate_call(
                    &inspection.handler,
                    &inspection.path,
                    CallFacts::JsonRpc(method),
                ),
                None => invalid_content(
                    inspection,
                    ContentError::Expected("a call, and not a response"),
                ),
            });
        let (verdict, source) = most_severe(inspection, verdicts);
        Ok(BodyDecision {
            verdict,
            source,
            request_ids: messages.request_ids(),
            lists_tools: false,
        })
    }

    fn evaluate_mcp(
        &self,
        inspection: &BodyInspection,
        request: &Request,
        body: &[u8],
        limits: &Limits,
    ) -> Result<BodyDecision, ContentError> {
        let BodyInspection { handler, path } = inspection;
        // In audit mode every tool can be called, so none is hidden.
        let filters_tools = handler.handling.enforce;

        if request.method.as_str() != "POST" {
            let message = McpMessage::parse_bodiless(request, body)?;
            let (verdict, source) = self.evaluate_call(handler, path, CallFacts::Mcp(&message));
            // The HTTP+SSE transport sends every response on the GET stream, and later transports
            // resume on it.
            let lists_tools = filters_tools && request.method.as_str() == "GET";
            return Ok(BodyDecision {
                verdict,
                source,
                request_ids: None,
                lists_tools,
            });
        }

        let messages = RpcMessages::parse_post(request, body, limits)?;
        let (verdict, source) = match McpMessage::parse_all(
            &request.fields,
            &messages,
            handler.handling.strict_tool_names,
        ) {
            Ok(calls) => {
                let verdicts = calls
                    .iter()
                    .map(|call| self.evaluate_call(handler, path, CallFacts::Mcp(call)));
                most_severe(inspection, verdicts)
            }
            // The ids are known by now, so this denial can still be a JSON-RPC error.
            Err(error) => invalid_content(inspection, error),
        };
        let lists_tools = filters_tools
            && messages
                .all
                .iter()
                .any(|message| message.method.as_deref() == Some(TOOLS_LIST));
        Ok(BodyDecision {
            verdict,
            source,
            request_ids: messages.request_ids(),
            lists_tools,
        })
    }
}

/// Returns the denial of a body that cannot be evaluated, which applies in audit mode too.
fn invalid_content(inspection: &BodyInspection, error: ContentError) -> (Verdict, RuleSource) {
    (
        Verdict::Deny(DenyReason::InvalidContent(error)),
        inspection.handler.source.clone(),
    )
}

/// Returns the first denial, or else the first violation, or else the first verdict. An empty batch
/// is invalid.
fn most_severe(
    inspection: &BodyInspection,
    verdicts: impl Iterator<Item = (Verdict, RuleSource)>,
) -> (Verdict, RuleSource) {
    let most_severe = verdicts.min_by_key(|(verdict, _)| match verdict {
        Verdict::Deny(_) => 0,
        Verdict::Audit(_) => 1,
        Verdict::Allow => 2,
    });
    most_severe.unwrap_or_else(|| invalid_content(inspection, ContentError::Json))
}
