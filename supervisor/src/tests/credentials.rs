//! Secrets on their way to an origin and back: heads, bodies, signatures, messages and echoes.

use std::io::Write;

use serde_json::{Value, json};
use weir_credentials::{CredentialInputs, Credentials, InferenceConfig, ProviderConfig};
use weir_limits::Settings;
use weir_policy::Policy;

use super::harness::{Peer, TestHarness, run_until_idle, timed};
use crate::ListenerKind;

pub(super) const SECRET: &str = "canary-0123456789";
const PLACEHOLDER: &str = "openshell:resolve:env:v1_KEY";
const REST: &str = "port: 80, protocol: rest, enforcement: enforce, access: full";
const NO_CONTENT: &str = "HTTP/1.1 204 No Content\r\n\r\n";

/// Reads what the operator's tables name, with `secret` in every variable.
pub(super) async fn load_credentials(
    harness: &TestHarness,
    profile: Option<&str>,
    routes: Value,
    secret: &str,
) -> Credentials {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("p.yaml"), profile.unwrap_or_default()).unwrap();
    let provider: ProviderConfig = serde_json::from_value(json!({ "name": "p", "profile": "p.yaml" })).unwrap();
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
    Credentials::load(&setup, &mut Policy::deny_all(&Settings::default())).await.unwrap()
}

/// KEY and AWS's keys are bound to every host but other.test.
async fn attach_provider(harness: &TestHarness, secret: &str) {
    let variables = ["KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
    let listed = variables.map(|name| format!("{{ name: {name}, env_vars: [{name}] }}")).join(", ");
    let hosts = ["a", "body", "s3", "raw", "bare"].map(|name| format!("{{ host: {name}.test, {REST} }}")).join(", ");
    let profile = format!("{{ id: p, display_name: P, credentials: [{listed}], endpoints: [{hosts}] }}");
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
    client.send(format!("{request_line} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n")).await;
    client
}

/// A GET that a.test has read.
async fn start_get(harness: &mut TestHarness) -> (Peer, Peer) {
    let (client, mut upstream) = (send_head(harness, "a.test", "GET /", "").await, harness.accept_upstream().await);
    upstream.read_head().await;
    (client, upstream)
}

async fn assert_rejected(mut client: Peer, status: u16, code: &str) {
    let (actual_status, document) = client.read_error().await;
    assert_eq!((actual_status, document["error"].as_str()), (status, Some(code)), "{document}");
    assert!(!document.to_string().contains(SECRET));
}

#[tokio::test(start_paused = true)]
async fn secrets_are_injected_into_the_head_and_not_the_body() {
    let mut harness = harness_with_provider(&[]).await;
    let body = format!("{PLACEHOLDER} openshell:resolve:env:v1_INVENTED");
    let headers =
        format!("Authorization: Bearer {PLACEHOLDER}\r\nAccept-Encoding: br\r\nContent-Length: {}\r\n", body.len());
    let mut client =
        send_head(&harness, "a.test", &format!("POST /bot{PLACEHOLDER}/x?k={PLACEHOLDER}"), &headers).await;
    client.send(&body).await;
    let mut upstream = harness.accept_upstream().await;
    let headers = headers.replace(PLACEHOLDER, SECRET).replace(": br", ": identity");
    upstream.expect(format!("POST /bot{SECRET}/x?k={SECRET} HTTP/1.1\r\nHost: a.test\r\n{headers}\r\n{body}")).await;
}

#[tokio::test(start_paused = true)]
async fn an_unresolved_placeholder_never_reaches_the_upstream() {
    let harness = harness_with_provider(&[]).await;
    let upload = "Content-Length: 1\r\nExpect: 100-continue\r\n";
    for (host, value, status, code) in [
        ("other.test", PLACEHOLDER, 403, "credential_endpoint_mismatch"),
        ("body.test", "openshell:resolve:env:v1_NONE", 500, "credential_unavailable"),
        ("a.test", &PLACEHOLDER.replace(':', "%3A"), 500, "credential_unavailable"),
    ] {
        assert_rejected(send_head(&harness, host, "PUT /", &format!("X: {value}\r\n{upload}")).await, status, code)
            .await;
    }
    let (_, head) = harness.try_connect("bare.test").await;
    assert!(head.starts_with("HTTP/1.1 403 ") && !harness.has_dialed().await);

    let no_provider = TestHarness::new(&[]);
    assert_rejected(
        send_head(&no_provider, "rest.test", &format!("GET /?{PLACEHOLDER}"), "").await,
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
    client.send(format!("GET /?k={PLACEHOLDER} HTTP/1.1\r\nHost: a.test\r\n\r\n")).await;
    assert!(upstream.read_head().await.starts_with("GET /?k=the-next-secret "));
}

#[tokio::test(start_paused = true)]
async fn a_rewritten_body_is_bounded() {
    let (mut harness, max) = (harness_with_provider(&[]).await, 256 * 1024);
    let headers = |length| format!("Content-Type: text/plain\r\nContent-Length: {length}\r\n");
    let (mut client, padding) =
        (send_head(&harness, "body.test", "PUT /", &headers(max)).await, " ".repeat(max - PLACEHOLDER.len()));
    client.send([PLACEHOLDER, &padding].concat()).await;
    let mut upstream = harness.accept_upstream().await;
    assert!(upstream.read_head().await.contains(&headers(padding.len() + SECRET.len())));
    upstream.expect([SECRET, &padding].concat()).await;
    run_until_idle().await;
    assert_eq!([harness.meter("memory.bodies").in_use, harness.meter("memory.scratch").in_use], [0, 0]);

    let mut client = send_head(&harness, "body.test", "PUT /", &headers(max + 1)).await;
    assert_eq!(client.read_limit_error().await, (413, "credentials.body_bytes".into()));
}

#[tokio::test(start_paused = true)]
async fn signed_bodies_draw_on_the_byte_budget() {
    let (mut harness, max) =
        (harness_with_provider(&[("memory.credential_bodies", "10MiB"), ("memory.body_wait", "5s")]).await, 10 << 20);
    let headers = |length| format!("Content-Length: {length}\r\nExpect: 100-continue\r\n");
    let mut large = send_head(&harness, "s3.test", "PUT /b/k", &headers(max)).await;
    large.expect("HTTP/1.1 100 Continue\r\n\r\n").await;
    let mut late = send_head(&harness, "s3.test", "PUT /b/k", &headers(1)).await;
    let (rejected, waited) = timed(late.read_limit_error()).await;
    assert_eq!((rejected.0, waited, harness.meter("memory.credential_bodies").in_use), (503, 5, max as u64));

    // An unsigned payload streams, and needs no room.
    let unsigned = format!("X-Amz-Content-Sha256: UNSIGNED-PAYLOAD\r\n{}", headers(max + 1));
    let _streamed = send_head(&harness, "s3.test", "PUT /b//./k", &unsigned).await;
    let head = harness.accept_upstream().await.read_head().await;
    assert!(head.starts_with("PUT /b//./k ") && head.contains(&format!("Credential={SECRET}/")), "{head}");

    // So does one whose hash the client gave.
    let hashed = format!("x-amz-content-sha256: {}\r\n", "ab".repeat(32));
    let _hashed = send_head(&harness, "s3.test", "PUT /b/k", &(headers(max + 1) + &hashed)).await;
    assert!(harness.accept_upstream().await.read_head().await.contains(&hashed));

    large.send(vec![0; max]).await;
    let mut upstream = harness.accept_upstream().await;
    let zeros = "x-amz-content-sha256: e5b844cc57f57094ea4585e235f36c78c1cd222262bb89d53c94dcb4d6b3e55d";
    assert!(upstream.read_head().await.contains(zeros));
    tokio::io::AsyncReadExt::read_exact(&mut upstream.0, &mut vec![0; max]).await.unwrap();
    upstream.send(NO_CONTENT).await;
    large.expect(NO_CONTENT).await;
    assert_eq!(harness.meter("memory.bodies").in_use, 0);

    let mut too_large = send_head(&harness, "s3.test", "PUT /b/k", &headers(max + 1)).await;
    assert_eq!(too_large.read_limit_error().await, (413, "sigv4.body_bytes".into()));
}

#[tokio::test(start_paused = true)]
async fn an_echoed_secret_is_redacted_as_it_streams() {
    let mut harness = harness_with_provider(&[]).await;
    let (mut client, mut upstream) = start_get(&mut harness).await;
    let chunk = |text: &str| format!("{:x}\r\n{text}\r\n", text.len());
    let head = |echo| {
        format!(
            "HTTP/1.1 103 \r\nLink: {echo}\r\n\r\nHTTP/1.1 200 OK\r\nX: {echo}\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
    };
    upstream.send(head(SECRET) + &chunk(&format!("one {}", &SECRET[..5]))).await;
    client.expect(head(PLACEHOLDER) + &chunk("one ")).await;
    upstream.send(chunk(&format!("{} can", &SECRET[5..]))).await;
    client.expect(chunk(&format!("{PLACEHOLDER} "))).await;
    upstream.send(format!("0\r\nT: {SECRET}\r\n\r\n")).await;
    client.expect(format!("{}0\r\nT: {PLACEHOLDER}\r\n\r\n", chunk("can"))).await;
}

#[tokio::test(start_paused = true)]
async fn compressed_text_is_decoded_or_rejected() {
    let mut harness = harness_with_provider(&[]).await;
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(SECRET.as_bytes()).unwrap();
    let body = gzip.finish().unwrap();
    let head =
        |coding| format!("HTTP/1.1 200 OK\r\nContent-Encoding: {coding}\r\nContent-Length: {}\r\n\r\n", body.len());

    let (client, mut upstream) = start_get(&mut harness).await;
    upstream.send(head("br")).await;
    assert_rejected(client, 502, "upstream_failed").await;
    let (mut client, mut upstream) = start_get(&mut harness).await;
    upstream.send([head("gzip").as_bytes(), &body].concat()).await;
    client
        .expect(format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1c\r\n{PLACEHOLDER}\r\n0\r\n\r\n"))
        .await;
}

async fn open_websocket(harness: &mut TestHarness, host: &str) -> (Peer, Peer) {
    let switch = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    let offer = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n\
                 Sec-WebSocket-Extensions: permessage-deflate\r\n";
    let mut client = send_head(harness, host, "GET /", &[offer, switch].concat()).await;
    let mut upstream = harness.accept_upstream().await;
    // No secret is bound to that one host, so nothing has to be scrubbed from its frames.
    assert_eq!(upstream.read_head().await.contains("deflate"), host == "other.test");
    upstream.send(format!("HTTP/1.1 101 \r\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n{switch}\r\n")).await;
    assert!(client.read_head().await.starts_with("HTTP/1.1 101 "));
    (client, upstream)
}

/// A short frame. A client's has a key of zero.
fn frame(first: u8, masked: bool, payload: &str) -> Vec<u8> {
    let length = u8::try_from(payload.len()).unwrap();
    let header: &[u8] = if masked { &[first, 0x80 | length, 0, 0, 0, 0] } else { &[first, length] };
    [header, payload.as_bytes()].concat()
}

#[tokio::test(start_paused = true)]
async fn messages_are_injected_on_opt_in_and_redacted_wherever_a_secret_is_bound() {
    let mut harness = harness_with_provider(&[]).await;
    for (host, expected) in [("body.test", SECRET), ("a.test", PLACEHOLDER)] {
        let (mut client, mut upstream) = open_websocket(&mut harness, host).await;
        client.send([frame(0x01, true, &PLACEHOLDER[..9]), frame(0x80, true, &PLACEHOLDER[9..])].concat()).await;
        upstream.expect(frame(0x81, true, expected)).await;
        upstream.send([frame(0x01, false, &SECRET[..9]), frame(0x80, false, &SECRET[9..])].concat()).await;
        client.expect(frame(0x81, false, PLACEHOLDER)).await;
    }
    for (host, rejected) in [("other.test", frame(0x81, true, PLACEHOLDER)), ("a.test", frame(0x82, true, "x"))] {
        let (mut client, mut upstream) = open_websocket(&mut harness, host).await;
        client.send(rejected).await;
        client.expect([0x88, 2, 3, 0xf0]).await;
        upstream.expect([0x88, 0x82]).await;
    }
    let (mut client, mut upstream) = open_websocket(&mut harness, "raw.test").await;
    client.send(frame(0x82, true, "x")).await;
    upstream.expect(frame(0x82, true, "x")).await;
}

#[tokio::test(start_paused = true)]
async fn an_open_websocket_uses_a_rotated_secret_and_still_redacts_the_old_one() {
    let mut harness = harness_with_provider(&[]).await;
    let (mut client, mut upstream) = open_websocket(&mut harness, "body.test").await;
    attach_provider(&harness, "the-next-secret").await;
    client.send(frame(0x81, true, PLACEHOLDER)).await;
    upstream.expect(frame(0x81, true, "the-next-secret")).await;
    upstream.send(frame(0x81, false, &format!("{SECRET} the-next-secret"))).await;
    client.expect(frame(0x81, false, &format!("{PLACEHOLDER} {PLACEHOLDER}"))).await;
}

#[tokio::test(start_paused = true)]
async fn a_client_token_is_required_on_every_request_and_is_not_forwarded() {
    let mut harness = harness_with_provider(&[]).await;
    harness.supervisor.require_client_token("sesame".into());
    for request_line in ["CONNECT a.test:80", "GET http://a.test/"] {
        for header in ["X: Bearer sesame", "Proxy-Authorization: Bearer sesam", "Proxy-Authorization: Basic c2VzYW1l"] {
            let mut client = harness.open_connection(ListenerKind::Proxy);
            client.send(format!("{request_line} HTTP/1.1\r\nHost: a.test\r\n{header}\r\n\r\n")).await;
            let head = client.read_head().await;
            assert!(head.starts_with("HTTP/1.1 407 ") && head.contains("Proxy-Authenticate: Basic"), "{head}");
        }
    }
    let mut client = harness.open_connection(ListenerKind::Proxy);
    client.send("GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\nproxy-authorization: basic dTpzZXNhbWU=\r\n\r\n").await;
    let mut upstream = harness.accept_upstream().await;
    assert_eq!(upstream.read_head().await, "GET / HTTP/1.1\r\nHost: a.test\r\nAccept-Encoding: identity\r\n\r\n");
    upstream.send(NO_CONTENT).await;
    client.expect(NO_CONTENT).await;
    client.send("GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n").await;
    assert_rejected(client, 407, "proxy_authentication_required").await;
}
