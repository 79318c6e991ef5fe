//! This module chooses the upstream connection for a request, and the HTTP version to use on it.
//!
//! HTTP/1.1 is preferred whatever the client speaks, because its connections are pooled and TCP
//! sizes their windows without using the supervisor's memory. HTTP/2 is offered when the request
//! may need it, and is used when the upstream speaks nothing else.

use std::sync::Arc;

use weir_l7::http::{Framing, Request};
use weir_limits::egress::{ALPN_PROBE, CONNECT};
use weir_limits::{Budget, Deadline, Limits};
use weir_net::{AlpnOffer, Destination, DialError, Network, OriginProtocol, TlsError, Upstream};

use super::connections::{NegotiatedVersion, UpstreamTarget, WITHOUT_TLS};
use super::multiplexed::MultiplexedConnection;
use crate::error::ErrorKind;

/// Opens and reuses connections to upstreams.
pub(crate) struct Connector {
    network: Arc<Network>,
    /// The budget of HTTP/2 connections, which client connections draw on too.
    http2_connections: Budget,
    pub(super) limits: Limits,
}

/// An upstream connection on which a request can be sent.
#[expect(
    clippy::large_enum_variant,
    reason = "it is short-lived, and boxing would cost every request"
)]
pub(super) enum HttpConnection {
    Http1(Upstream),
    Http2(Arc<MultiplexedConnection>),
}

impl HttpConnection {
    /// Returns whether HTTP/1.1 is only assumed, because the upstream selected no protocol through
    /// ALPN.
    pub(super) fn is_version_assumed(&self) -> bool {
        matches!(self, Self::Http1(upstream) if upstream.is_protocol_unknown())
    }
}

impl Connector {
    pub(crate) fn new(network: Arc<Network>, http2_connections: Budget, limits: &Limits) -> Self {
        Self {
            network,
            http2_connections,
            limits: limits.clone(),
        }
    }

    /// Returns whether the shared pool has an idle connection to `destination`.
    pub(crate) fn has_idle(&self, destination: &Destination) -> bool {
        self.network.has_idle(destination)
    }

    /// Opens a connection outside the pool, for a protocol that may not be HTTP.
    ///
    /// If the target uses TLS, the upstream's certificate is verified, and `alpn_protocols` are
    /// offered to it.
    pub(crate) async fn connect_raw(
        &self,
        target: UpstreamTarget<'_>,
        alpn_protocols: Vec<Vec<u8>>,
    ) -> Result<Upstream, DialError> {
        let plain = match target.connections.take_exclusive(WITHOUT_TLS) {
            Some(already_dialed) => already_dialed,
            None => self.network.dial(target.destination).await?,
        };
        if target.tls {
            self.network
                .start_tls_with_alpn(plain, alpn_protocols)
                .await
        } else {
            Ok(plain)
        }
    }

    /// Returns an open connection that can take `request` now, if there is one.
    pub(super) fn reuse(
        &self,
        target: UpstreamTarget<'_>,
        request: &Request,
    ) -> Option<HttpConnection> {
        match target.connections.version() {
            NegotiatedVersion::Http2(connection) if !request.websocket => {
                return Some(HttpConnection::Http2(connection));
            }
            NegotiatedVersion::Unknown if prefers_http2(request, target.tls) => return None,
            _ => {}
        }
        let exclusive = target
            .connections
            .take_ready(|upstream| upstream.is_tls() == target.tls);
        let upstream =
            exclusive.or_else(|| self.network.take_idle(target.destination, target.tls))?;
        Some(HttpConnection::Http1(upstream))
    }

    /// Returns an HTTP/1 connection to the shared pool, or to its route if it is exclusive to one
    /// client.
    pub(super) fn release(&self, target: UpstreamTarget<'_>, upstream: Upstream) {
        if let Some(exclusive) = self.network.release(upstream) {
            target.connections.put_exclusive(exclusive);
        }
    }

    /// Opens a new connection for `request`.
    pub(super) async fn connect(
        &self,
        target: UpstreamTarget<'_>,
        request: &Request,
    ) -> Result<HttpConnection, ErrorKind> {
        let known_protocol = if target.tls {
            self.network.origin_protocol(target.authority)
        } else {
            None
        };
        let needs_http2 = known_protocol == Some(OriginProtocol::Http2) && !request.websocket;
        if (needs_http2 || prefers_http2(request, target.tls))
            && let Some(connection) = self.offer_http2(target).await?
        {
            return Ok(connection);
        }

        match self.dial(target, AlpnOffer::Http1).await {
            Ok(upstream)
                if upstream.is_protocol_unknown()
                    && known_protocol.is_none()
                    && !is_retryable(request) =>
            {
                self.confirm_http1(target, upstream).await
            }
            Ok(upstream) => Ok(HttpConnection::Http1(upstream)),
            Err(error @ DialError::Tls(TlsError::NoCommonProtocol)) if !request.websocket => {
                self.offer_http2(target).await?.ok_or(error.into())
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Offers HTTP/2 to an upstream that closed the connection when HTTP/1.1 was assumed.
    ///
    /// Returns the new connection if the upstream accepts HTTP/2.
    pub(super) async fn fall_back_to_http2(
        &self,
        target: UpstreamTarget<'_>,
        request: &Request,
    ) -> Option<HttpConnection> {
        if request.websocket {
            return None;
        }
        let Ok(Some(connection @ HttpConnection::Http2(_))) = self.offer_http2(target).await else {
            return None;
        };
        self.network
            .set_origin_protocol(target.authority, OriginProtocol::Http2);
        Some(connection)
    }

    /// Finds out which version an upstream speaks, before it is sent a request that cannot be
    /// retried.
    ///
    /// An upstream that selects nothing through ALPN either predates ALPN, or speaks only HTTP/2
    /// and is about to close the connection. A second connection that offers both versions tells
    /// the two apart. A server that accepts one connection at a time leaves the second one waiting,
    /// so the probe has a timeout.
    async fn confirm_http1(
        &self,
        target: UpstreamTarget<'_>,
        mut first: Upstream,
    ) -> Result<HttpConnection, ErrorKind> {
        let probe = Deadline::total(&self.limits, ALPN_PROBE)
            .run(self.offer_http2(target))
            .await;
        let connection = match probe {
            Ok(Ok(Some(second @ HttpConnection::Http2(_)))) => second,
            // The upstream has kept the first connection open, so it does speak HTTP/1.
            _ if first.is_ready() => HttpConnection::Http1(first),
            // The first connection has closed, so the outcome of the probe is all that is left.
            Ok(Ok(Some(second))) => second,
            Ok(Err(error)) => return Err(error),
            // The probe gave no connection or timed out. It is tried again, now that the first is
            // out of its way.
            Ok(Ok(None)) | Err(_) => self
                .offer_http2(target)
                .await?
                .unwrap_or(HttpConnection::Http1(first)),
        };
        let protocol = match connection {
            HttpConnection::Http1(_) => OriginProtocol::Http1,
            HttpConnection::Http2(_) => OriginProtocol::Http2,
        };
        self.network.set_origin_protocol(target.authority, protocol);
        Ok(connection)
    }

    /// Offers both versions to the upstream. Returns `None` if it speaks only HTTP/1 and there is
    /// no connection to use.
    async fn offer_http2(
        &self,
        target: UpstreamTarget<'_>,
    ) -> Result<Option<HttpConnection>, ErrorKind> {
        let connections = target.connections;
        let negotiation = Deadline::total(&self.limits, CONNECT)
            .run(connections.negotiation.lock())
            .await;
        let _negotiation = negotiation.map_err(DialError::from)?;
        match connections.version() {
            NegotiatedVersion::Unknown => {}
            NegotiatedVersion::Http1Only => return Ok(None),
            NegotiatedVersion::Http2(connection) => {
                return Ok(Some(HttpConnection::Http2(connection)));
            }
        }

        let permit = self
            .http2_connections
            .try_acquire(1)
            .map_err(ErrorKind::Overloaded)?;
        let upstream = self.dial(target, AlpnOffer::Http1AndHttp2).await?;
        if target.tls && !upstream.is_http2() {
            connections.set_version(NegotiatedVersion::Http1Only);
            return Ok(Some(HttpConnection::Http1(upstream)));
        }

        let awaits_certificate = upstream.awaits_client_certificate();
        match MultiplexedConnection::handshake(upstream, permit, &self.limits).await {
            Ok(connection) => {
                let connection = Arc::new(connection);
                connections.set_version(NegotiatedVersion::Http2(Arc::clone(&connection)));
                Ok(Some(HttpConnection::Http2(connection)))
            }
            Err(error) if awaits_certificate && error.exceeded().is_none() => {
                Err(DialError::Tls(TlsError::ClientCertificate).into())
            }
            Err(error) if target.tls => Err(ErrorKind::Upstream(error)),
            // Without TLS there is no ALPN, so a failed handshake is how the upstream declines
            // HTTP/2.
            Err(error) => {
                tracing::debug!(%error, "cleartext HTTP/2 failed; using HTTP/1");
                connections.set_version(NegotiatedVersion::Http1Only);
                Ok(None)
            }
        }
    }

    /// Dials the target, or takes the unused connection that was dialed for it early, and starts
    /// TLS if it needs that.
    async fn dial(
        &self,
        target: UpstreamTarget<'_>,
        offer: AlpnOffer,
    ) -> Result<Upstream, DialError> {
        let plain = match target
            .connections
            .take_ready(|upstream| upstream.is_unused())
        {
            Some(already_dialed) => already_dialed,
            None => self.network.dial(target.destination).await?,
        };
        if target.tls {
            self.network.start_tls(plain, offer).await
        } else {
            Ok(plain)
        }
    }
}

/// Returns whether the request can be sent a second time if the first attempt gets no response.
pub(super) fn is_retryable(request: &Request) -> bool {
    request.framing.is_empty() && request.method.is_idempotent()
}

/// Returns whether the request may need HTTP/2.
///
/// gRPC needs trailers, and a body of unknown length may be one half of a bidirectional stream. A
/// client that uses HTTP/2 without TLS has prior knowledge that its upstream speaks it.
fn prefers_http2(request: &Request, tls: bool) -> bool {
    let may_be_grpc = request.accepts_trailers && tls && !request.websocket;
    may_be_grpc || (request.http2 && (request.framing == Framing::Chunked || !tls))
}
