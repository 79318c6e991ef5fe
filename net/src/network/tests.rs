//! These tests check the address rules and the connection pool, against a network in memory.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Mutex;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::time::timeout;
use weir_limits::{Layer, Limits, Settings};

use super::*;
use crate::{AddressRules, BoxedFuture, BufferedStream, ResolvedAddresses};

/// These are the rules of an endpoint in a policy file that names its host exactly.
const EXACT: AddressRules<'_> = AddressRules {
    allowed_ips: &[],
    exact_host: true,
    from_policy_file: true,
    is_host_port: false,
};

// These are the values of `take_idle`'s parameter `tls`.
const WITH_TLS: bool = true;
const PLAIN: bool = false;

/// Resolves every name to `addresses`, and keeps the other end of every connection in `peers`.
#[derive(Clone, Default)]
struct MockNetwork {
    addresses: Arc<Mutex<Vec<IpAddr>>>,
    peers: Arc<Mutex<Vec<DuplexStream>>>,
}

impl DnsLookup for MockNetwork {
    fn lookup<'a>(&'a self, _: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
        Box::pin(async {
            Some(ResolvedAddresses {
                addresses: self.addresses.lock().unwrap().clone(),
                ttl: Duration::ZERO,
            })
        })
    }
}

impl Dialer for MockNetwork {
    fn dial<'a>(
        &'a self,
        _: SocketAddr,
        buffers: &'a BufferPool,
    ) -> BoxedFuture<'a, io::Result<BufferedStream>> {
        let (local, peer) = duplex(64);
        self.peers.lock().unwrap().push(peer);
        Box::pin(async { Ok(BufferedStream::new(local, buffers)) })
    }
}

/// Returns a network whose pool holds two connections, with its mock and its limits.
fn network(config: NetworkConfig) -> (Network, MockNetwork, Limits) {
    let mut settings = Settings::default();
    settings
        .set(Layer::Operator, "egress.idle_upstreams", "2")
        .unwrap();
    let limits = Limits::new(&settings);
    let mock = MockNetwork::default();
    mock.addresses.lock().unwrap().push([192, 0, 2, 1].into());
    let network = Network::with_transport(
        mock.clone(),
        mock.clone(),
        config,
        &BufferPool::new(&limits),
    );
    (network, mock, limits)
}

async fn check(
    network: &Network,
    authority: &str,
    rules: AddressRules<'_>,
) -> Result<Destination, DestinationError> {
    network
        .check_destination(&Authority::parse(authority, None).unwrap(), rules)
        .await
}

/// Dials `authority`, puts the connection into the pool, and returns its destination.
async fn pooled(network: &Network, authority: &str) -> Destination {
    let destination = check(network, authority, EXACT).await.unwrap();
    assert!(
        network
            .release(network.dial(&destination).await.unwrap())
            .is_none()
    );
    destination
}

#[tokio::test(start_paused = true)]
async fn the_address_list_is_truncated_after_all_are_checked() {
    let (network, mock, limits) = network(NetworkConfig::default());
    // By default, a destination keeps 16 addresses.
    for (count, hits) in [(16, 0), (17, 1)] {
        *mock.addresses.lock().unwrap() =
            (1..=count).map(|last| [192, 0, 2, last].into()).collect();
        assert_eq!(
            check(&network, "a:1", EXACT).await.unwrap().addresses.len(),
            16
        );
        assert_eq!(limits.reading(egress::ADDRESSES).hits, hits);
    }
    // This link-local address comes after the 16 that are kept, and still rejects the host.
    mock.addresses.lock().unwrap().push([169, 254, 0, 1].into());
    assert_eq!(
        check(&network, "a:1", EXACT).await.unwrap_err(),
        DestinationError::Blocked
    );
}

#[tokio::test(start_paused = true)]
async fn loopback_needs_a_pin_or_a_policy_file_and_never_reaches_weir() {
    // A pin is an entry of `[network.hosts]`, which maps a name to a fixed address.
    let pins = HashMap::from([(Host::parse("pinned").unwrap(), Ipv4Addr::LOCALHOST.into())]);
    let own_listeners = vec![
        "127.0.0.1:3128".parse().unwrap(),
        "0.0.0.0:9090".parse().unwrap(),
    ];
    let (network, ..) = network(NetworkConfig {
        pins,
        own_listeners,
        ..NetworkConfig::default()
    });
    for (authority, rules, expected) in [
        ("pinned:80", AddressRules::default(), None),
        ("pinned:3128", EXACT, Some(DestinationError::OwnListener)),
        // A listener on 0.0.0.0 covers every local address.
        ("pinned:9090", EXACT, Some(DestinationError::OwnListener)),
        // A loopback address is not opened by naming it. `host.openshell.internal` stands for the
        // host's loopback, but only where a policy file spells that name out.
        ("127.0.0.1:80", EXACT, Some(DestinationError::Loopback)),
        ("host.openshell.internal:80", EXACT, None),
        (
            "host.openshell.internal:9090",
            EXACT,
            Some(DestinationError::OwnListener),
        ),
        (
            "host.openshell.internal:80",
            AddressRules {
                from_policy_file: false,
                ..EXACT
            },
            Some(DestinationError::Loopback),
        ),
        (
            "host.openshell.internal:80",
            AddressRules {
                exact_host: false,
                ..EXACT
            },
            Some(DestinationError::Loopback),
        ),
        // Port 6443 is the Kubernetes API server's, which no policy can allow.
        (
            "a:6443",
            AddressRules::default(),
            Some(DestinationError::BlockedPort),
        ),
    ] {
        assert_eq!(
            check(&network, authority, rules).await.err(),
            expected,
            "{authority} under {rules:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_pooled_upstream_serves_only_its_name_address_and_scheme() {
    let (network, mock, _) = network(NetworkConfig::default());
    let destination = pooled(&network, "a:1").await;
    assert!(network.take_idle(&destination, WITH_TLS).is_none());
    assert!(
        network
            .take_idle(&check(&network, "b:1", EXACT).await.unwrap(), PLAIN)
            .is_none()
    );
    mock.addresses.lock().unwrap()[0] = [192, 0, 2, 2].into();
    assert!(
        network
            .take_idle(&check(&network, "a:1", EXACT).await.unwrap(), PLAIN)
            .is_none()
    );
    assert!(network.take_idle(&destination, PLAIN).is_some());
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_sent_data_or_closed_is_not_reused() {
    let (network, mock, _) = network(NetworkConfig::default());
    pooled(&network, "a:1").await;
    let destination = pooled(&network, "a:1").await;

    // The first peer sends data, and the second is dropped.
    let mut first_peer = std::mem::take(&mut *mock.peers.lock().unwrap()).remove(0);
    first_peer
        .write_all(b"HTTP/1.1 200 OK\r\n\r\n")
        .await
        .unwrap();
    assert!(network.take_idle(&destination, PLAIN).is_none());
}

#[tokio::test(start_paused = true)]
async fn the_oldest_idle_upstream_is_evicted() {
    let (network, ..) = network(NetworkConfig::default());
    let first = pooled(&network, "a:1").await;
    let second = pooled(&network, "b:1").await;
    assert!(network.has_idle(&first));

    pooled(&network, "c:1").await;
    assert!(!network.has_idle(&first));
    assert!(network.has_idle(&second));

    // The pool is full, and its oldest connection is now the one to `b`.
    // This connection would only evict another to the same host, so it goes back to the caller.
    assert!(
        network
            .release(network.dial(&second).await.unwrap())
            .is_some()
    );
    assert!(network.has_idle(&second));
}

#[tokio::test(start_paused = true)]
async fn an_idle_upstream_expires() {
    let (network, ..) = network(NetworkConfig::default());
    let destination = pooled(&network, "a:1").await;
    // The two waits end just before and just after the default idle timeout of 30 seconds.
    for (milliseconds, kept) in [(29_999, true), (2, false)] {
        assert!(
            timeout(Duration::from_millis(milliseconds), network.maintain())
                .await
                .is_err()
        );
        assert_eq!(network.has_idle(&destination), kept);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_was_in_use_during_a_reload_is_not_kept() {
    let (network, ..) = network(NetworkConfig::default());
    let destination = check(&network, "a:1", EXACT).await.unwrap();
    let shared = network.dial(&destination).await.unwrap();
    let mut exclusive = network.dial(&destination).await.unwrap();
    // An exclusive connection belongs to one client, and `release` normally hands it back. After a
    // reload, both connections are closed instead.
    exclusive.make_exclusive();

    network.reconfigure(NetworkConfig::default());
    assert!(!exclusive.is_ready());
    assert!(network.release(shared).is_none());
    assert!(network.release(exclusive).is_none());
    assert!(!network.has_idle(&destination));
    assert!(
        network
            .take_idle(&pooled(&network, "a:1").await, PLAIN)
            .is_some()
    );
}

#[tokio::test(start_paused = true)]
async fn a_busy_upstream_is_retired_at_its_maximum_age() {
    let (network, _mock, limits) = network(NetworkConfig::default());
    let destination = pooled(&network, "a:1").await;
    // This is the default of `egress.upstream_age`. Reuse does not restart it.
    let max_age = Duration::from_secs(600);
    let tick = Duration::from_millis(1);
    tokio::time::advance(max_age - tick).await;
    assert!(
        network
            .release(network.take_idle(&destination, PLAIN).unwrap())
            .is_none()
    );
    tokio::time::advance(tick).await;
    assert!(network.take_idle(&destination, PLAIN).is_none());
    assert_eq!(limits.reading(egress::UPSTREAM_AGE).hits, 1);
}

#[test]
fn the_origin_protocol_cache_is_bounded() {
    let (network, ..) = network(NetworkConfig::default());
    let origin = |port| Authority {
        host: Host::parse("a").unwrap(),
        port,
    };
    // These fill the cache. Reading the first entry then leaves the second as the least recently
    // used.
    for port in 1..=256 {
        network.set_origin_protocol(&origin(port), OriginProtocol::Http2);
    }
    assert_eq!(
        network.origin_protocol(&origin(1)),
        Some(OriginProtocol::Http2)
    );
    network.set_origin_protocol(&origin(257), OriginProtocol::Http1);
    assert_eq!(network.origin_protocol(&origin(2)), None);
}
