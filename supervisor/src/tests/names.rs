//! DNS, and captured connections to the addresses that it gives out.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::{RData, RecordType};
use tokio::io::AsyncReadExt;
use tokio::net::UdpSocket;
use weir_l7::Host;
use weir_l7::dns::{Received, Reply};
use weir_limits::{Buffers, Limits};
use weir_net::{Answer, Dial, Lookup, Network, NetworkConfig, Pending, Wire};

use super::rig::{Rig, get};
use crate::listen::Door;

fn query(name: &str, kind: RecordType) -> Vec<u8> {
    Message::query().add_query(Query::query(name.parse().unwrap(), kind)).to_vec().unwrap()
}

async fn exchange(rig: &Rig, query: &[u8]) -> Message {
    let mut stream = rig.enter(Door::Dns);
    stream.send([&u16::try_from(query.len()).unwrap().to_be_bytes()[..], query].concat()).await;
    let mut answer = vec![0; stream.0.read_u16().await.unwrap().into()];
    stream.0.read_exact(&mut answer).await.unwrap();
    Message::from_vec(&answer).unwrap()
}

async fn ask(rig: &Rig, name: &str, kind: RecordType) -> (ResponseCode, Option<IpAddr>) {
    let answer = exchange(rig, &query(name, kind)).await;
    (answer.metadata.response_code, answer.answers.first().and_then(|record| record.data.ip_addr()))
}

async fn address(rig: &Rig, name: &str) -> IpAddr {
    ask(rig, name, RecordType::A).await.1.unwrap()
}

/// A name server that lists its questions. `N.size.test` has N bytes of TXT, and `silent.test` never answers.
#[derive(Clone, Default)]
struct Zone(Arc<Mutex<Vec<String>>>);

impl Lookup for Zone {
    fn lookup<'a>(&'a self, _: &'a Host) -> Pending<'a, Option<Answer>> {
        Box::pin(async { None })
    }

    fn records<'a>(&'a self, name: &'a Host, _: RecordType) -> Pending<'a, Reply> {
        self.0.lock().unwrap().push(name.to_string());
        if name.as_str() == "silent.test" {
            return Box::pin(std::future::pending());
        }
        // Each record is one byte, that of an empty string's length.
        let size = name.as_str().strip_suffix(".size.test").map_or(1, |size| size.parse().unwrap());
        Box::pin(async move { Reply::Records(vec![RData::TXT(TXT::try_new([Vec::new()].into_iter()).unwrap()); size]) })
    }
}

impl Dial for Zone {
    fn dial<'a>(&'a self, _: std::net::SocketAddr, _: &'a Buffers) -> Pending<'a, std::io::Result<Wire>> {
        panic!("nothing is dialled for a query")
    }
}

fn with_zone(endpoints: &str, figures: &[(&str, &str)]) -> (Rig, Zone) {
    let zone = Zone::default();
    let entry = format!("{{ binaries: [{{ path: '/**' }}], endpoints: {endpoints} }}");
    let rig = Rig::with_parts(&format!("version: 1\nnetwork_policies:\n  all: {entry}\n"), figures, |parts| {
        parts.network = Network::over(zone.clone(), zone.clone(), NetworkConfig::default(), &parts.buffers);
    });
    (rig, zone)
}

#[tokio::test(start_paused = true)]
async fn a_denied_name_is_never_resolved_upstream_and_its_client_reads_why() {
    let rig = Rig::new(&[]);
    let stand_in = address(&rig, "secret.unlisted.test.").await;
    let mut client = rig.enter(Door::Captured((stand_in, 80).into()));
    client.send(get("secret.unlisted.test")).await;
    let (status, answer) = client.refusal().await;
    assert_eq!((status, &answer["host"]), (403, &"secret.unlisted.test".into()));
    assert!(rig.try_connect("unlisted.test").await.1.starts_with("HTTP/1.1 403"));
    assert!(rig.lookups.lock().unwrap().is_empty() && !rig.has_dialled().await);
}

#[tokio::test(start_paused = true)]
async fn a_captured_connection_serves_its_own_name_alone() {
    let mut rig = Rig::new(&[]);
    let stand_in = address(&rig, "REST.test.").await;
    assert_eq!(ask(&rig, "rest.test.", RecordType::AAAA).await, (ResponseCode::NoError, None));
    let mut client = rig.enter(Door::Captured((stand_in, 80).into()));
    client.send(get("rest.test") + &get("other.test")).await;
    let mut origin = rig.origin().await;
    origin.expect(get("rest.test")).await;
    origin.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    client.head().await;
    assert_eq!(client.refusal().await.1["error"], "request_authority_mismatch");
    assert!(origin.is_quiet().await);
    assert_eq!(*rig.lookups.lock().unwrap(), ["rest.test"]);
}

#[tokio::test(start_paused = true)]
async fn an_oversize_query_is_refused() {
    let rig = Rig::new(&[]);
    let mut padded = query("rest.test.", RecordType::A);
    padded.resize(1232, 0);
    assert_eq!(exchange(&rig, &padded).await.answers.len(), 1);

    padded.push(0);
    let Received::Answered(answer) = Received::parse(&padded, &Limits::default()) else { panic!("it was read") };
    assert_eq!(Message::from_vec(&answer).unwrap().metadata.response_code, ResponseCode::FormErr);
    let mut stream = rig.enter(Door::Dns);
    stream.send([&1233_u16.to_be_bytes()[..], &padded].concat()).await;
    assert_eq!(stream.rest().await, "");
}

#[tokio::test(start_paused = true)]
async fn an_address_that_its_name_has_lost_is_refused_and_never_dialled() {
    let (rig, _) = with_zone("[{ port: 80, allowed_ips: ['28.0.0.0/8'] }]", &[("dns.allowed_names", "1")]);
    let lost = address(&rig, "first.test.").await;
    assert_ne!(address(&rig, "second.test.").await, lost);
    let mut client = rig.enter(Door::Captured((lost, 80).into()));
    client.send(get("first.test")).await;
    let (status, answer) = client.refusal().await;
    assert!(status == 502 && answer.to_string().contains("look the name up again"), "{answer}");
}

#[tokio::test(start_paused = true)]
async fn names_with_a_special_use_keep_their_meaning() {
    let rig = Rig::new(&[]);
    for (name, kind, code, expected) in [
        ("app.LOCALHOST.", RecordType::A, ResponseCode::NoError, Some("127.0.0.1")),
        ("localhost.", RecordType::AAAA, ResponseCode::NoError, Some("::1")),
        ("app.localhost.", RecordType::TXT, ResponseCode::NoError, None),
        ("a.invalid.", RecordType::A, ResponseCode::NXDomain, None),
        ("1.0.0.10.in-addr.arpa.", RecordType::PTR, ResponseCode::NXDomain, None),
        ("nas.home.arpa.", RecordType::A, ResponseCode::NoError, Some("28.128.0.1")),
        ("localhost.example.", RecordType::A, ResponseCode::NoError, Some("28.128.0.2")),
    ] {
        assert_eq!(ask(&rig, name, kind).await, (code, expected.map(|text| text.parse().unwrap())), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wildcard_allows_only_so_many_record_queries() {
    let endpoints =
        "[{ host: db.test, port: 1 }, { host: '*.wild.test', port: 1 }, { port: 2, allowed_ips: ['10.0.0.0/8'] }]";
    let (rig, zone) = with_zone(endpoints, &[]);
    let answers = async |name: &str| exchange(&rig, &query(name, RecordType::TXT)).await.answers.len();
    for n in 0..16 {
        assert_eq!(answers(&format!("h{n}.wild.test.")).await, 1);
    }
    let asked = zone.0.lock().unwrap().len();
    for name in ["h16.wild.test.", "anywhere.test.", "_http._tcp.db.test.", "_longer-than-a-service._tcp.db.test."] {
        assert_eq!(answers(name).await, 0, "{name}");
    }
    assert_eq!(zone.0.lock().unwrap().len(), asked);
    for name in ["h0.wild.test.", "db.test.", "_mongodb._tcp.db.test."] {
        assert_eq!(answers(name).await, 1, "{name}");
    }
    let summary = rig.supervisor.summary().to_string();
    assert!(summary.contains("dns.wildcard_queries") && summary.contains("an endpoint for every host"), "{summary}");
}

#[tokio::test(start_paused = true)]
async fn records_are_passed_on_within_their_bound() {
    let (rig, _) = with_zone("[{ host: '*.size.test', port: 1 }]", &[("dns.record_bytes", "512")]);
    assert_eq!(exchange(&rig, &query("512.size.test.", RecordType::TXT)).await.answers.len(), 512);
    assert_eq!(ask(&rig, "513.size.test.", RecordType::TXT).await.0, ResponseCode::ServFail);
}

#[tokio::test]
async fn answers_that_wait_are_bounded_and_hold_up_no_others() {
    let figures = [("dns.pending_answers", "4"), ("dns.lookup", "1m")];
    let (rig, _) = with_zone("[{ host: silent.test, port: 1 }]", &figures);
    let (server, client) =
        (UdpSocket::bind("127.0.0.1:0").await.unwrap(), UdpSocket::bind("127.0.0.1:0").await.unwrap());
    client.connect(server.local_addr().unwrap()).await.unwrap();
    let clients_side = async {
        for kind in [RecordType::TXT, RecordType::TXT, RecordType::TXT, RecordType::A] {
            client.send(&query("silent.test.", kind)).await.unwrap();
        }
        for code in [ResponseCode::ServFail, ResponseCode::NoError] {
            let mut answer = [0; 512];
            let length = client.recv(&mut answer).await.unwrap();
            assert_eq!(Message::from_vec(&answer[..length]).unwrap().metadata.response_code, code);
        }
    };
    tokio::select! {
        never = rig.supervisor.serve_datagrams(&server) => never,
        done = tokio::time::timeout(Duration::from_secs(50), clients_side) => done.unwrap(),
    }
    assert_eq!(rig.reading("dns.pending_answers").in_use, 2);
}
