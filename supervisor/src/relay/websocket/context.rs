//! This module defines the state that the two directions of an inspected WebSocket session share. A
//! session is inspected when rules, middleware or secrets apply to its messages.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio::sync::SetOnce;
use weir_limits::egress::{STALL, TUNNEL_IDLE};
use weir_limits::{Budget, IdleTimer};
use weir_middleware::MiddlewareRunner;
use weir_net::BufferedReader;
use weir_policy::{RuleSource, Verdict};

use super::upgrade::MessageInspection;
use crate::error::{ErrorKind, ProxyError, StreamError};
use crate::report::context::AuditContext;
use crate::routing::route::Route;
use crate::routing::session::ClientSession;

/// The state that both directions of one inspected session share.
pub(super) struct RelayContext<'a> {
    pub(super) session: &'a ClientSession,
    pub(super) route: &'a Arc<Route>,
    pub(super) inspection: &'a MessageInspection,
    /// The budget of text messages that are being assembled.
    pub(super) assemblies: &'a Budget,
    pub(super) middleware: &'a MiddlewareRunner,
    /// Activity in either direction resets this timer.
    pub(super) idle_timer: IdleTimer<'a>,
    /// Once this is set, the relay of the server's frames stops at the next frame boundary.
    pub(super) closing: SetOnce<()>,
    /// This is true while the server has been sent only part of a text message.
    pub(super) is_mid_message: AtomicBool,
}

impl<'a> RelayContext<'a> {
    pub(super) fn new(
        session: &'a ClientSession,
        route: &'a Arc<Route>,
        inspection: &'a MessageInspection,
        assemblies: &'a Budget,
        middleware: &'a MiddlewareRunner,
    ) -> Self {
        Self {
            session,
            route,
            inspection,
            assemblies,
            middleware,
            idle_timer: IdleTimer::new(session.limits()),
            closing: SetOnce::new(),
            is_mid_message: AtomicBool::new(false),
        }
    }

    /// Reads more from a peer while no message is buffered. Returns false at the end of the stream.
    ///
    /// Between frames a session may be idle for as long as a tunnel, and within a frame for as long
    /// as a body.
    pub(super) async fn fill(
        &self,
        reader: &mut BufferedReader,
        at_frame_boundary: bool,
    ) -> Result<bool, StreamError> {
        let idle_timeout = if at_frame_boundary {
            TUNNEL_IDLE
        } else {
            STALL
        };
        let has_more = self.idle_timer.run(idle_timeout, reader.fill()).await??;
        self.idle_timer.reset();
        Ok(has_more)
    }

    /// Applies the policy's verdict on a message. The upgrade has an audit record, so an allowed
    /// message gets none.
    pub(super) fn apply_verdict(
        &self,
        verdict: Verdict,
        rule: RuleSource,
    ) -> Result<(), ProxyError> {
        match verdict {
            Verdict::Allow => Ok(()),
            Verdict::Audit(reason) => {
                let context = AuditContext {
                    violation: Some(reason),
                    ..self.message_audit_context()
                };
                self.session.reporter().record_allowed(&context, &rule);
                Ok(())
            }
            Verdict::Deny(reason) => Err(ProxyError::new(ErrorKind::Policy(reason), Some(rule))),
        }
    }

    /// Returns the context for reporting a decision about one message.
    pub(super) fn message_audit_context(&self) -> AuditContext<'_> {
        AuditContext {
            request: Some(&self.inspection.audited_as),
            tls: self.inspection.tls,
            inspected_by: Some("l7-websocket"),
            ..self.session.audit_context(Some(&self.route.authority))
        }
    }
}
