//! This pipeline step takes a request's body through the body rules and the middleware that apply
//! to it.
//!
//! A body can take a long time to arrive. If a reload happens meanwhile, the request is evaluated
//! again under the new generation, which is the newly loaded configuration. This is the only place
//! where a request replaces its snapshot of the configuration.

use weir_middleware::{Chain, MiddlewareRunner};
use weir_policy::{BodyInspection, PushRules};

use super::body_rules::{InspectedBody, buffer_and_evaluate, evaluate_body};
use super::exchange::Exchange;
use super::mcp_response::ScannedBody;
use super::middleware::MiddlewareStep;
use super::{git_push, head};
use crate::body::{PrefixedBody, RequestBody, ResponseWriter};
use crate::error::ProxyError;
use crate::relay::websocket::session_policy::SessionPolicy;
use crate::routing::route::{Route, RouteSnapshot};

/// A request whose head has been allowed, with the rules that its body must still pass.
pub(super) struct AuthorizedHead {
    pub(super) snapshot: RouteSnapshot,
    pub(super) inspection: Option<BodyInspection>,
    pub(super) push_rules: Option<PushRules>,
}

/// A request that has passed every rule and every middleware stage, and may be forwarded.
pub(super) struct AuthorizedRequest {
    pub(super) snapshot: RouteSnapshot,
    pub(super) body: InspectedBody,
    /// The middleware that the request started with.
    pub(super) chain: Option<Chain>,
    /// This is set if the request is a WebSocket upgrade.
    pub(super) websocket_policy: Option<Box<SessionPolicy>>,
}

/// The checks that a body has to pass.
#[derive(Clone, Copy)]
struct BodyChecks<'a> {
    route: &'a Route,
    inspection: Option<&'a BodyInspection>,
    runner: &'a MiddlewareRunner,
    chain: Option<&'a Chain>,
}

/// Buffers the body if anything needs it, evaluates it, and runs the middleware chain.
pub(super) async fn inspect_body(
    exchange: &mut Exchange<'_>,
    runner: &MiddlewareRunner,
    mut head: AuthorizedHead,
    body: &mut PrefixedBody<'_, impl RequestBody>,
    writer: &mut impl ResponseWriter,
) -> Result<AuthorizedRequest, ProxyError> {
    let session = exchange.session;
    let route = &head.snapshot.route;
    let chain = head
        .snapshot
        .generation
        .middleware
        .select(&route.authority.host);
    let websocket_policy = if exchange.request.websocket {
        Some(Box::new(SessionPolicy::new(
            &head.snapshot,
            &exchange.request.target,
        )))
    } else {
        None
    };

    let is_mcp = head.inspection.as_ref().is_some_and(BodyInspection::is_mcp);
    let scanned = &mut ScannedBody::new(body, is_mcp, session.limits());
    let checks = BodyChecks {
        route,
        inspection: head.inspection.as_ref(),
        runner,
        chain: chain.as_ref(),
    };
    let mut inspected = match checks.run(exchange, scanned, writer).await {
        Ok(inspected) => inspected,
        Err(error) => Box::pin(checks.retry_as_mcp_error(exchange, error, scanned, writer)).await?,
    };

    while head.snapshot.route.generation_number != session.router().generations.number() {
        head = Box::pin(reauthorize_head(exchange, head)).await?;
        if let Some(policy) = &websocket_policy {
            policy.recheck(&head.snapshot)?;
        }
        inspected = Box::pin(reinspect_body(exchange, &head, inspected, body, writer)).await?;
    }

    // Middleware may have rewritten the ref updates of a push.
    if let (Some(rules), Some(buffered)) = (&head.push_rules, &inspected.buffered) {
        git_push::evaluate_refs(exchange, rules, &buffered.bytes)?;
    }
    Ok(AuthorizedRequest {
        snapshot: head.snapshot,
        body: inspected,
        chain,
        websocket_policy,
    })
}

/// Evaluates the head again under the current generation.
async fn reauthorize_head(
    exchange: &mut Exchange<'_>,
    stale: AuthorizedHead,
) -> Result<AuthorizedHead, ProxyError> {
    let snapshot = exchange.session.snapshot(&stale.snapshot.route).await?;
    let inspection = head::evaluate(exchange, &snapshot.route)?;
    let push_rules = git_push::rules_for(exchange, &snapshot.route);
    Ok(AuthorizedHead {
        snapshot,
        inspection,
        push_rules,
    })
}

/// Evaluates the body again under the rules of a new generation. Middleware does not run a second
/// time.
async fn reinspect_body(
    exchange: &mut Exchange<'_>,
    head: &AuthorizedHead,
    previous: InspectedBody,
    body: &mut PrefixedBody<'_, impl RequestBody>,
    writer: &mut impl ResponseWriter,
) -> Result<InspectedBody, ProxyError> {
    if let (Some(rules), Some(ref_updates)) = (&head.push_rules, body.unread_prefix()) {
        git_push::evaluate_refs(exchange, rules, ref_updates)?;
    }
    let route = &head.snapshot.route;
    match (&head.inspection, previous.buffered) {
        (inspection, None) => {
            buffer_and_evaluate(exchange, route, inspection.as_ref(), body, writer).await
        }
        (Some(inspection), buffered) => evaluate_body(exchange, route, inspection, buffered).await,
        (None, buffered) => Ok(InspectedBody {
            buffered,
            ..InspectedBody::default()
        }),
    }
}

impl BodyChecks<'_> {
    async fn run(
        self,
        exchange: &mut Exchange<'_>,
        body: &mut impl RequestBody,
        writer: &mut impl ResponseWriter,
    ) -> Result<InspectedBody, ProxyError> {
        let Self {
            route,
            inspection,
            runner,
            chain,
        } = self;
        match chain {
            Some(chain) => {
                let step = MiddlewareStep {
                    runner,
                    chain,
                    route,
                };
                Box::pin(step.process_request(exchange, inspection, body, writer)).await
            }
            None => buffer_and_evaluate(exchange, route, inspection, body, writer).await,
        }
    }

    /// If the denied body is an MCP client's response, replaces it with a JSON-RPC error, which
    /// must pass the same checks.
    ///
    /// In every other case this returns the original `error`.
    async fn retry_as_mcp_error(
        self,
        exchange: &mut Exchange<'_>,
        error: ProxyError,
        body: &mut ScannedBody<'_, impl RequestBody>,
        writer: &mut impl ResponseWriter,
    ) -> Result<InspectedBody, ProxyError> {
        if !body.replace_with_error(&mut exchange.request, &error).await {
            return Err(error);
        }
        let Ok(inspected) = self.run(exchange, body, writer).await else {
            return Err(error);
        };
        exchange
            .session
            .reporter()
            .record_error(&exchange.audit_context(), &error);
        Ok(inspected)
    }
}
