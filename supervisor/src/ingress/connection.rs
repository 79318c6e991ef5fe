//! This module drives one connection from the moment that its destination is known until an HTTP
//! front end or a relay takes it over.
//!
//! A client of the explicit proxy names its destination with CONNECT. A captured connection was
//! made directly to its destination, and was intercepted on the way.

use std::sync::Arc;

use weir_l7::Authority;
use weir_l7::http::{RequestLineMatcher, SniffedProtocol};
use weir_limits::egress::{OPENING, REFUSAL};
use weir_limits::{Budget, Deadline};
use weir_net::BufferedStream;
use weir_policy::ConnectionMode;

use super::client::ClientConnection;
use super::open::open_route;
use super::sniff::{Sniffer, sniff_client};
use super::tls::{HttpStream, TlsTerminator};
use super::{http1, http2, undecided};
use crate::dns::CapturedDestination;
use crate::error::{ErrorKind, ProxyError};
use crate::relay::tunnel;
use crate::routing::mode::RoutingMode;
use crate::routing::route::{Route, RouteBasis, RouteCache};
use crate::routing::session::ClientSession;
use crate::upstream::connections::WITHOUT_TLS;
use crate::upstream::connector::Connector;

const CONNECT_ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection Established\r\n\r\n";

/// The outcome of opening a connection that has not been denied.
enum Opened {
    /// The policy allows the connection.
    Routed(Arc<Route>),
    /// The decision has to wait for what the client sends.
    Undecided,
}

/// Serves the connections of the explicit proxy, and captured connections.
pub(crate) struct ConnectionHandler {
    pub(crate) connector: Arc<Connector>,
    pub(crate) tls: TlsTerminator,
    /// The budget of HTTP/2 connections, which upstream connections draw on too.
    pub(crate) http2_connections: Budget,
}

impl ConnectionHandler {
    /// Serves a client of the explicit proxy: its absolute-form requests, and then the tunnel that
    /// it asks for, if any.
    pub(super) async fn serve_proxy(&self, client: &Arc<ClientConnection>, stream: BufferedStream) {
        let session = &client.session;
        let Some((mut stream, authority)) = Box::pin(http1::serve(
            client,
            stream,
            &RoutingMode::ForwardProxy {
                cache: RouteCache::default(),
            },
        ))
        .await
        else {
            return;
        };

        let opened = match Box::pin(self.open(session, &authority)).await {
            Ok(opened) => opened,
            Err(error) => {
                let context = session.audit_context(Some(&authority));
                return Box::pin(http1::send_error_and_close(stream, &context, &error)).await;
            }
        };
        stream
            .writer
            .staged()
            .extend_from_slice(CONNECT_ESTABLISHED);
        if let Err(error) = stream.writer.flush().await {
            tracing::debug!(%error, "could not confirm CONNECT");
            return;
        }
        match opened {
            Opened::Routed(route) => self.serve_routed(client, stream, route).await,
            Opened::Undecided => Box::pin(self.serve_undecided(client, stream, authority)).await,
        }
    }

    /// Serves a connection that was intercepted on its way to `destination`.
    pub(super) async fn serve_captured(
        &self,
        client: &Arc<ClientConnection>,
        stream: BufferedStream,
        destination: CapturedDestination,
    ) {
        let CapturedDestination { authority, error } = destination;
        let opened = match error {
            Some(kind) => Err(client.session.reject(Some(&authority), kind)),
            None => Box::pin(self.open(&client.session, &authority)).await,
        };
        match opened {
            Ok(Opened::Routed(route)) => self.serve_routed(client, stream, route).await,
            Ok(Opened::Undecided) => {
                Box::pin(self.serve_undecided(client, stream, authority)).await
            }
            Err(error) => Box::pin(self.serve_rejected(client, stream, authority, error)).await,
        }
    }

    /// Acts as the server, without dialing it, for as long as it takes to give the client an error
    /// that it can show.
    pub(super) async fn serve_rejected(
        &self,
        client: &Arc<ClientConnection>,
        mut stream: BufferedStream,
        authority: Authority,
        error: ProxyError,
    ) {
        let respond = async {
            match sniff_client(&mut stream.reader, OPENING).await {
                Ok(Some(SniffedProtocol::Other) | None) | Err(_) => stream.abort(),
                Ok(Some(protocol)) => {
                    let routing = RoutingMode::Rejected { authority, error };
                    self.serve_http(client, stream, routing, protocol == SniffedProtocol::Tls)
                        .await;
                }
            }
        };
        if let Err(timeout) = Deadline::total(client.session.limits(), REFUSAL)
            .run(Box::pin(respond))
            .await
        {
            tracing::debug!(%timeout, "closing a rejected connection");
        }
    }

    /// Evaluates a connection under the policy, unless that has to wait for what the client sends.
    async fn open(
        &self,
        session: &ClientSession,
        authority: &Authority,
    ) -> Result<Opened, ProxyError> {
        if undecided::applies(session, authority).await {
            return Ok(Opened::Undecided);
        }
        open_route(session, &self.connector, authority, RouteBasis::Policy)
            .await
            .map(Opened::Routed)
    }

    /// Serves an allowed connection to its end: as HTTP, with or without TLS, or as a relay.
    async fn serve_routed(
        &self,
        client: &Arc<ClientConnection>,
        stream: BufferedStream,
        route: Arc<Route>,
    ) {
        let session = &client.session;
        if route.connection_mode == ConnectionMode::Tunnel {
            return Box::pin(tunnel::connect_and_relay(
                session,
                &self.connector,
                stream,
                &route,
                WITHOUT_TLS,
            ))
            .await;
        }
        let sniffer = Sniffer {
            session,
            connector: &self.connector,
            route: &route,
            tls: false,
            dial_error: None,
        };
        if let Some((stream, protocol)) = Box::pin(sniffer.sniff_or_relay(stream, || ())).await {
            let tls = protocol == SniffedProtocol::Tls;
            self.serve_http(client, stream, RoutingMode::Routed { route, tls }, tls)
                .await;
        }
    }

    /// Serves a connection that has no route yet.
    async fn serve_undecided(
        &self,
        client: &Arc<ClientConnection>,
        stream: BufferedStream,
        authority: Authority,
    ) {
        let sniffed = undecided::sniff_or_relay(
            &client.session,
            &self.connector,
            stream,
            authority,
            WITHOUT_TLS,
        )
        .await;
        if let Some((stream, routing)) = sniffed {
            let tls = routing.is_tls();
            self.serve_http(client, stream, routing, tls).await;
        }
    }

    /// Terminates TLS if the client has started a handshake, and then serves its requests.
    async fn serve_http(
        &self,
        client: &Arc<ClientConnection>,
        stream: BufferedStream,
        routing: RoutingMode,
        tls: bool,
    ) {
        let http = match routing.authority() {
            Some(authority) if tls => {
                Box::pin(
                    self.tls
                        .terminate(&client.session, stream, routing, authority),
                )
                .await
            }
            _ => Some(HttpStream {
                stream,
                routing,
                http2_permit: None,
            }),
        };
        if let Some(http) = http {
            self.serve_requests(client, http).await;
        }
    }

    /// Runs the front end for the client's HTTP version.
    ///
    /// The first bytes determine the version. ALPN does not, because some HTTP/2 clients leave it
    /// out.
    async fn serve_requests(
        &self,
        client: &Arc<ClientConnection>,
        HttpStream {
            mut stream,
            routing,
            http2_permit,
        }: HttpStream,
    ) {
        let session = &client.session;
        let sniffed =
            Box::pin(routing.unless_revoked(session, sniff_client(&mut stream.reader, OPENING)))
                .await;
        // There is nothing to serve if a reload has denied the connection, or if the client has
        // failed or left.
        let Some(Ok(Some(protocol))) = sniffed else {
            return;
        };

        if protocol == SniffedProtocol::Http2 {
            match http2_permit.map_or_else(|| self.http2_connections.try_acquire(1), Ok) {
                Ok(permit) => Box::pin(http2::serve(client, stream, routing, permit)).await,
                Err(exceeded) => {
                    routing.reject(session, ErrorKind::Overloaded(exceeded));
                }
            }
            return;
        }
        drop(http2_permit);

        // The HTTP/1 parser would wait for the end of a head, which another protocol never sends.
        if protocol == SniffedProtocol::Other
            && RequestLineMatcher::Start.advance(stream.reader.bytes())
                == RequestLineMatcher::NotHttp
        {
            let error = routing.reject(session, ErrorKind::NotHttp);
            let authority = routing.authority();
            return Box::pin(http1::send_error_and_close(
                stream,
                &session.audit_context(authority.as_ref()),
                &error,
            ))
            .await;
        }
        http1::serve(client, stream, &routing).await;
    }
}
