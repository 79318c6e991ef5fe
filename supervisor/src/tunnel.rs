//! Bytes relayed untouched, each direction to its own end.

use std::sync::Arc;

use weir_l7::http::RequestLine;
use weir_limits::egress::TUNNEL_IDLE;
use weir_limits::process::RELAY_BUFFER;
use weir_limits::{Limits, Silence};
use weir_net::{DialError, Reader, Upstream, Wire, WireError, Writer};
use weir_policy::Transport;

use crate::Session;
use crate::connection::is_web_port;
use crate::refusal::{Broken, Cause};
use crate::route::Route;

impl Session {
    /// Whether a rule, a secret or middleware applies to the route, and so needs weir to read what it carries.
    pub(crate) fn must_inspect(&self, route: &Route) -> bool {
        let generation = self.shared.generation();
        route.transport == Transport::Inspect
            || generation.credentials.binds(&route.to)
            || generation.middleware.select(&route.to.host).is_some()
    }

    /// Whether a protocol other than HTTP may be relayed. With `tls`, weir has terminated the client's TLS.
    ///
    /// On the web's ports, bytes that weir could not make sense of might still mean HTTP to the origin.
    pub(crate) fn may_relay(&self, route: &Route, tls: bool) -> bool {
        let is_exempt = if tls { !self.must_inspect(route) } else { route.transport != Transport::Inspect };
        is_exempt && (route.transport == Transport::Tunnel || !is_web_port(route.to.port))
    }

    /// A connection of the route's own, outside the pool. With `tls` it is verified, and offers `protocols` by ALPN.
    pub(crate) async fn connect(
        &self,
        route: &Route,
        tls: bool,
        protocols: Vec<Vec<u8>>,
    ) -> Result<Upstream, DialError> {
        let network = &self.shared.network;
        let plain = match route.links.take_own(false) {
            Some(dialled) => dialled,
            None => network.dial(&route.destination).await?,
        };
        if tls { network.secure_with_alpn(plain, protocols).await } else { Ok(plain) }
    }
}

/// Relays to the upstream that was dialled for this connection, or to a new one. With `tls`, both sides are inside
/// TLS that weir has terminated.
pub(crate) async fn open(session: &Session, client: Wire, route: &Arc<Route>, tls: bool) {
    if let Some(chain) = session.shared.generation().middleware.select(&route.to.host) {
        session.shared.noted(&session.attempt(Some(&route.to)), &mut chain.tunnelled());
    }
    let upstream = match route.links.take_own(tls) {
        Some(upstream) => Ok(upstream),
        None => Box::pin(session.connect(route, tls, Vec::new())).await,
    };
    // The policy may ask for a tunnel, whatever it carries. Any other relay must not turn out to be HTTP.
    let first_line = if route.transport == Transport::Tunnel { RequestLine::NotHttp } else { RequestLine::Start };
    match upstream {
        Ok(upstream) => {
            relay(session, client, upstream.wire, route, first_line, |now| session.may_relay(now, tls)).await
        }
        Err(error) => {
            session.shared.refused(&session.attempt(Some(&route.to)), &route.refuse(error));
            client.abort();
        }
    }
}

/// Relays what follows a 101, in a protocol that both sides have agreed on.
pub(crate) async fn switched(session: &Session, client: Wire, upstream: Wire, route: &Arc<Route>) {
    relay(session, client, upstream, route, RequestLine::NotHttp, |now| !session.must_inspect(now)).await;
}

/// A close of one direction is passed on as that. A failure of either resets both, and so does a reload after which
/// `is_allowed` no longer holds.
async fn relay(
    session: &Session,
    mut client: Wire,
    mut upstream: Wire,
    route: &Arc<Route>,
    first_line: RequestLine,
    is_allowed: impl Fn(&Route) -> bool,
) {
    session.shared.tunnelled(&session.attempt(Some(&route.to)), route);
    let unseen = |now: &Route| if is_allowed(now) { Ok(()) } else { Err(now.refuse(Cause::NotHttp)) };
    let relayed = tokio::select! {
        biased;
        refusal = session.revoked(route, unseen) => Err(refusal.after_reload()),
        relayed = guarded(&mut client, &mut upstream, first_line, &session.shared.limits) => relayed.map_err(|cause| route.refuse(cause)),
    };
    if let Err(refusal) = relayed {
        session.shared.cut(&session.attempt(Some(&route.to)), &refusal);
        client.abort();
        upstream.abort();
    }
}

pub(crate) async fn both_ways(client: &mut Wire, upstream: &mut Wire, limits: &Limits) -> Result<(), Cause> {
    guarded(client, upstream, RequestLine::NotHttp, limits).await
}

/// Relays both ways, unless the client's first line, of which `first_line` is the state, proves to be HTTP.
async fn guarded(
    client: &mut Wire,
    upstream: &mut Wire,
    first_line: RequestLine,
    limits: &Limits,
) -> Result<(), Cause> {
    let silence = Silence::new(limits);
    let relayed = tokio::try_join!(
        direction(&mut client.reader, &mut upstream.writer, first_line, &silence, [Cause::Client, Cause::Upstream]),
        direction(
            &mut upstream.reader,
            &mut client.writer,
            RequestLine::NotHttp,
            &silence,
            [Cause::Upstream, Cause::Client]
        ),
    );
    relayed.map(drop)
}

async fn direction(
    from: &mut Reader,
    to: &mut Writer,
    mut first_line: RequestLine,
    silence: &Silence<'_>,
    [source, sink]: [fn(Broken) -> Cause; 2],
) -> Result<(), Cause> {
    loop {
        first_line = first_line.after(from.bytes());
        if first_line == RequestLine::Http {
            return Err(Cause::LateHttp);
        }
        pass_on(from, to, first_line.is_decided(), silence).await.map_err(|error| sink(error.into()))?;
        let filled = silence.run(TUNNEL_IDLE, from.fill()).await.map_err(WireError::from).flatten();
        if !filled.map_err(|error| source(error.into()))? {
            return to.shutdown().await.map_err(|error| sink(error.into()));
        }
        silence.broken();
    }
}

/// Sends what has been read and, if that looks like the start of a bulk transfer and `may_splice`, the rest of it.
async fn pass_on(from: &mut Reader, to: &mut Writer, may_splice: bool, silence: &Silence<'_>) -> Result<(), WireError> {
    let length = from.bytes().len();
    to.write(from.bytes(), &[]).await?;
    to.flush().await?;
    from.consume(length);
    if may_splice && length >= from.limits().size(RELAY_BUFFER) / 2 {
        Box::pin(to.splice(from, || silence.broken())).await?;
    }
    Ok(())
}
