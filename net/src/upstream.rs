//! A connection to an origin.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use weir_l7::Authority;
use weir_limits::Limits;
use weir_limits::egress::UPSTREAM_AGE;

use crate::address::Destination;
use crate::stream::BufferedStream;
use crate::tls::ALPN_HTTP2;

/// A connection to a checked address, with everything that its reuse rests on.
pub struct Upstream {
    /// The connection.
    pub stream: BufferedStream,
    pub(crate) authority: Authority,
    pub(crate) address: IpAddr,
    pub(crate) lease: ConnectionLease,
    pub(crate) tls: bool,
    pub(crate) alpn: Option<Vec<u8>>,
    /// Whether it has carried a request and its response.
    pub(crate) used: bool,
    pub(crate) exclusive: bool,
}

/// Says for how long a connection may take new requests.
///
/// It ends when the trust, pins and proxy that the connection was made under are replaced, or at the maximum age.
#[derive(Clone)]
pub struct ConnectionLease {
    revoked: Arc<AtomicBool>,
    expiry: Option<Instant>,
}

impl ConnectionLease {
    pub(crate) fn new(revoked: &Arc<AtomicBool>, limits: &Limits) -> Self {
        Self { revoked: Arc::clone(revoked), expiry: Some(Instant::now() + limits.time(UPSTREAM_AGE)) }
    }

    /// Whether the connection may take another request. One that is under way may always finish.
    pub fn is_valid(&self, limits: &Limits) -> bool {
        if self.expiry.is_some_and(|expiry| Instant::now() >= expiry) {
            limits.hit(UPSTREAM_AGE);
            return false;
        }
        !self.revoked.load(Relaxed)
    }
}

impl Upstream {
    pub(crate) fn new(
        destination: &Destination,
        (stream, address): (BufferedStream, IpAddr),
        lease: ConnectionLease,
    ) -> Self {
        let authority = destination.authority.clone();
        Self { stream, authority, address, lease, tls: false, alpn: None, used: false, exclusive: false }
    }

    /// Whether TLS has been started.
    pub fn is_tls(&self) -> bool {
        self.tls
    }

    /// The protocol that the upstream chose through ALPN, if it chose one.
    pub fn alpn(&self) -> Option<&[u8]> {
        self.alpn.as_deref()
    }

    /// Whether the upstream chose HTTP/2 during the TLS handshake.
    pub fn is_http2(&self) -> bool {
        self.alpn() == Some(ALPN_HTTP2)
    }

    /// Whether TLS has been started, and neither ALPN nor a response has shown which HTTP the upstream speaks.
    pub fn is_protocol_unknown(&self) -> bool {
        self.tls && self.alpn.is_none() && !self.used
    }

    /// Whether it is as it was dialled.
    pub fn is_unused(&self) -> bool {
        !self.tls && !self.used
    }

    /// Whether the upstream asked for a client certificate, and has yet to show that it can do without one.
    pub fn awaits_client_certificate(&self) -> bool {
        self.stream.reader.certificate_withheld
    }

    /// Whether it may take a request: its lease is valid, and its peer has neither spoken nor closed.
    pub fn is_ready(&mut self) -> bool {
        self.lease.is_valid(self.stream.reader.limits()) && self.stream.reader.is_idle()
    }

    /// The lease, for a caller that takes the wire and goes on reusing it.
    pub fn lease(&self) -> ConnectionLease {
        self.lease.clone()
    }

    /// Marks the connection as authenticated for one caller, so that it is never pooled.
    ///
    /// It then has no maximum age, which could fall between two steps of the authentication.
    pub fn make_exclusive(&mut self) {
        self.exclusive = true;
        self.lease.expiry = None;
    }

    pub(crate) fn serves(&self, destination: &Destination) -> bool {
        self.authority == destination.authority && destination.addresses.contains(&self.address)
    }
}
