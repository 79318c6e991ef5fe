//! A connection to an origin.

use std::net::IpAddr;

use weir_l7::Authority;

use crate::address::Destination;
use crate::wire::Wire;

/// A connection to a checked address, with everything that its reuse rests on.
pub struct Upstream {
    /// The connection.
    pub wire: Wire,
    pub(crate) authority: Authority,
    pub(crate) address: IpAddr,
    pub(crate) tls: bool,
    pub(crate) http2: bool,
    pub(crate) personal: bool,
}

impl Upstream {
    pub(crate) fn new(to: &Destination, (wire, address): (Wire, IpAddr)) -> Self {
        Self { wire, authority: to.authority.clone(), address, tls: false, http2: false, personal: false }
    }

    /// Whether TLS has been started.
    pub fn is_tls(&self) -> bool {
        self.tls
    }

    /// Whether the upstream chose HTTP/2 during the TLS handshake.
    pub fn is_http2(&self) -> bool {
        self.http2
    }

    /// Whether it is as it was dialled, for a connection that has not been in the pool.
    pub fn is_unused(&self) -> bool {
        !self.tls && !self.personal
    }

    /// Marks the connection as authenticated for one caller, so that it is never pooled.
    pub fn make_personal(&mut self) {
        self.personal = true;
    }

    pub(crate) fn serves(&self, to: &Destination) -> bool {
        self.authority == to.authority && to.addresses.contains(&self.address)
    }
}
