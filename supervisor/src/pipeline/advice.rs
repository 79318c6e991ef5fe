//! The requests that `--learn` or `--ask` may let through.
//!
//! Such a request gets a route on which `--allow` seems to name its destination, and then takes the same path as
//! any other. So deny rules, address checks, middleware, credential bindings and every bound still hold.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use weir_advisor::{AdvisorMode, Answer, MissingRule};
use weir_l7::Authority;
use weir_l7::http::{Framing, Request};
use weir_l7::jsonrpc::RpcMessages;
use weir_limits::Limits;
use weir_limits::advisor::BODIES;
use weir_limits::policy::MCP_BODY_BYTES;
use weir_policy::{BodyInspection, DenyReason, Grant, RuleSource, Verdict};

use super::Exchange;
use crate::body::{RequestBody, ResponseWriter};
use crate::entrance::RoutingMode;
use crate::held::{BodyLimit, BufferedBody, bytes_of};
use crate::refusal::{ErrorKind, ProxyError};
use crate::route::Route;

/// What the advisor has made of a request.
#[derive(Default)]
pub(super) struct Advice {
    /// To be learnt, if nothing else stops it.
    lesson: Option<MissingRule>,
    /// A person's reason for refusing it.
    pub(super) said: Option<String>,
}

impl Exchange<'_> {
    /// For a request that is about to go upstream.
    pub(super) fn learn(&mut self) {
        self.advice.lesson.take().inspect(|need| self.session.shared.advisor.learn(need));
    }

    /// Gives the route that lets the request through, if it needs one of its own, and the body, if that had to be read.
    pub(super) async fn consult(
        &mut self,
        (mode, to): (AdvisorMode, Authority),
        entrance: &RoutingMode,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<(Option<Arc<Route>>, Option<BufferedBody>), ProxyError> {
        let (session, shared) = (self.session, &*self.session.shared);
        if matches!(entrance, RoutingMode::Opened { .. } | RoutingMode::Undecided { .. })
            && self.names(&to) != (true, true)
        {
            return Err(ErrorKind::AuthorityMismatch.into());
        }
        let is_past = |most| matches!(self.request.framing, Framing::Length(length) if length > most);
        let grant = session.grant(&to, None).await;
        let bound = match grant.map(|grant| rule_on(&grant, &self.request, None, &shared.limits)) {
            // No rule could allow it, and the pipeline knows how to refuse it.
            Ok((.., Some(inspection))) if is_past(inspection.body_limit().1) => return Ok((None, None)),
            Ok((.., Some(inspection))) => Some(inspection.body_limit()),
            Ok((verdict, source, None)) if lack(mode, verdict, &source).is_none() => return Ok((None, None)),
            _ => MissingRule::wants_body(&self.request).then_some((MCP_BODY_BYTES, MCP_BODY_BYTES.row().ceiling)),
        };
        let mut held = None;
        if let Some((limit, bytes)) = bound.filter(|_| !self.request.framing.is_empty()) {
            held = Some(
                BufferedBody::request(shared, (BODIES, BodyLimit { limit, bytes }), &mut self.request, upload, reply)
                    .await?,
            );
        }
        let held = held.map(Arc::new);
        let Some((need, reason)) = self.need(mode, &to, held.clone()).await? else {
            return Ok((None, own(held).await));
        };
        if mode == AdvisorMode::Learn {
            self.advice.lesson = Some(need);
            return Ok((Some(session.opened.or_new(session, &to, Some(mode)).await?), own(held).await));
        }

        let (why, is_whole) = (reason.to_string(), self.request.framing.is_empty() || held.is_some());
        let answer = tokio::select! {
            biased;
            answer = shared.advisor.ask(&need, &why) => answer,
            () = self.until_allowed(&to, held.clone()) => Ok(Answer::Always),
            _ = upload.departure(), if is_whole => return Err(ErrorKind::Policy(reason).into()),
        };
        let cause = match answer {
            Ok(Answer::Always) => return Ok((None, own(held).await)),
            Ok(Answer::Once) => return Ok((Some(Arc::new(session.route(&to, Some(mode)).await?)), own(held).await)),
            Ok(Answer::No(said)) => {
                self.advice.said = Some(said).filter(|said| !said.is_empty());
                ErrorKind::Declined
            }
            Err(exceeded) => ErrorKind::Unanswered(exceeded),
        };
        let (request, limits, body) = (self.request.clone(), shared.limits.clone(), held.clone());
        let calls = move || RpcMessages::parse_post(&request, bytes_of(body.as_deref()), &limits).ok()?.request_ids();
        if let Ok(Some(awaited)) = self.read_body(&to, held.as_deref(), calls).await {
            self.unanswered = Some((awaited, own(held).await.map(BufferedBody::into_room)));
        }
        Err(cause.into())
    }

    /// What the request needs and why, if one more rule would allow it under the policy in force.
    async fn need(
        &self,
        mode: AdvisorMode,
        to: &Authority,
        held: Option<Arc<BufferedBody>>,
    ) -> Result<Option<(MissingRule, DenyReason)>, ErrorKind> {
        let session = self.session;
        let case = Case {
            mode,
            to: to.clone(),
            grant: session.grant(to, None).await.map_err(|refusal| refusal.cause),
            opened: session.grant(to, Some(mode)).await.ok(),
            program: session.program().map(Into::into),
            request: self.request.clone(),
            held: held.clone(),
            limits: session.shared.limits.clone(),
        };
        self.read_body(to, held.as_deref(), move || case.need()).await?
    }

    /// Runs `work`, which parses the body, on a worker unless the body is small.
    async fn read_body<T: Send + 'static>(
        &self,
        to: &Authority,
        held: Option<&BufferedBody>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ErrorKind> {
        let (shared, body) = (&self.session.shared, bytes_of(held));
        let input = body.len() + self.request.target.as_str().len();
        let scratch = MissingRule::scratch_bytes(&self.request, body, &shared.limits);
        shared.pools.compute(&to.host, input, scratch, work).await.map_err(ErrorKind::Overloaded)
    }

    /// Ends when a reload leaves nothing to ask, as after `always` for a request like this one.
    async fn until_allowed(&self, to: &Authority, held: Option<Arc<BufferedBody>>) {
        let mut reloads = self.session.shared.generation.subscribe();
        while reloads.changed().await.is_ok()
            && !matches!(self.need(AdvisorMode::Ask, to, held.clone()).await, Ok(None))
        {}
    }
}

/// A request and all that it is judged by, in a form that a worker can take.
struct Case {
    mode: AdvisorMode,
    to: Authority,
    grant: Result<Grant, ErrorKind>,
    /// The grant that the mode would give it.
    opened: Option<Grant>,
    program: Option<PathBuf>,
    request: Request,
    held: Option<Arc<BufferedBody>>,
    limits: Limits,
}

impl Case {
    fn need(&self) -> Result<Option<(MissingRule, DenyReason)>, ErrorKind> {
        let (request, body, limits) = (&self.request, bytes_of(self.held.as_deref()), &self.limits);
        let whole = Some(body).filter(|body| request.framing.is_empty() || !body.is_empty());
        let (reason, source, inspection) = match self.grant.as_ref().map(|grant| rule_on(grant, request, whole, limits))
        {
            Ok((verdict, source, inspection)) => (lack(self.mode, verdict, &source), Some(source), inspection),
            Err(ErrorKind::Policy(reason)) => (reason.is_missing_rule().then_some(*reason), None, None),
            Err(_) => (None, None, None),
        };
        let Some(reason) = reason else { return Ok(None) };
        let denies = |grant| matches!(rule_on(grant, request, whole, limits).0, Verdict::Deny(_));
        if self.opened.as_ref().is_none_or(denies) {
            return Ok(None);
        }
        let entry = source.as_ref().filter(|source| !source.is_allow_flag()).map(|source| &*source.entry);
        let need = MissingRule::new(self.program.as_deref(), &self.to, entry);
        let need = need.with_request(request, body, inspection.as_ref(), limits);
        need.map(|need| Some((need, reason))).map_err(|error| ErrorKind::Policy(DenyReason::InvalidTarget(error)))
    }
}

/// The verdict on the head, and on the body too if it is given.
fn rule_on(
    grant: &Grant,
    request: &Request,
    body: Option<&[u8]>,
    limits: &Limits,
) -> (Verdict, RuleSource, Option<BodyInspection>) {
    let head = grant.evaluate_request(request.method.as_str(), &request.target, request.websocket);
    let ruling = head.inspection.as_ref().zip(body);
    match ruling.map(|(inspection, body)| grant.evaluate_body(inspection, request, body, limits)) {
        Some(ruling) => (ruling.verdict, ruling.source, head.inspection),
        None => (head.verdict, head.source, head.inspection),
    }
}

/// Takes the body back. An answer may have come while a worker was judging it again, and that job has to end first.
async fn own(held: Option<Arc<BufferedBody>>) -> Option<BufferedBody> {
    let mut shared = held?;
    loop {
        match Arc::try_unwrap(shared) {
            Ok(held) => return Some(held),
            Err(still_shared) => shared = still_shared,
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Why a mode has a say in a request. What only `--allow` lets through is learnt too, so that the policy stands alone.
fn lack(mode: AdvisorMode, verdict: Verdict, source: &RuleSource) -> Option<DenyReason> {
    match verdict {
        Verdict::Deny(reason) => reason.is_missing_rule().then_some(reason),
        _ => (mode == AdvisorMode::Learn && source.is_allow_flag()).then_some(DenyReason::NoRule),
    }
}
