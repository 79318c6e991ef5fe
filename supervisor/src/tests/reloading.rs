//! Open traffic under a reload.

use weir_limits::{Layer, Settings};
use weir_net::NetworkConfig;
use weir_policy::Policy;

use super::rig::{Peer, Rig, get, settle};
use crate::Generation;

const A: &str = "{ host: a.test, port: 80, protocol: rest, enforcement: enforce, access: read-write }";
const B: &str = "{ host: b.test, port: 80, protocol: rest, enforcement: enforce, access: read-write }";
const STREAM: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
const EMPTY: &str = "HTTP/1.1 204 No Content\r\n\r\n";
const SWITCH: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
const TEXT: [u8; 8] = [0x81, 0x82, 0, 0, 0, 0, b'h', b'i'];
const RESTART: [u8; 4] = [0x88, 2, 0x03, 0xf4];

fn rig(endpoints: &[&str]) -> Rig {
    Rig::with_endpoints(&format!("[{}]", endpoints.join(", ")), &[])
}

fn load(rig: &Rig, endpoints: &[&str], settings: &Settings, network: NetworkConfig) {
    let entry = format!("{{ binaries: [{{ path: '/**' }}], endpoints: [{}] }}", endpoints.join(", "));
    let policy =
        Policy::parse("new.yaml", format!("version: 1\nnetwork_policies:\n  all: {entry}").as_bytes(), settings);
    rig.supervisor.reload(Generation::of(policy.unwrap()), settings, network);
}

async fn reload(rig: &Rig, endpoints: &[&str]) {
    load(rig, endpoints, &Settings::default(), NetworkConfig::default());
    settle().await;
}

async fn idle(rig: &mut Rig, host: &str) -> Peer {
    let (mut client, mut origin) = rig.asked(host).await;
    origin.send(EMPTY).await;
    client.expect(EMPTY).await;
    client
}

async fn streaming(rig: &mut Rig, host: &str) -> (Peer, Peer) {
    let (mut client, mut origin) = rig.asked(host).await;
    origin.send(STREAM).await;
    client.head().await;
    (client, origin)
}

async fn upgraded(rig: &mut Rig, host: &str) -> (Peer, Peer) {
    let key = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n";
    let mut client = rig.connect(host).await;
    client.send(format!("GET / HTTP/1.1\r\nHost: {host}\r\n{key}{SWITCH}\r\n")).await;
    let mut origin = rig.origin().await;
    origin.head().await;
    let accept = "Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n";
    origin.send(format!("HTTP/1.1 101 Switching Protocols\r\n{accept}{SWITCH}\r\n")).await;
    assert!(client.head().await.starts_with("HTTP/1.1 101 "));
    (client, origin)
}

#[tokio::test(start_paused = true)]
async fn a_reload_closes_only_what_it_denies() {
    let mut rig = rig(&[A, B]);
    let (mut events, mut source) = streaming(&mut rig, "a.test").await;
    let (mut socket, mut server) = upgraded(&mut rig, "a.test").await;
    let (mut cut, mut its_source) = streaming(&mut rig, "b.test").await;
    let (mut kept, mut closed) = (idle(&mut rig, "a.test").await, idle(&mut rig, "b.test").await);
    let mut unused = rig.connect("b.test").await;
    reload(&rig, &[A, &B.replace("b.test", "c.test")]).await;

    assert_eq!(rig.reading("egress.connections").in_use, 3);
    for peer in [&mut cut, &mut its_source, &mut closed, &mut unused] {
        assert_eq!(peer.rest().await, "");
    }
    source.send("2\r\nok\r\n").await;
    events.expect("2\r\nok\r\n").await;
    socket.send(TEXT).await;
    server.expect(TEXT).await;
    kept.send(get("a.test")).await;
    assert_eq!(rig.origin().await.head().await, get("a.test"));
    assert!(rig.try_connect("b.test").await.1.starts_with("HTTP/1.1 403 "));
    rig.connect("c.test").await;
    assert_eq!(rig.lookups.lock().unwrap().len(), 3, "nothing is resolved again");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_has_no_answer_yet_is_told_why() {
    let mut rig = rig(&[A]);
    let (mut client, mut origin) = rig.asked("a.test").await;
    let mut next = idle(&mut rig, "a.test").await;
    reload(&rig, &[&A.replace(" }", ", deny_rules: [{ method: GET }] }")]).await;
    assert_eq!((client.refusal().await.0, origin.rest().await), (403, String::new()));
    next.send(get("a.test")).await;
    assert_eq!(next.refusal().await.0, 403);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_was_slow_to_come_is_judged_by_the_policy_that_it_meets() {
    let rules = |method| {
        A.replace("rest", "json-rpc")
            .replace("access: read-write", &format!("rules: [{{ allow: {{ method: {method} }} }}]"))
    };
    let (rig, body) = (rig(&[&rules("old")]), r#"{"jsonrpc":"2.0","method":"old"}"#);
    let mut client = rig.connect("a.test").await;
    let fields = format!("Host: a.test\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
    client.send(format!("POST / HTTP/1.1\r\n{fields}\r\n\r\n")).await;
    settle().await;
    reload(&rig, &[&rules("new")]).await;
    client.send(body).await;
    assert!(client.head().await.starts_with("HTTP/1.1 403 "));
    assert!(!rig.has_dialled().await);
}

#[tokio::test(start_paused = true)]
async fn a_push_that_was_slow_to_come_is_held_to_the_refs_that_it_meets() {
    let refs = |pattern| A.replace(" }", &format!(", git: {{ push: ['refs/heads/{pattern}'] }} }}"));
    let (rig, line) = (rig(&[&refs("**")]), format!("{} {} refs/heads/main\0", "0".repeat(40), "1".repeat(40)));
    let mut client = rig.connect("a.test").await;
    client.send("POST /r/git-receive-pack HTTP/1.1\r\nHost: a.test\r\nContent-Length: 999\r\n\r\n").await;
    settle().await;
    reload(&rig, &[&refs("agent/**")]).await;
    client.send(format!("{:04x}{line}0000", line.len() + 4)).await;
    assert_eq!((client.refusal().await.0, rig.has_dialled().await), (403, false));
}

#[tokio::test(start_paused = true)]
async fn an_open_stream_lists_the_tools_of_the_policy_in_force() {
    let tools = |tool| {
        let rules = format!("rules: [{{ allow: {{ method: tools/call, tool: {tool} }} }}]");
        A.replace("rest", "mcp").replace("access: read-write", &rules)
    };
    let mut rig = rig(&[&tools("old")]);
    let mut client = rig.connect("a.test").await;
    client.send("GET / HTTP/1.1\r\nHost: a.test\r\nAccept: text/event-stream\r\nConnection: close\r\n\r\n").await;
    let mut origin = rig.origin().await;
    origin.head().await;
    origin.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n").await;
    client.head().await;
    reload(&rig, &[&tools("new")]).await;
    origin.send("data: {\"result\":{\"tools\":[{\"name\":\"old\"},{\"name\":\"new\"}]}}\n\n").await;
    drop(origin);
    let listed = client.rest().await;
    assert!(listed.contains(r#"[{"name":"new"}]"#), "{listed}");
}

#[tokio::test(start_paused = true)]
async fn a_revoked_websocket_ends_with_1012_between_two_frames() {
    for endpoint in [A.to_owned(), A.replace("rest", "websocket")] {
        let mut rig = rig(&[&endpoint]);
        let (mut client, mut origin) = upgraded(&mut rig, "a.test").await;
        origin.send([0x81, 2, b'h']).await;
        client.expect([0x81, 2, b'h']).await;
        reload(&rig, &[B]).await;
        origin.send([b'i', 0x81, 1, b'x']).await;
        client.expect([&b"i"[..], &RESTART].concat()).await;
        origin.expect([0x88, 0x82, 0, 0, 0, 0, 0x03, 0xf4]).await;
        assert_eq!(client.rest().await, "", "{endpoint}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_websocket_that_stays_open_obeys_the_new_rules() {
    let parsed = A.replace("rest", "websocket");
    let mut rig = rig(&[&parsed, B]);
    let (mut client, _origin) = upgraded(&mut rig, "a.test").await;
    let (mut unparsed, _its_origin) = upgraded(&mut rig, "b.test").await;
    let listen_only = parsed.replace("read-write", "read-only");
    reload(&rig, &[&listen_only, &listen_only.replace("a.test", "b.test")]).await;
    unparsed.expect(RESTART).await;
    assert!(client.is_quiet().await);
    client.send(TEXT).await;
    client.expect([0x88, 2, 0x03, 0xf0]).await;
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_ends_when_it_would_have_to_be_inspected() {
    let tunnel = "{ host: a.test, port: 80, tls: skip }";
    let mut rig = rig(&[tunnel]);
    let (mut client, mut origin) = (rig.connect("a.test").await, rig.origin().await);
    reload(&rig, &[tunnel, B]).await;
    client.send("on").await;
    origin.expect("on").await;
    reload(&rig, &[A]).await;
    assert_eq!((client.rest().await, origin.rest().await), (String::new(), String::new()));
    assert_eq!(rig.reading("egress.connections").in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn an_address_is_checked_again() {
    let mut rig = rig(&[A]);
    let pins = [(weir_l7::Host::parse("a.test").unwrap(), [127, 0, 0, 1].into())].into();
    load(&rig, &[A], &Settings::default(), NetworkConfig { pins, ..NetworkConfig::default() });
    let (mut client, _origin) = streaming(&mut rig, "a.test").await;
    reload(&rig, &[A]).await;
    assert_eq!(client.rest().await, "", "loopback is open only under a pin");
}

#[tokio::test(start_paused = true)]
async fn a_narrowed_budget_counts_the_permits_that_are_out() {
    let (mut rig, mut settings) = (rig(&[A, B]), Settings::default());
    let mut open = Vec::new();
    for host in ["a.test", "a.test", "b.test"] {
        open.push(streaming(&mut rig, host).await);
    }
    settings.set(Layer::Operator, "egress.connections", "2").unwrap();
    settings.set(Layer::Operator, "egress.connection_waiters", "0").unwrap();
    load(&rig, &[A, B], &settings, NetworkConfig::default());
    for (expected, in_use) in [("503", 3), ("503", 2), ("200", 1)] {
        settle().await;
        assert_eq!(rig.reading("egress.connections").in_use, in_use);
        assert_eq!(&rig.try_connect("b.test").await.1[9..12], expected);
        open.pop();
    }
}
