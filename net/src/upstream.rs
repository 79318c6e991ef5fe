//! This module defines an open connection to an upstream, and the conditions under which it may be
//! reused.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use weir_l7::Authority;
use weir_limits::Limits;
use weir_limits::egress::UPSTREAM_AGE;

use crate::address::Destination;
use crate::dial::DialledStream;
use crate::stream::BufferedStream;
use crate::tls::ALPN_HTTP2;

/// A connection to a checked address, with the facts that decide whether it may be reused.
pub struct Upstream {
    /// The connection itself. It carries plaintext, also after TLS has been started.
    pub stream: BufferedStream,
    /// The host and port that the connection was made for.
    pub(crate) authority: Authority,
    /// The checked address that it leads to.
    pub(crate) address: IpAddr,
    /// The period in which it may take new requests.
    pub(crate) lease: ConnectionLease,
    /// TLS has been started.
    pub(crate) tls: bool,
    /// The protocol that the upstream selected through ALPN.
    pub(crate) alpn: Option<Vec<u8>>,
    /// The connection has carried a request and its response.
    pub(crate) used: bool,
    /// The connection stays with one client, and is never pooled.
    pub(crate) exclusive: bool,
}

/// The period in which a connection may take new requests.
///
/// It ends at the connection's maximum age, or when a reload replaces the network settings that the
/// connection was made under.
#[derive(Clone)]
pub struct ConnectionLease {
    revoked: Arc<AtomicBool>,
    /// The time at which the connection reaches its maximum age, or `None` if it has no maximum
    /// age.
    expiry: Option<Instant>,
}

impl ConnectionLease {
    /// Starts a lease that ends at the maximum age, or when `revoked` is set.
    pub(crate) fn new(revoked: &Arc<AtomicBool>, limits: &Limits) -> Self {
        Self {
            revoked: Arc::clone(revoked),
            expiry: Some(Instant::now() + limits.time(UPSTREAM_AGE)),
        }
    }

    /// Returns whether the connection may take another request. A request in progress may always
    /// finish.
    pub fn is_valid(&self, limits: &Limits) -> bool {
        if self.expiry.is_some_and(|expiry| Instant::now() >= expiry) {
            limits.hit(UPSTREAM_AGE);
            return false;
        }
        !self.revoked.load(Relaxed)
    }
}

impl Upstream {
    /// Wraps a connection that has just been dialled.
    pub(crate) fn new(
        destination: &Destination,
        dialled: DialledStream,
        lease: ConnectionLease,
    ) -> Self {
        Self {
            stream: dialled.stream,
            authority: destination.authority.clone(),
            address: dialled.address,
            lease,
            tls: false,
            alpn: None,
            used: false,
            exclusive: false,
        }
    }

    /// Returns whether TLS has been started.
    pub fn is_tls(&self) -> bool {
        self.tls
    }

    /// Returns the protocol that the upstream selected through ALPN, if it selected one.
    pub fn alpn(&self) -> Option<&[u8]> {
        self.alpn.as_deref()
    }

    /// Returns whether the upstream selected HTTP/2 in the TLS handshake.
    pub fn is_http2(&self) -> bool {
        self.alpn() == Some(ALPN_HTTP2)
    }

    /// Returns whether TLS has been started, but neither ALPN nor a response has shown the
    /// upstream's HTTP version.
    pub fn is_protocol_unknown(&self) -> bool {
        self.tls && self.alpn.is_none() && !self.used
    }

    /// Returns whether the connection is as it was dialled, without TLS and without a request.
    pub fn is_unused(&self) -> bool {
        !self.tls && !self.used
    }

    /// Returns whether the upstream asked for a client certificate, and has not yet shown that it
    /// can do without one.
    pub fn awaits_client_certificate(&self) -> bool {
        self.stream.reader.certificate_withheld
    }

    /// Returns whether the connection may take a request: its lease is valid, and the peer has not
    /// sent data or closed.
    pub fn is_ready(&mut self) -> bool {
        self.lease.is_valid(self.stream.reader.limits()) && self.stream.reader.is_idle()
    }

    /// Returns the lease, for a caller that takes the stream and keeps reusing it, as HTTP/2 does.
    pub fn lease(&self) -> ConnectionLease {
        self.lease.clone()
    }

    /// Marks the connection as authenticated for one client, as NTLM does, so that it is never
    /// pooled.
    ///
    /// The connection then has no maximum age, because that could pass between two steps of the
    /// authentication.
    pub fn make_exclusive(&mut self) {
        self.exclusive = true;
        self.lease.expiry = None;
    }

    /// Returns whether the connection is for the destination's host and port, and leads to one of
    /// the destination's checked addresses.
    pub(crate) fn serves(&self, destination: &Destination) -> bool {
        self.authority == destination.authority && destination.addresses.contains(&self.address)
    }
}
