//! Bytes relayed untouched, each direction to its own end.

use std::sync::Arc;

use weir_l7::http::RequestLineMatcher;
use weir_limits::egress::TUNNEL_IDLE;
use weir_limits::process::RELAY_BUFFER;
use weir_limits::{IdleTimer, Limits};
use weir_net::{BufferedReader, BufferedStream, BufferedWriter, DialError, TransportError, Upstream};
use weir_policy::ConnectionMode;

use crate::ClientSession;
use crate::connection::is_web_port;
use crate::refusal::{ErrorKind, StreamError};
use crate::route::Route;

impl ClientSession {
    /// Whether a rule, a secret or middleware applies to the route, and so needs weir to read what it carries.
    pub(crate) fn must_inspect(&self, route: &Route) -> bool {
        let generation = self.shared.generation();
        route.transport == ConnectionMode::Inspect
            || generation.credentials.is_bound_to(&route.to)
            || generation.middleware.select(&route.to.host).is_some()
    }

    /// Whether a protocol other than HTTP may be relayed. With `tls`, weir has terminated the client's TLS.
    ///
    /// On the web's ports, bytes that weir could not make sense of might still mean HTTP to the origin.
    pub(crate) fn may_relay(&self, route: &Route, tls: bool) -> bool {
        let is_exempt = if tls { !self.must_inspect(route) } else { route.transport != ConnectionMode::Inspect };
        is_exempt && (route.transport == ConnectionMode::Tunnel || !is_web_port(route.to.port))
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
        if tls { network.start_tls_with_alpn(plain, protocols).await } else { Ok(plain) }
    }
}

/// Relays to the upstream that was dialled for this connection, or to a new one. With `tls`, both sides are inside
/// TLS that weir has terminated.
pub(crate) async fn open(session: &ClientSession, client: BufferedStream, route: &Arc<Route>, tls: bool) {
    if let Some(chain) = session.shared.generation().middleware.select(&route.to.host) {
        session.shared.noted(&session.attempt(Some(&route.to)), &mut chain.tunnel_findings());
    }
    let upstream = match route.links.take_own(tls) {
        Some(upstream) => Ok(upstream),
        None => Box::pin(session.connect(route, tls, Vec::new())).await,
    };
    // The policy may ask for a tunnel, whatever it carries. Any other relay must not turn out to be HTTP.
    let first_line =
        if route.transport == ConnectionMode::Tunnel { RequestLineMatcher::NotHttp } else { RequestLineMatcher::Start };
    match upstream {
        Ok(upstream) => {
            relay(session, client, upstream.stream, route, first_line, |now| session.may_relay(now, tls)).await
        }
        Err(error) => {
            session.shared.refused(&session.attempt(Some(&route.to)), &route.refuse(error));
            client.abort();
        }
    }
}

/// Relays what follows a 101, in a protocol that both sides have agreed on.
pub(crate) async fn switched(
    session: &ClientSession,
    client: BufferedStream,
    upstream: BufferedStream,
    route: &Arc<Route>,
) {
    relay(session, client, upstream, route, RequestLineMatcher::NotHttp, |now| !session.must_inspect(now)).await;
}

/// A close of one direction is passed on as that. A failure of either resets both, and so does a reload after which
/// `is_allowed` no longer holds.
async fn relay(
    session: &ClientSession,
    mut client: BufferedStream,
    mut upstream: BufferedStream,
    route: &Arc<Route>,
    first_line: RequestLineMatcher,
    is_allowed: impl Fn(&Route) -> bool,
) {
    session.shared.tunnelled(&session.attempt(Some(&route.to)), route);
    let unseen = |now: &Route| if is_allowed(now) { Ok(()) } else { Err(now.refuse(ErrorKind::NotHttp)) };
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

pub(crate) async fn both_ways(
    client: &mut BufferedStream,
    upstream: &mut BufferedStream,
    limits: &Limits,
) -> Result<(), ErrorKind> {
    guarded(client, upstream, RequestLineMatcher::NotHttp, limits).await
}

/// Relays both ways, unless the client's first line, of which `first_line` is the state, proves to be HTTP.
async fn guarded(
    client: &mut BufferedStream,
    upstream: &mut BufferedStream,
    first_line: RequestLineMatcher,
    limits: &Limits,
) -> Result<(), ErrorKind> {
    let silence = IdleTimer::new(limits);
    let relayed = tokio::try_join!(
        direction(
            &mut client.reader,
            &mut upstream.writer,
            first_line,
            &silence,
            [ErrorKind::Client, ErrorKind::Upstream]
        ),
        direction(
            &mut upstream.reader,
            &mut client.writer,
            RequestLineMatcher::NotHttp,
            &silence,
            [ErrorKind::Upstream, ErrorKind::Client]
        ),
    );
    relayed.map(drop)
}

async fn direction(
    from: &mut BufferedReader,
    to: &mut BufferedWriter,
    mut first_line: RequestLineMatcher,
    silence: &IdleTimer<'_>,
    [source, sink]: [fn(StreamError) -> ErrorKind; 2],
) -> Result<(), ErrorKind> {
    loop {
        first_line = first_line.advance(from.bytes());
        if first_line == RequestLineMatcher::Http {
            return Err(ErrorKind::LateHttp);
        }
        pass_on(from, to, first_line.is_decided(), silence).await.map_err(|error| sink(error.into()))?;
        let filled = silence.run(TUNNEL_IDLE, from.fill()).await.map_err(TransportError::from).flatten();
        if !filled.map_err(|error| source(error.into()))? {
            return to.shutdown().await.map_err(|error| sink(error.into()));
        }
        silence.reset();
    }
}

/// Sends what has been read and, if that looks like the start of a bulk transfer and `may_splice`, the rest of it.
async fn pass_on(
    from: &mut BufferedReader,
    to: &mut BufferedWriter,
    may_splice: bool,
    silence: &IdleTimer<'_>,
) -> Result<(), TransportError> {
    let length = from.bytes().len();
    to.write(from.bytes(), &[]).await?;
    to.flush().await?;
    from.consume(length);
    if may_splice && length >= from.limits().size(RELAY_BUFFER) / 2 {
        Box::pin(to.splice(from, || silence.reset())).await?;
    }
    Ok(())
}
