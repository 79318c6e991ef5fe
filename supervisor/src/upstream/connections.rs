//! This module keeps the upstream connections that belong to one route and cannot go into the
//! shared pool.

use std::sync::{Arc, Mutex};

use weir_l7::Authority;
use weir_limits::lock;
use weir_net::{Destination, Upstream};

use super::multiplexed::MultiplexedConnection;

/// This value of a `tls` argument says that the connection uses TLS.
pub(crate) const WITH_TLS: bool = true;
/// This value of a `tls` argument says that the connection is plain TCP.
pub(crate) const WITHOUT_TLS: bool = false;

/// Describes where a request is sent, and gives access to the connections that are already open to
/// it.
#[derive(Clone, Copy)]
pub(crate) struct UpstreamTarget<'a> {
    pub(crate) authority: &'a Authority,
    /// The resolved and checked addresses.
    pub(crate) destination: &'a Destination,
    pub(crate) connections: &'a UpstreamConnections,
    pub(crate) tls: bool,
}

impl UpstreamTarget<'_> {
    /// Returns whether a secret may be sent to the target.
    ///
    /// Without TLS, the address must be private, and the port must not be 443, where TLS was surely
    /// intended.
    pub(crate) fn is_safe_for_secrets(&self) -> bool {
        self.tls || !(self.destination.is_public() || self.authority.port == 443)
    }
}

/// The upstream connections that belong to one client's route.
#[derive(Default)]
pub(crate) struct UpstreamConnections {
    /// This connection was dialed before the client sent anything, or has been authenticated as
    /// this client.
    exclusive: Mutex<Option<Upstream>>,
    version: Mutex<NegotiatedVersion>,
    /// This lock is held while HTTP/2 is being offered, so that a burst of streams opens only one
    /// connection.
    pub(super) negotiation: tokio::sync::Mutex<()>,
}

/// The result of offering HTTP/2 to the upstream.
#[derive(Clone, Default)]
pub(super) enum NegotiatedVersion {
    /// HTTP/2 has not been offered, or its connection has since closed.
    #[default]
    Unknown,
    Http1Only,
    Http2(Arc<MultiplexedConnection>),
}

impl UpstreamConnections {
    /// Stores a connection for this route's use only.
    pub(crate) fn put_exclusive(&self, upstream: Upstream) {
        *lock(&self.exclusive) = Some(upstream);
    }

    /// Takes the exclusive connection, provided that it uses TLS exactly when `tls` is set.
    pub(crate) fn take_exclusive(&self, tls: bool) -> Option<Upstream> {
        lock(&self.exclusive).take_if(|upstream| upstream.is_tls() == tls)
    }

    /// Takes the exclusive connection if it matches `predicate`. It is closed instead if it cannot
    /// take a request.
    pub(super) fn take_ready(
        &self,
        predicate: impl FnOnce(&mut Upstream) -> bool,
    ) -> Option<Upstream> {
        let mut upstream = lock(&self.exclusive).take_if(predicate)?;
        if upstream.is_ready() {
            Some(upstream)
        } else {
            None
        }
    }

    pub(super) fn set_version(&self, version: NegotiatedVersion) {
        *lock(&self.version) = version;
    }

    /// Returns the negotiated version, and forgets an HTTP/2 connection that can take no more
    /// streams.
    pub(super) fn version(&self) -> NegotiatedVersion {
        let mut version = lock(&self.version);
        if matches!(&*version, NegotiatedVersion::Http2(connection) if !connection.is_open()) {
            *version = NegotiatedVersion::Unknown;
        }
        version.clone()
    }
}
