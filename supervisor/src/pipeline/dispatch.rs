//! This is the last pipeline step. It injects credentials, sets up the response filters and
//! forwards the request.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use weir_l7::http::Request;
use weir_limits::credentials::{INFERENCE_CALL, INFERENCE_IDLE};
use weir_limits::egress::STALL;
use weir_limits::{Deadline, Limits};
use weir_middleware::MiddlewareRunner;
use weir_net::Upstream;

use super::exchange::{Completion, Exchange};
use super::inject::Injector;
use super::inspect::AuthorizedRequest;
use super::middleware::MiddlewareStep;
use super::upstream_request::{BodyAccess, ModelCall, UpstreamRequest};
use crate::body::{ReplayBody, RequestBody, ResponseWriter};
use crate::error::{ErrorKind, ProxyError};
use crate::relay::websocket::WebSocketHandoff;
use crate::relay::websocket::upgrade::{HandshakeFilter, MessageInspection};
use crate::report::context::AuditContext;
use crate::response::filter::{FilterChain, FilterList};
use crate::response::model::{ErrorEventFilter, SizeLimitFilter};
use crate::response::redact::RedactFilter;
use crate::response::sse_sessions::SseSessions;
use crate::response::tool_list::ToolListFilter;
use crate::routing::route::{Route, RouteSnapshot};
use crate::upstream::connector::Connector;
use crate::upstream::forward::Forwarder;

/// Forwards authorized requests.
pub(crate) struct Dispatcher {
    pub(crate) injector: Injector,
    pub(crate) connector: Arc<Connector>,
    pub(crate) middleware: Arc<MiddlewareRunner>,
    pub(crate) sse_sessions: Arc<SseSessions>,
}

/// A request that is ready to be sent, with everything that determines how its response is
/// filtered.
struct Outgoing<'a> {
    route: &'a Arc<Route>,
    /// The copy with credentials, or `None` if the client's own head is sent.
    injected: Option<Box<UpstreamRequest>>,
    /// This is set for a WebSocket upgrade whose messages will be parsed.
    message_inspection: Option<&'a mut MessageInspection>,
    lists_tools: bool,
}

impl Dispatcher {
    /// Sends the request upstream, and relays the response to the client.
    pub(super) async fn dispatch(
        &self,
        exchange: &mut Exchange<'_>,
        authorized: AuthorizedRequest,
        body: &mut impl RequestBody,
        writer: &mut impl ResponseWriter,
    ) -> Result<Completion, ProxyError> {
        let session = exchange.session;
        let resources = session.resources();
        let AuthorizedRequest {
            snapshot,
            body: mut inspected,
            chain,
            websocket_policy,
        } = authorized;
        let RouteSnapshot { route, generation } = snapshot;

        // Nothing could be evaluated after a switch to a protocol that weir does not parse.
        if exchange.request.upgrade.is_some() && route.must_inspect(&generation) {
            exchange.request.upgrade = None;
        }
        if inspected.lists_tools {
            // A compressed list could not be filtered. The value is valid, so this cannot fail.
            let _ = exchange.request.fields.set("Accept-Encoding", b"identity");
        }
        let middleware_session = match &chain {
            Some(chain) if exchange.request.websocket => {
                let step = MiddlewareStep {
                    runner: &self.middleware,
                    chain,
                    route: &route,
                };
                Box::pin(step.preflight(exchange)).await?
            }
            _ => None,
        };
        let injection = self.injector.plan(
            &generation.credentials,
            &route,
            &mut exchange.request,
            exchange.tls,
        );
        // A long response must not keep this configuration, with its secrets, in memory after a
        // reload.
        drop((generation, chain));

        let mut message_inspection = None;
        if exchange.request.websocket {
            let secrets = injection
                .as_ref()
                .and_then(|injection| injection.message_secrets());
            let prepared = MessageInspection::prepare(
                &route,
                &mut exchange.request,
                exchange.tls,
                middleware_session,
                secrets,
            );
            message_inspection = prepared.map_err(|kind| exchange.attribute(kind))?;
        }
        let injected = match injection {
            Some(injection) => {
                let body = BodyAccess {
                    buffered: &mut inspected.buffered,
                    source: &mut *body,
                    writer: &mut *writer,
                };
                let injected =
                    Box::pin(injection.apply(resources, &mut exchange.request, body)).await;
                Some(injected.map_err(|kind| exchange.attribute(kind))?)
            }
            None => None,
        };

        // From here on, nothing but the upstream can stop the request.
        if let Some(rule) = exchange.rule_to_learn.take() {
            session.advisor().learn(&rule);
        }
        // The audit log marks a request that may modify the upstream as a change.
        if !is_read_only(&exchange.request) {
            exchange.change = session.reporter().new_change();
        }
        let outgoing = Outgoing {
            route: &route,
            injected,
            message_inspection: message_inspection.as_deref_mut(),
            lists_tools: inspected.lists_tools,
        };
        let mut body = ReplayBody::new(body, inspected.buffered, &resources.buffers);
        let result = self.forward(exchange, outgoing, &mut body, writer).await;
        let Some(upstream) = result.map_err(|kind| exchange.attribute(kind))? else {
            return Ok(Completion::Complete);
        };

        // Asking for an upgrade changes nothing upstream, but whatever follows the upgrade may.
        if exchange.change.is_none() {
            exchange.change = session.reporter().new_change();
        }
        Ok(match websocket_policy {
            Some(policy) => {
                let handoff = WebSocketHandoff {
                    route,
                    upstream,
                    policy,
                    inspection: message_inspection,
                };
                Completion::WebSocket(Box::new(handoff))
            }
            None => Completion::Tunnel {
                route,
                upstream: Box::new(upstream),
            },
        })
    }

    /// Builds the list of response filters and runs the exchange. Returns the upstream connection
    /// after a 101.
    async fn forward<W: ResponseWriter>(
        &self,
        exchange: &mut Exchange<'_>,
        outgoing: Outgoing<'_>,
        body: &mut impl RequestBody,
        writer: &mut W,
    ) -> Result<Option<Upstream>, ErrorKind> {
        let session = exchange.session;
        let limits = session.limits();
        let Outgoing {
            route,
            mut injected,
            message_inspection,
            lists_tools,
        } = outgoing;
        let redactor = injected
            .as_mut()
            .and_then(|injected| injected.redactor.take());
        let model = injected
            .as_ref()
            .and_then(|injected| injected.model.as_ref());
        let request = injected
            .as_ref()
            .map_or(&exchange.request, |injected| &injected.head);

        // The filters are in order from the upstream to the client.
        let mut filters: FilterList<'_, W> = Vec::new();
        if let Some(inspection) = message_inspection {
            filters.push(Box::new(HandshakeFilter {
                inspection,
                request,
            }));
        }
        if model.is_some() {
            filters.push(Box::new(SizeLimitFilter::new(limits)));
        }
        if let Some(redactor) = redactor {
            filters.push(Box::new(RedactFilter::new(
                redactor,
                &session.resources().buffers,
            )));
        }
        if model.is_some() {
            filters.push(Box::new(ErrorEventFilter::new(limits)));
        }
        if lists_tools {
            filters.push(Box::new(ToolListFilter::new(
                session,
                route,
                &exchange.request,
                &self.sse_sessions,
            )));
        }

        let forwarder = Forwarder {
            connector: &self.connector,
            target: model.map_or_else(|| route.upstream(exchange.tls), ModelCall::target),
            request,
            response_idle_timeout: if model.is_some() {
                INFERENCE_IDLE
            } else {
                STALL
            },
        };
        // This context is built field by field, because the chain borrows `exchange.status` while
        // it is in use.
        let in_progress = AuditContext {
            request: Some(&exchange.request),
            tls: exchange.tls,
            inspected_by: exchange.inspected_by,
            violation: exchange.violation,
            change: exchange.change,
            ..session.audit_context(Some(&route.authority))
        };
        let mut response = FilterChain::new(&mut filters, writer, &mut exchange.status);
        let result = tokio::select! {
            biased;
            result = forwarder.run(body, &mut response) => result,
            error = model_call_timeout(model, limits) => Err(error),
            never = session.reporter().record_if_slow(&in_progress, exchange.allowed_by.as_ref()) => match never {},
        };

        let error = match result {
            Ok(upstream) => return Ok(upstream),
            Err(error) if model.is_some() => error.for_model_call(),
            Err(error) => error,
        };
        response.abort(error).await;
        Err(error)
    }
}

/// Completes when a model call that does not stream reaches `inference.call`. For any other request
/// it never completes.
async fn model_call_timeout(model: Option<&ModelCall>, limits: &Limits) -> ErrorKind {
    if model.is_none_or(|model| model.may_stream) {
        return pending().await;
    }
    let Err(timeout) =
        Box::pin(Deadline::total(limits, INFERENCE_CALL).run(pending::<Infallible>())).await;
    ErrorKind::upstream(timeout)
}

fn is_read_only(request: &Request) -> bool {
    matches!(
        request.method.as_str(),
        "GET" | "HEAD" | "OPTIONS" | "TRACE"
    )
}
