//! This pipeline step lets `--learn` or `--ask` allow a request that the policy has no rule for.
//!
//! The advisor is the component behind both flags. Under `--learn` it allows the request and
//! records the missing rule, and under `--ask` it asks the user.
//!
//! Such a request gets a route as though `--allow` named its destination, and then takes the same
//! path as any other. Deny rules, address checks, middleware, credential bindings and every limit
//! therefore still apply to it.

use std::sync::Arc;

use weir_advisor::{AdvisorMode, Answer, MissingRule};
use weir_l7::Authority;
use weir_l7::http::Framing;
use weir_l7::jsonrpc::RpcMessages;
use weir_limits::advisor::BODIES;
use weir_limits::policy::MCP_BODY_BYTES;

use super::exchange::{DeniedCalls, Exchange};
use super::head;
use super::missing_rule::{
    BodyReceiver, FixableDenial, RuleSearch, SharedBody, evaluate, reason_to_consult,
};
use crate::body::{BodyLimit, BufferedBody, RequestBody, ResponseWriter};
use crate::error::{ErrorKind, ProxyError};
use crate::routing::mode::RoutingMode;
use crate::routing::route::{Route, RouteBasis};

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
    /// The head is enough, so the body is left unread.
    HeadOnly,
    /// The body has to be buffered, within this limit.
    WithBody(BodyLimit),
}

/// Finds out whether the request lacks a rule. If so, this learns the rule or asks the user,
/// according to `mode`.
pub(super) async fn consult(
    exchange: &mut Exchange<'_>,
    mode: AdvisorMode,
    authority: Authority,
    routing: &RoutingMode,
    body: &mut impl RequestBody,
    writer: &mut impl ResponseWriter,
) -> Result<Advice, ProxyError> {
    let session = exchange.session;
    // The user must not be asked about one host for a request that names another. In a request to
    // the explicit proxy, the URL overrides the Host header.
    let names_authority = head::target_matches(exchange, &authority)
        && head::host_header_matches(exchange, &authority);
    if !names_authority && !routing.is_forward_proxy() {
        return Err(ErrorKind::AuthorityMismatch.into());
    }

    let buffered = match triage(exchange, mode, &authority).await {
        Triage::Skip => return Ok(Advice::default()),
        Triage::WithBody(limit) if !exchange.request.framing.is_empty() => {
            let request = &mut exchange.request;
            Some(
                BufferedBody::read_request(
                    session.resources(),
                    BODIES,
                    limit,
                    request,
                    body,
                    writer,
                )
                .await?,
            )
        }
        Triage::WithBody(_) | Triage::HeadOnly => None,
    };
    let (shared_body, body_receiver) = SharedBody::new(buffered);

    let route = match find_missing_rule(exchange, mode, &authority, &shared_body).await? {
        None => None,
        Some(denial) if mode == AdvisorMode::Learn => {
            exchange.rule_to_learn = Some(denial.missing_rule);
            Some(session.learned_route(&authority).await?)
        }
        Some(denial) => match ask_user(exchange, &authority, &denial, &shared_body, body).await? {
            UserDecision::RuleAdded => None,
            UserDecision::AllowOnce => Some(Arc::new(
                session.route(&authority, RouteBasis::Advisor(mode)).await?,
            )),
            UserDecision::Deny(kind) => {
                exchange.denied_calls =
                    denied_calls(exchange, &authority, shared_body, body_receiver).await;
                return Err(kind.into());
            }
        },
    };
    Ok(Advice {
        route,
        buffered: shared_body.reclaim(body_receiver).await,
    })
}

/// Decides from the head alone whether the request may lack a rule, and whether its body is needed
/// to tell.
async fn triage(exchange: &Exchange<'_>, mode: AdvisorMode, authority: &Authority) -> Triage {
    let request = &exchange.request;
    if let Ok(grant) = exchange.session.grant(authority, RouteBasis::Policy).await {
        let unread_body = None;
        let evaluation = evaluate(&grant, request, unread_body, exchange.session.limits());
        if let Some(inspection) = &evaluation.inspection {
            let limit = BodyLimit::for_inspection(inspection);
            // No rule could allow an oversized body, and a later step knows how to reject it.
            let is_oversized =
                matches!(request.framing, Framing::Length(length) if length > limit.max_bytes);
            return if is_oversized {
                Triage::Skip
            } else {
                Triage::WithBody(limit)
            };
        }
        if reason_to_consult(mode, &evaluation).is_none() {
            return Triage::Skip;
        }
    }
    if MissingRule::wants_body(request) {
        // No endpoint sets a size for this body yet, and the new rule may set any size up to the
        // limit's ceiling, which is its highest allowed value.
        Triage::WithBody(BodyLimit {
            limit: MCP_BODY_BYTES,
            max_bytes: MCP_BODY_BYTES.row().ceiling,
        })
    } else {
        Triage::HeadOnly
    }
}

/// Returns the request's denial and the rule that it lacks, if one more rule would allow it under
/// the current policy.
async fn find_missing_rule(
    exchange: &Exchange<'_>,
    mode: AdvisorMode,
    authority: &Authority,
    body: &SharedBody,
) -> Result<Option<FixableDenial>, ErrorKind> {
    let session = exchange.session;
    let search = RuleSearch {
        mode,
        authority: authority.clone(),
        grant: session
            .grant(authority, RouteBasis::Policy)
            .await
            .map_err(|error| error.kind),
        grant_if_allowed: session
            .grant(authority, RouteBasis::Advisor(mode))
            .await
            .ok(),
        caller_path: session.caller_path().map(Into::into),
        request: exchange.request.clone(),
        body: body.clone(),
        limits: session.limits().clone(),
    };
    parse_body(exchange, authority, body, move || search.run()).await?
}

/// The outcome of asking the user about a request.
enum UserDecision {
    /// The policy now has a rule that allows the request.
    RuleAdded,
    AllowOnce,
    Deny(ErrorKind),
}

/// Asks the user about the request. The question is withdrawn if a reload allows the request or the
/// client leaves.
async fn ask_user(
    exchange: &mut Exchange<'_>,
    authority: &Authority,
    denial: &FixableDenial,
    shared_body: &SharedBody,
    body: &mut impl RequestBody,
) -> Result<UserDecision, ErrorKind> {
    let reason = denial.reason.to_string();
    // A disconnect can be detected only after the whole body has been read.
    let is_fully_read = exchange.request.framing.is_empty() || shared_body.is_buffered();
    let answer = tokio::select! {
        biased;
        answer = exchange.session.advisor().ask(&denial.missing_rule, &reason) => answer,
        () = reloaded_with_rule(exchange, authority, shared_body) => return Ok(UserDecision::RuleAdded),
        _ = body.client_closed(), if is_fully_read => return Err(ErrorKind::Policy(denial.reason)),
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

/// Waits for a reload that leaves nothing to ask, such as the one after the answer `always` to a
/// similar request.
async fn reloaded_with_rule(exchange: &Exchange<'_>, authority: &Authority, body: &SharedBody) {
    let mut reloads = exchange.session.router().generations.subscribe();
    while reloads.changed().await.is_ok() {
        if let Ok(None) = find_missing_rule(exchange, AdvisorMode::Ask, authority, body).await {
            return;
        }
    }
}

/// Returns the JSON-RPC calls in a denied request's body, if it has any.
async fn denied_calls(
    exchange: &Exchange<'_>,
    authority: &Authority,
    body: SharedBody,
    body_receiver: BodyReceiver,
) -> Option<DeniedCalls> {
    let request = exchange.request.clone();
    let limits = exchange.session.limits().clone();
    let job_body = body.clone();
    let job = move || {
        RpcMessages::parse_post(&request, job_body.bytes(), &limits)
            .ok()?
            .request_ids()
    };

    let ids = parse_body(exchange, authority, &body, job).await.ok()??;
    let buffered = body.reclaim(body_receiver).await;
    Some(DeniedCalls {
        ids,
        _reservation: buffered.map(BufferedBody::into_reservation),
    })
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
    let scratch_bytes =
        MissingRule::scratch_bytes(&exchange.request, body.bytes(), &resources.limits);
    resources
        .pools
        .compute(&authority.host, input_bytes, scratch_bytes, job)
        .await
        .map_err(ErrorKind::Overloaded)
}
