//! The ways in: CONNECT, absolute-form requests and captured connections.

mod undecided;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use weir_advisor::Mode;
use weir_l7::http::Opening;
use weir_l7::{Authority, Host};
use weir_limits::egress::{OPENING, REFUSAL, TUNNEL_IDLE};
use weir_limits::http::{HEAD_IDLE, HEAD_TOTAL};
use weir_limits::{Deadline, Limit, Permit};
use weir_net::{Accepted, Reader, TlsError, Upstream, Wire, accept_tls};
use weir_policy::Transport;

use crate::refusal::{Broken, Cause, Refusal};
use crate::route::Route;
use crate::{Session, http1, http2, lock, tunnel};

/// How the requests of a connection find their destination.
pub(crate) enum Entrance {
    /// Each names its own. The latest route is kept, as the next request usually wants it too.
    Proxy(Mutex<Option<Arc<Route>>>),
    /// All go where the connection was opened to.
    Opened { route: Arc<Route>, tls: bool },
    /// All go where the connection was opened to, but each has yet to be given a route.
    Undecided { to: Authority, tls: bool, latest: Mutex<Option<Arc<Route>>> },
    /// Nowhere: the connection is served only so that its client can read why.
    Refused { to: Authority, refusal: Refusal },
}

impl Entrance {
    pub(crate) fn destination(&self) -> Option<Authority> {
        match self {
            Self::Proxy(latest) => lock(latest).as_ref().map(|route| route.to.clone()),
            Self::Opened { route, .. } => Some(route.to.clone()),
            Self::Undecided { to, .. } | Self::Refused { to, .. } => Some(to.clone()),
        }
    }

    /// Waits for a client that has no request open, unless a reload denies the connection first.
    pub(crate) async fn unless_revoked<T>(&self, session: &Session, next: impl Future<Output = T>) -> Option<T> {
        let Self::Opened { route, .. } = self else { return Some(next.await) };
        tokio::select! {
            biased;
            next = next => Some(next),
            () = session.revoked_unused(route) => None,
        }
    }

    pub(crate) fn is_tls(&self) -> bool {
        matches!(self, Self::Opened { tls: true, .. } | Self::Undecided { tls: true, .. })
    }

    /// Records the refusal of something that never became a request. A refused connection keeps its first reason.
    pub(crate) fn refuse(&self, session: &Session, cause: Cause) -> Refusal {
        match self {
            Self::Refused { refusal, .. } => refusal.clone(),
            Self::Opened { route, .. } => cut(session, route, cause),
            Self::Undecided { to, .. } => undecided::refuse(session, to, cause),
            Self::Proxy(_) => {
                let refusal = cause.into();
                session.shared.refused(&session.attempt(None), &refusal);
                refusal
            }
        }
    }
}

/// Records the end of a connection that was allowed.
fn cut(session: &Session, route: &Route, cause: Cause) -> Refusal {
    let refusal = route.refuse(cause);
    session.shared.cut(&session.attempt(Some(&route.to)), &refusal);
    refusal
}

pub(crate) async fn proxy(session: &Arc<Session>, wire: Wire) {
    let Some((mut wire, to)) = Box::pin(http1::serve(session, wire, &Entrance::Proxy(Mutex::default()))).await else {
        return;
    };
    match Box::pin(open(session, &to)).await {
        Ok(route) => {
            wire.writer.staged().extend_from_slice(b"HTTP/1.1 200 Connection Established\r\n\r\n");
            match (wire.writer.flush().await, route) {
                (Ok(()), Some(route)) => carry(session, wire, route).await,
                (Ok(()), None) => Box::pin(undecided::carry(session, wire, to)).await,
                (Err(_), _) => {}
            }
        }
        Err(refusal) => Box::pin(http1::refuse(wire, &session.attempt(Some(&to)), &refusal)).await,
    }
}

pub(crate) async fn captured(session: &Arc<Session>, wire: Wire, meant: SocketAddr) {
    let host = session.shared.stand_ins.name(meant.ip()).unwrap_or_else(|| Host::from(meant.ip()));
    let to = Authority { host, port: meant.port() };
    match Box::pin(open(session, &to)).await {
        Ok(Some(route)) => carry(session, wire, route).await,
        Ok(None) => Box::pin(undecided::carry(session, wire, to)).await,
        Err(refusal) => {
            let deadline = Deadline::total(&session.shared.limits, REFUSAL);
            let _ = deadline.run(Box::pin(explain(session, wire, to, refusal))).await;
        }
    }
}

/// `None` if the decision has to wait for what the client sends.
async fn open(session: &Session, to: &Authority) -> Result<Option<Arc<Route>>, Refusal> {
    if undecided::applies(session, to).await { Ok(None) } else { open_as(session, to, None).await.map(Some) }
}

/// Decides on a connection and records the decision. Where the origin may speak first, it is dialled now.
async fn open_as(session: &Session, to: &Authority, opened_by: Option<Mode>) -> Result<Arc<Route>, Refusal> {
    let network = &session.shared.network;
    let opened = async {
        let route = session.route_as(to, opened_by).await?;
        let may_speak_first = match route.transport {
            Transport::Tunnel => true,
            Transport::Sniff => !network.has_idle(&route.destination),
            Transport::Inspect => false,
        };
        if may_speak_first {
            let upstream = network.dial(&route.destination).await.map_err(|error| route.refuse(error))?;
            route.links.put_own(upstream);
        }
        Ok(Arc::new(route))
    };
    let opened = opened.await;
    match &opened {
        Ok(route) => session.shared.allowed(&session.attempt(Some(to)), route.grant.source(), None),
        Err(refusal) => session.shared.refused(&session.attempt(Some(to)), refusal),
    }
    opened
}

/// Carries an allowed connection to its end: as HTTP, with or without TLS, or as a tunnel.
async fn carry(session: &Arc<Session>, mut wire: Wire, route: Arc<Route>) {
    let ended = |cause| cut(session, &route, cause);
    let (transport, mut http2) = (route.transport, None);
    let entrance = match Box::pin(sniff_unless_revoked(session, &mut wire, &route)).await {
        Ok(None) => return,
        Ok(Some(Opening::Tls)) => {
            let accepted = match Box::pin(terminate(session, wire, &route.to, &mut http2)).await {
                Ok(accepted) => accepted,
                Err(error) => return drop(ended(Cause::Handshake(error))),
            };
            wire = accepted.wire;
            match accepted.name_agrees {
                true => Entrance::Opened { route, tls: true },
                false => Entrance::Refused { refusal: ended(Cause::AuthorityMismatch), to: route.to.clone() },
            }
        }
        Ok(Some(Opening::Other)) if transport != Transport::Inspect => {
            if let Some(chain) = session.shared.generation().middleware.select(&route.to.host) {
                session.shared.noted(&session.attempt(Some(&route.to)), &mut chain.tunnelled());
            }
            return Box::pin(tunnel::open(session, wire, &route)).await;
        }
        Ok(Some(_)) => Entrance::Opened { route, tls: false },
        Err(broken) => return drop(ended(Cause::Client(broken))),
    };
    serve_http(session, wire, entrance, http2).await;
}

/// Completes the client's TLS. HTTP/2 is agreed only if there is a place for it, which is put in `http2`.
async fn terminate(
    session: &Session,
    wire: Wire,
    to: &Authority,
    http2: &mut Option<Permit>,
) -> Result<Accepted, TlsError> {
    let admit_http2 = || {
        *http2 = session.shared.seats.http2().ok();
        http2.is_some()
    };
    accept_tls(wire, &session.shared.ca, &to.host, admit_http2).await
}

/// The first bytes pick the version, and not ALPN, which some HTTP/2 clients leave out.
async fn serve_http(session: &Arc<Session>, mut wire: Wire, entrance: Entrance, http2: Option<Permit>) {
    match Box::pin(entrance.unless_revoked(session, opening_within(&mut wire.reader, OPENING)))
        .await
        .unwrap_or(Ok(None))
    {
        Ok(None) | Err(_) => {}
        Ok(Some(Opening::Http2)) => match http2.map_or_else(|| session.shared.seats.http2(), Ok) {
            Ok(permit) => Box::pin(http2::serve(session, wire, entrance, permit)).await,
            Err(exceeded) => drop(entrance.refuse(session, Cause::Overloaded(exceeded))),
        },
        Ok(Some(_)) => {
            drop(http2);
            http1::serve(session, wire, &entrance).await;
        }
    }
}

async fn sniff_unless_revoked(
    session: &Session,
    client: &mut Wire,
    route: &Arc<Route>,
) -> Result<Option<Opening>, Broken> {
    tokio::select! {
        biased;
        found = sniff(client, route) => found,
        () = session.revoked_unused(route) => Ok(None),
    }
}

/// What the connection carries, or `None` if the client left without a word. An origin that speaks first is not HTTP.
async fn sniff(client: &mut Wire, route: &Route) -> Result<Option<Opening>, Broken> {
    if route.transport == Transport::Tunnel {
        return Ok(Some(Opening::Other));
    }
    let Some(mut upstream) = route.links.take_own() else { return opening_within(&mut client.reader, OPENING).await };
    let found = tokio::select! {
        biased;
        // Some clients open a connection long before they use it, and nothing says that this one is HTTP.
        found = opening_within(&mut client.reader, TUNNEL_IDLE) => found.map(|found| found.or(Some(Opening::Other))),
        () = speaks(&mut upstream) => Ok(Some(Opening::Other)),
    };
    route.links.put_own(upstream);
    found
}

async fn speaks(upstream: &mut Upstream) {
    // A close or an error is kept by the reader, and the tunnel passes it on.
    if upstream.wire.reader.bytes().is_empty() {
        let _ = upstream.wire.reader.fill().await;
    }
}

/// What a stream opens with, once it has begun within `silence`.
async fn opening_within(reader: &mut Reader, silence: Limit) -> Result<Option<Opening>, Broken> {
    let limits = reader.limits().clone();
    if reader.bytes().is_empty() {
        Deadline::idle(&limits, silence).run(reader.fill()).await??;
    }
    let deadline = Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL);
    loop {
        if let Some(opening) = Opening::of(reader.bytes()) {
            return Ok(Some(opening));
        }
        if !deadline.run(reader.fill()).await?? {
            return Ok((!reader.bytes().is_empty()).then_some(Opening::Other));
        }
    }
}

/// Plays the server, without dialling, for as long as it takes to give the client a refusal that it can show.
async fn explain(session: &Arc<Session>, mut wire: Wire, to: Authority, refusal: Refusal) {
    let mut http2 = None;
    match opening_within(&mut wire.reader, OPENING).await {
        Ok(Some(Opening::Tls)) => match terminate(session, wire, &to, &mut http2).await {
            Ok(accepted) => wire = accepted.wire,
            Err(_) => return,
        },
        Ok(Some(Opening::Http1 | Opening::Http2)) => {}
        _ => return wire.abort(),
    }
    serve_http(session, wire, Entrance::Refused { to, refusal }, http2).await;
}
