//! This module takes the supervisor from a host that the policy allows to an upstream connection.
//!
//! The steps are [`Network::check_destination`], then [`Network::take_idle`] or [`Network::dial`],
//! then perhaps [`Network::start_tls`], and [`Network::release`] after the response.

mod check;
mod connect;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use weir_l7::dns::{DnsReply, RecordType};
use weir_l7::{Authority, Host};
use weir_limits::{BufferPool, egress, lock};

use crate::address::Destination;
use crate::dial::{Dialer, TcpDialer};
use crate::error::DestinationError;
use crate::fake_ip::FakeIpRange;
use crate::pool::ConnectionPool;
use crate::resolve::{DnsLookup, Resolver, SystemLookup};
use crate::tls::TrustStore;
use crate::upstream::{ConnectionLease, Upstream};
use crate::upstream_proxy::UpstreamProxy;

/// A policy file uses this name to reach a port on the loopback of weir's host.
pub const HOST_LOOPBACK_NAME: &str = "host.openshell.internal";

/// The network settings, most of which come from `[network]` in the operator file.
#[derive(Default)]
pub struct NetworkConfig {
    /// The names that `[network.hosts]` pins to a fixed address, which may be loopback.
    pub pins: HashMap<Host, IpAddr>,
    /// The roots that upstream certificates are verified against.
    pub trust: TrustStore,
    /// The addresses on which weir itself listens, which a sandbox may never reach through it.
    pub own_listeners: Vec<SocketAddr>,
    /// The corporate proxy, if there is one.
    pub proxy: Option<UpstreamProxy>,
    /// The range of the sandbox's fake IPs.
    pub fake_ip_range: FakeIpRange,
}

/// The version of HTTP that an upstream has turned out to speak, although it selected nothing in
/// ALPN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OriginProtocol {
    /// The upstream speaks HTTP/1.1.
    Http1,
    /// The upstream works only if it is offered HTTP/2.
    Http2,
}

/// Resolves, checks, dials and pools the upstream connections of one supervisor.
pub struct Network {
    config: Mutex<Arc<NetworkConfig>>,
    /// The flag that every connection made under `config` shares. It is set when `config` is
    /// replaced.
    revoked: Mutex<Arc<AtomicBool>>,
    origin_protocols: Mutex<LruCache<Authority, OriginProtocol>>,
    buffers: BufferPool,
    resolver: Resolver,
    dialer: Box<dyn Dialer>,
    pool: ConnectionPool,
}

impl Network {
    /// Creates a network that uses the system's name servers, and TCP.
    pub fn new(config: NetworkConfig, buffers: &BufferPool) -> Self {
        Self::with_transport(
            SystemLookup::new(buffers.limits()),
            TcpDialer,
            config,
            buffers,
        )
    }

    /// Creates a network that gets its addresses from `lookup` and its connections from `dialer`,
    /// as tests do.
    pub fn with_transport(
        lookup: impl DnsLookup,
        dialer: impl Dialer,
        config: NetworkConfig,
        buffers: &BufferPool,
    ) -> Self {
        Self {
            config: Mutex::new(Arc::new(config)),
            revoked: Mutex::default(),
            origin_protocols: Mutex::new(LruCache::unbounded()),
            buffers: buffers.clone(),
            resolver: Resolver::new(Box::new(lookup), buffers.limits()),
            dialer: Box::new(dialer),
            pool: ConnectionPool::new(buffers.limits()),
        }
    }

    /// Replaces the settings. Connections that were made under the old ones take no further
    /// request.
    pub fn reconfigure(&self, config: NetworkConfig) {
        *lock(&self.config) = Arc::new(config);
        let old_flag = std::mem::take(&mut *lock(&self.revoked));
        old_flag.store(true, Relaxed);
        self.pool.clear();
    }

    /// Returns the period in which a new connection may be reused. Take it before reading the
    /// settings, so that a reload in between ends it.
    fn lease(&self) -> ConnectionLease {
        ConnectionLease::new(&lock(&self.revoked), self.buffers.limits())
    }

    fn config(&self) -> Arc<NetworkConfig> {
        Arc::clone(&lock(&self.config))
    }

    /// Returns the range of the sandbox's fake IPs.
    pub fn fake_ip_range(&self) -> FakeIpRange {
        self.config().fake_ip_range
    }

    /// Returns whether the operator has pinned `host` to a fixed address.
    pub fn is_pinned(&self, host: &Host) -> bool {
        self.config().pins.contains_key(host)
    }

    /// Reads the system's DNS search domains. Every later lookup keeps them up to date.
    pub async fn load_search_domains(&self) {
        self.resolver.load().await;
    }

    /// Returns the system's DNS search domains, as they were last read.
    pub fn search_domains(&self) -> Arc<[Host]> {
        self.resolver.search_domains()
    }

    /// Returns whether `full` is `short` with one of the search domains appended.
    pub fn is_short_name(&self, short: &Host, full: &Host) -> bool {
        let suffix = full
            .as_str()
            .strip_prefix(short.as_str())
            .and_then(|rest| rest.strip_prefix('.'));
        short.ip().is_none()
            && self
                .search_domains()
                .iter()
                .any(|domain| suffix == Some(domain.as_str()))
    }

    /// Looks up SRV or TXT records. The name leaves the host, so call this only if the policy
    /// allows it.
    pub async fn lookup_records(
        &self,
        name: &Host,
        record_type: RecordType,
    ) -> Result<DnsReply, DestinationError> {
        self.resolver.records(name, record_type).await
    }

    /// Returns the version of HTTP that `origin` is known to speak, although it selects nothing in
    /// ALPN.
    pub fn origin_protocol(&self, origin: &Authority) -> Option<OriginProtocol> {
        lock(&self.origin_protocols).get(origin).copied()
    }

    /// Remembers the version of HTTP that `origin` speaks.
    pub fn set_origin_protocol(&self, origin: &Authority, protocol: OriginProtocol) {
        let limits = self.buffers.limits();
        let mut protocols = lock(&self.origin_protocols);
        protocols.put(origin.clone(), protocol);
        while limits
            .check(egress::ORIGIN_PROTOCOLS, protocols.len())
            .is_err()
        {
            protocols.pop_lru();
        }
        limits.level(egress::ORIGIN_PROTOCOLS, protocols.len());
    }

    /// Takes an idle HTTP/1 connection to `destination` out of the pool, with or without TLS as
    /// `tls` says.
    pub fn take_idle(&self, destination: &Destination, tls: bool) -> Option<Upstream> {
        self.pool.take(destination, tls)
    }

    /// Returns whether the pool has a connection to `destination`, which shows that the destination
    /// speaks HTTP.
    pub fn has_idle(&self, destination: &Destination) -> bool {
        self.pool.has_idle(destination)
    }

    /// Puts a connection that has finished a request into the pool, or closes it if it is too old
    /// or predates a reload.
    ///
    /// A connection that is exclusive to one client is returned instead, for the caller to keep. So
    /// is one that would only evict another connection to the same host from a full pool, so that
    /// each of a busy host's many clients keeps its own.
    #[must_use]
    pub fn release(&self, mut upstream: Upstream) -> Option<Upstream> {
        if upstream.is_protocol_unknown() {
            self.set_origin_protocol(&upstream.authority, OriginProtocol::Http1);
        }
        upstream.used = true;
        if !upstream.lease.is_valid(self.buffers.limits()) {
            return None;
        }

        upstream.exclusive |= self.pool.would_evict_one_of(&upstream.authority);
        if upstream.exclusive {
            return Some(upstream);
        }
        self.pool.put(upstream);
        None
    }

    /// Closes idle connections as they expire. Run it for as long as the network is in use.
    pub async fn maintain(&self) -> ! {
        self.pool.run_expiry().await
    }
}
