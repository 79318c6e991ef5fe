//! These tests cover where protocols other than HTTP are relayed, and where they are rejected.

use super::harness::{TestHarness, seconds_taken, timed};
use super::http2_peers::empty_settings;

const ENDPOINTS: &str = "[{ host: plain.test, ports: [25, 80] }, { host: rest.test, ports: \
         [25, 80], protocol: rest, access: full }]";

fn new_harness() -> TestHarness {
    TestHarness::with_endpoints(ENDPOINTS, &[])
}

#[tokio::test(start_paused = true)]
async fn an_upstream_may_speak_first_where_no_protocol_is_set() {
    let mut harness = new_harness();
    let mut client = harness.connect("plain.test:25").await;
    let mut upstream = harness.accept_upstream().await;
    upstream.send("220 ready\r\n").await;
    client.expect("220 ready\r\n").await;
    client.send("QUIT\r\n").await;
    upstream.expect("QUIT\r\n").await;
}

#[tokio::test(start_paused = true)]
async fn a_server_first_protocol_is_rejected_where_rules_apply() {
    let mut harness = new_harness();
    let mut client = harness.connect("rest.test:25").await;
    let (mut upstream, waited) = timed(harness.accept_upstream()).await;
    upstream.send("220 ready\r\n").await;
    assert_eq!(
        waited, 1,
        "the upstream is dialed once the client has been silent for a second"
    );
    assert_eq!(seconds_taken(client.expect_end()).await, 0);
    assert!(
        harness
            .summary()
            .contains("set `tls: skip` on the endpoint"),
        "{}",
        harness.summary()
    );
}

#[tokio::test(start_paused = true)]
async fn a_slow_http_client_is_served_even_if_the_greeting_probe_closed() {
    let mut harness = new_harness();
    let mut client = harness.connect("rest.test:25").await;
    // The client is silent, so the upstream is dialed to see whether it speaks first.
    drop(harness.accept_upstream().await);
    assert!(client.is_silent().await);
    let request = "GET / HTTP/1.1\r\nHost: rest.test:25\r\n\r\n";
    client.send(request).await;
    harness.accept_upstream().await.expect(request).await;
}

#[tokio::test(start_paused = true)]
async fn another_protocol_is_rejected_at_once_under_rules_and_on_web_ports() {
    for destination in ["rest.test:25", "plain.test:80"] {
        let harness = new_harness();
        let mut client = harness.connect(destination).await;
        client.send("*1\r\n$4\r\nPING\r\n").await;
        let ((status, error), waited) = timed(client.read_error()).await;
        assert_eq!(
            (status, &error["error"], waited),
            (403, &"unsupported_l7_protocol".into(), 0)
        );
        assert!(harness.summary().contains("`tls: skip`"));
    }
}

#[tokio::test(start_paused = true)]
async fn http_with_any_method_is_parsed_and_never_relayed() {
    let mut harness = new_harness();
    let mut client = harness.connect("plain.test:25").await;
    let _upstream = harness.accept_upstream().await;
    client
        .send("PROPFIND / HTTP/1.1\r\nHost: elsewhere.test\r\n\r\n")
        .await;
    assert_eq!(
        client.read_error_body().await["error"],
        "request_authority_mismatch"
    );

    // A request line that arrives in pieces looks at first like a command of another protocol.
    let mut client = harness.connect("plain.test:25").await;
    let mut upstream = harness.accept_upstream().await;
    client.send("PROP").await;
    upstream.expect("PROP").await;
    client
        .send("FIND / HTTP/1.1\r\nHost: elsewhere.test\r\n\r\n")
        .await;
    assert_eq!(upstream.read_to_end().await, "");
    assert!(harness.summary().contains("turned out to carry HTTP"));
}

#[tokio::test(start_paused = true)]
async fn the_preface_of_an_http2_server_is_not_taken_for_a_greeting() {
    let mut harness = new_harness();
    let mut client = harness.connect("plain.test:25").await;
    let mut upstream = harness.accept_upstream().await;
    // Some HTTP/2 servers send SETTINGS at once. Passing that on would start an uninspected relay.
    upstream.send(empty_settings()).await;
    assert!(client.is_silent().await);
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_to_another_protocol_is_forwarded_only_where_nothing_inspects() {
    let request = |host: &str, upgrade: &str| {
        format!("POST /attach HTTP/1.1\r\nHost: {host}\r\n{upgrade}\r\n")
    };
    let upgrade = |protocol: &str| format!("Connection: Upgrade\r\nUpgrade: {protocol}\r\n");
    let switch = format!("HTTP/1.1 101 UPGRADED\r\n{}\r\n", upgrade("tcp"));

    let mut harness = new_harness();
    let mut client = harness.connect("plain.test").await;
    let mut upstream = harness.accept_upstream().await;
    client.send(request("plain.test", &upgrade("tcp"))).await;
    upstream
        .expect(request("plain.test", &upgrade("tcp")))
        .await;
    upstream.send(format!("{switch}$ ")).await;
    client.expect(format!("{switch}$ ")).await;
    client.send("ls\n").await;
    upstream.expect("ls\n").await;

    // rest.test has rules, and `h2c` and TLS could carry HTTP past the parser. In each case the
    // upgrade is removed from the request, which makes the 101 an error.
    for (host, protocol) in [
        ("rest.test", "tcp"),
        ("plain.test", "h2c"),
        ("plain.test", "tcp, TLS/1.2"),
    ] {
        let mut client = harness.connect(host).await;
        client.send(request(host, &upgrade(protocol))).await;
        let mut upstream = harness.accept_upstream().await;
        upstream.expect(request(host, "")).await;
        upstream.send(&switch).await;
        assert_eq!(client.read_error_status().await, 502, "{host} {protocol}");
    }
}
