//! These tests cover the name server, and captured connections to the fake IPs that it hands out.
//!
//! The name server answers with a fake IP, which only stands for the name. A connection that a
//! client makes to that address is intercepted ("captured"), and is mapped back to the name.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::{RData, RecordType};
use tokio::io::AsyncReadExt;
use tokio::net::UdpSocket;
use weir_l7::Host;
use weir_l7::dns::{DnsMessage, DnsReply};
use weir_limits::{BufferPool, Limits};
use weir_net::{
    BoxedFuture, BufferedStream, Dialer, DnsLookup, Network, NetworkConfig, ResolvedAddresses,
};

use super::harness::{TestHarness, get_request, policy_allowing};
use crate::ListenerKind;

fn query(name: &str, record_type: RecordType) -> Vec<u8> {
    Message::query()
        .add_query(Query::query(name.parse().unwrap(), record_type))
        .to_vec()
        .unwrap()
}

async fn exchange_over_tcp(harness: &TestHarness, query: &[u8]) -> Message {
    let mut stream = harness.open_connection(ListenerKind::Dns);
    stream
        .send(
            [
                &u16::try_from(query.len()).unwrap().to_be_bytes()[..],
                query,
            ]
            .concat(),
        )
        .await;
    let mut answer = vec![0; stream.stream.read_u16().await.unwrap().into()];
    stream.stream.read_exact(&mut answer).await.unwrap();
    Message::from_vec(&answer).unwrap()
}

async fn resolve(
    harness: &TestHarness,
    name: &str,
    record_type: RecordType,
) -> (ResponseCode, Option<IpAddr>) {
    let answer = exchange_over_tcp(harness, &query(name, record_type)).await;
    (
        answer.metadata.response_code,
        answer
            .answers
            .first()
            .and_then(|record| record.data.ip_addr()),
    )
}

async fn fake_ip_of(harness: &TestHarness, name: &str) -> IpAddr {
    let (_code, address) = resolve(harness, name, RecordType::A).await;
    address.unwrap()
}

/// This upstream name server records its queries. `N.size.test` has N bytes of TXT data, and
/// `silent.test` never answers.
#[derive(Clone, Default)]
struct MockNameServer(Arc<Mutex<Vec<String>>>);

impl DnsLookup for MockNameServer {
    fn lookup<'a>(&'a self, _: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
        Box::pin(async { None })
    }

    fn records<'a>(&'a self, name: &'a Host, _: RecordType) -> BoxedFuture<'a, DnsReply> {
        self.0.lock().unwrap().push(name.to_string());
        if name.as_str() == "silent.test" {
            return Box::pin(std::future::pending());
        }
        // Each record takes one byte, which is the length prefix of an empty string.
        let size = name
            .as_str()
            .strip_suffix(".size.test")
            .map_or(1, |size| size.parse().unwrap());
        Box::pin(async move {
            DnsReply::Records(vec![
                RData::TXT(
                    TXT::try_new([Vec::new()].into_iter()).unwrap()
                );
                size
            ])
        })
    }
}

impl Dialer for MockNameServer {
    fn dial<'a>(
        &'a self,
        _: std::net::SocketAddr,
        _: &'a BufferPool,
    ) -> BoxedFuture<'a, std::io::Result<BufferedStream>> {
        panic!("nothing is dialled for a query")
    }
}

fn harness_with_name_server(
    endpoints: &str,
    limits: &[(&str, &str)],
) -> (TestHarness, MockNameServer) {
    let name_server = MockNameServer::default();
    let harness = TestHarness::with_parts(&policy_allowing(endpoints), limits, |parts| {
        parts.network = Network::with_transport(
            name_server.clone(),
            name_server.clone(),
            NetworkConfig::default(),
            &parts.buffers,
        );
    });
    (harness, name_server)
}

#[tokio::test(start_paused = true)]
async fn a_denied_name_is_never_resolved_upstream_and_its_client_reads_why() {
    let harness = TestHarness::new(&[]);
    // A denied name gets a fake IP too, so that its client can connect and be told the reason.
    let fake_ip = fake_ip_of(&harness, "secret.unlisted.test.").await;
    let mut client = harness.open_connection(ListenerKind::Captured((fake_ip, 80).into()));
    client.send(get_request("secret.unlisted.test")).await;
    let (status, answer) = client.read_error().await;
    assert_eq!(
        (status, &answer["host"]),
        (403, &"secret.unlisted.test".into())
    );
    let (_, head) = harness.try_connect("unlisted.test").await;
    assert!(head.starts_with("HTTP/1.1 403"));
    assert!(harness.lookups.lock().unwrap().is_empty() && !harness.has_dialed().await);
}

#[tokio::test(start_paused = true)]
async fn a_captured_connection_serves_only_its_own_name() {
    let mut harness = TestHarness::new(&[]);
    let fake_ip = fake_ip_of(&harness, "REST.test.").await;
    // Fake IPs are IPv4 only, so the name has no AAAA record.
    assert_eq!(
        resolve(&harness, "rest.test.", RecordType::AAAA).await,
        (ResponseCode::NoError, None)
    );
    let mut client = harness.open_connection(ListenerKind::Captured((fake_ip, 80).into()));
    client
        .send(get_request("rest.test") + &get_request("other.test"))
        .await;
    let mut upstream = harness.accept_upstream().await;
    upstream.expect(get_request("rest.test")).await;
    upstream.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    client.read_head().await;
    assert_eq!(
        client.read_error_body().await["error"],
        "request_authority_mismatch"
    );
    assert!(upstream.is_silent().await);
    // Only the connection caused a real lookup. The two queries did not.
    assert_eq!(*harness.lookups.lock().unwrap(), ["rest.test"]);
}

#[tokio::test(start_paused = true)]
async fn an_oversize_query_is_rejected() {
    const MAX_QUERY_BYTES: u16 = 1232;
    let harness = TestHarness::new(&[]);
    let mut padded = query("rest.test.", RecordType::A);
    padded.resize(MAX_QUERY_BYTES.into(), 0);
    assert_eq!(exchange_over_tcp(&harness, &padded).await.answers.len(), 1);

    padded.push(0);
    let DnsMessage::Answered(answer) = DnsMessage::parse(&padded, &Limits::default()) else {
        panic!("it was read")
    };
    assert_eq!(
        Message::from_vec(&answer).unwrap().metadata.response_code,
        ResponseCode::FormErr
    );
    let mut stream = harness.open_connection(ListenerKind::Dns);
    stream
        .send([&(MAX_QUERY_BYTES + 1).to_be_bytes()[..], &padded].concat())
        .await;
    assert_eq!(stream.read_to_end().await, "");
}

#[tokio::test(start_paused = true)]
async fn a_stale_fake_ip_is_rejected_and_never_dialed() {
    // The endpoint has no host, so it covers every name. The table holds one name, so the second
    // query evicts the first name and leaves its address stale.
    let (harness, _) = harness_with_name_server(
        "[{ port: 80, allowed_ips: ['28.0.0.0/8'] }]",
        &[("dns.allowed_names", "1")],
    );
    let stale = fake_ip_of(&harness, "first.test.").await;
    assert_ne!(fake_ip_of(&harness, "second.test.").await, stale);
    let mut client = harness.open_connection(ListenerKind::Captured((stale, 80).into()));
    client.send(get_request("first.test")).await;
    let (status, answer) = client.read_error().await;
    assert!(
        status == 502 && answer.to_string().contains("look the name up again"),
        "{answer}"
    );
}

#[tokio::test(start_paused = true)]
async fn names_with_a_special_use_keep_their_meaning() {
    let harness = TestHarness::new(&[]);
    for (name, record_type, code, expected) in [
        (
            "app.LOCALHOST.",
            RecordType::A,
            ResponseCode::NoError,
            Some("127.0.0.1"),
        ),
        (
            "localhost.",
            RecordType::AAAA,
            ResponseCode::NoError,
            Some("::1"),
        ),
        (
            "app.localhost.",
            RecordType::TXT,
            ResponseCode::NoError,
            None,
        ),
        ("a.invalid.", RecordType::A, ResponseCode::NXDomain, None),
        (
            "1.0.0.10.in-addr.arpa.",
            RecordType::PTR,
            ResponseCode::NXDomain,
            None,
        ),
        // These two are ordinary denied names, so they get the first fake IPs for such names.
        (
            "nas.home.arpa.",
            RecordType::A,
            ResponseCode::NoError,
            Some("28.128.0.1"),
        ),
        (
            "localhost.example.",
            RecordType::A,
            ResponseCode::NoError,
            Some("28.128.0.2"),
        ),
    ] {
        assert_eq!(
            resolve(&harness, name, record_type).await,
            (code, expected.map(|text| text.parse().unwrap())),
            "{name}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn record_queries_under_a_wildcard_are_bounded() {
    let endpoints = "[{ host: db.test, port: 1 }, { host: '*.wild.test', port: 1 }, \
             { port: 2, allowed_ips: ['10.0.0.0/8'] }]";
    let (harness, name_server) = harness_with_name_server(endpoints, &[]);
    let answers = async |name: &str| {
        exchange_over_tcp(&harness, &query(name, RecordType::TXT))
            .await
            .answers
            .len()
    };
    // By default, 16 distinct queries under wildcards are forwarded.
    for n in 0..16 {
        assert_eq!(answers(&format!("h{n}.wild.test.")).await, 1);
    }
    let query_count = name_server.0.lock().unwrap().len();
    // The first name is over that limit. Only the endpoint without a host covers the second, which
    // allows no such query. `_http._tcp` is never forwarded. The last has a label too long for a
    // service, so it is not taken for a name under db.test.
    for name in [
        "h16.wild.test.",
        "anywhere.test.",
        "_http._tcp.db.test.",
        "_longer-than-a-service._tcp.db.test.",
    ] {
        assert_eq!(answers(name).await, 0, "{name}");
    }
    assert_eq!(name_server.0.lock().unwrap().len(), query_count);
    // A repeated query is free, and so are an exactly listed name and its well-known services.
    for name in ["h0.wild.test.", "db.test.", "_mongodb._tcp.db.test."] {
        assert_eq!(answers(name).await, 1, "{name}");
    }
    let summary = harness.summary();
    assert!(
        summary.contains("dns.wildcard_queries") && summary.contains("an endpoint for every host"),
        "{summary}"
    );
}

#[tokio::test(start_paused = true)]
async fn forwarded_records_are_bounded_in_size() {
    let (harness, _) = harness_with_name_server(
        "[{ host: '*.size.test', port: 1 }]",
        &[("dns.record_bytes", "512")],
    );
    assert_eq!(
        exchange_over_tcp(&harness, &query("512.size.test.", RecordType::TXT))
            .await
            .answers
            .len(),
        512
    );
    let (code, _) = resolve(&harness, "513.size.test.", RecordType::TXT).await;
    assert_eq!(code, ResponseCode::ServFail);
}

#[tokio::test]
async fn pending_answers_are_bounded_and_block_no_others() {
    let limits = [("dns.pending_answers", "4"), ("dns.lookup", "1m")];
    let (harness, _) = harness_with_name_server("[{ host: silent.test, port: 1 }]", &limits);
    let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let client = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    client.connect(server.local_addr().unwrap()).await.unwrap();
    let client_side = async {
        // Forwarded queries may fill half of the queue, so two wait and the third fails. The A
        // query needs no wait.
        for record_type in [
            RecordType::TXT,
            RecordType::TXT,
            RecordType::TXT,
            RecordType::A,
        ] {
            client
                .send(&query("silent.test.", record_type))
                .await
                .unwrap();
        }
        for code in [ResponseCode::ServFail, ResponseCode::NoError] {
            let mut answer = [0; 512];
            let length = client.recv(&mut answer).await.unwrap();
            assert_eq!(
                Message::from_vec(&answer[..length])
                    .unwrap()
                    .metadata
                    .response_code,
                code
            );
        }
    };
    tokio::select! {
        never = harness.supervisor.serve_datagrams(&server) => never,
        done = tokio::time::timeout(Duration::from_secs(50), client_side) => done.unwrap(),
    }
    assert_eq!(harness.meter("dns.pending_answers").in_use, 2);
}
