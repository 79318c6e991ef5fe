//! This stage is the one path that every HTTP request takes, whatever its version and however its
//! connection arrived.
//!
//! [`Pipeline::handle`] calls the steps in this order:
//!
//! | Module | Step |
//! |---|---|
//! | `policy_local` | Serves a request for policy.local, the supervisor's own API, which goes no further. |
//! | `advice` | Under `--learn` or `--ask`, gets a route for a request that has no rule. |
//! | `head` | Checks the Host header, and evaluates the method and path. |
//! | `git_push` | Reads and evaluates the ref updates of a push. |
//! | `inspect` | Buffers the body if rules or middleware need it, and evaluates it. |
//! | `dispatch` | Injects credentials, forwards the request and filters the response. |
//!
//! Each step is given the request's `Exchange` and only the services that it needs.

mod advice;
mod body_rules;
pub(crate) mod dispatch;
pub(crate) mod exchange;
mod git_push;
mod head;
mod inference;
pub(crate) mod inject;
mod inspect;
mod mcp_response;
mod middleware;
mod missing_rule;
mod policy_local;
mod upstream_request;

use std::sync::Arc;

use weir_advisor::POLICY_LOCAL_HOST;
use weir_l7::Authority;
use weir_l7::http::Request;
use weir_limits::Deadline;
use weir_limits::bodies::BODY_FORWARD;
use weir_middleware::MiddlewareRunner;
use weir_policy::{BodyInspection, Verdict};

use self::advice::Advice;
use self::dispatch::Dispatcher;
use self::exchange::{Completion, Exchange};
use self::inspect::AuthorizedHead;
use crate::body::{PrefixedBody, ReplayBody, RequestBody, ResponseWriter};
use crate::error::{ErrorKind, ProxyError, StreamError};
use crate::report::context::AuditContext;
use crate::report::error_response::{RpcErrorResponse, send_error};
use crate::response::sse_sessions::SseSessions;
use crate::routing::mode::RoutingMode;
use crate::routing::route::{Route, RouteBasis, RouteSnapshot};
use crate::routing::session::ClientSession;

/// Evaluates and forwards HTTP requests.
pub(crate) struct Pipeline {
    pub(crate) middleware: Arc<MiddlewareRunner>,
    pub(crate) dispatcher: Dispatcher,
    pub(crate) sse_sessions: Arc<SseSessions>,
}

impl Pipeline {
    /// Handles one request: sends its client the upstream's response or an error, and writes its
    /// audit record.
    pub(crate) async fn handle(
        &self,
        session: &ClientSession,
        routing: &RoutingMode,
        request: Request,
        body: &mut impl RequestBody,
        writer: &mut impl ResponseWriter,
    ) -> Completion {
        if let RoutingMode::Rejected { authority, error } = routing {
            // The error was recorded when the connection was rejected.
            let context = AuditContext {
                request: Some(&request),
                ..session.audit_context(Some(authority))
            };
            session.reporter().retract_if_expected(&context, error);
            return match send_error(&context, error, writer).await {
                Ok(_) => Completion::Complete,
                Err(_) => Completion::Aborted,
            };
        }

        let mut exchange = Exchange::new(session, routing, request);
        let error = match self.run(&mut exchange, routing, body, writer).await {
            Ok(completion) => {
                exchange.error = None;
                return completion;
            }
            Err(error) => error,
        };
        exchange.error = Some(error.clone());

        // Once a response has started, an error response can no longer replace it.
        if exchange.status.is_some() {
            return if exchange.error_was_sent {
                Completion::Complete
            } else {
                Completion::Aborted
            };
        }
        match Box::pin(self.respond_with_error(&exchange, &error, writer)).await {
            Ok(status) => {
                exchange.status = Some(status);
                Completion::Complete
            }
            Err(error) => {
                tracing::debug!(%error, "could not send an error response");
                Completion::Aborted
            }
        }
    }

    /// Routes the request and evaluates its head, and then runs the later steps until they end or a
    /// reload denies it.
    async fn run(
        &self,
        exchange: &mut Exchange<'_>,
        routing: &RoutingMode,
        body: &mut impl RequestBody,
        writer: &mut impl ResponseWriter,
    ) -> Result<Completion, ProxyError> {
        let session = exchange.session;
        let authority = exchange
            .authority
            .as_ref()
            .ok_or(ErrorKind::NoDestination)?;
        if authority.host.as_str() == POLICY_LOCAL_HOST {
            Box::pin(policy_local::serve(exchange, body, writer)).await?;
            return Ok(Completion::Complete);
        }

        let advice = match session.router().advisor_mode(authority) {
            Some(mode) => {
                let authority = authority.clone();
                Box::pin(advice::consult(
                    exchange, mode, authority, routing, body, writer,
                ))
                .await?
            }
            None => Advice::default(),
        };
        let body = &mut ReplayBody::new(body, advice.buffered, &session.resources().buffers);
        let route = match advice.route {
            Some(route) => route,
            None => find_route(session, routing, exchange.authority.as_ref()).await?,
        };

        // This is where the request reads the current configuration. Every later step uses this
        // snapshot of it.
        let snapshot = session.snapshot(&route).await?;
        let route = Arc::clone(&snapshot.route);
        head::check_authority(exchange, &route, routing)?;
        let inspection = head::evaluate(exchange, &route)?;
        let _head_reservation = head::reserve_memory(exchange)?;

        let method = exchange.request.method.clone();
        let target = exchange.request.target.clone();
        let is_websocket = exchange.request.websocket;
        let recheck = |reloaded: &RouteSnapshot| {
            let decision =
                reloaded
                    .route
                    .grant
                    .evaluate_request(method.as_str(), &target, is_websocket);
            match decision.verdict {
                Verdict::Deny(reason) => Err(ProxyError::new(
                    ErrorKind::Policy(reason),
                    Some(decision.source),
                )),
                Verdict::Allow | Verdict::Audit(_) => Ok(()),
            }
        };
        tokio::select! {
            biased;
            error = session.revoked(&route, recheck) => Err(error),
            result = self.inspect_and_forward(exchange, snapshot, inspection, body, writer) => result,
        }
    }

    /// Runs the steps that follow an allowed head.
    async fn inspect_and_forward(
        &self,
        exchange: &mut Exchange<'_>,
        snapshot: RouteSnapshot,
        inspection: Option<BodyInspection>,
        body: &mut impl RequestBody,
        writer: &mut impl ResponseWriter,
    ) -> Result<Completion, ProxyError> {
        let push_rules = git_push::rules_for(exchange, &snapshot.route);
        let ref_updates = match &push_rules {
            Some(rules) => {
                Some(Box::pin(git_push::authorize(exchange, rules, body, writer)).await?)
            }
            None => None,
        };
        let body = &mut PrefixedBody::new(body, ref_updates);

        let head = AuthorizedHead {
            snapshot,
            inspection,
            push_rules,
        };
        let authorized =
            inspect::inspect_body(exchange, &self.middleware, head, body, writer).await?;
        self.dispatcher
            .dispatch(exchange, authorized, body, writer)
            .await
    }

    /// Sends an error response, as JSON-RPC errors if the request's calls are known. Returns the
    /// status.
    async fn respond_with_error(
        &self,
        exchange: &Exchange<'_>,
        error: &ProxyError,
        writer: &mut impl ResponseWriter,
    ) -> Result<u16, StreamError> {
        let context = exchange.audit_context();
        let Some(calls) = &exchange.denied_calls else {
            return send_error(&context, error, writer).await;
        };

        let resources = exchange.session.resources();
        let response = RpcErrorResponse::new(&context, error, &calls.ids);
        if let Some(authority) = &exchange.authority {
            self.sse_sessions.deliver(
                authority,
                &exchange.request.target,
                response.messages(),
                &resources.buffers,
            );
        }
        Deadline::total(&resources.limits, BODY_FORWARD)
            .run(response.send(writer))
            .await?
    }
}

/// Returns the connection's route, or gets one for this request's destination.
async fn find_route(
    session: &ClientSession,
    routing: &RoutingMode,
    authority: Option<&Authority>,
) -> Result<Arc<Route>, ProxyError> {
    match (routing, authority) {
        (RoutingMode::Routed { route, .. }, _) => Ok(Arc::clone(route)),
        (
            RoutingMode::ForwardProxy { cache } | RoutingMode::Undecided { cache, .. },
            Some(authority),
        ) => {
            session
                .cached_route(cache, authority, RouteBasis::Policy)
                .await
        }
        _ => Err(ErrorKind::NoDestination.into()),
    }
}
