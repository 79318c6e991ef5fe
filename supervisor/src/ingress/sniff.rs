//! Finding out whether a stream carries HTTP, and relaying or refusing it if it does not.
//!
//! The same steps apply to a new connection and to what is inside its TLS.

use std::sync::Arc;

use weir_l7::http::{SniffedProtocol, is_http_server_greeting};
use weir_limits::egress::{OPENING, TUNNEL_IDLE};
use weir_limits::http::{HEAD_IDLE, HEAD_TOTAL, SILENT_CLIENT};
use weir_limits::{Deadline, Limit};
use weir_net::{BufferedReader, BufferedStream, DialError, Upstream};

use crate::refusal::{ErrorKind, StreamError};
use crate::route::Route;
use crate::{ClientSession, tunnel};

/// How a stream began.
#[derive(Clone, Copy)]
enum Beginning {
    /// The client spoke first.
    Client(SniffedProtocol),
    /// The origin spoke first, and not as an HTTP server would.
    Greeting,
    /// One side closed before either had spoken, with a connection to the origin open.
    Closed,
    /// The client left before the origin was dialled.
    Left,
}

/// An allowed connection, or the inside of its TLS, whose protocol is not yet known.
pub(super) struct Unknown<'a> {
    pub(super) session: &'a ClientSession,
    pub(super) route: &'a Arc<Route>,
    /// Whether weir has terminated the client's TLS.
    pub(super) tls: bool,
    /// Why the origin could not be reached, if that has been tried.
    pub(super) unreachable: Option<DialError>,
}

impl Unknown<'_> {
    /// Gives the stream back if weir is to serve it. Otherwise it has been relayed, after a call of `on_relay`, or
    /// has been refused or has ended.
    pub(super) async fn sort(
        self,
        mut wire: BufferedStream,
        on_relay: impl FnOnce(),
    ) -> Option<(BufferedStream, SniffedProtocol)> {
        let Self { session, route, tls, .. } = self;
        let beginning = tokio::select! {
            biased;
            beginning = self.beginning(&mut wire.reader) => beginning,
            () = session.revoked_unused(route) => return None,
        };
        let may_relay = session.may_relay(route, tls);
        let cause = match beginning {
            Ok(Beginning::Client(opening @ (SniffedProtocol::Http1 | SniffedProtocol::Http2))) => {
                return Some((wire, opening));
            }
            Ok(Beginning::Client(SniffedProtocol::Tls)) if !tls => return Some((wire, SniffedProtocol::Tls)),
            Ok(Beginning::Left) => return None,
            Ok(_) if may_relay => match self.unreachable {
                Some(error) => ErrorKind::Dial(error),
                None => {
                    on_relay();
                    Box::pin(tunnel::open(session, wire, route, tls)).await;
                    return None;
                }
            },
            // The HTTP front end refuses it, in words that a person can read.
            Ok(Beginning::Client(opening)) => return Some((wire, opening)),
            Ok(Beginning::Greeting | Beginning::Closed) => ErrorKind::NotHttp,
            Err(cause) => cause,
        };
        session.cut(route, cause);
        wire.abort();
        None
    }

    async fn beginning(&self, client: &mut BufferedReader) -> Result<Beginning, ErrorKind> {
        let route = self.route;
        let (mut upstream, silence) = match route.links.take_own(self.tls) {
            // Some clients open a connection long before they use it, and nothing says that this one is HTTP.
            Some(upstream) => (upstream, TUNNEL_IDLE),
            None if is_web_port(route.to.port) => return client_alone(client).await,
            None => {
                match opening_within(client, SILENT_CLIENT).await {
                    Ok(opening) => return Ok(opening.map_or(Beginning::Left, Beginning::Client)),
                    Err(broken) if broken.exceeded().is_some_and(|late| late.limit() == SILENT_CLIENT) => {}
                    Err(broken) => return Err(ErrorKind::Client(broken)),
                }
                // The client may be waiting for a greeting that would never come.
                let reached = match self.unreachable {
                    Some(error) => Err(error),
                    None => Box::pin(self.session.connect(route, self.tls, Vec::new())).await,
                };
                match reached {
                    Ok(upstream) => (upstream, OPENING),
                    Err(error) if self.session.may_relay(route, self.tls) => return Err(error.into()),
                    Err(_) => return client_alone(client).await,
                }
            }
        };
        let beginning = tokio::select! {
            biased;
            opening = opening_within(client, silence) => opening.map(|it| it.map_or(Beginning::Closed, Beginning::Client)),
            beginning = greeting(&mut upstream) => Ok(beginning),
        };
        // Where only HTTP may pass, a request can still be judged, and then gets a connection of its own.
        if matches!(beginning, Ok(Beginning::Closed)) && !self.session.may_relay(route, self.tls) {
            drop(upstream);
            return client_alone(client).await;
        }
        route.links.put_own(upstream);
        beginning.map_err(ErrorKind::Client)
    }
}

async fn client_alone(client: &mut BufferedReader) -> Result<Beginning, ErrorKind> {
    let opening = opening_within(client, OPENING).await.map_err(ErrorKind::Client)?;
    Ok(opening.map_or(Beginning::Left, Beginning::Client))
}

/// Whether only HTTP is expected on a port, so that its client speaks first.
pub(crate) fn is_web_port(port: u16) -> bool {
    matches!(port, 80 | 443)
}

/// Ends when the origin speaks first or closes. An HTTP/2 server's own preface is not a greeting.
async fn greeting(upstream: &mut Upstream) -> Beginning {
    let reader = &mut upstream.stream.reader;
    // A close or an error is kept by the reader, and a relay passes it on.
    if reader.bytes().is_empty() && reader.fill().await != Ok(true) {
        return Beginning::Closed;
    }
    if is_http_server_greeting(reader.bytes()) { std::future::pending().await } else { Beginning::Greeting }
}

/// What a stream opens with, once it has begun within `silence`. `None` if it ends without a byte.
pub(super) async fn opening_within(
    reader: &mut BufferedReader,
    silence: Limit,
) -> Result<Option<SniffedProtocol>, StreamError> {
    let limits = reader.limits().clone();
    if reader.bytes().is_empty() {
        Deadline::idle(&limits, silence).run(reader.fill()).await??;
    }
    let deadline = Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL);
    loop {
        if let Some(opening) = SniffedProtocol::sniff(reader.bytes()) {
            return Ok(Some(opening));
        }
        if !deadline.run(reader.fill()).await?? {
            return Ok((!reader.bytes().is_empty()).then_some(SniffedProtocol::Other));
        }
    }
}
