//! These tests cover credential injection into heads, bodies, signatures and WebSocket messages,
//! and redaction.
//!
//! The client has only a placeholder. The supervisor replaces it with the secret in requests to the
//! hosts that the secret is bound to, and does the reverse in responses.

use std::io::Write;

use futures_util::SinkExt;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use weir_credentials::{CredentialInputs, Credentials, InferenceConfig, ProviderConfig};
use weir_limits::Settings;
use weir_policy::Policy;

use super::harness::{Peer, TestHarness, run_until_idle, timed};
use super::websocket_peers::{
    ACCEPT, POLICY_VIOLATION, WebSocketPair, WebSocketPeer, upgrade_request, upgrade_response,
};
use crate::ListenerKind;

pub(super) const SECRET: &str = "canary-0123456789";
const PLACEHOLDER: &str = "openshell:resolve:env:v1_KEY";
const REST: &str = "port: 80, protocol: rest, enforcement: enforce, access: full";
const NO_CONTENT: &str = "HTTP/1.1 204 No Content\r\n\r\n";

/// Loads a provider profile and inference routes, with `secret` as the value of every environment
/// variable.
pub(super) async fn load_credentials(
    harness: &TestHarness,
    profile: Option<&str>,
    routes: Value,
    secret: &str,
) -> Credentials {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("p.yaml"), profile.unwrap_or_default()).unwrap();
    let provider: ProviderConfig =
        serde_json::from_value(json!({ "name": "p", "profile": "p.yaml" })).unwrap();
    let inference: InferenceConfig = serde_json::from_value(json!({ "route": routes })).unwrap();
    let setup = CredentialInputs {
        providers: &Vec::from_iter(profile.map(|_| provider)),
        provider_args: &[],
        inference: &inference,
        directory: directory.path(),
        state_dir: None,
        environment: &|_| Some(secret.into()),
        limits: &harness.resources().limits,
    };
    Credentials::load(&setup, &mut Policy::deny_all(&Settings::default()))
        .await
        .unwrap()
}

/// Starts a generation in which `KEY` and the AWS keys are bound to every host except other.test.
async fn attach_provider(harness: &TestHarness, secret: &str) {
    let variables = ["KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
    let listed = variables
        .map(|name| format!("{{ name: {name}, env_vars: [{name}] }}"))
        .join(", ");
    let hosts = ["a", "body", "s3", "raw", "bare"]
        .map(|name| format!("{{ host: {name}.test, {REST} }}"))
        .join(", ");
    let profile =
        format!("{{ id: p, display_name: P, credentials: [{listed}], endpoints: [{hosts}] }}");
    harness.replace_credentials(load_credentials(harness, Some(&profile), json!([]), secret).await);
}

async fn harness_with_provider(limits: &[(&str, &str)]) -> TestHarness {
    let endpoints = format!(
        "[{{ host: a.test, {REST} }}, {{ host: other.test, {REST}, websocket_credential_rewrite: true }},
          {{ host: body.test, {REST}, request_body_credential_rewrite: true, websocket_credential_rewrite: true }},
          {{ host: s3.test, {REST}, credential_signing: sigv4, signing_service: s3, signing_region: r-1 }},
          {{ host: raw.test, {REST}, allow_uninspected_credentials: true }}, {{ host: bare.test, port: 80 }}]"
    );
    let harness = TestHarness::with_endpoints(&endpoints, limits);
    attach_provider(&harness, SECRET).await;
    harness
}

async fn send_head(harness: &TestHarness, host: &str, request_line: &str, headers: &str) -> Peer {
    let mut client = harness.connect(host).await;
    client
        .send(format!(
            "{request_line} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n"
        ))
        .await;
    client
}

/// Sends a GET to a.test. Returns the client, and the upstream that has read the request.
async fn start_get(harness: &mut TestHarness) -> (Peer, Peer) {
    let client = send_head(harness, "a.test", "GET /", "").await;
    let mut upstream = harness.accept_upstream().await;
    upstream.read_head().await;
    (client, upstream)
}

async fn assert_rejected(mut client: Peer, status: u16, code: &str) {
    let (actual_status, document) = client.read_error().await;
    assert_eq!(
        (actual_status, document["error"].as_str()),
        (status, Some(code)),
        "{document}"
    );
    assert!(!document.to_string().contains(SECRET));
}

#[tokio::test(start_paused = true)]
async fn secrets_are_injected_into_the_head_and_not_the_body() {
    let mut harness = harness_with_provider(&[]).await;
    // a.test does not set `request_body_credential_rewrite`, so even an unknown placeholder in a
    // body is ordinary text.
    let body = format!("{PLACEHOLDER} openshell:resolve:env:v1_INVENTED");
    let headers = format!(
        "Authorization: Bearer {PLACEHOLDER}\r\nAccept-Encoding: br\r\n\
             Content-Length: {}\r\n",
        body.len()
    );
    let mut client = send_head(
        &harness,
        "a.test",
        &format!("POST /bot{PLACEHOLDER}/x?k={PLACEHOLDER}"),
        &headers,
    )
    .await;
    client.send(&body).await;
    let mut upstream = harness.accept_upstream().await;
    // The supervisor asks for an uncompressed response, so that it can redact it.
    let headers = headers
        .replace(PLACEHOLDER, SECRET)
        .replace(": br", ": identity");
    upstream
        .expect(format!(
            "POST /bot{SECRET}/x?k={SECRET} HTTP/1.1\r\nHost: a.test\r\n{headers}\r\n{body}"
        ))
        .await;
}

#[tokio::test(start_paused = true)]
async fn an_unresolved_placeholder_never_reaches_the_upstream() {
    let harness = harness_with_provider(&[]).await;
    let upload = "Content-Length: 1\r\nExpect: 100-continue\r\n";
    // The secret is not bound to other.test, no provider issued the second placeholder, and the
    // third is percent-encoded, which is not replaced in a header.
    for (host, value, status, code) in [
        (
            "other.test",
            PLACEHOLDER,
            403,
            "credential_endpoint_mismatch",
        ),
        (
            "body.test",
            "openshell:resolve:env:v1_NONE",
            500,
            "credential_unavailable",
        ),
        (
            "a.test",
            &PLACEHOLDER.replace(':', "%3A"),
            500,
            "credential_unavailable",
        ),
    ] {
        assert_rejected(
            send_head(&harness, host, "PUT /", &format!("X: {value}\r\n{upload}")).await,
            status,
            code,
        )
        .await;
    }
    // A host that a secret is bound to needs a `protocol` or `allow_uninspected_credentials`, and
    // bare.test has neither.
    let (_, head) = harness.try_connect("bare.test").await;
    assert!(head.starts_with("HTTP/1.1 403 ") && !harness.has_dialed().await);

    let no_provider = TestHarness::new(&[]);
    assert_rejected(
        send_head(
            &no_provider,
            "rest.test",
            &format!("GET /?{PLACEHOLDER}"),
            "",
        )
        .await,
        500,
        "credential_unavailable",
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_open_connection_uses_a_rotated_secret() {
    let mut harness = harness_with_provider(&[]).await;
    let (mut client, mut upstream) = start_get(&mut harness).await;
    upstream.send(NO_CONTENT).await;
    client.expect(NO_CONTENT).await;
    attach_provider(&harness, "the-next-secret").await;
    client
        .send(format!(
            "GET /?k={PLACEHOLDER} HTTP/1.1\r\nHost: a.test\r\n\r\n"
        ))
        .await;
    assert!(
        upstream
            .read_head()
            .await
            .starts_with("GET /?k=the-next-secret ")
    );
}

#[tokio::test(start_paused = true)]
async fn a_rewritten_body_is_bounded() {
    let mut harness = harness_with_provider(&[]).await;
    // This is the default of `credentials.body_bytes`.
    let max = 256 * 1024;
    let headers = |length| format!("Content-Type: text/plain\r\nContent-Length: {length}\r\n");
    let mut client = send_head(&harness, "body.test", "PUT /", &headers(max)).await;
    let padding = " ".repeat(max - PLACEHOLDER.len());
    client.send([PLACEHOLDER, &padding].concat()).await;
    let mut upstream = harness.accept_upstream().await;
    assert!(
        upstream
            .read_head()
            .await
            .contains(&headers(padding.len() + SECRET.len()))
    );
    upstream.expect([SECRET, &padding].concat()).await;
    run_until_idle().await;
    assert_eq!(
        [
            harness.meter("memory.bodies").in_use,
            harness.meter("memory.scratch").in_use
        ],
        [0, 0]
    );

    let mut client = send_head(&harness, "body.test", "PUT /", &headers(max + 1)).await;
    client
        .expect_limit_error(413, "credentials.body_bytes")
        .await;
}

#[tokio::test(start_paused = true)]
async fn signed_bodies_draw_on_the_byte_budget() {
    let mut harness = harness_with_provider(&[
        ("memory.credential_bodies", "10MiB"),
        ("memory.body_wait", "5s"),
    ])
    .await;
    // A body is buffered so that it can be hashed for its signature. This is the most that
    // `sigv4.body_bytes` allows, and it takes the whole budget set above.
    let max = 10 << 20;
    let headers = |length| format!("Content-Length: {length}\r\nExpect: 100-continue\r\n");
    let mut large = send_head(&harness, "s3.test", "PUT /b/k", &headers(max)).await;
    large.expect("HTTP/1.1 100 Continue\r\n\r\n").await;
    let mut waiter = send_head(&harness, "s3.test", "PUT /b/k", &headers(1)).await;
    let (status, waited) = timed(waiter.read_error_status()).await;
    assert_eq!(
        (
            status,
            waited,
            harness.meter("memory.credential_bodies").in_use
        ),
        (503, 5, max as u64)
    );

    // An unsigned payload is streamed, and needs no reservation.
    let unsigned = format!(
        "X-Amz-Content-Sha256: UNSIGNED-PAYLOAD\r\n{}",
        headers(max + 1)
    );
    // An S3 path is an object's key, so it keeps its dot and its doubled slash.
    let _streamed = send_head(&harness, "s3.test", "PUT /b//./k", &unsigned).await;
    let head = harness.accept_upstream().await.read_head().await;
    assert!(
        head.starts_with("PUT /b//./k ") && head.contains(&format!("Credential={SECRET}/")),
        "{head}"
    );

    // A payload whose hash the client supplied is streamed too.
    let hashed = format!("x-amz-content-sha256: {}\r\n", "ab".repeat(32));
    let _hashed = send_head(
        &harness,
        "s3.test",
        "PUT /b/k",
        &(headers(max + 1) + &hashed),
    )
    .await;
    assert!(
        harness
            .accept_upstream()
            .await
            .read_head()
            .await
            .contains(&hashed)
    );

    large.send(vec![0; max]).await;
    let mut upstream = harness.accept_upstream().await;
    let hash_of_zeros = "x-amz-content-sha256: \
         e5b844cc57f57094ea4585e235f36c78c1cd222262bb89d53c94dcb4d6b3e55d";
    assert!(upstream.read_head().await.contains(hash_of_zeros));
    tokio::io::AsyncReadExt::read_exact(&mut upstream.stream, &mut vec![0; max])
        .await
        .unwrap();
    upstream.send(NO_CONTENT).await;
    large.expect(NO_CONTENT).await;
    assert_eq!(harness.meter("memory.bodies").in_use, 0);

    let mut too_large = send_head(&harness, "s3.test", "PUT /b/k", &headers(max + 1)).await;
    too_large.expect_limit_error(413, "sigv4.body_bytes").await;
}

#[tokio::test(start_paused = true)]
async fn an_echoed_secret_is_redacted_as_it_streams() {
    let mut harness = harness_with_provider(&[]).await;
    let (mut client, mut upstream) = start_get(&mut harness).await;
    let chunk = |text: &str| format!("{:x}\r\n{text}\r\n", text.len());
    let head = |echo| {
        format!(
            "HTTP/1.1 103 \r\nLink: {echo}\r\n\r\nHTTP/1.1 200 OK\r\n\
                 X: {echo}\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
    };
    // Bytes that could start the secret, such as the final "can", are withheld until the next chunk
    // or the end.
    upstream
        .send(head(SECRET) + &chunk(&format!("one {}", &SECRET[..5])))
        .await;
    client.expect(head(PLACEHOLDER) + &chunk("one ")).await;
    upstream.send(chunk(&format!("{} can", &SECRET[5..]))).await;
    client.expect(chunk(&format!("{PLACEHOLDER} "))).await;
    upstream.send(format!("0\r\nT: {SECRET}\r\n\r\n")).await;
    client
        .expect(format!("{}0\r\nT: {PLACEHOLDER}\r\n\r\n", chunk("can")))
        .await;
}

#[tokio::test(start_paused = true)]
async fn compressed_text_is_decoded_or_rejected() {
    let mut harness = harness_with_provider(&[]).await;
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(SECRET.as_bytes()).unwrap();
    let body = gzip.finish().unwrap();
    let head = |coding| {
        format!(
            "HTTP/1.1 200 OK\r\nContent-Encoding: {coding}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        )
    };

    // Only gzip and deflate can be decoded for redaction.
    let (client, mut upstream) = start_get(&mut harness).await;
    upstream.send(head("br")).await;
    assert_rejected(client, 502, "upstream_failed").await;
    let (mut client, mut upstream) = start_get(&mut harness).await;
    upstream
        .send([head("gzip").as_bytes(), &body].concat())
        .await;
    // The decoded body is sent in chunks, and the placeholder has 28 (hex 1c) bytes.
    client
        .expect(format!(
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1c\r\n\
             {PLACEHOLDER}\r\n0\r\n\r\n"
        ))
        .await;
}

/// Opens a WebSocket whose client offers compression, which the server does not accept.
async fn open_offering_deflate(harness: &mut TestHarness, host: &str) -> WebSocketPair {
    let mut client = harness.connect(host).await;
    client
        .send(upgrade_request(
            host,
            "Sec-WebSocket-Extensions: permessage-deflate\r\n",
        ))
        .await;
    let mut upstream = harness.accept_upstream().await;
    // No secret is bound to other.test, so its frames need no redaction and may be compressed.
    assert_eq!(
        upstream.read_head().await.contains("deflate"),
        host == "other.test"
    );
    upstream.send(upgrade_response(ACCEPT)).await;
    assert!(client.read_head().await.starts_with("HTTP/1.1 101 "));
    WebSocketPair::after_handshake(client, upstream).await
}

/// Sends `text` as a message of two frames.
async fn send_fragmented(peer: &mut WebSocketPeer, text: &'static str) {
    let (start, end) = text.split_at(9);
    peer.feed(Message::Frame(Frame::message(
        start,
        OpCode::Data(Data::Text),
        false,
    )))
    .await
    .unwrap();
    peer.send(Message::Frame(Frame::message(
        end,
        OpCode::Data(Data::Continue),
        true,
    )))
    .await
    .unwrap();
}

#[tokio::test(start_paused = true)]
async fn messages_are_injected_on_opt_in_and_redacted_wherever_a_secret_is_bound() {
    let mut harness = harness_with_provider(&[]).await;
    // Of these two hosts, only body.test sets `websocket_credential_rewrite`.
    for (host, expected) in [("body.test", SECRET), ("a.test", PLACEHOLDER)] {
        let mut socket = open_offering_deflate(&mut harness, host).await;
        send_fragmented(&mut socket.client, PLACEHOLDER).await;
        socket.expect_at_server(expected).await;
        send_fragmented(&mut socket.server, SECRET).await;
        socket.expect_at_client(PLACEHOLDER).await;
    }

    let binary = Message::binary("x");
    // other.test opts in to injection, but the secret is not bound to it. A binary message to a
    // host with a secret needs `allow_uninspected_credentials`, which only raw.test has.
    for (host, rejected) in [
        ("other.test", Message::text(PLACEHOLDER)),
        ("a.test", binary.clone()),
    ] {
        let mut socket = open_offering_deflate(&mut harness, host).await;
        socket.send_from_client(rejected).await;
        socket.assert_closed_with(POLICY_VIOLATION).await;
    }

    let mut socket = open_offering_deflate(&mut harness, "raw.test").await;
    socket.send_from_client(binary.clone()).await;
    socket.expect_at_server(binary).await;
}

#[tokio::test(start_paused = true)]
async fn an_open_websocket_uses_a_rotated_secret_and_still_redacts_the_old_one() {
    let mut harness = harness_with_provider(&[]).await;
    let mut socket = open_offering_deflate(&mut harness, "body.test").await;
    attach_provider(&harness, "the-next-secret").await;
    socket.send_from_client(PLACEHOLDER).await;
    socket.expect_at_server("the-next-secret").await;
    socket
        .send_from_server(format!("{SECRET} the-next-secret"))
        .await;
    socket
        .expect_at_client(format!("{PLACEHOLDER} {PLACEHOLDER}"))
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_client_token_is_required_on_every_request_and_is_not_forwarded() {
    let mut harness = harness_with_provider(&[]).await;
    harness.supervisor.require_client_token("sesame".into());
    // The wrong header, a truncated token, and Basic credentials ("sesame") with no password are
    // all rejected.
    for request_line in ["CONNECT a.test:80", "GET http://a.test/"] {
        for header in [
            "X: Bearer sesame",
            "Proxy-Authorization: Bearer sesam",
            "Proxy-Authorization: Basic c2VzYW1l",
        ] {
            let mut client = harness.open_connection(ListenerKind::Proxy);
            client
                .send(format!(
                    "{request_line} HTTP/1.1\r\nHost: a.test\r\n{header}\r\n\r\n"
                ))
                .await;
            let head = client.read_head().await;
            assert!(
                head.starts_with("HTTP/1.1 407 ") && head.contains("Proxy-Authenticate: Basic"),
                "{head}"
            );
        }
    }

    // These Basic credentials are "u:sesame".
    let mut client = harness.open_connection(ListenerKind::Proxy);
    client
        .send(
            "GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\n\
         proxy-authorization: basic dTpzZXNhbWU=\r\n\r\n",
        )
        .await;
    let mut upstream = harness.accept_upstream().await;
    assert_eq!(
        upstream.read_head().await,
        "GET / HTTP/1.1\r\nHost: a.test\r\nAccept-Encoding: identity\r\n\r\n"
    );
    upstream.send(NO_CONTENT).await;
    client.expect(NO_CONTENT).await;
    client
        .send("GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n")
        .await;
    assert_rejected(client, 407, "proxy_authentication_required").await;
}
