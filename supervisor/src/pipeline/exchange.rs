//! This module defines the state of one request in the pipeline, and writes the request's audit
//! record.

use std::sync::Arc;

use weir_advisor::MissingRule;
use weir_audit::ChangeId;
use weir_l7::Authority;
use weir_l7::http::Request;
use weir_l7::jsonrpc::RequestIds;
use weir_limits::Reservation;
use weir_net::Upstream;
use weir_policy::{DenyReason, RuleSource, Verdict};

use crate::error::{ErrorKind, ProxyError};
use crate::relay::websocket::WebSocketHandoff;
use crate::report::context::AuditContext;
use crate::routing::mode::RoutingMode;
use crate::routing::route::Route;
use crate::routing::session::ClientSession;

/// Says how a request ended, and so what the HTTP front end must do with its connection or stream.
pub(crate) enum Completion {
    /// The client has a complete response, which is either the upstream's or an error.
    Complete,
    /// The response is incomplete. It must be aborted, so that the client does not take it for
    /// complete.
    Aborted,
    /// Both sides have switched to WebSocket.
    WebSocket(Box<WebSocketHandoff>),
    /// Both sides have switched to another protocol, which nothing needs to inspect.
    Tunnel {
        route: Arc<Route>,
        upstream: Box<Upstream>,
    },
}

/// One request and what has been decided about it so far.
///
/// Dropping it writes the audit record, so a request that is cancelled has a record too.
pub(super) struct Exchange<'a> {
    pub(super) session: &'a ClientSession,
    /// The client's request. It never contains an injected secret.
    pub(super) request: Request,
    /// The destination, or `None` if a request to the explicit proxy names none.
    pub(super) authority: Option<Authority>,
    pub(super) tls: bool,

    /// The rule that allowed the request.
    pub(super) allowed_by: Option<RuleSource>,
    /// The rule that the request broke on an endpoint with `enforcement: audit`.
    pub(super) violation: Option<DenyReason>,
    /// The name under which the audit log records the check of the body, such as `l7-mcp`, if the
    /// body is inspected.
    pub(super) inspected_by: Option<&'static str>,
    /// The rule that `--learn` adds if nothing else stops the request.
    pub(super) rule_to_learn: Option<MissingRule>,
    /// The id that marks the request's audit records as a change. It is set on forwarding a request
    /// that may modify the upstream.
    pub(super) change: Option<ChangeId>,
    /// The status that the client was sent.
    pub(super) status: Option<u16>,

    /// The error to record. It starts as `Cancelled`, which is what is recorded if the request's
    /// task is dropped.
    pub(super) error: Option<ProxyError>,
    /// Whether a step has already sent the client a complete response about the error.
    pub(super) error_was_sent: bool,
    pub(super) denied_calls: Option<DeniedCalls>,
    /// The reason that the user gave for denying the request under `--ask`.
    pub(super) user_reason: Option<String>,
}

/// The JSON-RPC calls in a denied body. Each of them is answered with an error.
pub(super) struct DeniedCalls {
    pub(super) ids: RequestIds,
    /// The ids take over the body's reservation. They have none if they are known to be small.
    pub(super) _reservation: Option<Reservation>,
}

impl<'a> Exchange<'a> {
    pub(super) fn new(session: &'a ClientSession, routing: &RoutingMode, request: Request) -> Self {
        let (authority, tls) = match (routing, &request.absolute) {
            (RoutingMode::ForwardProxy { .. }, Some(url)) => (Some(url.authority.clone()), url.tls),
            (RoutingMode::ForwardProxy { .. }, None) => (None, false),
            _ => (routing.authority(), routing.is_tls()),
        };
        Self {
            session,
            request,
            authority,
            tls,
            allowed_by: None,
            violation: None,
            inspected_by: None,
            rule_to_learn: None,
            change: None,
            status: None,
            error: Some(ErrorKind::Cancelled.into()),
            error_was_sent: false,
            denied_calls: None,
            user_reason: None,
        }
    }

    /// Applies a verdict of the policy. The first violation stays on record, whatever allows the
    /// request afterwards.
    pub(super) fn apply_verdict(
        &mut self,
        verdict: Verdict,
        rule: RuleSource,
    ) -> Result<(), ProxyError> {
        let violation = match verdict {
            Verdict::Deny(reason) => {
                return Err(ProxyError::new(ErrorKind::Policy(reason), Some(rule)));
            }
            Verdict::Audit(reason) => Some(reason),
            Verdict::Allow => None,
        };
        if self.violation.is_none() {
            self.allowed_by = Some(rule);
            self.violation = violation;
        }
        Ok(())
    }

    /// Attributes an error to the rule that has allowed the request so far.
    pub(super) fn attribute(&self, error: impl Into<ProxyError>) -> ProxyError {
        ProxyError {
            rule: self.allowed_by.clone(),
            ..error.into()
        }
    }

    /// Returns the context for reporting on the request as it is now.
    pub(super) fn audit_context(&self) -> AuditContext<'_> {
        AuditContext {
            request: Some(&self.request),
            tls: self.tls,
            status: self.status,
            inspected_by: self.inspected_by,
            violation: self.violation,
            user_reason: self.user_reason.as_deref(),
            change: self.change,
            ..self.session.audit_context(self.authority.as_ref())
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        let reporter = self.session.reporter();
        if let Some(error) = &self.error {
            reporter.record_error(&self.audit_context(), error);
        } else if let Some(rule) = &self.allowed_by {
            reporter.record_allowed(&self.audit_context(), rule);
        }
    }
}
