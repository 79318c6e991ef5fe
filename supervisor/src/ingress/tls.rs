//! This module terminates a client's TLS with a certificate from the supervisor's CA, and
//! negotiates ALPN.

use std::sync::Arc;

use weir_l7::Authority;
use weir_limits::{Budget, Permit};
use weir_net::{AcceptedTls, BufferedStream, CertificateAuthority, ClientHello, DialError};

use super::sniff::Sniffer;
use super::undecided;
use crate::error::ErrorKind;
use crate::ports::is_web_port;
use crate::routing::mode::RoutingMode;
use crate::routing::route::Route;
use crate::routing::session::ClientSession;
use crate::upstream::connections::WITH_TLS;
use crate::upstream::connector::Connector;

/// Terminates the TLS of client connections.
pub(crate) struct TlsTerminator {
    pub(crate) ca: CertificateAuthority,
    pub(crate) connector: Arc<Connector>,
    /// HTTP/2 is agreed only if this budget has a permit for the connection.
    pub(crate) http2_connections: Budget,
}

/// A plaintext stream whose HTTP requests are about to be read.
pub(super) struct HttpStream {
    pub(super) stream: BufferedStream,
    pub(super) routing: RoutingMode,
    /// The connection's permit under `http2.connections`, if ALPN has selected HTTP/2.
    pub(super) http2_permit: Option<Permit>,
}

impl TlsTerminator {
    /// Completes the handshake as the server for `authority`.
    ///
    /// Returns `None` if the handshake failed, or if the TLS carried another protocol, which has
    /// then been relayed or rejected.
    pub(super) async fn terminate(
        &self,
        session: &ClientSession,
        stream: BufferedStream,
        routing: RoutingMode,
        authority: Authority,
    ) -> Option<HttpStream> {
        let record_failure = |error| routing.reject(session, ErrorKind::ClientHandshake(error));
        let hello = ClientHello::read(stream)
            .await
            .map_err(record_failure)
            .ok()?;
        let mut http2_permit = None;
        let http_protocol = hello.choose_http(|| {
            http2_permit = self.http2_connections.try_acquire(1).ok();
            http2_permit.is_some()
        });
        let may_be_other_protocol = http_protocol.is_none() && !is_web_port(authority.port);

        // The upstream may speak first, and only it can choose among protocols that weir does not
        // know.
        let mut alpn = http_protocol.map(<[u8]>::to_vec);
        let mut dial_error = None;
        if let RoutingMode::Routed { route, .. } = &routing
            && may_be_other_protocol
            && session.may_relay(route, WITH_TLS)
            // If the client offers no protocol and the pool has a connection, the upstream is known
            // to speak HTTP.
            && !(hello.alpn().is_empty() && self.connector.has_idle(&route.destination))
        {
            match self.let_upstream_choose(route, hello.alpn()).await {
                Ok(selected) => alpn = selected,
                Err(error) => dial_error = Some(error),
            }
        }

        let accepted = hello
            .accept(&self.ca, &authority.host, alpn.as_deref())
            .await;
        let AcceptedTls {
            stream,
            server_name_matches,
            server_name,
        } = accepted.map_err(record_failure).ok()?;
        if !server_name_matches
            && !session
                .router()
                .is_short_name(&server_name, &authority.host)
        {
            let error = routing.reject(session, ErrorKind::AuthorityMismatch);
            return Some(HttpStream {
                stream,
                routing: RoutingMode::Rejected { authority, error },
                http2_permit,
            });
        }

        let connector = &*self.connector;
        let (stream, routing) = match &routing {
            RoutingMode::Routed { route, .. } if may_be_other_protocol => {
                let sniffer = Sniffer {
                    session,
                    connector,
                    route,
                    tls: true,
                    dial_error,
                };
                let (stream, _) = sniffer.sniff_or_relay(stream, || ()).await?;
                (stream, routing)
            }
            RoutingMode::Undecided { .. } if may_be_other_protocol => {
                undecided::sniff_or_relay(session, connector, stream, authority, WITH_TLS).await?
            }
            _ => (stream, routing),
        };
        Some(HttpStream {
            stream,
            routing,
            http2_permit,
        })
    }

    /// Connects to the upstream with the client's ALPN protocols other than `h2`, and returns the
    /// one that it selects.
    ///
    /// The connection is kept on the route for the relay.
    async fn let_upstream_choose(
        &self,
        route: &Route,
        mut protocols: Vec<Vec<u8>>,
    ) -> Result<Option<Vec<u8>>, DialError> {
        protocols.retain(|protocol| protocol != b"h2");
        let upstream = self
            .connector
            .connect_raw(route.upstream(WITH_TLS), protocols)
            .await?;
        let selected = upstream.alpn().map(<[u8]>::to_vec);
        route.connections.put_exclusive(upstream);
        Ok(selected)
    }
}
