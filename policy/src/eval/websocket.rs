//! This module evaluates the messages that a client sends after a WebSocket upgrade.
//!
//! A text message is evaluated as a request with the method `WEBSOCKET_TEXT` and the upgrade's path
//! and query. Where GraphQL operation rules apply, its content is evaluated as well.

use weir_l7::websocket::TextMessage;
use weir_l7::{PathReadings, Target, graphql};
use weir_limits::Limits;

use super::decision::{Decision, Verdict};
use super::grant::Grant;
use super::reason::DenyReason;
use crate::matcher::endpoint::Endpoint;
use crate::matcher::rule::WEBSOCKET_TEXT;
use crate::matcher::source::RuleSource;

/// The rules for the messages of one WebSocket session.
#[derive(Debug)]
pub struct MessageRules {
    /// Holds the verdict of the `WEBSOCKET_TEXT` rules, which is the same for every message of the
    /// session.
    text_verdict: Verdict,
    text_source: RuleSource,
    /// Is set if GraphQL operation rules apply.
    operation_rules: Option<OperationContext>,
}

/// What is needed to evaluate the GraphQL operations of a session.
#[derive(Debug)]
struct OperationContext {
    grant: Grant,
    path: PathReadings<'static>,
}

impl OperationContext {
    fn handler(&self) -> Option<&Endpoint> {
        self.grant.websocket_handler(&self.path)
    }
}

impl Grant {
    /// Returns the rules for the messages that follow an allowed upgrade to `target`, or `None` if
    /// no rule applies to them.
    pub fn message_rules(&self, target: &Target) -> Option<MessageRules> {
        let websocket_upgrade = true;
        let Decision {
            verdict, source, ..
        } = self.evaluate_request(WEBSOCKET_TEXT, target, websocket_upgrade);
        let mut rules = MessageRules {
            text_verdict: verdict,
            text_source: source,
            operation_rules: None,
        };
        // A malformed path selects no endpoint, so the verdict above decides on every message.
        let Ok(path) = self.path_readings(target) else {
            return Some(rules);
        };

        // Under `--allow`, only deny rules make it necessary to parse messages.
        let handler = self.websocket_handler(&path)?;
        let parses_operations = (handler.handling.has_websocket_operations
            && self.cli_allow.is_none())
            || self
                .websocket_deniers(&path)
                .any(|endpoint| !endpoint.deny.operations.is_empty());
        if parses_operations {
            rules.operation_rules = Some(OperationContext {
                grant: self.clone(),
                path: path.into_owned(),
            });
        }
        Some(rules)
    }

    /// Returns the WebSocket endpoint that is selected for `path`. Under `--allow`, it falls back
    /// to one that can deny a message there.
    fn websocket_handler<'a>(&'a self, path: &'a PathReadings<'_>) -> Option<&'a Endpoint> {
        match self.select(path.raw()) {
            Some(selected) if selected.is_websocket() => Some(selected),
            _ if self.cli_allow.is_some() => self.websocket_deniers(path).next(),
            _ => None,
        }
    }

    /// Returns the endpoints, for any program, that can deny a message at `path`.
    fn websocket_deniers<'a>(
        &'a self,
        path: &'a PathReadings<'_>,
    ) -> impl Iterator<Item = &'a Endpoint> {
        let deniers = self
            .all_groups()
            .flat_map(|group| group.content_deniers())
            .map(AsRef::as_ref);
        deniers.filter(move |endpoint: &&Endpoint| {
            endpoint.is_websocket() && endpoint.may_deny_any(path)
        })
    }
}

impl MessageRules {
    /// Returns the memory that evaluating `text` needs, or `None` if the message does not have to
    /// be parsed.
    pub fn scratch_bytes(&self, text: &TextMessage, limits: &Limits) -> Option<usize> {
        let parses_messages = self.operation_rules.is_some();
        if parses_messages {
            Some(graphql::scratch_bytes(text.as_str().len(), limits))
        } else {
            None
        }
    }

    /// Evaluates a text message. One that operation rules cannot parse is denied, in audit mode
    /// too.
    pub fn evaluate_text(&self, text: &TextMessage, limits: &Limits) -> (Verdict, RuleSource) {
        self.evaluate_operation(text, limits)
            .unwrap_or_else(|| (self.text_verdict, self.text_source.clone()))
    }

    /// Returns the verdict of the operation rules, or `None` if the `WEBSOCKET_TEXT` rules decide.
    fn evaluate_operation(
        &self,
        text: &TextMessage,
        limits: &Limits,
    ) -> Option<(Verdict, RuleSource)> {
        let context = self.operation_rules.as_ref()?;
        let handler = context.handler()?;
        // Operation rules can take the place of a missing allow rule on text, but never override a
        // deny rule.
        if matches!(self.text_verdict, Verdict::Deny(reason) if reason != DenyReason::NoRule) {
            return None;
        }

        let has_allow_rules = !handler.allow.operations.is_empty();
        let (verdict, source) = match text.graphql_query(limits) {
            Err(error) => (
                Verdict::Deny(DenyReason::InvalidContent(error)),
                handler.source.clone(),
            ),
            Ok(Some(query)) => context
                .grant
                .evaluate_operation(handler, &context.path, &query),
            // This is a control message, such as `connection_init` or `ping`.
            Ok(None) if has_allow_rules => (Verdict::Allow, handler.source.clone()),
            Ok(None) => return None,
        };

        match verdict {
            // An endpoint with only deny rules on operations leaves allowing to its rules on text.
            Verdict::Deny(DenyReason::NoOperationRule)
            | Verdict::Audit(DenyReason::NoOperationRule)
                if !has_allow_rules =>
            {
                None
            }
            // In audit mode, a matching deny rule on text must still be logged.
            Verdict::Allow if self.text_verdict == Verdict::Audit(DenyReason::DenyRule) => None,
            _ => Some((verdict, source)),
        }
    }

    /// Returns the verdict against binary messages, or `None` if they are allowed.
    ///
    /// They are a violation wherever operation rules apply, because many GraphQL servers read them
    /// as they read text.
    pub fn evaluate_binary(&self) -> Option<(Verdict, RuleSource)> {
        let handler = self.operation_rules.as_ref()?.handler()?;
        Some((
            Verdict::for_violation(handler, DenyReason::BinaryMessage),
            handler.source.clone(),
        ))
    }
}
