//! From a name that the policy allows to a connection.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use weir_l7::dns::{DnsReply, RecordType};
use weir_l7::{Authority, Host};
use weir_limits::credentials::PROXY_HANDSHAKE;
use weir_limits::{BufferPool, Deadline, egress};

use crate::address::{AddressRules, Destination, DestinationError, check_port};
use crate::dial::{self, DialError, Dialer, TcpDialer};
use crate::fake_ip::FakeIpRange;
use crate::lock;
use crate::pool::ConnectionPool;
use crate::resolve::{DnsLookup, Resolver, SystemLookup};
use crate::stream::BufferedStream;
use crate::tls::{AlpnOffer, ConnectedTls, TrustStore};
use crate::upstream::{ConnectionLease, Upstream};
use crate::upstream_proxy::{UpstreamProxy, UpstreamProxyError};

/// The name under which a policy file can reach a port on this machine's loopback.
pub const HOST_LOOPBACK_NAME: &str = "host.openshell.internal";

/// What the operator says about the network.
#[derive(Default)]
pub struct NetworkConfig {
    /// Names with a fixed address, which may be loopback.
    pub pins: HashMap<Host, IpAddr>,
    /// The roots that upstreams are verified against.
    pub trust: TrustStore,
    /// weir's own listeners, which nothing may reach through it.
    pub own_listeners: Vec<SocketAddr>,
    /// The corporate proxy.
    pub proxy: Option<UpstreamProxy>,
    /// Where the sandbox's names get their addresses from.
    pub fake_ip_range: FakeIpRange,
}

/// What has been learnt about an origin that chooses nothing when ALPN offers it HTTP/1.1 alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OriginProtocol {
    /// It speaks HTTP/1.1 all the same.
    Http1,
    /// It needs to be offered HTTP/2.
    Http2,
}

/// The supervisor's way out.
pub struct Network {
    config: Mutex<Arc<NetworkConfig>>,
    /// Shared with every connection that was made under `config`, and set when that is replaced.
    revoked: Mutex<Arc<AtomicBool>>,
    protocols: Mutex<LruCache<Authority, OriginProtocol>>,
    buffers: BufferPool,
    resolver: Resolver,
    dialer: Box<dyn Dialer>,
    pool: ConnectionPool,
}

impl Network {
    /// With the system's resolver and TCP.
    pub fn new(config: NetworkConfig, buffers: &BufferPool) -> Self {
        Self::with_transport(SystemLookup::new(buffers.limits()), TcpDialer, config, buffers)
    }

    /// With another source of addresses and connections.
    pub fn with_transport(
        lookup: impl DnsLookup,
        dialer: impl Dialer,
        config: NetworkConfig,
        buffers: &BufferPool,
    ) -> Self {
        let (resolver, pool) =
            (Resolver::new(Box::new(lookup), buffers.limits()), ConnectionPool::new(buffers.limits()));
        Self {
            config: Arc::new(config).into(),
            revoked: Mutex::default(),
            protocols: Mutex::new(LruCache::unbounded()),
            buffers: buffers.clone(),
            resolver,
            dialer: Box::new(dialer),
            pool,
        }
    }

    /// Applies to every later check and connection. Those made under the old settings take no further request.
    pub fn reconfigure(&self, config: NetworkConfig) {
        *lock(&self.config) = Arc::new(config);
        std::mem::take(&mut *lock(&self.revoked)).store(true, Relaxed);
        self.pool.clear();
    }

    /// Taken before the settings are read, so that a reload during the dialling ends it too.
    fn lease(&self) -> ConnectionLease {
        ConnectionLease::new(&lock(&self.revoked), self.buffers.limits())
    }

    fn config(&self) -> Arc<NetworkConfig> {
        Arc::clone(&lock(&self.config))
    }

    /// The range from which the sandbox's names get their addresses.
    pub fn fake_ip_range(&self) -> FakeIpRange {
        self.config().fake_ip_range
    }

    /// Whether the operator has given `host` a fixed address.
    pub fn is_pinned(&self, host: &Host) -> bool {
        self.config().pins.contains_key(host)
    }

    /// Reads this machine's search domains. Every later look-up keeps them up to date.
    pub async fn load_search_domains(&self) {
        self.resolver.load().await;
    }

    /// This machine's search domains, as they were last read.
    pub fn search_domains(&self) -> Arc<[Host]> {
        self.resolver.search_domains()
    }

    /// Whether `full` is `short` with one of this machine's search domains appended.
    pub fn is_short_name(&self, short: &Host, full: &Host) -> bool {
        let rest = full.as_str().strip_prefix(short.as_str()).and_then(|rest| rest.strip_prefix('.'));
        short.ip().is_none() && self.search_domains().iter().any(|domain| rest == Some(domain.as_str()))
    }

    /// Looks up SRV or TXT records. Call it only for a name that the policy allows.
    pub async fn lookup_records(&self, name: &Host, record_type: RecordType) -> Result<DnsReply, DestinationError> {
        self.resolver.records(name, record_type).await
    }

    /// Resolves once and checks every address. Call it only for a name that the policy allows.
    pub async fn check_destination(
        &self,
        to: &Authority,
        rules: AddressRules<'_>,
    ) -> Result<Destination, DestinationError> {
        self.resolve_and_check(to, rules, false, None).await
    }

    /// As [`Network::check`], with the addresses that were found before in place of a new look-up.
    pub async fn recheck_destination(
        &self,
        earlier: &Destination,
        rules: AddressRules<'_>,
    ) -> Result<Destination, DestinationError> {
        self.resolve_and_check(&earlier.authority, rules, false, Some(&earlier.addresses)).await
    }

    /// As [`Network::check`], for a service that the operator named, which may be on loopback or an internal address.
    pub async fn check_service(&self, to: &Authority) -> Result<Destination, DestinationError> {
        self.resolve_and_check(to, AddressRules::default(), true, None).await
    }

    async fn resolve_and_check(
        &self,
        to: &Authority,
        mut rules: AddressRules<'_>,
        is_operator_service: bool,
        found: Option<&Arc<[IpAddr]>>,
    ) -> Result<Destination, DestinationError> {
        check_port(to.port)?;
        let pin = self.config().pins.get(&to.host).copied();
        let (mut addresses, pinned): (Arc<[IpAddr]>, _) = match (to.host.ip(), pin) {
            // A service that listens on `localhost` may have taken either address.
            _ if rules.is_host_port => ([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].into(), true),
            (Some(literal), _) => ([literal].into(), false),
            (None, Some(pin)) => ([pin].into(), true),
            (None, None) if to.host.as_str() == HOST_LOOPBACK_NAME => {
                // Policies written for containers list a bridge's range here, which loopback stands in for.
                rules.allowed_ips = &[];
                ([Ipv4Addr::LOCALHOST.into()].into(), rules.exact_host && rules.from_policy_file)
            }
            (None, None) => match found {
                Some(found) => (Arc::clone(found), false),
                None => (self.resolver.resolve(&to.host).await?, false),
            },
        };
        for address in addresses.iter().copied() {
            rules.check(address, pinned || is_operator_service)?;
            if self.is_own_listener(address.to_canonical(), to.port) {
                return Err(DestinationError::OwnListener);
            }
        }
        if let Err(exceeded) = self.buffers.limits().check(egress::ADDRESSES, addresses.len()) {
            addresses = addresses.iter().copied().zip(0..exceeded.value()).map(|(address, _)| address).collect();
        }
        Ok(Destination { authority: to.clone(), addresses, connect_by_address: false })
    }

    /// A new TCP connection, through the corporate proxy if there is one and nothing exempts the destination.
    pub async fn dial(&self, to: &Destination) -> Result<Upstream, DialError> {
        let lease = self.lease();
        let config = self.config();
        let Some(proxy) = &config.proxy else { return self.dial_direct(to).await };
        match proxy.direct_destination(to) {
            Some(direct) => self.dial_direct(&direct).await,
            None => Ok(Upstream::new(to, Box::pin(self.tunnel(proxy, to)).await?, lease)),
        }
    }

    /// A new TCP connection that never goes through the corporate proxy.
    pub async fn dial_direct(&self, to: &Destination) -> Result<Upstream, DialError> {
        let lease = self.lease();
        Ok(Upstream::new(to, dial::connect(&*self.dialer, to, &self.buffers).await?, lease))
    }

    async fn tunnel(&self, proxy: &UpstreamProxy, to: &Destination) -> Result<(BufferedStream, IpAddr), DialError> {
        let deadline = Deadline::total(self.buffers.limits(), PROXY_HANDSHAKE);
        let proxy_destination =
            &deadline.run(self.check_service(&proxy.address)).await?.map_err(UpstreamProxyError::Address)?;
        let attempts = proxy.connect_targets(to).into_iter().map(|(target, address)| async move {
            let (stream, _) =
                dial::connect(&*self.dialer, proxy_destination, &self.buffers).await.map_err(|error| match error {
                    DialError::Io(record_type) => UpstreamProxyError::Io(record_type).into(),
                    other => other,
                })?;
            Ok((proxy.open_tunnel(stream, &target).await?, address))
        });
        dial::first_success(deadline, attempts.collect()).await
    }

    /// Starts TLS on a new connection, and verifies that the peer is the host that was checked.
    pub async fn start_tls(&self, upstream: Upstream, offer: AlpnOffer) -> Result<Upstream, DialError> {
        self.start_tls_with_alpn(upstream, offer.protocols()).await
    }

    /// As [`Network::secure`], offering any list of protocols, or with an empty one leaving ALPN out.
    ///
    /// The result's `wire` carries plain text. It is pooled only if the caller hands it to [`Network::keep`].
    pub async fn start_tls_with_alpn(
        &self,
        upstream: Upstream,
        protocols: Vec<Vec<u8>>,
    ) -> Result<Upstream, DialError> {
        let config = self.config();
        let ConnectedTls { wire: stream, alpn } =
            config.trust.connect(upstream.stream, &upstream.authority.host, protocols).await?;
        Ok(Upstream { stream, tls: true, alpn, ..upstream })
    }

    /// What is known of the HTTP that an origin speaks, where ALPN does not say.
    pub fn origin_protocol(&self, origin: &Authority) -> Option<OriginProtocol> {
        lock(&self.protocols).get(origin).copied()
    }

    /// Remembers which HTTP an origin speaks.
    pub fn set_origin_protocol(&self, origin: &Authority, protocol: OriginProtocol) {
        let limits = self.buffers.limits();
        let mut protocols = lock(&self.protocols);
        protocols.put(origin.clone(), protocol);
        while limits.check(egress::ORIGIN_PROTOCOLS, protocols.len()).is_err() {
            protocols.pop_lru();
        }
        limits.level(egress::ORIGIN_PROTOCOLS, protocols.len());
    }

    /// An idle HTTP/1 connection that may serve this destination.
    pub fn take_idle(&self, to: &Destination, tls: bool) -> Option<Upstream> {
        self.pool.take(to, tls)
    }

    /// Whether there is one, which shows that the destination speaks HTTP.
    pub fn has_idle(&self, to: &Destination) -> bool {
        self.pool.has_idle(to)
    }

    /// Keeps a connection that is between requests for any caller. A personal one is given back instead, and so is one
    /// that would only push out its like: each of a destination's many clients then has its own. One whose
    /// lease has ended is closed.
    #[must_use]
    pub fn release(&self, mut upstream: Upstream) -> Option<Upstream> {
        if upstream.is_protocol_unknown() {
            self.set_origin_protocol(&upstream.authority, OriginProtocol::Http1);
        }
        upstream.used = true;
        if !upstream.lease.is_valid(self.buffers.limits()) {
            return None;
        }
        upstream.exclusive |= self.pool.would_evict(|oldest| oldest.authority == upstream.authority);
        if upstream.exclusive {
            return Some(upstream);
        }
        self.pool.put(upstream);
        None
    }

    /// Closes idle connections as they expire.
    pub async fn maintain(&self) -> ! {
        self.pool.run_expiry().await
    }

    fn is_own_listener(&self, address: IpAddr, port: u16) -> bool {
        // Only an address of this machine can be bound.
        let is_local = || address.is_loopback() || UdpSocket::bind((address, 0)).is_ok();
        let config = self.config();
        let mut on_this_port = config.own_listeners.iter().filter(|own| own.port() == port);
        on_this_port.any(|own| own.ip().to_canonical() == address || (own.ip().is_unspecified() && is_local()))
    }
}

#[cfg(test)]
mod tests;
