//! The requests that `--learn` or `--ask` may let through.
//!
//! Such a request gets a route on which `--allow` seems to name its destination, and then takes the same path as
//! any other. So deny rules, address checks, middleware, credential bindings and every bound still hold.

use std::sync::Arc;

use weir_advisor::{Answer, Mode, Need};
use weir_l7::Authority;
use weir_l7::jsonrpc::Messages;
use weir_limits::advisor::BODIES;
use weir_limits::policy::MCP_BODY_BYTES;
use weir_policy::{Grant, Inspection, Reason, Source, Verdict};

use super::Exchange;
use crate::body::{Reply, Upload};
use crate::entrance::Entrance;
use crate::held::{Bound, Held};
use crate::refusal::{Cause, Refusal};
use crate::route::Route;

/// What the advisor has made of a request.
#[derive(Default)]
pub(super) struct Advice {
    /// To be learnt, if nothing else stops it.
    lesson: Option<Need>,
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
        (mode, to): (Mode, Authority),
        entrance: &Entrance,
        upload: &mut impl Upload,
        reply: &mut impl Reply,
    ) -> Result<(Option<Arc<Route>>, Option<Held>), Refusal> {
        let (session, shared) = (self.session, &*self.session.shared);
        if matches!(entrance, Entrance::Opened { .. } | Entrance::Undecided { .. }) && self.names(&to) != (true, true) {
            return Err(Cause::AuthorityMismatch.into());
        }
        let bound = match session.grant(&to, None).await.map(|grant| self.rule_on(&grant, None)) {
            Ok((.., Some(inspection))) => Some(inspection.bound()),
            Ok((verdict, source, None)) if lack(mode, verdict, &source).is_none() => return Ok((None, None)),
            _ => Need::wants_body(&self.request).then_some((MCP_BODY_BYTES, MCP_BODY_BYTES.row().ceiling)),
        };
        let mut held = None;
        if let Some((limit, bytes)) = bound.filter(|_| !self.request.framing.is_empty()) {
            held =
                Some(Held::request(shared, (BODIES, Bound { limit, bytes }), &mut self.request, upload, reply).await?);
        }
        let body = held.as_ref().map_or(&[][..], |held| &held.bytes);
        let Some((need, reason)) = self.need((mode, &to), body).await? else { return Ok((None, held)) };
        if mode == Mode::Learn {
            self.advice.lesson = Some(need);
            return Ok((Some(session.opened.or_new(session, &to, Some(mode)).await?), held));
        }

        let (why, is_whole) = (reason.to_string(), self.request.framing.is_empty() || held.is_some());
        let answer = tokio::select! {
            biased;
            answer = shared.advisor.ask(&need, &why) => answer,
            () = self.until_allowed(&to, body) => Ok(Answer::Always),
            _ = upload.departure(), if is_whole => return Err(Cause::Policy(reason).into()),
        };
        let cause = match answer {
            Ok(Answer::Always) => return Ok((None, held)),
            Ok(Answer::Once) => return Ok((Some(Arc::new(session.route(&to, Some(mode)).await?)), held)),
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

    /// What the request needs and why, if one more rule would allow it under the policy in force.
    async fn need(&self, (mode, to): (Mode, &Authority), body: &[u8]) -> Result<Option<(Need, Reason)>, Cause> {
        let (session, limits) = (self.session, &self.session.shared.limits);
        let scratch = session.shared.pools.scratch(Need::scratch(&self.request, body, limits)).await;
        let _scratch = scratch.map_err(Cause::Overloaded)?;
        let whole = Some(body).filter(|body| self.request.framing.is_empty() || !body.is_empty());
        let (reason, source, inspection) = match session.grant(to, None).await.map(|grant| self.rule_on(&grant, whole))
        {
            Ok((verdict, source, inspection)) => (lack(mode, verdict, &source), Some(source), inspection),
            Err(Refusal { cause: Cause::Policy(reason), .. }) => (reason.lacks_a_rule().then_some(reason), None, None),
            Err(_) => (None, None, None),
        };
        let Some(reason) = reason else { return Ok(None) };
        let opened = session.grant(to, Some(mode)).await;
        if !opened.is_ok_and(|grant| !matches!(self.rule_on(&grant, whole).0, Verdict::Deny(_))) {
            return Ok(None);
        }
        let need = Need::new(
            session.program(),
            to,
            source.as_ref().filter(|source| !source.is_allow_flag()).map(|source| &*source.entry),
        );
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
}

/// Why a mode has a say in a request. What only `--allow` lets through is learnt too, so that the policy stands alone.
fn lack(mode: Mode, verdict: Verdict, source: &Source) -> Option<Reason> {
    match verdict {
        Verdict::Deny(reason) => reason.lacks_a_rule().then_some(reason),
        _ => (mode == Mode::Learn && source.is_allow_flag()).then_some(Reason::NoRule),
    }
}
