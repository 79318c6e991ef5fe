//! The ways in: CONNECT, absolute-form requests and captured connections.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use weir_l7::http::Opening;
use weir_l7::{Authority, Host};
use weir_limits::Deadline;
use weir_limits::egress::{OPENING, REFUSAL, TUNNEL_IDLE};
use weir_limits::http::{HEAD_IDLE, HEAD_TOTAL};
use weir_net::{Reader, Upstream, Wire, accept_tls};
use weir_policy::Transport;

use crate::refusal::{Broken, Cause, Refusal};
use crate::route::Route;
use crate::{Session, http1, lock, tunnel};

/// How the requests of a connection find their destination.
pub(crate) enum Entrance {
    /// Each names its own. The latest route is kept, as the next request usually wants it too.
    Proxy(Mutex<Option<Arc<Route>>>),
    /// All go where the connection was opened to.
    Opened { route: Arc<Route>, tls: bool },
    /// Nowhere: the connection is served only so that its client can read why.
    Refused { to: Authority, refusal: Refusal },
}

impl Entrance {
    pub(crate) fn destination(&self) -> Option<Authority> {
        match self {
            Self::Proxy(latest) => lock(latest).as_ref().map(|route| route.to.clone()),
            Self::Opened { route, .. } => Some(route.to.clone()),
            Self::Refused { to, .. } => Some(to.clone()),
        }
    }
}

pub(crate) async fn proxy(session: &Arc<Session>, wire: Wire) {
    let Some((mut wire, to)) = Box::pin(http1::serve(session, wire, &Entrance::Proxy(Mutex::default()))).await else {
        return;
    };
    match Box::pin(open(session, &to)).await {
        Ok(route) => {
            wire.writer.staged().extend_from_slice(b"HTTP/1.1 200 Connection Established\r\n\r\n");
            if wire.writer.flush().await.is_ok() {
                carry(session, wire, route).await;
            }
        }
        Err(refusal) => Box::pin(http1::refuse(wire, &session.attempt(Some(&to)), &refusal)).await,
    }
}

pub(crate) async fn captured(session: &Arc<Session>, wire: Wire, meant: SocketAddr) {
    let host = session.shared.stand_ins.name(meant.ip()).unwrap_or_else(|| Host::from(meant.ip()));
    let to = Authority { host, port: meant.port() };
    match Box::pin(open(session, &to)).await {
        Ok(route) => carry(session, wire, route).await,
        Err(refusal) => {
            let deadline = Deadline::total(&session.shared.limits, REFUSAL);
            let _ = deadline.run(Box::pin(explain(session, wire, to, refusal))).await;
        }
    }
}

/// Decides on a connection and records the decision. Where the origin may speak first, it is dialled now.
async fn open(session: &Session, to: &Authority) -> Result<Arc<Route>, Refusal> {
    let network = &session.shared.network;
    let opened = async {
        let route = session.route(to).await?;
        let may_speak_first = match route.grant.transport() {
            Transport::Tunnel => true,
            Transport::Sniff => !network.has_idle(&route.destination),
            Transport::Inspect => false,
        };
        if may_speak_first {
            let upstream = network.dial(&route.destination).await.map_err(|error| route.refuse(error))?;
            *lock(&route.own_upstream) = Some(upstream);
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
    let ended = |cause: Cause| {
        let refusal = route.refuse(cause);
        session.shared.refused(&session.attempt(Some(&route.to)), &refusal);
        refusal
    };
    let transport = route.grant.transport();
    let entrance = match Box::pin(sniff(&mut wire, &route)).await {
        Ok(None) => return,
        Ok(Some(Opening::Tls)) => {
            let accepted = match Box::pin(accept_tls(wire, &session.shared.ca, &route.to.host)).await {
                Ok(accepted) => accepted,
                Err(error) => return drop(ended(Cause::Handshake(error))),
            };
            wire = accepted.wire;
            match accepted.name_agrees {
                true => Entrance::Opened { route, tls: true },
                false => Entrance::Refused { refusal: ended(Cause::AuthorityMismatch), to: route.to.clone() },
            }
        }
        Ok(Some(opening)) if opening == Opening::Http1 || transport == Transport::Inspect => {
            Entrance::Opened { route, tls: false }
        }
        Ok(Some(_)) => return Box::pin(tunnel::open(session, wire, &route)).await,
        Err(broken) => return drop(ended(Cause::Client(broken))),
    };
    http1::serve(session, wire, &entrance).await;
}

/// What the connection carries, or `None` if the client left without a word. An origin that speaks first is not HTTP.
async fn sniff(client: &mut Wire, route: &Route) -> Result<Option<Opening>, Broken> {
    if route.grant.transport() == Transport::Tunnel {
        return Ok(Some(Opening::Other));
    }
    let limits = client.reader.limits().clone();
    let Some(mut upstream) = lock(&route.own_upstream).take() else {
        Deadline::idle(&limits, OPENING).run(first_bytes(&mut client.reader)).await??;
        return opening(&mut client.reader).await;
    };
    let found = tokio::select! {
        biased;
        found = async {
            // Some clients open a connection long before they use it, and nothing says that this one is HTTP.
            Deadline::idle(&limits, TUNNEL_IDLE).run(first_bytes(&mut client.reader)).await??;
            opening(&mut client.reader).await
        } => found.map(|found| found.or(Some(Opening::Other))),
        () = speaks(&mut upstream) => Ok(Some(Opening::Other)),
    };
    *lock(&route.own_upstream) = Some(upstream);
    found
}

async fn speaks(upstream: &mut Upstream) {
    // A close or an error is kept by the reader, and the tunnel passes it on.
    let _ = upstream.wire.reader.fill().await;
}

async fn first_bytes(reader: &mut Reader) -> Result<(), Broken> {
    if reader.bytes().is_empty() {
        reader.fill().await?;
    }
    Ok(())
}

async fn opening(reader: &mut Reader) -> Result<Option<Opening>, Broken> {
    let limits = reader.limits().clone();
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
    match opening(&mut wire.reader).await {
        Ok(Some(Opening::Tls)) => match accept_tls(wire, &session.shared.ca, &to.host).await {
            Ok(accepted) => wire = accepted.wire,
            Err(_) => return,
        },
        Ok(Some(Opening::Http1)) => {}
        _ => return wire.abort(),
    }
    http1::serve(session, wire, &Entrance::Refused { to, refusal }).await;
}
