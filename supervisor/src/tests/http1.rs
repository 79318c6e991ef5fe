//! These tests cover HTTP/1 forwarding: what reaches the upstream, and what comes back to the
//! client.

use super::harness::{TestHarness, get_request};
use crate::ListenerKind;

const EMPTY_RESPONSE: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

#[tokio::test(start_paused = true)]
async fn interim_responses_are_counted() {
    const HINT: &str = "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n";
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    // By default, 16 interim responses may precede the final one.
    upstream.send(HINT.repeat(16) + EMPTY_RESPONSE).await;
    client.expect(HINT.repeat(16) + EMPTY_RESPONSE).await;

    client.send(get_request("rest.test")).await;
    upstream.read_head().await;
    upstream.send(HINT.repeat(17) + EMPTY_RESPONSE).await;
    client.expect(HINT.repeat(16)).await;
    client
        .expect_limit_error(502, "http.interim_responses")
        .await;
}

#[tokio::test(start_paused = true)]
async fn an_upstream_is_shared_unless_it_was_authenticated() {
    let mut harness = TestHarness::new(&[]);
    let (mut first, mut upstream) = harness.start_get("rest.test").await;
    upstream.send(EMPTY_RESPONSE).await;
    first.expect(EMPTY_RESPONSE).await;

    // The second client reuses the first one's upstream. NTLM authenticates a whole connection, so
    // from then on it is the second client's alone, and the first needs a new one.
    let mut second = harness.connect("rest.test").await;
    for request in [
        get_request("rest.test").replace("\r\n\r\n", "\r\nAuthorization: NTLM abc\r\n\r\n"),
        get_request("rest.test"),
    ] {
        second.send(&request).await;
        upstream.expect(&request).await;
        upstream.send(EMPTY_RESPONSE).await;
        second.expect(EMPTY_RESPONSE).await;
    }
    first.send(get_request("rest.test")).await;
    harness
        .accept_upstream()
        .await
        .expect(get_request("rest.test"))
        .await;
}

#[tokio::test(start_paused = true)]
async fn only_an_idempotent_request_is_retried_when_a_pooled_upstream_has_closed() {
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send(EMPTY_RESPONSE).await;
    client.expect(EMPTY_RESPONSE).await;

    client.send(get_request("rest.test")).await;
    upstream.read_head().await;
    drop(upstream);
    let mut upstream = harness.accept_upstream().await;
    upstream.expect(get_request("rest.test")).await;
    upstream.send(EMPTY_RESPONSE).await;
    client.expect(EMPTY_RESPONSE).await;

    client
        .send(get_request("rest.test").replace("GET", "POST"))
        .await;
    upstream.read_head().await;
    drop(upstream);
    assert_eq!(client.read_error_status().await, 502);
    assert!(!harness.has_dialed().await);
}

#[tokio::test(start_paused = true)]
async fn an_early_response_reaches_a_client_that_is_still_sending() {
    let mut harness = TestHarness::new(&[]);
    let mut client = harness.connect("rest.test").await;
    client
        .send("PUT / HTTP/1.1\r\nHost: rest.test\r\nContent-Length: 99\r\n\r\nstart")
        .await;
    harness
        .accept_upstream()
        .await
        .send("HTTP/1.1 413 No\r\nContent-Length: 0\r\n\r\n")
        .await;
    // The rest of the request's body is unread, so the client's connection cannot be kept alive.
    assert_eq!(
        client.read_to_end().await,
        "HTTP/1.1 413 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
    );
}

#[tokio::test(start_paused = true)]
async fn a_half_closed_client_still_gets_its_response() {
    let mut harness = TestHarness::new(&[]);
    let mut client = harness.connect("plain.test").await;
    client.send("GET / HTTP/1.0\r\n\r\n").await;
    client.half_close().await;
    let mut upstream = harness.accept_upstream().await;
    upstream.expect(get_request("plain.test")).await;
    upstream
        .send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n")
        .await;
    // HTTP/1.0 has no chunks, so the body ends when the connection closes.
    assert_eq!(
        client.read_to_end().await,
        "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nhi"
    );
}

#[tokio::test(start_paused = true)]
async fn a_half_closed_client_gets_a_response_however_slow() {
    // A silence of more than 2 seconds (`http.half_closed_wait`) makes the supervisor probe the
    // client with the first byte of a status line. That byte must not arrive twice.
    for (seconds, interim) in [(3, ""), (600, ""), (3, "HTTP/1.1 103 Early Hints\r\n\r\n")] {
        let mut harness = TestHarness::new(&[]);
        let (mut client, mut upstream) = harness.start_get("rest.test").await;
        client.half_close().await;
        for response in [interim, "HTTP/1.1 204 No Content\r\n\r\n"] {
            tokio::time::sleep(std::time::Duration::from_secs(seconds)).await;
            upstream.send(response).await;
        }
        assert_eq!(
            client.read_to_end().await,
            format!("{interim}HTTP/1.1 204 No Content\r\n\r\n")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_response_to_a_half_closed_client_times_out() {
    // Once the response has begun, a silence longer than the limit cuts it off.
    for (silence, expected) in [(59, "ab"), (61, "a")] {
        let mut harness = TestHarness::new(&[("http.half_closed_wait", "1m")]);
        let (mut client, mut upstream) = harness.start_get("rest.test").await;
        client.half_close().await;
        upstream
            .send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\na")
            .await;
        tokio::time::sleep(std::time::Duration::from_secs(silence)).await;
        if silence < 60 {
            upstream.send("b").await;
        }
        client.read_head().await;
        assert_eq!(client.read_to_end().await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_field_value_that_is_not_utf8_is_passed_on() {
    let mut harness = TestHarness::new(&[]);
    let request = b"GET / HTTP/1.1\r\nHost: rest.test\r\nCookie: name=Ren\xe9\r\n\r\n";
    let mut client = harness.connect("rest.test").await;
    client.send(request).await;
    harness.accept_upstream().await.expect(request).await;
}

#[tokio::test(start_paused = true)]
async fn a_suggested_rule_allows_one_path_and_no_pattern() {
    let endpoint = "{ host: a.test, port: 80, protocol: rest, enforcement: enforce, \
         rules: [RULE] }";
    let harness = TestHarness::with_endpoints(
        &format!("[{endpoint}]").replace("RULE", "{ allow: { method: GET, path: /a } }"),
        &[],
    );
    let mut client = harness.connect("a.test").await;
    client
        .send("GET /** HTTP/1.1\r\nHost: a.test\r\n\r\n")
        .await;
    let message = client.read_error_body().await["message"]
        .as_str()
        .unwrap()
        .to_owned();
    // The suggested rule escapes each `*`, which would otherwise be a wildcard. YAML's double
    // quotes then double each backslash.
    assert!(message.contains(r#"path: "/\\*\\*" }"#), "{message}");
}

#[tokio::test(start_paused = true)]
async fn a_switch_of_protocol_needs_both_sides_and_keeps_early_bytes() {
    const SWITCH: &str = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n\
         Upgrade: websocket\r\n\r\n";
    let mut harness = TestHarness::new(&[]);
    // This request did not ask for an upgrade, so the 101 is the upstream's error.
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send(SWITCH).await;
    assert_eq!(client.read_error_status().await, 502);

    let mut client = harness.connect("plain.test").await;
    client
        .send(
            "GET / HTTP/1.1\r\nHost: plain.test\r\nConnection: Upgrade\r\n\
         Upgrade: websocket\r\n\r\n",
        )
        .await;
    let mut upstream = harness.accept_upstream().await;
    upstream.read_head().await;
    // A WebSocket text frame arrives in the same write as the 101 response.
    upstream
        .send([SWITCH.as_bytes(), b"\x81\x02hi"].concat())
        .await;
    client
        .expect([SWITCH.as_bytes(), b"\x81\x02hi"].concat())
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_denial_gives_its_reason_and_a_hint() {
    let harness = TestHarness::new(&[]);
    let mut client = harness.open_connection(ListenerKind::Proxy);
    client
        .send("DELETE http://rest.test/a?token=secret HTTP/1.1\r\nHost: rest.test\r\n\r\n")
        .await;
    let (status, error) = client.read_error().await;
    assert_eq!(
        (status, &error["error"], &error["rule"]),
        (403, &"policy_denied".into(), &"DELETE /a".into())
    );
    // rest.test is `read-write`, which excludes DELETE, and is on line 4 of the harness's policy.
    assert!(
        error["message"]
            .as_str()
            .unwrap()
            .contains("set `access: full` on the endpoint at line 4"),
        "{error}"
    );
    // A query may contain a secret, so it is never repeated.
    assert!(!format!("{error}{}", harness.summary()).contains("secret"));
    assert!(!harness.has_dialed().await);
}
