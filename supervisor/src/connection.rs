//! Driving one connection, opened by CONNECT or captured, up to the front end or relay that carries it.

mod undecided;

use std::net::SocketAddr;
use std::sync::Arc;

use weir_advisor::Mode;
use weir_l7::http::Opening;
use weir_l7::{Authority, Host};
use weir_limits::egress::{OPENING, REFUSAL, TUNNEL_IDLE};
use weir_limits::http::{HEAD_IDLE, HEAD_TOTAL};
use weir_limits::{Deadline, Limit, Permit};
use weir_net::{Reader, Upstream, Wire, accept_tls};
use weir_policy::Transport;

use crate::entrance::Entrance;
use crate::refusal::{Broken, Cause, Refusal};
use crate::route::{Latest, Route};
use crate::{Session, Shared, http1, http2, tunnel};

pub(crate) async fn proxy(session: &Arc<Session>, wire: Wire) {
    let Some((mut wire, to)) = Box::pin(http1::serve(session, wire, &Entrance::Proxy(Latest::default()))).await else {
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
    let to = destination(&session.shared, meant);
    match Box::pin(open(session, &to)).await {
        Ok(Some(route)) => carry(session, wire, route).await,
        Ok(None) => Box::pin(undecided::carry(session, wire, to)).await,
        Err(refusal) => Box::pin(explain(session, wire, to, refusal)).await,
    }
}

/// The name and port that a captured connection was meant for.
pub(crate) fn destination(shared: &Shared, meant: SocketAddr) -> Authority {
    let host = shared.stand_ins.name(meant.ip()).unwrap_or_else(|| Host::from(meant.ip()));
    Authority { host, port: meant.port() }
}

/// `None` if the decision has to wait for what the client sends.
async fn open(session: &Session, to: &Authority) -> Result<Option<Arc<Route>>, Refusal> {
    if undecided::applies(session, to).await { Ok(None) } else { open_as(session, to, None).await.map(Some) }
}

/// Decides on a connection and records the decision. Where the origin may speak first, it is dialled now.
async fn open_as(session: &Session, to: &Authority, opened_by: Option<Mode>) -> Result<Arc<Route>, Refusal> {
    let network = &session.shared.network;
    let opened = async {
        let route = session.route(to, opened_by).await?;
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
        Ok(route) => session.shared.opened(&session.attempt(Some(to)), route),
        Err(refusal) => session.shared.refused(&session.attempt(Some(to)), refusal),
    }
    opened
}

/// Carries an allowed connection to its end: as HTTP, with or without TLS, or as a tunnel.
async fn carry(session: &Arc<Session>, mut wire: Wire, route: Arc<Route>) {
    let tls = match Box::pin(sniff_unless_revoked(session, &mut wire, &route)).await {
        Ok(None) => return,
        Ok(Some(Opening::Other)) if route.transport != Transport::Inspect => {
            if let Some(chain) = session.shared.generation().middleware.select(&route.to.host) {
                session.shared.noted(&session.attempt(Some(&route.to)), &mut chain.tunnelled());
            }
            return Box::pin(tunnel::open(session, wire, &route)).await;
        }
        Ok(Some(opening)) => opening == Opening::Tls,
        Err(broken) => return drop(session.cut(&route, Cause::Client(broken))),
    };
    play_server(session, wire, Entrance::Opened { route, tls }, tls).await;
}

/// Completes the client's TLS, if it has begun that, and serves its requests.
async fn play_server(session: &Arc<Session>, mut wire: Wire, mut entrance: Entrance, tls: bool) {
    let mut http2 = None;
    if let Some(to) = entrance.destination().filter(|_| tls) {
        // HTTP/2 is agreed only if there is a place for it.
        let admit_http2 = || {
            http2 = session.shared.seats.http2().ok();
            http2.is_some()
        };
        let accepted = match Box::pin(accept_tls(wire, &session.shared.ca, &to.host, admit_http2)).await {
            Ok(accepted) => accepted,
            Err(error) => return drop(entrance.refuse(session, Cause::Handshake(error))),
        };
        wire = accepted.wire;
        if !accepted.name_agrees {
            entrance = Entrance::Refused { refusal: entrance.refuse(session, Cause::AuthorityMismatch), to };
        }
    }
    serve_http(session, wire, entrance, http2).await;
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
pub(crate) async fn explain(session: &Arc<Session>, mut wire: Wire, to: Authority, refusal: Refusal) {
    let answered = async {
        match opening_within(&mut wire.reader, OPENING).await {
            Ok(Some(Opening::Other) | None) | Err(_) => wire.abort(),
            Ok(Some(opening)) => {
                play_server(session, wire, Entrance::Refused { to, refusal }, opening == Opening::Tls).await
            }
        }
    };
    let _ = Deadline::total(&session.shared.limits, REFUSAL).run(Box::pin(answered)).await;
}
