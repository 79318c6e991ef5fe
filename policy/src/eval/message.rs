//! Judging one thing that a body or a message asks for.

use std::sync::Arc;

use weir_l7::PathReadings;
use weir_l7::graphql::{GraphqlQuery, Operation};
use weir_l7::mcp::{McpMessage, TOOLS_CALL, TOOLS_LIST};

use crate::eval::decision::{DenyReason, RuleSource, Verdict};
use crate::eval::grant::{Grant, violation};
use crate::matcher::endpoint::{Endpoint, Protocol};
use crate::matcher::endpoint_group::EndpointGroup;
use crate::matcher::rule::{Asked, CallRule, Effect};

/// How MCP clients open, before 2026-07-28 and since. No tool could be called without them.
const OPENING: [&str; 3] = ["initialize", "notifications/initialized", "server/discover"];
/// What clients send unasked once they are connected.
const UPKEEP: [&str; 2] = ["ping", "notifications/cancelled"];
/// The MCP revisions whose requests do not say which one they are of.
const UNDECLARED: [&str; 2] = ["2024-11-05", "2025-03-26"];

impl Grant {
    /// Judges a GraphQL operation that was sent to `path`, which `handler` handles.
    ///
    /// Every endpoint of the handler's protocol that covers the path and has a say on operations must allow it.
    pub(crate) fn operation(
        &self,
        handler: &Endpoint,
        path: &PathReadings<'_>,
        query: &GraphqlQuery,
    ) -> (Verdict, RuleSource) {
        let judges = || self.peers(handler, path).filter(|endpoint| endpoint.judges_operations());
        let allow = |endpoint: &Endpoint| {
            let refusal = |reason| (reason, endpoint.source.clone());
            let operation = endpoint.resolve(query).ok_or_else(|| refusal(DenyReason::UnregisteredQuery))?;
            let rule = endpoint.allow.operations.iter().find(|rule| rule.matches(operation, Effect::Allow));
            rule.map(|rule| endpoint.source.at_line(rule.line)).ok_or_else(|| refusal(DenyReason::NoOperationRule))
        };
        let allowed = judges().map(allow).reduce(|first, next| first.and_then(|source| next.map(|_| source)));
        let allowed = allowed.unwrap_or_else(|| Err((DenyReason::NoOperationRule, handler.source.clone())));
        self.weigh(handler, path, allowed, |endpoint| {
            // What a stored document does is unknown unless a registry says, so any deny rule might be about it.
            let known = endpoint.resolve(query).or_else(|| judges().find_map(|judge| judge.resolve(query)));
            let mut rules = endpoint.deny.operations.iter();
            match known {
                Some(operation) => rules.find(|rule| rule.matches(operation, Effect::Deny)).map(|rule| rule.line),
                None => rules.next().filter(|_| self.cli_allow.is_some()).map(|rule| rule.line),
            }
        })
    }

    /// Judges a JSON-RPC or MCP message likewise. Here one endpoint that allows it is enough.
    pub(crate) fn call(&self, handler: &Endpoint, path: &PathReadings<'_>, asked: Asked<'_>) -> (Verdict, RuleSource) {
        let peers = || self.peers(handler, path);
        let allowed = peers().filter(|peer| peer.speaks(asked)).find_map(|peer| peer.allows(asked)).ok_or_else(|| {
            let reason = match asked.method() {
                _ if peers().any(|peer| peer.allows(asked).is_some()) => DenyReason::RevisionNotListed,
                Some(TOOLS_CALL) if !matches!(asked, Asked::Method(_)) => DenyReason::NoToolRule,
                Some(_) => DenyReason::NoMethodRule,
                None => DenyReason::NoEndpointPath,
            };
            (reason, handler.source.clone())
        });
        self.weigh(handler, path, allowed, |endpoint| {
            endpoint.deny.calls.iter().find(|rule| rule.matches(asked, Effect::Deny)).map(|rule| rule.line)
        })
    }

    /// The caller's endpoints whose allow rules count at `path`, and that read it as `handler` does.
    fn peers<'a>(&'a self, handler: &'a Endpoint, path: &'a PathReadings<'_>) -> impl Iterator<Item = &'a Endpoint> {
        inspected(&self.groups)
            .filter(move |peer| peer.handling.protocol == handler.handling.protocol && peer.may_allow_all(path))
    }

    /// The caller's deny rules come first, then its allow rules, then `--allow` under everyone's deny rules.
    /// `denies` gives the line of an endpoint's first deny rule that matches.
    fn weigh(
        &self,
        handler: &Endpoint,
        path: &PathReadings<'_>,
        allowed: Result<RuleSource, (DenyReason, RuleSource)>,
        denies: impl Fn(&Endpoint) -> Option<u32>,
    ) -> (Verdict, RuleSource) {
        let covers = |endpoint: &&Endpoint| endpoint.may_deny_any(path);
        let denied =
            |bundles| inspected(bundles).filter(covers).find_map(|endpoint| Some((endpoint, denies(endpoint)?)));
        if let Some((endpoint, line)) = denied(&self.groups) {
            return (violation(handler, DenyReason::DenyRule), endpoint.source.at_line(line));
        }
        match (allowed, &self.cli_allow) {
            (Ok(source), _) => (Verdict::Allow, source),
            (Err((reason, source)), None) => (violation(handler, reason), source),
            (Err(_), Some(flag)) => match denied(&self.other_binaries) {
                Some((endpoint, line)) => (violation(endpoint, DenyReason::DenyRule), endpoint.source.at_line(line)),
                None => (Verdict::Allow, flag.clone()),
            },
        }
    }
}

fn inspected(bundles: &[Arc<EndpointGroup>]) -> impl Iterator<Item = &Endpoint> {
    bundles.iter().flat_map(|bundle| &bundle.endpoints).map(|endpoint| &**endpoint).filter(|e| e.is_inspected())
}

impl Endpoint {
    fn allows(&self, asked: Asked<'_>) -> Option<RuleSource> {
        let rules = || self.allow.calls.iter();
        if let Some(rule) = rules().find(|rule| rule.matches(asked, Effect::Allow)) {
            return Some(self.source.at_line(rule.line));
        }
        let names = |method| rules().any(|rule| rule.method.matches(method));
        let picks_tools = |rule: &CallRule| rule.tool.is_some() || !rule.arguments.is_empty();
        let implied = match asked.method() {
            _ if matches!(asked, Asked::Method(_)) => false,
            None => true,
            Some(TOOLS_CALL) => self.bodies.allow_all_mcp_methods && !rules().any(picks_tools),
            Some(method) if self.bodies.allow_all_mcp_methods || OPENING.contains(&method) => true,
            // Rules that go down to `initialize` are taken to list all that their author wants.
            Some(_) if names(OPENING[0]) => false,
            Some(TOOLS_LIST) => names(TOOLS_CALL),
            Some(method) => UPKEEP.contains(&method),
        };
        implied.then(|| self.source.clone())
    }

    /// Is the message of a revision in `mcp.versions`? `initialize` only proposes one, and what follows it is checked.
    fn speaks(&self, asked: Asked<'_>) -> bool {
        let Asked::Mcp(McpMessage { method, revision, .. }) = asked else { return true };
        let is_ours = |date: &str| revision.as_ref().map_or(UNDECLARED.contains(&date), |theirs| theirs == date);
        let listed = &self.bodies.mcp_versions;
        listed.is_empty() || *method == Some(OPENING[0]) || listed.iter().any(|date| is_ours(date))
    }

    fn judges_operations(&self) -> bool {
        self.handling.protocol == Some(Protocol::GraphQl) || self.handling.websocket_operations
    }

    /// The operation itself, or the one that this endpoint's registry has for a persisted query.
    fn resolve<'a>(&'a self, query: &'a GraphqlQuery) -> Option<&'a Operation> {
        match query {
            GraphqlQuery::Inline(operation) => Some(operation),
            GraphqlQuery::Persisted(key) => {
                self.bodies.registered_queries.get(key).filter(|_| self.bodies.allow_registered_queries)
            }
        }
    }
}
