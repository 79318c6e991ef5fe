//! These tests cover what a reload does to open connections, requests and sessions.

use weir_limits::{Layer, Settings};
use weir_net::NetworkConfig;
use weir_policy::Policy;

use super::harness::{Peer, TestHarness, get_request, policy_allowing, run_until_idle, status_of};
use super::websocket_peers::{
    CLOSE, POLICY_VIOLATION, RawWebSocket, SERVICE_RESTART, TEXT, WebSocketPair, close_message,
    frame, server_frame,
};
use crate::Generation;

const ENDPOINT_A: &str = "{ host: a.test, port: 80, protocol: rest, enforcement: enforce, \
     access: read-write }";
const ENDPOINT_B: &str = "{ host: b.test, port: 80, protocol: rest, enforcement: enforce, \
     access: read-write }";
const EVENT_STREAM_HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\
         Transfer-Encoding: chunked\r\n\r\n";
const NO_CONTENT: &str = "HTTP/1.1 204 No Content\r\n\r\n";

fn harness_with(endpoints: &[&str]) -> TestHarness {
    TestHarness::with_endpoints(&format!("[{}]", endpoints.join(", ")), &[])
}

fn reload_with(
    harness: &TestHarness,
    endpoints: &[&str],
    settings: &Settings,
    network: NetworkConfig,
) {
    let text = policy_allowing(&format!("[{}]", endpoints.join(", ")));
    let policy = Policy::parse("new.yaml", text.as_bytes(), settings).unwrap();
    harness
        .supervisor
        .reload(Generation::from_policy(policy), settings, network);
}

async fn reload(harness: &TestHarness, endpoints: &[&str]) {
    reload_with(
        harness,
        endpoints,
        &Settings::default(),
        NetworkConfig::default(),
    );
    run_until_idle().await;
}

async fn idle_client(harness: &mut TestHarness, host: &str) -> Peer {
    let (mut client, mut upstream) = harness.start_get(host).await;
    upstream.send(NO_CONTENT).await;
    client.expect(NO_CONTENT).await;
    client
}

async fn start_event_stream(harness: &mut TestHarness, host: &str) -> (Peer, Peer) {
    let (mut client, mut upstream) = harness.start_get(host).await;
    upstream.send(EVENT_STREAM_HEAD).await;
    client.read_head().await;
    (client, upstream)
}

#[tokio::test(start_paused = true)]
async fn a_reload_closes_only_what_it_denies() {
    let mut harness = harness_with(&[ENDPOINT_A, ENDPOINT_B]);
    let (mut events, mut source) = start_event_stream(&mut harness, "a.test").await;
    let mut socket = WebSocketPair::open(&mut harness, "a.test").await;
    let (mut revoked, mut revoked_source) = start_event_stream(&mut harness, "b.test").await;
    let mut kept = idle_client(&mut harness, "a.test").await;
    let mut closed = idle_client(&mut harness, "b.test").await;
    let mut unused = harness.connect("b.test").await;
    reload(
        &harness,
        &[ENDPOINT_A, &ENDPOINT_B.replace("b.test", "c.test")],
    )
    .await;

    // The three connections that remain are those to a.test.
    assert_eq!(harness.meter("egress.connections").in_use, 3);
    for peer in [&mut revoked, &mut revoked_source, &mut closed, &mut unused] {
        assert_eq!(peer.read_to_end().await, "");
    }
    source.send("2\r\nok\r\n").await;
    events.expect("2\r\nok\r\n").await;
    socket.send_from_client("hi").await;
    socket.expect_at_server("hi").await;
    // A reload empties the pool of upstream connections, so this request dials a new one.
    kept.send(get_request("a.test")).await;
    assert_eq!(
        harness.accept_upstream().await.read_head().await,
        get_request("a.test")
    );
    let (_, head) = harness.try_connect("b.test").await;
    assert!(head.starts_with("HTTP/1.1 403 "));
    harness.connect("c.test").await;
    // Each of the three hosts has been resolved once.
    assert_eq!(
        harness.lookups.lock().unwrap().len(),
        3,
        "nothing is resolved again"
    );
}

#[tokio::test(start_paused = true)]
async fn a_revoked_request_without_a_response_gets_403() {
    let mut harness = harness_with(&[ENDPOINT_A]);
    let (mut client, mut upstream) = harness.start_get("a.test").await;
    let mut next = idle_client(&mut harness, "a.test").await;
    reload(
        &harness,
        &[&ENDPOINT_A.replace(" }", ", deny_rules: [{ method: GET }] }")],
    )
    .await;
    assert_eq!(
        (
            client.read_error_status().await,
            upstream.read_to_end().await
        ),
        (403, String::new())
    );
    next.send(get_request("a.test")).await;
    assert_eq!(next.read_error_status().await, 403);
}

#[tokio::test(start_paused = true)]
async fn a_slow_body_is_evaluated_under_the_new_policy() {
    let rules = |method| {
        ENDPOINT_A.replace("rest", "json-rpc").replace(
            "access: read-write",
            &format!("rules: [{{ allow: {{ method: {method} }} }}]"),
        )
    };
    let harness = harness_with(&[&rules("old")]);
    let body = r#"{"jsonrpc":"2.0","method":"old"}"#;
    let mut client = harness.connect("a.test").await;
    let headers = format!(
        "Host: a.test\r\nContent-Type: application/json\r\nContent-Length: {}",
        body.len()
    );
    client
        .send(format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n"))
        .await;
    run_until_idle().await;
    reload(&harness, &[&rules("new")]).await;
    client.send(body).await;
    // The body is a notification, which has no id, so its denial is a 403 and not a JSON-RPC error.
    assert!(client.read_head().await.starts_with("HTTP/1.1 403 "));
    assert!(!harness.has_dialed().await);
}

#[tokio::test(start_paused = true)]
async fn a_slow_push_is_evaluated_under_the_new_ref_rules() {
    let refs = |pattern| {
        ENDPOINT_A.replace(
            " }",
            &format!(", git: {{ push: ['refs/heads/{pattern}'] }} }}"),
        )
    };
    let harness = harness_with(&[&refs("**")]);
    let line = format!("{} {} refs/heads/main\0", "0".repeat(40), "1".repeat(40));
    let mut client = harness.connect("a.test").await;
    client
        .send(
            "POST /r/git-receive-pack HTTP/1.1\r\nHost: a.test\r\n\
         Content-Length: 999\r\n\r\n",
        )
        .await;
    run_until_idle().await;
    reload(&harness, &[&refs("agent/**")]).await;
    client
        .send(format!("{:04x}{line}0000", line.len() + 4))
        .await;
    assert_eq!(
        (client.read_error_status().await, harness.has_dialed().await),
        (403, false)
    );
}

#[tokio::test(start_paused = true)]
async fn an_open_stream_lists_the_tools_of_the_policy_in_force() {
    let tools = |tool| {
        let rules = format!("rules: [{{ allow: {{ method: tools/call, tool: {tool} }} }}]");
        ENDPOINT_A
            .replace("rest", "mcp")
            .replace("access: read-write", &rules)
    };
    let mut harness = harness_with(&[&tools("old")]);
    let mut client = harness.connect("a.test").await;
    client
        .send(
            "GET / HTTP/1.1\r\nHost: a.test\r\nAccept: text/event-stream\r\n\
         Connection: close\r\n\r\n",
        )
        .await;
    let mut upstream = harness.accept_upstream().await;
    upstream.read_head().await;
    upstream
        .send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        .await;
    client.read_head().await;
    reload(&harness, &[&tools("new")]).await;
    upstream
        .send("data: {\"result\":{\"tools\":[{\"name\":\"old\"},{\"name\":\"new\"}]}}\n\n")
        .await;
    drop(upstream);
    let listed = client.read_to_end().await;
    assert!(listed.contains(r#"[{"name":"new"}]"#), "{listed}");
}

#[tokio::test(start_paused = true)]
async fn a_revoked_websocket_ends_with_1012_between_two_frames() {
    for endpoint in [
        ENDPOINT_A.to_owned(),
        ENDPOINT_A.replace("rest", "websocket"),
    ] {
        let mut harness = harness_with(&[&endpoint]);
        let RawWebSocket {
            mut client,
            mut upstream,
        } = RawWebSocket::open(&mut harness, "a.test").await;
        // The reload happens when the first frame lacks its last byte.
        let first_frame = server_frame(TEXT, "hi");
        let (start, last_byte) = first_frame.split_at(first_frame.len() - 1);
        upstream.send(start).await;
        client.expect(start).await;
        reload(&harness, &[ENDPOINT_B]).await;

        upstream
            .send([last_byte, &server_frame(TEXT, "x")].concat())
            .await;
        client
            .expect(
                [
                    last_byte,
                    &server_frame(CLOSE, SERVICE_RESTART.to_be_bytes()),
                ]
                .concat(),
            )
            .await;
        upstream
            .expect(frame(CLOSE, SERVICE_RESTART.to_be_bytes()))
            .await;
        assert_eq!(client.read_to_end().await, "", "{endpoint}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_websocket_that_stays_open_obeys_the_new_rules() {
    let parsed = ENDPOINT_A.replace("rest", "websocket");
    let mut harness = harness_with(&[&parsed, ENDPOINT_B]);
    let mut inspected = WebSocketPair::open(&mut harness, "a.test").await;
    let mut passthrough = WebSocketPair::open(&mut harness, "b.test").await;
    // `read-only` allows the upgrade but no text. Rules are attached to a session only at its
    // upgrade, so the session that had none is closed, and its client has to reconnect.
    let listen_only = parsed.replace("read-write", "read-only");
    reload(
        &harness,
        &[&listen_only, &listen_only.replace("a.test", "b.test")],
    )
    .await;
    passthrough
        .expect_at_client(close_message(SERVICE_RESTART))
        .await;
    assert!(inspected.is_client_idle().await);
    inspected.send_from_client("hi").await;
    inspected
        .expect_at_client(close_message(POLICY_VIOLATION))
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_ends_when_it_would_have_to_be_inspected() {
    let tunnel = "{ host: a.test, port: 80, tls: skip }";
    let mut harness = harness_with(&[tunnel]);
    let mut client = harness.connect("a.test").await;
    let mut upstream = harness.accept_upstream().await;
    reload(&harness, &[tunnel, ENDPOINT_B]).await;
    client.send("on").await;
    upstream.expect("on").await;
    reload(&harness, &[ENDPOINT_A]).await;
    assert_eq!(
        (client.read_to_end().await, upstream.read_to_end().await),
        (String::new(), String::new())
    );
    assert_eq!(harness.meter("egress.connections").in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn an_address_is_checked_again() {
    let mut harness = harness_with(&[ENDPOINT_A]);
    // A pin is the operator's fixed address for a name, and may be a loopback address. The second
    // reload removes it.
    let pins = [(
        weir_l7::Host::parse("a.test").unwrap(),
        [127, 0, 0, 1].into(),
    )]
    .into();
    reload_with(
        &harness,
        &[ENDPOINT_A],
        &Settings::default(),
        NetworkConfig {
            pins,
            ..NetworkConfig::default()
        },
    );
    let (mut client, _upstream) = start_event_stream(&mut harness, "a.test").await;
    reload(&harness, &[ENDPOINT_A]).await;
    assert_eq!(
        client.read_to_end().await,
        "",
        "loopback is open only under a pin"
    );
}

#[tokio::test(start_paused = true)]
async fn a_narrowed_budget_counts_outstanding_permits() {
    let mut harness = harness_with(&[ENDPOINT_A, ENDPOINT_B]);
    let mut settings = Settings::default();
    let mut open = Vec::new();
    for host in ["a.test", "a.test", "b.test"] {
        open.push(start_event_stream(&mut harness, host).await);
    }
    settings
        .set(Layer::Operator, "egress.connections", "2")
        .unwrap();
    settings
        .set(Layer::Operator, "egress.connection_waiters", "0")
        .unwrap();
    reload_with(
        &harness,
        &[ENDPOINT_A, ENDPOINT_B],
        &settings,
        NetworkConfig::default(),
    );
    // Lowering the limit closes nothing. A new connection is admitted once fewer than two are open.
    for (expected, in_use) in [(503, 3), (503, 2), (200, 1)] {
        run_until_idle().await;
        assert_eq!(harness.meter("egress.connections").in_use, in_use);
        let (_, head) = harness.try_connect("b.test").await;
        assert_eq!(status_of(&head), expected);
        open.pop();
    }
}

#[tokio::test(start_paused = true)]
async fn a_revoked_request_whose_response_head_is_withheld_by_a_filter_gets_403() {
    let rules = "rules: [{ allow: { method: tools/call, tool: a } }]";
    let mut harness = harness_with(&[&ENDPOINT_A
        .replace("rest", "mcp")
        .replace("access: read-write", rules)]);
    let mut client = harness.connect("a.test").await;
    let body = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;
    client
        .send(format!(
            "POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ))
        .await;
    let mut upstream = harness.accept_upstream().await;
    // A JSON tool list is buffered with its head until it is complete, so the client has nothing
    // yet.
    upstream
        .send("HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\r\n{")
        .await;
    run_until_idle().await;

    reload(&harness, &[ENDPOINT_B]).await;
    assert_eq!(client.read_error_status().await, 403);
}
