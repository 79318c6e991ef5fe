//! Driving one connection, opened by CONNECT or captured, up to the front end or relay that carries it.

#[path = "sniff.rs"]
mod sniff;
#[path = "undecided.rs"]
mod undecided;

use std::net::SocketAddr;
use std::sync::Arc;

use weir_advisor::AdvisorMode;
use weir_l7::Authority;
use weir_l7::http::{RequestLineMatcher, SniffedProtocol};
use weir_limits::egress::{OPENING, REFUSAL};
use weir_limits::{Deadline, Permit};
use weir_net::{AcceptedTls, BufferedStream, ClientHello};
use weir_policy::ConnectionMode;

pub(crate) use self::sniff::is_web_port;
use self::sniff::{Unknown, opening_within};
use crate::dns::CapturedDestination;
use crate::entrance::RoutingMode;
use crate::refusal::{ErrorKind, ProxyError};
use crate::route::{Latest, Route};
use crate::{ClientSession, http1, http2, tunnel};

pub(crate) async fn proxy(session: &Arc<ClientSession>, wire: BufferedStream) {
    let Some((mut wire, to)) = Box::pin(http1::serve(session, wire, &RoutingMode::Proxy(Latest::default()))).await
    else {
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

pub(crate) async fn captured(session: &Arc<ClientSession>, wire: BufferedStream, meant: SocketAddr) {
    let CapturedDestination { authority: to, error: refused } = session.shared.captured_destination(meant);
    let opened = match refused {
        Some(cause) => Err(session.refuse(Some(&to), cause)),
        None => Box::pin(open(session, &to)).await,
    };
    match opened {
        Ok(Some(route)) => carry(session, wire, route).await,
        Ok(None) => Box::pin(undecided::carry(session, wire, to)).await,
        Err(refusal) => Box::pin(explain(session, wire, to, refusal)).await,
    }
}

/// `None` if the decision has to wait for what the client sends.
async fn open(session: &ClientSession, to: &Authority) -> Result<Option<Arc<Route>>, ProxyError> {
    if undecided::applies(session, to).await { Ok(None) } else { open_as(session, to, None).await.map(Some) }
}

/// Decides on a connection and records the decision. Where the origin may speak first, it is dialled now.
async fn open_as(
    session: &ClientSession,
    to: &Authority,
    opened_by: Option<AdvisorMode>,
) -> Result<Arc<Route>, ProxyError> {
    let network = &session.shared.network;
    let opened = async {
        let route = session.route(to, opened_by).await?;
        let may_speak_first = match route.transport {
            ConnectionMode::Tunnel => true,
            ConnectionMode::Sniff => !network.has_idle(&route.destination),
            ConnectionMode::Inspect => false,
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

/// Carries an allowed connection to its end: as HTTP, with or without TLS, or as a relay.
async fn carry(session: &Arc<ClientSession>, wire: BufferedStream, route: Arc<Route>) {
    if route.transport == ConnectionMode::Tunnel {
        return Box::pin(tunnel::open(session, wire, &route, false)).await;
    }
    let unknown = Unknown { session, route: &route, tls: false, unreachable: None };
    if let Some((wire, opening)) = Box::pin(unknown.sort(wire, || ())).await {
        let tls = opening == SniffedProtocol::Tls;
        play_server(session, wire, RoutingMode::Opened { route, tls }, tls).await;
    }
}

/// Completes the client's TLS, if it has begun that, and serves its requests.
async fn play_server(session: &Arc<ClientSession>, wire: BufferedStream, entrance: RoutingMode, tls: bool) {
    let client = match entrance.destination() {
        Some(to) if tls => Box::pin(terminate_tls(session, wire, entrance, to)).await,
        _ => Some(HttpClient { wire, entrance, http2: None }),
    };
    if let Some(client) = client {
        serve_http(session, client).await;
    }
}

/// A connection whose requests weir is about to read.
struct HttpClient {
    wire: BufferedStream,
    entrance: RoutingMode,
    /// Its place in `http2.connections`, if ALPN has agreed on HTTP/2.
    http2: Option<Permit>,
}

/// `None` if the handshake failed, or if the TLS carried another protocol, which has then been relayed or refused.
async fn terminate_tls(
    session: &Arc<ClientSession>,
    wire: BufferedStream,
    entrance: RoutingMode,
    to: Authority,
) -> Option<HttpClient> {
    let refuse = |error| entrance.refuse(session, ErrorKind::Handshake(error));
    let hello = ClientHello::read(wire).await.map_err(refuse).ok()?;
    let mut http2 = None;
    // HTTP/2 is agreed only if there is a place for it.
    let http = hello.choose_http(|| {
        http2 = session.shared.seats.http2().ok();
        http2.is_some()
    });
    let may_be_other = http.is_none() && !is_web_port(to.port);

    // The origin may speak first, and only it can choose among protocols that weir does not know.
    let (mut protocol, mut unreachable) = (http.map(<[u8]>::to_vec), None);
    if let RoutingMode::Opened { route, .. } = &entrance
        && may_be_other
        && session.may_relay(route, true)
        && !(hello.alpn().is_empty() && session.shared.network.has_idle(&route.destination))
    {
        let mut offers = hello.alpn();
        offers.retain(|offer| offer != b"h2");
        match session.connect(route, true, offers).await {
            Ok(upstream) => {
                protocol = upstream.alpn().map(<[u8]>::to_vec);
                route.links.put_own(upstream);
            }
            Err(error) => unreachable = Some(error),
        }
    }

    let accepted = hello.accept(&session.shared.ca, &to.host, protocol.as_deref()).await;
    let AcceptedTls { stream: wire, server_name_matches: name_agrees, server_name } = accepted.map_err(refuse).ok()?;
    let (wire, entrance) = match &entrance {
        _ if !name_agrees && !session.shared.network.is_short_name(&server_name, &to.host) => {
            (wire, RoutingMode::Refused { refusal: entrance.refuse(session, ErrorKind::AuthorityMismatch), to })
        }
        RoutingMode::Opened { route, .. } if may_be_other => {
            (Unknown { session, route, tls: true, unreachable }.sort(wire, || ()).await?.0, entrance)
        }
        RoutingMode::Undecided { .. } if may_be_other => undecided::sort(session, wire, to, true).await?,
        _ => (wire, entrance),
    };
    Some(HttpClient { wire, entrance, http2 })
}

/// The first bytes pick the version, and not ALPN, which some HTTP/2 clients leave out.
async fn serve_http(session: &Arc<ClientSession>, HttpClient { mut wire, entrance, http2 }: HttpClient) {
    let opening = Box::pin(entrance.unless_revoked(session, opening_within(&mut wire.reader, OPENING))).await;
    match opening {
        None | Some(Ok(None) | Err(_)) => {}
        Some(Ok(Some(SniffedProtocol::Http2))) => match http2.map_or_else(|| session.shared.seats.http2(), Ok) {
            Ok(permit) => Box::pin(http2::serve(session, wire, entrance, permit)).await,
            Err(exceeded) => drop(entrance.refuse(session, ErrorKind::Overloaded(exceeded))),
        },
        // The parser would wait for the end of a head, which another protocol never sends.
        Some(Ok(Some(SniffedProtocol::Other)))
            if RequestLineMatcher::Start.advance(wire.reader.bytes()) == RequestLineMatcher::NotHttp =>
        {
            let (to, refusal) = (entrance.destination(), entrance.refuse(session, ErrorKind::NotHttp));
            Box::pin(http1::refuse(wire, &session.attempt(to.as_ref()), &refusal)).await;
        }
        Some(Ok(Some(_))) => {
            drop(http2);
            http1::serve(session, wire, &entrance).await;
        }
    }
}

/// Plays the server, without dialling, for as long as it takes to give the client a refusal that it can show.
pub(crate) async fn explain(
    session: &Arc<ClientSession>,
    mut wire: BufferedStream,
    to: Authority,
    refusal: ProxyError,
) {
    let answered = async {
        match opening_within(&mut wire.reader, OPENING).await {
            Ok(Some(SniffedProtocol::Other) | None) | Err(_) => wire.abort(),
            Ok(Some(opening)) => {
                play_server(session, wire, RoutingMode::Refused { to, refusal }, opening == SniffedProtocol::Tls).await
            }
        }
    };
    let _ = Deadline::total(&session.shared.limits, REFUSAL).run(Box::pin(answered)).await;
}
