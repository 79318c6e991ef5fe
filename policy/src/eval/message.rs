//! This module evaluates a single GraphQL operation, or a single JSON-RPC or MCP call, from a body
//! or a WebSocket message.
//!
//! Throughout, the `handler` is the endpoint that was selected for the request. It sets the
//! protocol and the enforcement mode, while the rules of all endpoints that cover the path apply.

use std::sync::Arc;

use weir_l7::PathReadings;
use weir_l7::graphql::{GraphqlQuery, Operation};
use weir_l7::mcp::{TOOLS_CALL, TOOLS_LIST};

use super::decision::Verdict;
use super::grant::Grant;
use super::reason::DenyReason;
use crate::matcher::endpoint::{Endpoint, Protocol};
use crate::matcher::endpoint_group::{EndpointGroup, RuleMatch};
use crate::matcher::rule::{CallFacts, CallRule, Effect};
use crate::matcher::source::RuleSource;

const INITIALIZE: &str = "initialize";
/// MCP clients start with these methods, before revision 2026-07-28 and since. No tool could be
/// called without them.
const HANDSHAKE_METHODS: [&str; 3] = [INITIALIZE, "notifications/initialized", "server/discover"];
/// Connected MCP clients send these methods of their own accord.
const HOUSEKEEPING_METHODS: [&str; 2] = ["ping", "notifications/cancelled"];
/// Requests of these MCP revisions do not declare their revision.
const UNDECLARED_REVISIONS: [&str; 2] = ["2024-11-05", "2025-03-26"];

/// Explains why the allow rules do not cover a call or an operation.
struct NotAllowed<'a> {
    reason: DenyReason,
    endpoint: &'a Endpoint,
}

impl Grant {
    /// Evaluates a GraphQL operation that was sent to `path`. Every endpoint there that has
    /// operation rules must allow it.
    pub(super) fn evaluate_operation(
        &self,
        handler: &Endpoint,
        path: &PathReadings<'_>,
        query: &GraphqlQuery,
    ) -> (Verdict, RuleSource) {
        let endpoints = || {
            self.allowing_endpoints(handler, path)
                .filter(|endpoint| evaluates_operations(endpoint))
        };
        let allowed = all_allow_operation(endpoints(), handler, query);

        self.combine_rules(handler, path, allowed, |endpoint| {
            let operation = resolve_query(endpoint, query)
                .or_else(|| endpoints().find_map(|other| resolve_query(other, query)));
            let mut deny_rules = endpoint.deny.operations.iter();
            let rule = match operation {
                Some(operation) => deny_rules.find(|rule| rule.matches(operation, Effect::Deny)),
                // An unregistered persisted query could be anything, so under `--allow` any deny
                // rule matches it.
                None if self.cli_allow.is_some() => deny_rules.next(),
                None => None,
            };
            rule.map(|rule| rule.line)
        })
    }

    /// Evaluates a JSON-RPC or MCP call that was sent to `path`. One endpoint that allows it is
    /// enough.
    pub(super) fn evaluate_call(
        &self,
        handler: &Endpoint,
        path: &PathReadings<'_>,
        call: CallFacts<'_>,
    ) -> (Verdict, RuleSource) {
        let endpoints = || self.allowing_endpoints(handler, path);
        let allowed_by = endpoints()
            .filter(|endpoint| accepts_revision(endpoint, call))
            .find_map(|endpoint| allows_call(endpoint, call));
        let allowed = allowed_by.ok_or_else(|| {
            let only_revision_is_wrong =
                endpoints().any(|endpoint| allows_call(endpoint, call).is_some());
            let reason = if only_revision_is_wrong {
                DenyReason::RevisionNotListed
            } else {
                missing_rule_reason(call)
            };
            NotAllowed {
                reason,
                endpoint: handler,
            }
        });

        self.combine_rules(handler, path, allowed, |endpoint| {
            endpoint
                .deny
                .calls
                .iter()
                .find(|rule| rule.matches(call, Effect::Deny))
                .map(|rule| rule.line)
        })
    }

    /// Returns the caller's endpoints that have the handler's protocol, and whose allow rules apply
    /// at `path`.
    fn allowing_endpoints<'a>(
        &'a self,
        handler: &'a Endpoint,
        path: &'a PathReadings<'_>,
    ) -> impl Iterator<Item = &'a Endpoint> {
        inspected_endpoints(&self.groups).filter(move |endpoint| {
            endpoint.handling.protocol == handler.handling.protocol && endpoint.may_allow_all(path)
        })
    }

    /// Applies the caller's deny rules, then the result of its allow rules, and then `--allow`
    /// under other programs' deny rules.
    ///
    /// `deny_line` returns the line of an endpoint's first matching deny rule.
    fn combine_rules(
        &self,
        handler: &Endpoint,
        path: &PathReadings<'_>,
        allowed: Result<RuleSource, NotAllowed<'_>>,
        deny_line: impl Fn(&Endpoint) -> Option<u32>,
    ) -> (Verdict, RuleSource) {
        let find_deny_rule = |groups| {
            inspected_endpoints(groups)
                .filter(|endpoint| endpoint.may_deny_any(path))
                .find_map(|endpoint| {
                    Some(RuleMatch {
                        endpoint,
                        line: deny_line(endpoint)?,
                    })
                })
        };
        if let Some(rule) = find_deny_rule(&self.groups) {
            return (
                Verdict::for_violation(handler, DenyReason::DenyRule),
                rule.source(),
            );
        }

        match (allowed, &self.cli_allow) {
            (Ok(source), _) => (Verdict::Allow, source),
            (Err(NotAllowed { reason, endpoint }), None) => (
                Verdict::for_violation(handler, reason),
                endpoint.source.clone(),
            ),
            (Err(_), Some(flag)) => match find_deny_rule(&self.other_binaries) {
                Some(rule) => (
                    Verdict::for_violation(rule.endpoint, DenyReason::DenyRule),
                    rule.source(),
                ),
                None => (Verdict::Allow, flag.clone()),
            },
        }
    }
}

fn inspected_endpoints(groups: &[Arc<EndpointGroup>]) -> impl Iterator<Item = &Endpoint> {
    let endpoints = groups
        .iter()
        .flat_map(|group| &group.endpoints)
        .map(Arc::as_ref);
    endpoints.filter(|endpoint| endpoint.is_inspected())
}

fn evaluates_operations(endpoint: &Endpoint) -> bool {
    endpoint.handling.protocol == Some(Protocol::GraphQl)
        || endpoint.handling.has_websocket_operations
}

/// Returns the first endpoint's matching rule, if there is at least one endpoint and each of them
/// allows `query`.
fn all_allow_operation<'a>(
    endpoints: impl Iterator<Item = &'a Endpoint>,
    handler: &'a Endpoint,
    query: &GraphqlQuery,
) -> Result<RuleSource, NotAllowed<'a>> {
    let mut first_rule = None;
    for endpoint in endpoints {
        let Some(operation) = resolve_query(endpoint, query) else {
            return Err(NotAllowed {
                reason: DenyReason::UnregisteredQuery,
                endpoint,
            });
        };
        let Some(rule) = endpoint
            .allow
            .operations
            .iter()
            .find(|rule| rule.matches(operation, Effect::Allow))
        else {
            return Err(NotAllowed {
                reason: DenyReason::NoOperationRule,
                endpoint,
            });
        };
        first_rule.get_or_insert(RuleMatch {
            endpoint,
            line: rule.line,
        });
    }
    first_rule.map(RuleMatch::source).ok_or(NotAllowed {
        reason: DenyReason::NoOperationRule,
        endpoint: handler,
    })
}

/// Returns the operation that `query` contains, or the one that the endpoint has registered under
/// its persisted id.
fn resolve_query<'a>(endpoint: &'a Endpoint, query: &'a GraphqlQuery) -> Option<&'a Operation> {
    let settings = &endpoint.body_settings;
    match query {
        GraphqlQuery::Inline(operation) => Some(operation),
        GraphqlQuery::Persisted(id) if settings.allow_registered_queries => {
            settings.registered_queries.get(id)
        }
        GraphqlQuery::Persisted(_) => None,
    }
}

/// Returns the rule by which `endpoint` allows `call`, or the endpoint itself if the call needs no
/// rule.
fn allows_call(endpoint: &Endpoint, call: CallFacts<'_>) -> Option<RuleSource> {
    if let Some(rule) = endpoint
        .allow
        .calls
        .iter()
        .find(|rule| rule.matches(call, Effect::Allow))
    {
        return Some(endpoint.source.at_line(rule.line));
    }
    let is_mcp = !matches!(call, CallFacts::JsonRpc(_));
    if is_mcp && is_implicitly_allowed(endpoint, call.method()) {
        Some(endpoint.source.clone())
    } else {
        None
    }
}

/// Returns whether an MCP endpoint allows `method` without a rule for it.
fn is_implicitly_allowed(endpoint: &Endpoint, method: Option<&str>) -> bool {
    // Responses, and requests without a body, call nothing.
    let Some(method) = method else { return true };
    let rules = &endpoint.allow.calls;
    let allows_all_methods = endpoint.body_settings.allow_all_mcp_methods;
    if method == TOOLS_CALL {
        return allows_all_methods && !rules.iter().any(CallRule::restricts_tools);
    }
    if allows_all_methods || HANDSHAKE_METHODS.contains(&method) {
        return true;
    }

    // An author who lists even `initialize` is taken to have listed everything that they want.
    let has_rule_for = |method| rules.iter().any(|rule| rule.method.matches(method));
    if has_rule_for(INITIALIZE) {
        return false;
    }
    if method == TOOLS_LIST {
        has_rule_for(TOOLS_CALL)
    } else {
        HOUSEKEEPING_METHODS.contains(&method)
    }
}

/// Returns whether the call's revision is in the endpoint's `mcp.versions`.
fn accepts_revision(endpoint: &Endpoint, call: CallFacts<'_>) -> bool {
    let CallFacts::Mcp(message) = call else {
        return true;
    };
    let listed = &endpoint.body_settings.mcp_versions;
    // `initialize` only proposes a revision. The requests that follow it are checked.
    if listed.is_empty() || message.method == Some(INITIALIZE) {
        return true;
    }
    listed.iter().any(|revision| match &message.revision {
        Some(declared) => **declared == **revision,
        None => UNDECLARED_REVISIONS.contains(&&**revision),
    })
}

fn missing_rule_reason(call: CallFacts<'_>) -> DenyReason {
    match call.method() {
        Some(TOOLS_CALL) if !matches!(call, CallFacts::JsonRpc(_)) => DenyReason::NoToolRule,
        Some(_) => DenyReason::NoMethodRule,
        // Any MCP endpoint allows a message without a method, so none covers this path.
        None => DenyReason::NoEndpointPath,
    }
}
