//! Judging the messages that a client sends after a WebSocket upgrade.

use std::sync::Arc;

use weir_l7::websocket::TextMessage;
use weir_l7::{PathReadings, Target, graphql};
use weir_limits::Limits;

use crate::eval::decision::{Decision, DenyReason, RuleSource, Verdict};
use crate::eval::grant::{Grant, violation};
use crate::matcher::endpoint::{Endpoint, Protocol};
use crate::matcher::rule::WEBSOCKET_TEXT;

/// The rules for one session. Path and query are the upgrade's, so most of a verdict is known before any message.
#[derive(Debug)]
pub struct MessageRules {
    /// For the method `WEBSOCKET_TEXT`.
    verdict: Verdict,
    source: RuleSource,
    /// Where operation rules apply: the grant, and the readings of the path.
    operations: Option<(Grant, PathReadings<'static>)>,
}

impl Grant {
    /// The rules on messages after an allowed upgrade to `target`, or `None` if no rule looks at them.
    pub fn message_rules(&self, target: &Target) -> Option<MessageRules> {
        let Decision { verdict, source, .. } = self.evaluate_request(WEBSOCKET_TEXT, target, true);
        let Ok(path) = self.readings(target) else {
            return Some(MessageRules { verdict, source, operations: None });
        };
        let handler = self.socket_handler(&path)?;
        // Beside `--allow` only what an endpoint forbids matters.
        let reads_operations = (handler.handling.websocket_operations && self.cli_allow.is_none())
            || self.socket_guards(&path).any(|guard| !guard.deny.operations.is_empty());
        let operations = reads_operations.then(|| (self.clone(), path.into_owned()));
        Some(MessageRules { verdict, source, operations })
    }

    fn socket_handler<'a>(&'a self, path: &'a PathReadings<'_>) -> Option<&'a Endpoint> {
        let selected = self.select(path.raw()).map(Arc::as_ref).filter(|endpoint| endpoint.is_websocket());
        selected.or_else(|| self.socket_guards(path).next().filter(|_| self.cli_allow.is_some()))
    }

    /// The endpoints that may forbid a message at `path`.
    fn socket_guards<'a>(&'a self, path: &'a PathReadings<'_>) -> impl Iterator<Item = &'a Endpoint> {
        let bundles = self.groups.iter().chain(&*self.other_binaries);
        let guards = bundles.flat_map(|bundle| bundle.guards.iter().map(|&at| &*bundle.endpoints[at]));
        guards.filter(move |guard| guard.is_websocket() && guard.may_deny_any(path))
    }
}

impl MessageRules {
    /// The memory that judging `text` takes, if it has to be parsed.
    pub fn scratch_bytes(&self, text: &TextMessage, limits: &Limits) -> Option<usize> {
        self.operations.as_ref().map(|_| graphql::scratch_bytes(text.as_str().len(), limits))
    }

    /// Judges a text message. One that operation rules can't read is refused, in audit mode too.
    pub fn evaluate_text(&self, evaluate_text: &TextMessage, limits: &Limits) -> (Verdict, RuleSource) {
        let by_method = || (self.verdict, self.source.clone());
        let Some((grant, path, handler)) = self.operation_judge() else { return by_method() };
        // Operation rules stand in for an allow rule on text, and never for a deny rule.
        if matches!(self.verdict, Verdict::Deny(reason) if reason != DenyReason::NoRule) {
            return by_method();
        }
        let judged = match evaluate_text.graphql_query(limits) {
            Err(error) => (Verdict::Deny(DenyReason::InvalidContent(error)), handler.source.clone()),
            Ok(Some(query)) => grant.operation(handler, path, &query),
            Ok(None) if handler.allow.operations.is_empty() => by_method(),
            Ok(None) => (Verdict::Allow, handler.source.clone()),
        };
        match judged.0 {
            Verdict::Deny(DenyReason::NoOperationRule) | Verdict::Audit(DenyReason::NoOperationRule)
                if handler.allow.operations.is_empty() =>
            {
                by_method()
            }
            Verdict::Allow if self.verdict == Verdict::Audit(DenyReason::DenyRule) => by_method(),
            _ => judged,
        }
    }

    /// The verdict against binary messages, if there is one. Many GraphQL servers read them as they read text.
    pub fn evaluate_binary(&self) -> Option<(Verdict, RuleSource)> {
        let (_, _, handler) = self.operation_judge()?;
        Some((violation(handler, DenyReason::BinaryMessage), handler.source.clone()))
    }

    fn operation_judge(&self) -> Option<(&Grant, &PathReadings<'_>, &Endpoint)> {
        let (grant, path) = self.operations.as_ref()?;
        Some((grant, path, grant.socket_handler(path)?))
    }
}

impl Endpoint {
    pub(crate) fn is_websocket(&self) -> bool {
        self.handling.protocol == Some(Protocol::WebSocket)
    }
}
