//! The one path that every request takes, and the one place that records it.

use std::sync::Arc;

use weir_l7::Authority;
use weir_l7::http::Request;
use weir_net::Upstream;
use weir_policy::{Reason, Source, Verdict};

use crate::body::{Reply, Upload};
use crate::entrance::Entrance;
use crate::forward::Forward;
use crate::refusal::{Cause, Refusal};
use crate::report::Attempt;
use crate::route::Route;
use crate::{Session, answer, lock};

/// What is left for the front end to do.
pub(crate) enum Ending {
    /// The client has a whole response, the origin's or a refusal.
    Complete,
    /// The response broke off, and must not look whole.
    Cut,
    /// Both sides have agreed to speak WebSocket.
    Switched(Arc<Route>, Box<Upstream>),
}

/// One request on its way. Dropping it writes its record, so a cancelled one has a record too.
struct Exchange<'a> {
    session: &'a Session,
    request: Request,
    to: Option<Authority>,
    tls: bool,
    /// The status that the client was sent.
    status: Option<u16>,
    /// The rule that let the request through, and the rule that it broke if the endpoint only audits.
    allowed_by: Option<(Source, Option<Reason>)>,
    refusal: Option<Refusal>,
}

pub(crate) async fn handle(
    session: &Session,
    entrance: &Entrance,
    request: Request,
    upload: &mut impl Upload,
    reply: &mut impl Reply,
) -> Ending {
    let (to, tls) = match entrance {
        Entrance::Proxy(_) => request.absolute.clone().map_or((None, false), |(to, tls)| (Some(to), tls)),
        Entrance::Opened { route, tls } => (Some(route.to.clone()), *tls),
        // The refusal was recorded when the connection was.
        Entrance::Refused { to, refusal } => {
            let attempt = Attempt { request: Some(&request), ..session.attempt(Some(to)) };
            return answer::send(&attempt, refusal, reply).await.map_or(Ending::Cut, |_| Ending::Complete);
        }
    };
    let refusal = Some(Cause::Cancelled.into());
    let mut exchange = Exchange { session, request, to, tls, status: None, allowed_by: None, refusal };
    let refusal = match exchange.run(entrance, upload, reply).await {
        Ok(ending) => {
            exchange.refusal = None;
            return ending;
        }
        Err(refusal) => refusal,
    };
    exchange.refusal = Some(refusal.clone());
    if exchange.status.is_some() {
        return Ending::Cut;
    }
    exchange.status = answer::send(&exchange.attempt(), &refusal, reply).await.ok();
    exchange.status.map_or(Ending::Cut, |_| Ending::Complete)
}

impl Exchange<'_> {
    async fn run(
        &mut self,
        entrance: &Entrance,
        upload: &mut impl Upload,
        reply: &mut impl Reply,
    ) -> Result<Ending, Refusal> {
        let route = self.route(entrance).await?;
        self.check_authority(&route, matches!(entrance, Entrance::Proxy(_)))?;
        let source = self.judge(&route)?;

        let shared = &*self.session.shared;
        let forward =
            Forward { shared, route: &route, tls: self.tls, request: &self.request, status: &mut self.status };
        match forward.run(upload, reply).await {
            Ok(None) => Ok(Ending::Complete),
            Ok(Some(upstream)) => Ok(Ending::Switched(route, Box::new(upstream))),
            Err(cause) => Err(Refusal { cause, source: Some(source) }),
        }
    }

    async fn route(&self, entrance: &Entrance) -> Result<Arc<Route>, Refusal> {
        let latest = match entrance {
            Entrance::Opened { route, .. } => return Ok(Arc::clone(route)),
            Entrance::Refused { refusal, .. } => return Err(refusal.clone()),
            Entrance::Proxy(latest) => latest,
        };
        let to = self.to.as_ref().ok_or(Cause::NoDestination)?;
        let kept = lock(latest).take().filter(|route| route.to == *to);
        let route = match kept {
            Some(route) => route,
            None => Arc::new(Box::pin(self.session.route(to)).await?),
        };
        *lock(latest) = Some(Arc::clone(&route));
        Ok(route)
    }

    /// The origin picks the site by Host, so Host must name the destination that was judged.
    fn check_authority(&mut self, route: &Route, target_decides: bool) -> Result<(), Refusal> {
        let default_port = if self.tls { 443 } else { 80 };
        let Request { fields, absolute, .. } = &mut self.request;
        let target_agrees = absolute.as_ref().is_none_or(|(named, _)| *named == route.to);
        match fields.get("host").map(|host| route.to.is(host, default_port)) {
            Some(true) if target_agrees => Ok(()),
            host if target_agrees && (host.is_none() || target_decides) => {
                let host = if route.to.port == default_port { route.to.host.to_string() } else { route.to.to_string() };
                fields.set("Host", host.as_bytes()).map_err(|_| route.refuse(Cause::AuthorityMismatch))
            }
            _ => Err(route.refuse(Cause::AuthorityMismatch)),
        }
    }

    fn judge(&mut self, route: &Route) -> Result<Source, Refusal> {
        let request = &mut self.request;
        let decision = route.grant.request(request.method.as_str(), &request.target, request.websocket);
        let violation = match decision.verdict {
            Verdict::Allow => None,
            Verdict::Audit(reason) => Some(reason),
            Verdict::Deny(reason) => {
                return Err(Refusal { cause: Cause::Policy(reason), source: Some(decision.source) });
            }
        };
        if let Some(canonical) = decision.rewritten {
            request.target = canonical;
        }
        self.allowed_by = Some((decision.source.clone(), violation));
        Ok(decision.source)
    }

    fn attempt(&self) -> Attempt<'_> {
        Attempt {
            request: Some(&self.request),
            tls: self.tls,
            status: self.status,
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
