//! This module finds out whether a stream carries HTTP, and relays or rejects it if it does not.
//!
//! The same steps apply to a new connection and to the plaintext inside its TLS.

use std::sync::Arc;

use weir_l7::http::{SniffedProtocol, is_http_server_greeting};
use weir_limits::egress::{OPENING, TUNNEL_IDLE};
use weir_limits::http::{HEAD_IDLE, HEAD_TOTAL, SILENT_CLIENT};
use weir_limits::{Deadline, Limit};
use weir_net::{BufferedReader, BufferedStream, DialError, Upstream};

use crate::error::{ErrorKind, StreamError};
use crate::ports::is_web_port;
use crate::relay::tunnel;
use crate::routing::route::Route;
use crate::routing::session::ClientSession;
use crate::upstream::connector::Connector;

/// The first thing that happens on a stream.
#[derive(Clone, Copy)]
enum FirstEvent {
    /// The client sent the first bytes, and they look like this protocol.
    ClientSpoke(SniffedProtocol),
    /// The upstream sent the first bytes, which an HTTP server would not have sent.
    UpstreamSpoke,
    /// One side closed before either had sent anything, while a connection to the upstream was
    /// open.
    Closed,
    /// The client closed while there was no connection to the upstream.
    ClientLeft,
}

/// Detects the protocol of an allowed connection.
pub(super) struct Sniffer<'a> {
    pub(super) session: &'a ClientSession,
    pub(super) connector: &'a Connector,
    pub(super) route: &'a Arc<Route>,
    /// Whether the stream is the plaintext inside the client's TLS.
    pub(super) tls: bool,
    /// The error of an earlier attempt to connect to the upstream, if one failed.
    pub(super) dial_error: Option<DialError>,
}

impl Sniffer<'_> {
    /// Returns the stream and its protocol if the supervisor is to serve it as TLS or HTTP.
    ///
    /// Otherwise the stream has been relayed to its end, rejected or closed. `on_relay` is called
    /// before a relay starts.
    pub(super) async fn sniff_or_relay(
        self,
        mut stream: BufferedStream,
        on_relay: impl FnOnce(),
    ) -> Option<(BufferedStream, SniffedProtocol)> {
        let Self {
            session,
            connector,
            route,
            tls,
            dial_error,
        } = self;
        let first_event = tokio::select! {
            biased;
            first_event = self.first_event(&mut stream.reader) => first_event,
            () = session.revoked_while_idle(route) => return None,
        };

        let error = match first_event {
            Ok(FirstEvent::ClientSpoke(
                protocol @ (SniffedProtocol::Http1 | SniffedProtocol::Http2),
            )) => {
                return Some((stream, protocol));
            }
            Ok(FirstEvent::ClientSpoke(SniffedProtocol::Tls)) if !tls => {
                return Some((stream, SniffedProtocol::Tls));
            }
            Ok(FirstEvent::ClientLeft) => return None,
            Ok(_) if session.may_relay(route, tls) => match dial_error {
                Some(error) => ErrorKind::Dial(error),
                None => {
                    on_relay();
                    Box::pin(tunnel::connect_and_relay(
                        session, connector, stream, route, tls,
                    ))
                    .await;
                    return None;
                }
            },
            // The HTTP front end will reject this, with a message that a person can read.
            Ok(FirstEvent::ClientSpoke(protocol)) => return Some((stream, protocol)),
            Ok(FirstEvent::UpstreamSpoke | FirstEvent::Closed) => ErrorKind::NotHttp,
            Err(error) => error,
        };
        session.record_reset(route, &route.error(error));
        stream.abort();
        None
    }

    /// Waits for either side to speak. The upstream is dialed if the client stays silent on a port
    /// other than 80 and 443.
    async fn first_event(&self, client: &mut BufferedReader) -> Result<FirstEvent, ErrorKind> {
        let Self {
            session,
            connector,
            route,
            tls,
            dial_error,
        } = *self;
        if let Some(upstream) = route.connections.take_exclusive(tls) {
            // Some clients open a connection long before they use it, and nothing says that this
            // one is HTTP.
            return self
                .first_event_of_either(client, upstream, TUNNEL_IDLE)
                .await;
        }
        if is_web_port(route.authority.port) {
            return first_event_of_client(client, OPENING).await;
        }
        match first_event_of_client(client, SILENT_CLIENT).await {
            Err(error)
                if error
                    .exceeded()
                    .is_some_and(|exceeded| exceeded.limit() == SILENT_CLIENT) => {}
            result => return result,
        }

        // The client may be waiting for the server's greeting, which cannot come until the upstream
        // is dialed.
        let connected = match dial_error {
            Some(error) => Err(error),
            None => Box::pin(connector.connect_raw(route.upstream(tls), Vec::new())).await,
        };
        match connected {
            Ok(upstream) => self.first_event_of_either(client, upstream, OPENING).await,
            Err(error) if session.may_relay(route, tls) => Err(error.into()),
            Err(_) => first_event_of_client(client, OPENING).await,
        }
    }

    /// Waits for the client or the upstream to send something, and then puts `upstream` back on the
    /// route.
    async fn first_event_of_either(
        &self,
        client: &mut BufferedReader,
        mut upstream: Upstream,
        idle_timeout: Limit,
    ) -> Result<FirstEvent, ErrorKind> {
        let first_event = tokio::select! {
            biased;
            sniffed = sniff_client(client, idle_timeout) => match sniffed {
                Ok(Some(protocol)) => Ok(FirstEvent::ClientSpoke(protocol)),
                Ok(None) => Ok(FirstEvent::Closed),
                Err(error) => Err(ErrorKind::Client(error)),
            },
            first_event = first_event_of_upstream(&mut upstream) => Ok(first_event),
        };
        // Where only HTTP may pass, the client can still send a request, which then gets a new
        // upstream connection.
        if matches!(first_event, Ok(FirstEvent::Closed))
            && !self.session.may_relay(self.route, self.tls)
        {
            drop(upstream);
            return first_event_of_client(client, OPENING).await;
        }
        self.route.connections.put_exclusive(upstream);
        first_event
    }
}

async fn first_event_of_client(
    client: &mut BufferedReader,
    idle_timeout: Limit,
) -> Result<FirstEvent, ErrorKind> {
    let protocol = sniff_client(client, idle_timeout)
        .await
        .map_err(ErrorKind::Client)?;
    Ok(protocol.map_or(FirstEvent::ClientLeft, FirstEvent::ClientSpoke))
}

/// Waits until the upstream sends a greeting or closes. The preface of an HTTP/2 server does not
/// count as a greeting.
async fn first_event_of_upstream(upstream: &mut Upstream) -> FirstEvent {
    let reader = &mut upstream.stream.reader;
    // The reader remembers a close or an error, so a relay can still pass it on.
    let has_bytes = !reader.bytes().is_empty() || reader.fill().await.unwrap_or(false);
    if !has_bytes {
        return FirstEvent::Closed;
    }
    if is_http_server_greeting(reader.bytes()) {
        std::future::pending().await
    } else {
        FirstEvent::UpstreamSpoke
    }
}

/// Detects the protocol from a client's first bytes, without consuming them.
///
/// The first byte must arrive within `idle_timeout`. Returns `None` if the stream ends without any
/// bytes.
pub(super) async fn sniff_client(
    reader: &mut BufferedReader,
    idle_timeout: Limit,
) -> Result<Option<SniffedProtocol>, StreamError> {
    let limits = reader.limits().clone();
    if reader.bytes().is_empty() {
        Deadline::idle(&limits, idle_timeout)
            .run(reader.fill())
            .await??;
    }
    let deadline = Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL);
    loop {
        if let Some(protocol) = SniffedProtocol::sniff(reader.bytes()) {
            return Ok(Some(protocol));
        }
        if !deadline.run(reader.fill()).await?? {
            return Ok(if reader.bytes().is_empty() {
                None
            } else {
                Some(SniffedProtocol::Other)
            });
        }
    }
}
