use std::io;
use std::sync::Mutex;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::time::timeout;
use weir_limits::{Layer, Limits, Settings};

use super::*;
use crate::{Answer, Pending};

const EXACT: Reach<'_> = Reach { allowed_ips: &[], named_exactly: true, from_file: true, host_port: false };

/// Every name has these addresses, and every connection ends in memory.
#[derive(Clone, Default)]
struct World {
    addresses: Arc<Mutex<Vec<IpAddr>>>,
    far_ends: Arc<Mutex<Vec<DuplexStream>>>,
}

impl Lookup for World {
    fn lookup<'a>(&'a self, _: &'a Host) -> Pending<'a, Option<Answer>> {
        Box::pin(async { Some(Answer { addresses: self.addresses.lock().unwrap().clone(), lifetime: Duration::ZERO }) })
    }
}

impl Dial for World {
    fn dial<'a>(&'a self, _: SocketAddr, buffers: &'a Buffers) -> Pending<'a, io::Result<Wire>> {
        let (near, far) = duplex(64);
        self.far_ends.lock().unwrap().push(far);
        Box::pin(async { Ok(Wire::new(near, buffers)) })
    }
}

fn network(config: NetworkConfig) -> (Network, World, Limits) {
    let mut settings = Settings::default();
    settings.set(Layer::Operator, "egress.idle_upstreams", "2").unwrap();
    let (world, limits) = (World::default(), Limits::new(&settings));
    world.addresses.lock().unwrap().push([192, 0, 2, 1].into());
    (Network::over(world.clone(), world.clone(), config, &Buffers::new(&limits)), world, limits)
}

async fn check(network: &Network, to: &str, reach: Reach<'_>) -> Result<Destination, Unreachable> {
    network.check(&Authority::parse(to, None).unwrap(), reach).await
}

async fn pooled(network: &Network, to: &str) -> Destination {
    let to = check(network, to, EXACT).await.unwrap();
    assert!(network.keep(network.dial(&to).await.unwrap()).is_none());
    to
}

#[tokio::test(start_paused = true)]
async fn only_so_many_addresses_are_kept_but_all_are_checked() {
    let (network, world, limits) = network(NetworkConfig::default());
    for (count, hits) in [(16, 0), (17, 1)] {
        *world.addresses.lock().unwrap() = (1..=count).map(|last| [192, 0, 2, last].into()).collect();
        assert_eq!(check(&network, "a:1", EXACT).await.unwrap().addresses.len(), 16);
        assert_eq!(limits.reading(egress::ADDRESSES).hits, hits);
    }
    world.addresses.lock().unwrap().push([169, 254, 0, 1].into());
    assert_eq!(check(&network, "a:1", EXACT).await.unwrap_err(), Unreachable::Blocked);
}

#[tokio::test(start_paused = true)]
async fn loopback_needs_a_pin_or_a_written_endpoint_and_never_reaches_weir() {
    let pins = HashMap::from([(Host::parse("pinned").unwrap(), Ipv4Addr::LOCALHOST.into())]);
    let own_listeners = vec!["127.0.0.1:3128".parse().unwrap(), "0.0.0.0:9090".parse().unwrap()];
    let (network, ..) = network(NetworkConfig { pins, own_listeners, ..NetworkConfig::default() });
    for (to, reach, expected) in [
        ("pinned:80", Reach::default(), None),
        ("pinned:3128", EXACT, Some(Unreachable::OwnListener)),
        ("pinned:9090", EXACT, Some(Unreachable::OwnListener)),
        ("127.0.0.1:80", EXACT, Some(Unreachable::Loopback)),
        ("host.openshell.internal:80", EXACT, None),
        ("host.openshell.internal:9090", EXACT, Some(Unreachable::OwnListener)),
        ("host.openshell.internal:80", Reach { from_file: false, ..EXACT }, Some(Unreachable::Loopback)),
        ("host.openshell.internal:80", Reach { named_exactly: false, ..EXACT }, Some(Unreachable::Loopback)),
        ("a:6443", Reach::default(), Some(Unreachable::Port)),
    ] {
        assert_eq!(check(&network, to, reach).await.err(), expected, "{to} under {reach:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pooled_upstream_serves_only_its_name_address_and_scheme() {
    let (network, world, _) = network(NetworkConfig::default());
    let to = pooled(&network, "a:1").await;
    assert!(network.reuse(&to, true).is_none());
    assert!(network.reuse(&check(&network, "b:1", EXACT).await.unwrap(), false).is_none());
    world.addresses.lock().unwrap()[0] = [192, 0, 2, 2].into();
    assert!(network.reuse(&check(&network, "a:1", EXACT).await.unwrap(), false).is_none());
    assert!(network.reuse(&to, false).is_some());
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_spoke_or_closed_is_not_reused() {
    let (network, world, _) = network(NetworkConfig::default());
    pooled(&network, "a:1").await;
    let to = pooled(&network, "a:1").await;
    let mut chatty = std::mem::take(&mut *world.far_ends.lock().unwrap()).remove(0);
    chatty.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    assert!(network.reuse(&to, false).is_none());
}

#[tokio::test(start_paused = true)]
async fn the_oldest_idle_upstream_makes_room() {
    let (network, ..) = network(NetworkConfig::default());
    let (first, second) = (pooled(&network, "a:1").await, pooled(&network, "b:1").await);
    assert!(network.has_idle(&first));
    pooled(&network, "c:1").await;
    assert!(!network.has_idle(&first) && network.has_idle(&second));
    assert!(network.keep(network.dial(&second).await.unwrap()).is_some() && network.has_idle(&second));
}

#[tokio::test(start_paused = true)]
async fn an_idle_upstream_expires() {
    let (network, ..) = network(NetworkConfig::default());
    let to = pooled(&network, "a:1").await;
    for (milliseconds, kept) in [(29_999, true), (2, false)] {
        assert!(timeout(Duration::from_millis(milliseconds), network.maintain()).await.is_err());
        assert_eq!(network.has_idle(&to), kept);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_was_in_use_during_a_reload_is_not_kept() {
    let (network, ..) = network(NetworkConfig::default());
    let to = check(&network, "a:1", EXACT).await.unwrap();
    let (shared, mut personal) = (network.dial(&to).await.unwrap(), network.dial(&to).await.unwrap());
    personal.make_personal();
    network.reconfigure(NetworkConfig::default());
    assert!(!personal.is_ready());
    assert!(network.keep(shared).is_none() && network.keep(personal).is_none() && !network.has_idle(&to));
    assert!(network.reuse(&pooled(&network, "a:1").await, false).is_some());
}

#[tokio::test(start_paused = true)]
async fn a_busy_upstream_is_retired_at_its_maximum_age() {
    let (network, _world, limits) = network(NetworkConfig::default());
    let to = pooled(&network, "a:1").await;
    tokio::time::advance(Duration::from_millis(599_999)).await;
    assert!(network.keep(network.reuse(&to, false).unwrap()).is_none());
    tokio::time::advance(Duration::from_millis(1)).await;
    assert!(network.reuse(&to, false).is_none());
    assert_eq!(limits.reading(egress::UPSTREAM_AGE).hits, 1);
}

#[test]
fn only_so_many_origins_protocols_are_remembered() {
    let (network, ..) = network(NetworkConfig::default());
    let origin = |port| Authority { host: Host::parse("a").unwrap(), port };
    (1..=256).for_each(|port| network.set_origin_protocol(&origin(port), OriginProtocol::Http2));
    assert_eq!(network.origin_protocol(&origin(1)), Some(OriginProtocol::Http2));
    network.set_origin_protocol(&origin(257), OriginProtocol::Http1);
    assert_eq!(network.origin_protocol(&origin(2)), None);
}
