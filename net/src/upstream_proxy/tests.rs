//! These tests dial through a mock corporate proxy, and check what it is asked and which
//! destinations bypass it.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::time::Instant;
use weir_limits::credentials::PROXY_HANDSHAKE;
use weir_limits::{BufferPool, Limits};

use super::*;
use crate::{
    AddressRules, BoxedFuture, Dialer, DnsLookup, Network, NetworkConfig, ResolvedAddresses,
    Upstream,
};

const PROXY_ADDRESS: &str = "10.0.0.9:3128";
const TUNNEL_ESTABLISHED: &str = "HTTP/1.0 200 Connection established\r\n\r\n";
/// Every request contains this trigger, so the mock proxy responds to all of them.
const ANY_CONNECT: &str = "";

/// Resolves every name to three addresses, and plays the proxy on every connection.
///
/// The proxy sends `response` to a CONNECT that contains `trigger`, and does not respond to any
/// other.
#[derive(Clone, Default)]
struct MockNetwork {
    trigger: &'static str,
    response: Vec<u8>,
    /// Each address that was dialled and each head that was sent, in order.
    log: Arc<Mutex<Vec<String>>>,
}

impl DnsLookup for MockNetwork {
    fn lookup<'a>(&'a self, _: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
        let addresses = [1, 2, 3].map(|last| IpAddr::from([192, 0, 2, last])).into();
        Box::pin(async {
            Some(ResolvedAddresses {
                addresses,
                ttl: Duration::ZERO,
            })
        })
    }
}

impl Dialer for MockNetwork {
    fn dial<'a>(
        &'a self,
        address: SocketAddr,
        buffers: &'a BufferPool,
    ) -> BoxedFuture<'a, io::Result<BufferedStream>> {
        self.log.lock().unwrap().push(address.to_string());
        let (local, mut peer) = duplex(1 << 16);
        let mock = self.clone();
        tokio::spawn(async move {
            let mut head = vec![0; 1024];
            let length = peer.read(&mut head).await.unwrap();
            let head = String::from_utf8_lossy(&head[..length]).into_owned();
            mock.log.lock().unwrap().push(head.clone());
            if head.contains(mock.trigger) {
                peer.write_all(&mock.response).await.unwrap();
            }
            // This keeps the connection open until the other side closes it.
            let _ = peer.read(&mut [0]).await;
        });
        Box::pin(async { Ok(BufferedStream::new(local, buffers)) })
    }
}

fn proxy() -> UpstreamProxy {
    UpstreamProxy::new(&format!("http://{PROXY_ADDRESS}")).unwrap()
}

/// The result of dialling through the mock, with the mock's log.
struct DialOutcome {
    result: Result<Upstream, DialError>,
    log: Vec<String>,
}

/// Dials `authority` through a [`MockNetwork`] that has this `trigger` and `response`.
async fn dial(
    proxy: UpstreamProxy,
    authority: &str,
    trigger: &'static str,
    response: &str,
) -> DialOutcome {
    let mock = MockNetwork {
        trigger,
        response: response.into(),
        ..MockNetwork::default()
    };
    let config = NetworkConfig {
        proxy: Some(proxy),
        ..NetworkConfig::default()
    };
    let network = Network::with_transport(
        mock.clone(),
        mock.clone(),
        config,
        &BufferPool::new(&Limits::default()),
    );
    let rules = AddressRules {
        exact_host: true,
        from_policy_file: true,
        ..AddressRules::default()
    };
    let destination = network
        .check_destination(&Authority::parse(authority, None).unwrap(), rules)
        .await
        .unwrap();
    let result = network.dial(&destination).await;
    DialOutcome {
        result,
        log: mock.log.lock().unwrap().clone(),
    }
}

#[tokio::test(start_paused = true)]
async fn addresses_share_the_proxys_deadline_and_none_is_dialled() {
    let connect_request =
        |last| format!("CONNECT 192.0.2.{last}:443 HTTP/1.1\r\nHost: 192.0.2.{last}:443\r\n\r\n");
    let expected_log = [1, 2, 3]
        .map(|last| [PROXY_ADDRESS.to_owned(), connect_request(last)])
        .concat();

    // Each of the three addresses gets 10 of the handshake's 30 seconds.
    for (trigger, seconds, expected_limit) in [
        ("192.0.2.3:443", 20, None),
        ("nothing", 30, Some(PROXY_HANDSHAKE)),
    ] {
        let started = Instant::now();
        let outcome = dial(proxy(), "a.test:443", trigger, TUNNEL_ESTABLISHED).await;
        let exceeded_limit = match outcome.result {
            Ok(_) => None,
            Err(DialError::Limit(exceeded)) => Some(exceeded.limit()),
            Err(other) => panic!("{other}"),
        };
        assert_eq!(started.elapsed(), Duration::from_secs(seconds));
        assert_eq!(exceeded_limit, expected_limit);
        assert_eq!(outcome.log, expected_log);
    }
}

#[tokio::test(start_paused = true)]
async fn the_proxy_response_head_is_bounded_and_later_bytes_belong_to_the_tunnel() {
    let response = |head_len: usize| {
        let padding = "x".repeat(head_len - "HTTP/1.1 200 OK\r\nX: \r\n\r\n".len());
        format!("HTTP/1.1 200 OK\r\nX: {padding}\r\n\r\n220 hello")
    };
    // The default limit on the head is 8192 bytes.
    let upstream = dial(proxy(), "a.test:25", ANY_CONNECT, &response(8192))
        .await
        .result
        .unwrap();
    assert_eq!(upstream.stream.reader.bytes(), b"220 hello");

    let error = dial(proxy(), "a.test:25", ANY_CONNECT, &response(8193))
        .await
        .result
        .err();
    assert!(
        matches!(error, Some(DialError::Limit(exceeded)) if exceeded.limit() == PROXY_HEAD_BYTES)
    );
}

#[tokio::test(start_paused = true)]
async fn only_200_opens_a_tunnel() {
    for (response, error) in [
        (
            "HTTP/1.1 204 No Content\r\n\r\n",
            UpstreamProxyError::Rejected(204),
        ),
        (
            "HTTP/1.1 407 Who\r\n\r\n",
            UpstreamProxyError::AuthenticationRequired,
        ),
        ("HTTP/1.1 2000\r\n\r\n", UpstreamProxyError::Malformed),
        ("SSH-2.0\r\n\r\n", UpstreamProxyError::Malformed),
    ] {
        assert_eq!(
            dial(proxy(), "a.test:443", ANY_CONNECT, response)
                .await
                .result
                .err(),
            Some(error.into())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_name_and_the_login_are_sent_when_asked_for() {
    let mut proxy = proxy();
    // The final newline is trimmed, and `bWU6cDp3` is `me:p:w` in base64.
    proxy.set_basic_auth("me:p:w\n").unwrap();
    proxy.connect_by_name();
    let head = "CONNECT a.test:80 HTTP/1.1\r\n\
                Host: a.test:80\r\n\
                Proxy-Authorization: Basic bWU6cDp3\r\n\r\n";
    assert_eq!(
        dial(proxy, "a.test:80", ANY_CONNECT, TUNNEL_ESTABLISHED)
            .await
            .log[1..],
        [head]
    );
}

#[tokio::test(start_paused = true)]
async fn the_no_proxy_list_picks_what_is_dialled_directly() {
    for (list, authority, first_dialled) in [
        ("*", "a.test:1", "192.0.2.1:1"),
        // A domain matches itself and its subdomains, with or without a leading `.` or `*.`.
        ("x.test, .corp.test", "corp.test:1", "192.0.2.1:1"),
        ("*.CORP.test", "a.b.corp.test:1", "192.0.2.1:1"),
        ("corp.test", "notcorp.test:1", PROXY_ADDRESS),
        ("corp.test:2", "corp.test:1", PROXY_ADDRESS),
        // The name resolves to 192.0.2.1, .2 and .3, and only the addresses that match are dialled.
        (
            "192.0.2.2/31:1,fd00::1,[fd00::2]:1,fd00::/8",
            "a.test:1",
            "192.0.2.2:1",
        ),
        ("192.0.2.3", "a.test:1", "192.0.2.3:1"),
        // This name stands for the host's loopback, which always bypasses the proxy.
        ("x.test", "host.openshell.internal:1", "127.0.0.1:1"),
    ] {
        let mut proxy = proxy();
        proxy.add_no_proxy(list).unwrap();
        assert_eq!(
            dial(proxy, authority, ANY_CONNECT, TUNNEL_ESTABLISHED)
                .await
                .log[0],
            first_dialled,
            "{list}"
        );
    }
}

#[test]
fn invalid_settings_are_rejected() {
    for url in [
        "",
        "p:1",
        "https://p:1",
        "http://p",
        "http://u:w@p:1",
        "http://p:1/x",
        "http://p:1?x",
        "http://p:0",
    ] {
        assert_eq!(
            UpstreamProxy::new(url).err(),
            Some(UpstreamProxyConfigError::Url),
            "{url}"
        );
    }
    for list in ["", " , ", "a b", "10.0.0.0/33", "*:80", "a:x", "http://a"] {
        assert_eq!(
            proxy().add_no_proxy(list),
            Err(UpstreamProxyConfigError::NoProxy),
            "{list}"
        );
    }
    for login in ["", "user", ":password", "a:b\nc"] {
        assert_eq!(
            proxy().set_basic_auth(login),
            Err(UpstreamProxyConfigError::Credentials),
            "{login:?}"
        );
    }
}

#[test]
fn a_service_is_exempt_by_its_name_or_by_any_of_its_addresses() {
    let mut proxy = proxy();
    proxy.add_no_proxy("corp.test, 192.0.2.0/24").unwrap();
    assert!(proxy.is_exempt("api.corp.test", 443, &[]));
    assert!(proxy.is_exempt(
        "a.test",
        443,
        &[[198, 51, 100, 1].into(), [192, 0, 2, 1].into()]
    ));
    // Loopback is always exempt, since the proxy would reach its own.
    assert!(proxy.is_exempt("a.test", 443, &[[127, 0, 0, 1].into()]));
    assert!(!proxy.is_exempt("a.test", 443, &[]));
    assert!(!proxy.is_exempt("a.test", 443, &[[198, 51, 100, 1].into()]));
}
