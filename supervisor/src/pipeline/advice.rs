//! What comes before the rules: policy.local, and the requests that `--learn` or `--ask` may let through.
//!
//! Such a request gets a route on which `--allow` seems to name its destination, and then takes the same path as
//! any other. So deny rules, address checks, middleware, credential bindings and every bound still hold.

use std::sync::Arc;

use weir_advisor::{Answer, LOCAL_HOST, Mode, Need, Page, is_off_limits};
use weir_l7::Authority;
use weir_l7::http::{Fields, Framing, Response};
use weir_l7::jsonrpc::Messages;
use weir_limits::Deadline;
use weir_limits::advisor::{BODIES, LOCAL_BODY_BYTES, LOCAL_READ};
use weir_limits::policy::MCP_BODY_BYTES;
use weir_policy::{Grant, Inspection, Reason, Source, Verdict};

use super::{Ending, Exchange};
use crate::body::{Reply, Upload};
use crate::entrance::Entrance;
use crate::held::{Bound, Held, Outbound};
use crate::refusal::{Broken, Cause, Refusal};
use crate::route::Route;
use crate::{Shared, lock};

/// What the advisor has made of a request.
#[derive(Default)]
pub(super) struct Advice {
    /// The route that lets it through.
    pub(super) route: Option<Arc<Route>>,
    /// To be learnt, if nothing else stops it.
    lesson: Option<Need>,
    /// A person's reason for refusing it.
    pub(super) said: Option<String>,
}

impl Shared {
    /// The mode, if there is one and it may open this destination.
    pub(crate) fn mode_for(&self, to: &Authority) -> Option<Mode> {
        self.advisor.mode().filter(|_| to.host.as_str() != LOCAL_HOST && !is_off_limits(to.host.as_str()))
    }
}

impl Exchange<'_> {
    pub(super) async fn advised(
        &mut self,
        entrance: &Entrance,
        upload: &mut impl Upload,
        reply: &mut impl Reply,
    ) -> Result<Ending, Refusal> {
        if self.to.as_ref().is_some_and(|to| to.host.as_str() == LOCAL_HOST) {
            return Box::pin(self.local(upload, reply)).await.map_err(Refusal::from);
        }
        let mut held = None;
        if let Some(asked) = self.to.as_ref().and_then(|to| Some((self.session.shared.mode_for(to)?, to.clone()))) {
            held = Box::pin(self.consult(asked, entrance, upload, reply)).await?;
        }
        self.run(entrance, &mut Outbound::new(upload, held, &self.session.shared.buffers), reply).await
    }

    /// For a request that is about to go upstream.
    pub(super) fn learn(&mut self) {
        self.advice.lesson.take().inspect(|need| self.session.shared.advisor.learn(need));
    }

    /// Gives the body, if it had to be read.
    async fn consult(
        &mut self,
        (mode, to): (Mode, Authority),
        entrance: &Entrance,
        upload: &mut impl Upload,
        reply: &mut impl Reply,
    ) -> Result<Option<Held>, Refusal> {
        let (session, shared) = (self.session, &*self.session.shared);
        if matches!(entrance, Entrance::Opened { .. } | Entrance::Undecided { .. }) && !self.names_only(&to) {
            return Err(Cause::AuthorityMismatch.into());
        }
        let bound = match session.grant(&to, None).await.map(|grant| self.rule_on(&grant, None)) {
            Ok((.., Some(inspection))) => Some(inspection.bound()),
            Ok((verdict, source, None)) if lack(mode, verdict, &source).is_none() => return Ok(None),
            _ => Need::wants_body(&self.request).then_some((MCP_BODY_BYTES, MCP_BODY_BYTES.row().ceiling)),
        };
        let mut held = None;
        if let Some((limit, bytes)) = bound.filter(|_| !self.request.framing.is_empty()) {
            held =
                Some(Held::request(shared, (BODIES, Bound { limit, bytes }), &mut self.request, upload, reply).await?);
        }
        let body = held.as_ref().map_or(&[][..], |held| &held.bytes);
        let Some((need, reason)) = self.need((mode, &to), body).await? else { return Ok(held) };
        if mode == Mode::Learn {
            let kept = lock(&session.opened).take().filter(|route| route.to == to);
            let route = match kept {
                Some(route) => route,
                None => Arc::new(session.route_as(&to, Some(mode)).await?),
            };
            *lock(&session.opened) = Some(Arc::clone(&route));
            (self.advice.route, self.advice.lesson) = (Some(route), Some(need));
            return Ok(held);
        }

        let (why, is_whole) = (reason.to_string(), self.request.framing.is_empty() || held.is_some());
        let answer = tokio::select! {
            biased;
            answer = shared.advisor.ask(&need, &why) => answer,
            () = self.until_allowed(&to, body) => Ok(Answer::Always),
            _ = upload.departure(), if is_whole => return Err(Cause::Policy(reason).into()),
        };
        let cause = match answer {
            Ok(Answer::Always) => return Ok(held),
            Ok(Answer::Once) => {
                self.advice.route = Some(Arc::new(session.route_as(&to, Some(mode)).await?));
                return Ok(held);
            }
            Ok(Answer::No(said)) => {
                self.advice.said = Some(said).filter(|said| !said.is_empty());
                Cause::Declined
            }
            Err(exceeded) => Cause::Unanswered(exceeded),
        };
        let scratch = shared.pools.scratch(Need::scratch(&self.request, body, &shared.limits)).await;
        let awaited =
            scratch.ok().and_then(|_room| Messages::posted(&self.request, body, &shared.limits).ok()?.awaited());
        self.unanswered = awaited.map(|awaited| (awaited, held.map(Held::into_room)));
        Err(cause.into())
    }

    /// Whether the target and the Host header, where they name a destination, name this one.
    fn names_only(&self, to: &Authority) -> bool {
        self.request.absolute.as_ref().is_none_or(|(named, _)| named == to)
            && self.request.fields.get("host").is_none_or(|host| to.is(host, if self.tls { 443 } else { 80 }))
    }

    /// What the request needs and why, if one more rule would allow it under the policy in force.
    async fn need(&self, (mode, to): (Mode, &Authority), body: &[u8]) -> Result<Option<(Need, Reason)>, Cause> {
        let (session, limits) = (self.session, &self.session.shared.limits);
        let scratch = session.shared.pools.scratch(Need::scratch(&self.request, body, limits)).await;
        let _scratch = scratch.map_err(Cause::Overloaded)?;
        let whole = Some(body).filter(|body| self.request.framing.is_empty() || !body.is_empty());
        let (reason, entry, inspection) = match session.grant(to, None).await.map(|grant| self.rule_on(&grant, whole)) {
            Ok((verdict, source, inspection)) => (lack(mode, verdict, &source), Some(source.entry), inspection),
            Err(Refusal { cause: Cause::Policy(reason), .. }) => (reason.lacks_a_rule().then_some(reason), None, None),
            Err(_) => (None, None, None),
        };
        let Some(reason) = reason else { return Ok(None) };
        let opened = session.grant(to, Some(mode)).await;
        if !opened.is_ok_and(|grant| !matches!(self.rule_on(&grant, whole).0, Verdict::Deny(_))) {
            return Ok(None);
        }
        let need = Need::new(session.program(), to, entry.as_deref().filter(|entry| *entry != "--allow"));
        let need = need.with_request(&self.request, (body, inspection.as_ref()), limits);
        need.map(|need| Some((need, reason))).map_err(|error| Cause::Policy(Reason::Target(error)))
    }

    /// The verdict on the head, and on the body too if it is given.
    fn rule_on(&self, grant: &Grant, body: Option<&[u8]>) -> (Verdict, Source, Option<Inspection>) {
        let request = &self.request;
        let head = grant.request(request.method.as_str(), &request.target, request.websocket);
        let ruling = head.inspection.as_ref().zip(body);
        match ruling.map(|(inspection, body)| grant.body(inspection, request, body, &self.session.shared.limits)) {
            Some(ruling) => (ruling.verdict, ruling.source, head.inspection),
            None => (head.verdict, head.source, head.inspection),
        }
    }

    /// Ends when a reload leaves nothing to ask, as after `always` for a request like this one.
    async fn until_allowed(&self, to: &Authority, body: &[u8]) {
        let mut reloads = self.session.shared.generation.subscribe();
        while reloads.changed().await.is_ok() && !matches!(self.need((Mode::Ask, to), body).await, Ok(None)) {}
    }

    async fn local(&mut self, upload: &mut impl Upload, reply: &mut impl Reply) -> Result<Ending, Cause> {
        let shared = &*self.session.shared;
        let _place = shared.advisor.admit_local(&self.request.target).map_err(Cause::Overloaded)?;
        let page = if self.tls || self.to.as_ref().is_some_and(|to| to.port != 80) {
            Page::wrong_scheme()
        } else {
            let plan = (BODIES, Bound { limit: LOCAL_BODY_BYTES, bytes: shared.limits.get(LOCAL_BODY_BYTES) });
            let read = Held::request(shared, plan, &mut self.request, upload, reply);
            let read = Deadline::total(&shared.limits, LOCAL_READ).run(read).await;
            let held = read.map_err(|late| Cause::Client(late.into()))??;
            let (method, target) = (self.request.method.as_str(), &self.request.target);
            // A client that has only closed its side is still owed its answer, and one that waits has no reason to.
            let waits = target.path().ends_with("/wait");
            tokio::select! {
                biased;
                page = shared.advisor.local(method, target, &held.bytes, self.session.program()) => page,
                _ = upload.departure(), if waits => return Err(Cause::Cancelled),
            }
        };
        self.allowed_by = Some((Source { entry: LOCAL_HOST.into(), line: None }, None));
        self.status = Some(page.status);
        let bodiless = Response::is_bodiless(page.status, &self.request.method);
        let sent = Deadline::total(&shared.limits, LOCAL_READ).run(send(&page, bodiless, reply)).await;
        sent.map_err(Broken::from).flatten().map(|()| Ending::Complete).map_err(Cause::Client)
    }
}

/// Why a mode has a say in a request. What only `--allow` lets through is learnt too, so that the policy stands alone.
fn lack(mode: Mode, verdict: Verdict, source: &Source) -> Option<Reason> {
    match verdict {
        Verdict::Deny(reason) => reason.lacks_a_rule().then_some(reason),
        _ => (mode == Mode::Learn && &*source.entry == "--allow").then_some(Reason::NoRule),
    }
}

async fn send(page: &Page, bodiless: bool, reply: &mut impl Reply) -> Result<(), Broken> {
    let mut fields = Fields::default();
    fields.append("Content-Type", b"application/json")?;
    let length = page.pieces().map(|piece| piece.len() as u64).sum();
    reply.head(&Response::new(page.status, fields, if bodiless { Framing::None } else { Framing::Length(length) }))?;
    for piece in page.pieces().filter(|_| !bodiless) {
        reply.data(piece.as_bytes()).await?;
    }
    reply.end(None).await
}
