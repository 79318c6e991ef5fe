//! This module evaluates a hypothetical request for `weir policy explain`.
//!
//! It calls the policy in the same order as the supervisor: the connection, the request, the body,
//! the refs of a git push, and a WebSocket message. Checks that need the network, such as
//! middleware, are described in notes instead.
//!
//! A verdict is allow, deny or *audit*. An endpoint in audit mode logs a request that it would
//! deny, and forwards it.

use weir_l7::http::Request;
use weir_l7::websocket::{FrameError, TextMessage};
use weir_l7::{Authority, ContentError};
use weir_limits::Limits;
use weir_policy::{
    Caller, ConnectionMode, Decision, Denial, DenyReason, Grant, MessageRules, Policy, RuleSource,
    Verdict,
};

/// The policy's overall decision on a connection and the request that it carries.
pub(super) struct Explanation {
    /// Whether the decision is about a message after a WebSocket upgrade, and not about the request
    /// itself.
    pub(super) is_about_message: bool,
    pub(super) verdict: Verdict,
    /// The rule that decided, or `None` if no rule matched the connection.
    pub(super) source: Option<RuleSource>,
    /// The request target that the upstream would receive, if it differs from the URL's.
    pub(super) rewritten_target: Option<String>,
    /// Remarks about what else would happen to an allowed request.
    pub(super) notes: Vec<String>,
}

impl Explanation {
    /// Returns whether the request would be forwarded, which includes audit mode.
    pub(super) fn is_allowed(&self) -> bool {
        !is_denial(self.verdict)
    }

    fn denied(reason: DenyReason, source: Option<RuleSource>) -> Self {
        Self {
            is_about_message: false,
            verdict: Verdict::Deny(reason),
            source,
            rewritten_target: None,
            notes: vec![],
        }
    }
}

/// Evaluates `request` to `destination`. For a WebSocket upgrade, `body` is also evaluated as one
/// text message.
pub(super) fn evaluate(
    policy: &Policy,
    destination: &Authority,
    caller: Caller<'_>,
    request: &Request,
    body: Option<&[u8]>,
) -> Explanation {
    let limits = Limits::new(policy.settings());
    let grant = match policy.evaluate_connection(destination, caller) {
        Ok(grant) => grant,
        Err(Denial { reason, source }) => return Explanation::denied(reason, source),
    };

    let mut notes = Vec::new();
    let Decision {
        mut verdict,
        mut source,
        rewritten_target,
        inspection,
    } = grant.evaluate_request(request.method.as_str(), &request.target, request.websocket);
    if let Some(inspection) = inspection {
        let decision = grant.evaluate_body(&inspection, request, body.unwrap_or_default(), &limits);
        // The body's verdict replaces the request's unless that would make the result less severe.
        if verdict == Verdict::Allow || is_denial(decision.verdict) {
            verdict = decision.verdict;
            source = decision.source;
        }
        if decision.lists_tools {
            notes.push("tools that may not be called are taken out of the reply".to_owned());
        }
    }

    if !is_denial(verdict)
        && let Some(push_rules) = grant.push_rules(&request.target, &source)
    {
        if let Some(body) = body {
            if let Some(violation) = push_rules.evaluate(&request.fields, body, &limits) {
                (verdict, source) = violation;
            }
        } else {
            notes.push(
                "the refs of a push are checked too, by `git.push`; pass one with --body"
                    .to_owned(),
            );
        }
    }
    if let Verdict::Deny(reason) = verdict {
        return Explanation::denied(reason, Some(source));
    }
    notes.extend(middleware_note(policy, destination));

    let mut is_about_message = false;
    if request.websocket {
        match (grant.message_rules(&request.target), body) {
            (Some(rules), Some(message)) => {
                let (message_verdict, message_source) =
                    evaluate_message(&rules, message, &source, &limits);
                if let Verdict::Deny(reason) = message_verdict {
                    return Explanation {
                        is_about_message: true,
                        ..Explanation::denied(reason, Some(message_source))
                    };
                }
                // If the upgrade itself passed only because of audit mode, that is the more useful
                // thing to report.
                if verdict == Verdict::Allow {
                    is_about_message = true;
                    verdict = message_verdict;
                    source = message_source;
                }
            }
            (Some(_), None) => {
                notes.push("each text message is checked too; pass one with --body".to_owned())
            }
            (None, _) => {
                notes.push("no rule looks at the messages that follow the upgrade".to_owned())
            }
        }
    }

    if grant.connection_mode() == ConnectionMode::Tunnel {
        notes
            .push("the connection is relayed unseen, so every request on it is allowed".to_owned());
    }
    notes.push(address_note(&grant));
    let rewritten_target = rewritten_target.map(|target| target.as_str().to_owned());
    Explanation {
        is_about_message,
        verdict,
        source: Some(source),
        rewritten_target,
        notes,
    }
}

/// Evaluates one WebSocket text message. An invalid message is attributed to `upgrade_rule`, which
/// allowed the upgrade.
fn evaluate_message(
    rules: &MessageRules,
    message: &[u8],
    upgrade_rule: &RuleSource,
    limits: &Limits,
) -> (Verdict, RuleSource) {
    let error = match TextMessage::new(message.to_vec(), limits) {
        Ok(text) => return rules.evaluate_text(&text, limits),
        Err(FrameError::Limit(exceeded)) => exceeded.into(),
        Err(_) => ContentError::Expected("UTF-8 in a text message"),
    };
    (
        Verdict::Deny(DenyReason::InvalidContent(error)),
        upgrade_rule.clone(),
    )
}

/// Returns a note that names the middleware stages which would see the request, if there are any.
fn middleware_note(policy: &Policy, destination: &Authority) -> Option<String> {
    let stages = policy
        .middlewares()
        .iter()
        .filter(|entry| entry.selects(&destination.host));
    let names: Vec<_> = stages
        .map(|entry| format!("`{}`", entry.key.escape_debug()))
        .collect();
    if names.is_empty() {
        return None;
    }
    Some(format!(
        "middleware may still change or refuse it: {}",
        names.join(", then ")
    ))
}

/// Returns a note about the check that the host's IP addresses would have to pass after DNS
/// resolution.
fn address_note(grant: &Grant) -> String {
    let ranges: Vec<_> = grant
        .allowed_ips()
        .iter()
        .map(ToString::to_string)
        .collect();
    let requirement = if !ranges.is_empty() {
        format!("all must be in {}", ranges.join(", "))
    } else if grant.is_named_exactly() {
        "none may be loopback or link-local".to_owned()
    } else {
        "all must be public".to_owned()
    };
    format!("the host's addresses are checked on connecting: {requirement}")
}

fn is_denial(verdict: Verdict) -> bool {
    matches!(verdict, Verdict::Deny(_))
}
