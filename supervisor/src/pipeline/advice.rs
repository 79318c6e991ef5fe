//! This pipeline step lets `--learn` or `--ask` allow a request that the policy has no rule for.
//!
//! Such a request gets a route as though `--allow` named its destination, and then takes the same path as any other.
//! Deny rules, address checks, middleware, credential bindings and every limit therefore still apply to it.

use std::sync::Arc;

use tokio::sync::oneshot;
use weir_advisor::{AdvisorMode, Answer, MissingRule};
use weir_l7::Authority;
use weir_l7::http::Framing;
use weir_l7::jsonrpc::RpcMessages;
use weir_limits::advisor::BODIES;
use weir_limits::policy::MCP_BODY_BYTES;

use super::exchange::{DeniedCalls, Exchange};
use super::head;
use super::missing_rule::{RuleGap, RuleSearch, SharedBody, evaluate, reason_to_consult};
use crate::body::{BodyLimit, BufferedBody, RequestBody, ResponseWriter};
use crate::error::{ErrorKind, ProxyError};
use crate::routing::mode::RoutingMode;
use crate::routing::route::Route;

/// The result of consulting the advisor about a request that it has not denied.
#[derive(Default)]
pub(super) struct Advice {
    /// The route that allows the request, or `None` if the policy is to decide as usual.
    pub(super) route: Option<Arc<Route>>,
    /// The request's body, if it had to be read.
    pub(super) buffered: Option<BufferedBody>,
}

/// Says how much of a request is needed to tell whether it lacks a rule.
enum Triage {
    /// The head shows that the advisor has no part in this request.
    Skip,
    HeadOnly,
    WithBody(BodyLimit),
}

/// Finds out whether the request lacks a rule. If so, this learns the rule or asks the user, according to `mode`.
pub(super) async fn consult(
    exchange: &mut Exchange<'_>,
    mode: AdvisorMode,
    authority: Authority,
    routing: &RoutingMode,
    body: &mut impl RequestBody,
    writer: &mut impl ResponseWriter,
) -> Result<Advice, ProxyError> {
    let session = exchange.session;
    let names_authority = head::target_matches(exchange, &authority) && head::host_header_matches(exchange, &authority);
    if !names_authority && !routing.is_forward_proxy() {
        return Err(ErrorKind::AuthorityMismatch.into());
    }

    let buffered = match triage(exchange, mode, &authority).await {
        Triage::Skip => return Ok(Advice::default()),
        Triage::WithBody(limit) if !exchange.request.framing.is_empty() => {
            let request = &mut exchange.request;
            Some(BufferedBody::read_request(session.resources(), BODIES, limit, request, body, writer).await?)
        }
        Triage::WithBody(_) | Triage::HeadOnly => None,
    };
    let (shared, returned) = SharedBody::new(buffered);

    let route = match find_gap(exchange, mode, &authority, &shared).await? {
        None => None,
        Some(gap) if mode == AdvisorMode::Learn => {
            exchange.rule_to_learn = Some(gap.rule);
            Some(session.learned_route(&authority).await?)
        }
        Some(gap) => match ask_user(exchange, &authority, &gap, &shared, body).await? {
            UserDecision::RuleAdded => None,
            UserDecision::AllowOnce => Some(Arc::new(session.route(&authority, Some(mode)).await?)),
            UserDecision::Deny(kind) => {
                exchange.denied_calls = denied_calls(exchange, &authority, shared, returned).await;
                return Err(kind.into());
            }
        },
    };
    Ok(Advice { route, buffered: shared.reclaim(returned).await })
}

async fn triage(exchange: &Exchange<'_>, mode: AdvisorMode, authority: &Authority) -> Triage {
    let request = &exchange.request;
    if let Ok(grant) = exchange.session.grant(authority, None).await {
        let evaluation = evaluate(&grant, request, None, exchange.session.limits());
        if let Some(inspection) = &evaluation.inspection {
            let limit = BodyLimit::for_inspection(inspection);
            // No rule could allow an oversized body, and a later step knows how to reject it.
            let is_oversized = matches!(request.framing, Framing::Length(length) if length > limit.max_bytes);
            return if is_oversized { Triage::Skip } else { Triage::WithBody(limit) };
        }
        if reason_to_consult(mode, &evaluation).is_none() {
            return Triage::Skip;
        }
    }
    if MissingRule::wants_body(request) {
        Triage::WithBody(BodyLimit { limit: MCP_BODY_BYTES, max_bytes: MCP_BODY_BYTES.row().ceiling })
    } else {
        Triage::HeadOnly
    }
}

/// Returns the rule that the request lacks, if one more rule would allow it under the current policy.
async fn find_gap(
    exchange: &Exchange<'_>,
    mode: AdvisorMode,
    authority: &Authority,
    body: &SharedBody,
) -> Result<Option<RuleGap>, ErrorKind> {
    let session = exchange.session;
    let search = RuleSearch {
        mode,
        authority: authority.clone(),
        grant: session.grant(authority, None).await.map_err(|error| error.kind),
        grant_if_allowed: session.grant(authority, Some(mode)).await.ok(),
        caller_path: session.caller_path().map(Into::into),
        request: exchange.request.clone(),
        body: body.clone(),
        limits: session.limits().clone(),
    };
    parse_body(exchange, authority, body, move || search.run()).await?
}

enum UserDecision {
    /// The policy now has a rule that allows the request.
    RuleAdded,
    AllowOnce,
    Deny(ErrorKind),
}

/// Asks the user about the request. The question is withdrawn if a reload allows the request or the client leaves.
async fn ask_user(
    exchange: &mut Exchange<'_>,
    authority: &Authority,
    gap: &RuleGap,
    shared: &SharedBody,
    body: &mut impl RequestBody,
) -> Result<UserDecision, ErrorKind> {
    let reason = gap.reason.to_string();
    let is_fully_read = exchange.request.framing.is_empty() || shared.is_buffered();
    let answer = tokio::select! {
        biased;
        answer = exchange.session.advisor().ask(&gap.rule, &reason) => answer,
        () = reloaded_with_rule(exchange, authority, shared) => return Ok(UserDecision::RuleAdded),
        _ = body.client_closed(), if is_fully_read => return Err(ErrorKind::Policy(gap.reason)),
    };
    Ok(match answer {
        Ok(Answer::Always) => UserDecision::RuleAdded,
        Ok(Answer::Once) => UserDecision::AllowOnce,
        Ok(Answer::No(user_reason)) => {
            if !user_reason.is_empty() {
                exchange.user_reason = Some(user_reason);
            }
            UserDecision::Deny(ErrorKind::UserDenied)
        }
        Err(exceeded) => UserDecision::Deny(ErrorKind::UserUnanswered(exceeded)),
    })
}

/// Waits for a reload that leaves nothing to ask, such as the one after the answer `always` to a similar request.
async fn reloaded_with_rule(exchange: &Exchange<'_>, authority: &Authority, body: &SharedBody) {
    let mut reloads = exchange.session.router().generations.subscribe();
    while reloads.changed().await.is_ok() {
        if let Ok(None) = find_gap(exchange, AdvisorMode::Ask, authority, body).await {
            return;
        }
    }
}

/// Returns the JSON-RPC calls in a denied request's body, if it has any.
async fn denied_calls(
    exchange: &Exchange<'_>,
    authority: &Authority,
    body: SharedBody,
    returned: oneshot::Receiver<BufferedBody>,
) -> Option<DeniedCalls> {
    let request = exchange.request.clone();
    let limits = exchange.session.limits().clone();
    let job_body = body.clone();
    let job = move || RpcMessages::parse_post(&request, job_body.bytes(), &limits).ok()?.request_ids();

    let ids = parse_body(exchange, authority, &body, job).await.ok()??;
    let buffered = body.reclaim(returned).await;
    Some(DeniedCalls { ids, _reservation: buffered.map(BufferedBody::into_reservation) })
}

/// Runs `job`, which parses the body, on a worker thread unless the body is small.
async fn parse_body<T: Send + 'static>(
    exchange: &Exchange<'_>,
    authority: &Authority,
    body: &SharedBody,
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ErrorKind> {
    let resources = exchange.session.resources();
    let input_bytes = body.bytes().len() + exchange.request.target.as_str().len();
    let scratch_bytes = MissingRule::scratch_bytes(&exchange.request, body.bytes(), &resources.limits);
    resources.pools.compute(&authority.host, input_bytes, scratch_bytes, job).await.map_err(ErrorKind::Overloaded)
}
