//! The one path that every request takes, and the one place that records it.

mod advice;
#[path = "pipeline/inspect.rs"]
mod clear;
mod dispatch;
#[path = "pipeline/policy_local.rs"]
mod local;
#[path = "pipeline/git_push.rs"]
mod push;
#[path = "pipeline/middleware.rs"]
mod stages;

use std::sync::Arc;

use weir_advisor::POLICY_LOCAL_HOST;
use weir_l7::http::Request;
use weir_l7::jsonrpc::RequestIds;
use weir_l7::{Authority, TargetError, default_port};
use weir_limits::bodies::BODY_FORWARD;
use weir_limits::policy::PATH_READINGS_BYTES;
use weir_limits::{BufferPool, Deadline, Permit, Reservation};
use weir_net::Upstream;
use weir_policy::{BodyInspection, Decision, DenyReason, RuleSource, Verdict};

use crate::attempt::AuditContext;
use crate::body::{RequestBody, ResponseWriter};
use crate::entrance::RoutingMode;
use crate::held::Outbound;
use crate::push::Resumed;
use crate::refusal::{ErrorKind, ProxyError};
use crate::route::Route;
use crate::websocket::{Terms, Upgrade};
use crate::{ClientSession, answer};

/// What is left for the front end to do.
pub(crate) enum Ending {
    /// The client has a whole response, the origin's or a refusal.
    Complete,
    /// The response broke off, and must not look whole.
    Cut,
    /// Both sides have agreed to speak WebSocket.
    Switched(Arc<Route>, Box<Upstream>, Option<Box<Upgrade>>, Box<Terms>),
    /// Both sides have agreed on another protocol, which nothing needs to read.
    Relay(Arc<Route>, Box<Upstream>),
}

/// One request on its way. Dropping it writes its record, so a cancelled one has a record too.
struct Exchange<'a> {
    session: &'a ClientSession,
    request: Request,
    to: Option<Authority>,
    tls: bool,
    /// The status that the client was sent.
    status: Option<u16>,
    /// Whether the client has had a whole answer to a refusal already.
    answered: bool,
    /// The rule that let the request through, and the rule that it broke if the endpoint only audits.
    allowed_by: Option<(RuleSource, Option<DenyReason>)>,
    refusal: Option<ProxyError>,
    inspected_by: Option<&'static str>,
    /// The calls of a refused body, in the room that the body had unless they are few.
    unanswered: Option<(RequestIds, Option<Reservation>)>,
    advice: advice::Advice,
    /// Set as the request is sent, if it may change something.
    change: Option<weir_audit::ChangeId>,
}

pub(crate) async fn handle(
    session: &ClientSession,
    entrance: &RoutingMode,
    request: Request,
    upload: &mut impl RequestBody,
    reply: &mut impl ResponseWriter,
) -> Ending {
    let (to, tls) = match entrance {
        RoutingMode::Proxy(_) => request.absolute.clone().map_or((None, false), |(to, tls)| (Some(to), tls)),
        RoutingMode::Opened { route, tls } => (Some(route.to.clone()), *tls),
        RoutingMode::Undecided { to, tls, .. } => (Some(to.clone()), *tls),
        // The refusal was recorded when the connection was.
        RoutingMode::Refused { to, refusal } => {
            let attempt = AuditContext { request: Some(&request), ..session.attempt(Some(to)) };
            session.shared.reconsider(&attempt, refusal);
            return answer::send(&attempt, refusal, reply).await.map_or(Ending::Cut, |_| Ending::Complete);
        }
    };
    let refusal = Some(ErrorKind::Cancelled.into());
    let mut exchange = Exchange {
        session,
        request,
        to,
        tls,
        status: None,
        answered: false,
        allowed_by: None,
        refusal,
        inspected_by: None,
        unanswered: None,
        advice: Default::default(),
        change: None,
    };
    let refusal = match exchange.run(entrance, upload, reply).await {
        Ok(ending) => {
            exchange.refusal = None;
            return ending;
        }
        Err(refusal) => refusal,
    };
    exchange.refusal = Some(refusal.clone());
    if exchange.status.is_some() {
        return if exchange.answered { Ending::Complete } else { Ending::Cut };
    }
    exchange.status = match &exchange.unanswered {
        Some((awaited, _)) => {
            let (attempt, deadline) = (exchange.attempt(), Deadline::total(&session.shared.limits, BODY_FORWARD));
            Box::pin(deadline.run(answer::send_errors(&session.shared, &attempt, &refusal, awaited, reply)))
                .await
                .ok()
                .and_then(Result::ok)
        }
        None => answer::send(&exchange.attempt(), &refusal, reply).await.ok(),
    };
    exchange.status.map_or(Ending::Cut, |_| Ending::Complete)
}

impl Exchange<'_> {
    /// The steps, in their order.
    async fn run(
        &mut self,
        entrance: &RoutingMode,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Ending, ProxyError> {
        let (session, shared) = (self.session, &*self.session.shared);
        let to = self.to.as_ref().ok_or(ErrorKind::NoDestination)?;
        if to.host.as_str() == POLICY_LOCAL_HOST {
            return Box::pin(self.local(upload, reply)).await.map_err(ProxyError::from);
        }
        let (opened, held) = match shared.mode_for(to).map(|mode| (mode, to.clone())) {
            Some(asked) => Box::pin(self.consult(asked, entrance, upload, reply)).await?,
            None => (None, None),
        };
        let upload = &mut Outbound::new(upload, held, &shared.buffers);
        let opened = match opened {
            Some(opened) => opened,
            None => self.route(entrance).await?,
        };
        let route = session.renew(&opened).await?;
        self.check_authority(&route, matches!(entrance, RoutingMode::Proxy(_)))?;
        let inspection = self.judge_head(&route)?;
        let _head = self.room_for_head()?;
        let (method, target, websocket) =
            (self.request.method.clone(), self.request.target.clone(), self.request.websocket);
        let still = |now: &Route| match now.grant.evaluate_request(method.as_str(), &target, websocket) {
            Decision { verdict: Verdict::Deny(reason), source, .. } => {
                Err(ProxyError::new(ErrorKind::Policy(reason), Some(source)))
            }
            _ => Ok(()),
        };
        let judged = Arc::clone(&route);
        tokio::select! {
            biased;
            refusal = session.revoked(&judged, still) => Err(refusal),
            ended = self.proceed(route, inspection, upload, reply) => ended,
        }
    }

    /// A request's head is kept until its response has ended. An HTTP/2 stream's place covers its own.
    fn room_for_head(&self) -> Result<Option<Permit>, ProxyError> {
        let size = self.request.fields.heap_bytes() + self.request.target.as_str().len();
        let room = (size > BufferPool::UNPOOLED_BYTES && !self.request.http2)
            .then(|| self.session.shared.buffers.reserve(size));
        room.transpose().map_err(|exceeded| self.stopped(ErrorKind::Overloaded(exceeded)))
    }

    /// All that follows an allowed head.
    async fn proceed(
        &mut self,
        route: Arc<Route>,
        inspection: Option<BodyInspection>,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Ending, ProxyError> {
        let pushing = self.push_rules(&route);
        let start = match &pushing {
            Some(rules) => Some(Box::pin(self.judge_push(rules, upload, reply)).await?),
            None => None,
        };
        let upload = &mut Resumed::new(upload, start);
        let passed = self.clear(route, (inspection, pushing), upload, reply).await?;
        self.dispatch(passed, upload, reply).await
    }

    async fn route(&self, entrance: &RoutingMode) -> Result<Arc<Route>, ProxyError> {
        match (entrance, &self.to) {
            (RoutingMode::Opened { route, .. }, _) => Ok(Arc::clone(route)),
            (RoutingMode::Proxy(latest) | RoutingMode::Undecided { latest, .. }, Some(to)) => {
                latest.or_new(self.session, to, None).await
            }
            _ => Err(ErrorKind::NoDestination.into()),
        }
    }

    /// Whether the target, and whether the Host header, names this destination or none.
    fn names(&self, to: &Authority) -> (bool, bool) {
        let Request { fields, absolute, .. } = &self.request;
        let (shared, port) = (&self.session.shared, default_port(self.tls));
        let host_agrees = fields
            .get("host")
            .is_none_or(|host| to.matches_host_header(host, port) || shared.is_short_host(host, to, port));
        (absolute.as_ref().is_none_or(|(named, _)| named == to || shared.is_short_name(named, to)), host_agrees)
    }

    /// The origin picks the site by Host, so Host must name the destination that was judged.
    fn check_authority(&mut self, route: &Route, target_decides: bool) -> Result<(), ProxyError> {
        let (to, (target_agrees, host_agrees)) = (&route.to, self.names(&route.to));
        if !(target_agrees && (host_agrees || target_decides)) {
            return Err(route.refuse(ErrorKind::AuthorityMismatch));
        }
        if host_agrees && self.request.fields.get("host").is_some() {
            return Ok(());
        }
        // The target may name the destination without its search domain.
        let to = self.request.absolute.as_ref().map_or(to, |(named, _)| named);
        let host = if to.port == default_port(self.tls) { to.host.to_string() } else { to.to_string() };
        self.request.fields.set("Host", host.as_bytes()).map_err(|_| route.refuse(ErrorKind::AuthorityMismatch))
    }

    /// Gives what is left to judge once the body is there.
    fn judge_head(&mut self, route: &Route) -> Result<Option<BodyInspection>, ProxyError> {
        let request = &self.request;
        let decision = route.grant.evaluate_request(request.method.as_str(), &request.target, request.websocket);
        if decision.verdict == Verdict::Deny(DenyReason::InvalidTarget(TargetError::TooManyReadings)) {
            self.session.shared.limits.hit(PATH_READINGS_BYTES);
        }
        self.abide(decision.verdict, decision.source)?;
        if let Some(resolved) = decision.rewritten_target {
            self.request.target = resolved;
        }
        self.inspected_by = decision.inspection.as_ref().map(BodyInspection::engine);
        Ok(decision.inspection)
    }

    /// Notes a decision. A violation stays on record, whatever allows the request afterwards.
    fn abide(&mut self, verdict: Verdict, source: RuleSource) -> Result<(), ProxyError> {
        match (verdict, &self.allowed_by) {
            (Verdict::Deny(reason), _) => return Err(ProxyError::new(ErrorKind::Policy(reason), Some(source))),
            (_, Some((_, Some(_)))) => {}
            (Verdict::Audit(reason), _) => self.allowed_by = Some((source, Some(reason))),
            (Verdict::Allow, _) => self.allowed_by = Some((source, None)),
        }
        Ok(())
    }

    /// The refusal of a request that the policy has let through so far.
    fn stopped(&self, cause: ErrorKind) -> ProxyError {
        ProxyError::new(cause, self.allowed_by.as_ref().map(|(source, _)| source.clone()))
    }

    fn attempt(&self) -> AuditContext<'_> {
        AuditContext {
            request: Some(&self.request),
            tls: self.tls,
            status: self.status,
            said: self.advice.said.as_deref(),
            inspected_by: self.inspected_by,
            change: self.change,
            violation: self.allowed_by.as_ref().and_then(|(_, violation)| *violation),
            ..self.session.attempt(self.to.as_ref())
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        let shared = &self.session.shared;
        match (&self.refusal, &self.allowed_by) {
            (Some(refusal), _) => shared.refused(&self.attempt(), refusal),
            (None, Some((source, violation))) => shared.allowed(&self.attempt(), source, *violation),
            (None, None) => {}
        }
    }
}
