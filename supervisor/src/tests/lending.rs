//! Secrets on their way to an origin and back: heads, bodies, signatures, messages and echoes.

use std::io::Write;

use serde_json::{Value, json};
use weir_credentials::{Credentials, InferenceConfig, ProviderConfig, Setup};
use weir_limits::Settings;
use weir_policy::Policy;

use super::rig::{Peer, Rig, settle, timed};
use crate::listen::Door;

pub(super) const SECRET: &str = "canary-0123456789";
const KEY: &str = "openshell:resolve:env:v1_KEY";
const REST: &str = "port: 80, protocol: rest, enforcement: enforce, access: full";
const OK: &str = "HTTP/1.1 204 No Content\r\n\r\n";

/// Reads what the operator's tables name, with `secret` in every variable.
pub(super) async fn credentials(rig: &Rig, profile: Option<&str>, routes: Value, secret: &str) -> Credentials {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("p.yaml"), profile.unwrap_or_default()).unwrap();
    let provider: ProviderConfig = serde_json::from_value(json!({ "name": "p", "profile": "p.yaml" })).unwrap();
    let inference: InferenceConfig = serde_json::from_value(json!({ "route": routes })).unwrap();
    let setup = Setup {
        providers: &Vec::from_iter(profile.map(|_| provider)),
        opened: &[],
        inference: &inference,
        directory: directory.path(),
        state_dir: None,
        environment: &|_| Some(secret.into()),
        limits: &rig.supervisor.0.limits,
    };
    Credentials::load(&setup, &mut Policy::deny_all(&Settings::default())).await.unwrap()
}

/// KEY and AWS's keys are bound to every host but other.test.
async fn attach(rig: &Rig, secret: &str) {
    let variables = ["KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
    let listed = variables.map(|name| format!("{{ name: {name}, env_vars: [{name}] }}")).join(", ");
    let hosts = ["a", "body", "s3", "raw", "bare"].map(|name| format!("{{ host: {name}.test, {REST} }}")).join(", ");
    let profile = format!("{{ id: p, display_name: P, credentials: [{listed}], endpoints: [{hosts}] }}");
    rig.replace_credentials(credentials(rig, Some(&profile), json!([]), secret).await);
}

async fn rig(figures: &[(&str, &str)]) -> Rig {
    let endpoints = format!(
        "[{{ host: a.test, {REST} }}, {{ host: other.test, {REST}, websocket_credential_rewrite: true }},
          {{ host: body.test, {REST}, request_body_credential_rewrite: true, websocket_credential_rewrite: true }},
          {{ host: s3.test, {REST}, credential_signing: sigv4, signing_service: s3, signing_region: r-1 }},
          {{ host: raw.test, {REST}, allow_uninspected_credentials: true }}, {{ host: bare.test, port: 80 }}]"
    );
    let rig = Rig::with_endpoints(&endpoints, figures);
    attach(&rig, SECRET).await;
    rig
}

async fn ask(rig: &Rig, host: &str, start: &str, fields: &str) -> Peer {
    let mut client = rig.connect(host).await;
    client.send(format!("{start} HTTP/1.1\r\nHost: {host}\r\n{fields}\r\n")).await;
    client
}

/// A GET that a.test has read.
async fn asked(rig: &mut Rig) -> (Peer, Peer) {
    let (client, mut origin) = (ask(rig, "a.test", "GET /", "").await, rig.origin().await);
    origin.head().await;
    (client, origin)
}

async fn assert_refused(mut client: Peer, status: u16, code: &str) {
    let (sent, document) = client.refusal().await;
    assert_eq!((sent, document["error"].as_str()), (status, Some(code)), "{document}");
    assert!(!document.to_string().contains(SECRET));
}

#[tokio::test(start_paused = true)]
async fn a_head_is_swapped_and_a_body_is_plain_text() {
    let mut rig = rig(&[]).await;
    let body = format!("{KEY} openshell:resolve:env:v1_INVENTED");
    let fields = format!("Authorization: Bearer {KEY}\r\nAccept-Encoding: br\r\nContent-Length: {}\r\n", body.len());
    let mut client = ask(&rig, "a.test", &format!("POST /bot{KEY}/x?k={KEY}"), &fields).await;
    client.send(&body).await;
    let mut origin = rig.origin().await;
    let fields = fields.replace(KEY, SECRET).replace(": br", ": identity");
    origin.expect(format!("POST /bot{SECRET}/x?k={SECRET} HTTP/1.1\r\nHost: a.test\r\n{fields}\r\n{body}")).await;
}

#[tokio::test(start_paused = true)]
async fn a_placeholder_that_is_not_swapped_reaches_no_origin() {
    let rig = rig(&[]).await;
    let upload = "Content-Length: 1\r\nExpect: 100-continue\r\n";
    for (host, value, status, code) in [
        ("other.test", KEY, 403, "credential_endpoint_mismatch"),
        ("body.test", "openshell:resolve:env:v1_NONE", 500, "credential_unavailable"),
        ("a.test", &KEY.replace(':', "%3A"), 500, "credential_unavailable"),
    ] {
        assert_refused(ask(&rig, host, "PUT /", &format!("X: {value}\r\n{upload}")).await, status, code).await;
    }
    let (_, head) = rig.try_connect("bare.test").await;
    assert!(head.starts_with("HTTP/1.1 403 ") && !rig.has_dialled().await);

    let without = Rig::new(&[]);
    assert_refused(ask(&without, "rest.test", &format!("GET /?{KEY}"), "").await, 500, "credential_unavailable").await;
}

#[tokio::test(start_paused = true)]
async fn an_open_connection_follows_a_replaced_secret() {
    let mut rig = rig(&[]).await;
    let (mut client, mut origin) = asked(&mut rig).await;
    origin.send(OK).await;
    client.expect(OK).await;
    attach(&rig, "the-next-secret").await;
    client.send(format!("GET /?k={KEY} HTTP/1.1\r\nHost: a.test\r\n\r\n")).await;
    assert!(origin.head().await.starts_with("GET /?k=the-next-secret "));
}

#[tokio::test(start_paused = true)]
async fn a_rewritten_body_is_bounded() {
    let (mut rig, most) = (rig(&[]).await, 256 * 1024);
    let fields = |length| format!("Content-Type: text/plain\r\nContent-Length: {length}\r\n");
    let (mut client, padding) = (ask(&rig, "body.test", "PUT /", &fields(most)).await, " ".repeat(most - KEY.len()));
    client.send([KEY, &padding].concat()).await;
    let mut origin = rig.origin().await;
    assert!(origin.head().await.contains(&fields(padding.len() + SECRET.len())));
    origin.expect([SECRET, &padding].concat()).await;
    settle().await;
    assert_eq!([rig.reading("memory.bodies").in_use, rig.reading("memory.scratch").in_use], [0, 0]);

    let mut client = ask(&rig, "body.test", "PUT /", &fields(most + 1)).await;
    assert_eq!(client.refused_by().await, (413, "credentials.body_bytes".into()));
}

#[tokio::test(start_paused = true)]
async fn signed_bodies_draw_on_the_byte_budget() {
    let (mut rig, most) = (rig(&[("memory.credential_bodies", "10MiB"), ("memory.body_wait", "5s")]).await, 10 << 20);
    let fields = |length| format!("Content-Length: {length}\r\nExpect: 100-continue\r\n");
    let mut large = ask(&rig, "s3.test", "PUT /b/k", &fields(most)).await;
    large.expect("HTTP/1.1 100 Continue\r\n\r\n").await;
    let mut late = ask(&rig, "s3.test", "PUT /b/k", &fields(1)).await;
    let (refused, waited) = timed(late.refused_by()).await;
    assert_eq!((refused.0, waited, rig.reading("memory.credential_bodies").in_use), (503, 5, most as u64));

    // An unsigned payload streams, and needs no room.
    let unsigned = format!("X-Amz-Content-Sha256: UNSIGNED-PAYLOAD\r\n{}", fields(most + 1));
    let _streamed = ask(&rig, "s3.test", "PUT /b//./k", &unsigned).await;
    let head = rig.origin().await.head().await;
    assert!(head.starts_with("PUT /b//./k ") && head.contains(&format!("Credential={SECRET}/")), "{head}");

    // So does one whose hash the client gave.
    let hashed = format!("x-amz-content-sha256: {}\r\n", "ab".repeat(32));
    let _hashed = ask(&rig, "s3.test", "PUT /b/k", &(fields(most + 1) + &hashed)).await;
    assert!(rig.origin().await.head().await.contains(&hashed));

    large.send(vec![0; most]).await;
    let mut origin = rig.origin().await;
    let zeros = "x-amz-content-sha256: e5b844cc57f57094ea4585e235f36c78c1cd222262bb89d53c94dcb4d6b3e55d";
    assert!(origin.head().await.contains(zeros));
    tokio::io::AsyncReadExt::read_exact(&mut origin.0, &mut vec![0; most]).await.unwrap();
    origin.send(OK).await;
    large.expect(OK).await;
    assert_eq!(rig.reading("memory.bodies").in_use, 0);

    let mut past = ask(&rig, "s3.test", "PUT /b/k", &fields(most + 1)).await;
    assert_eq!(past.refused_by().await, (413, "sigv4.body_bytes".into()));
}

#[tokio::test(start_paused = true)]
async fn an_echo_is_scrubbed_as_it_streams() {
    let mut rig = rig(&[]).await;
    let (mut client, mut origin) = asked(&mut rig).await;
    let chunk = |text: &str| format!("{:x}\r\n{text}\r\n", text.len());
    let head = |echo| {
        format!(
            "HTTP/1.1 103 \r\nLink: {echo}\r\n\r\nHTTP/1.1 200 OK\r\nX: {echo}\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
    };
    origin.send(head(SECRET) + &chunk(&format!("one {}", &SECRET[..5]))).await;
    client.expect(head(KEY) + &chunk("one ")).await;
    origin.send(chunk(&format!("{} can", &SECRET[5..]))).await;
    client.expect(chunk(&format!("{KEY} "))).await;
    origin.send(format!("0\r\nT: {SECRET}\r\n\r\n")).await;
    client.expect(format!("{}0\r\nT: {KEY}\r\n\r\n", chunk("can"))).await;
}

#[tokio::test(start_paused = true)]
async fn compressed_text_is_decoded_or_refused() {
    let mut rig = rig(&[]).await;
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(SECRET.as_bytes()).unwrap();
    let body = gzip.finish().unwrap();
    let head =
        |coding| format!("HTTP/1.1 200 OK\r\nContent-Encoding: {coding}\r\nContent-Length: {}\r\n\r\n", body.len());

    let (client, mut origin) = asked(&mut rig).await;
    origin.send(head("br")).await;
    assert_refused(client, 502, "upstream_failed").await;
    let (mut client, mut origin) = asked(&mut rig).await;
    origin.send([head("gzip").as_bytes(), &body].concat()).await;
    client.expect(format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1c\r\n{KEY}\r\n0\r\n\r\n")).await;
}

async fn upgraded(rig: &mut Rig, host: &str) -> (Peer, Peer) {
    let switch = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    let offer = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n\
                 Sec-WebSocket-Extensions: permessage-deflate\r\n";
    let mut client = ask(rig, host, "GET /", &[offer, switch].concat()).await;
    let mut origin = rig.origin().await;
    // No secret is bound to that one host, so nothing has to be scrubbed from its frames.
    assert_eq!(origin.head().await.contains("deflate"), host == "other.test");
    origin.send(format!("HTTP/1.1 101 \r\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n{switch}\r\n")).await;
    assert!(client.head().await.starts_with("HTTP/1.1 101 "));
    (client, origin)
}

/// A short frame. A client's has a key of zero.
fn frame(first: u8, masked: bool, payload: &str) -> Vec<u8> {
    let length = u8::try_from(payload.len()).unwrap();
    let header: &[u8] = if masked { &[first, 0x80 | length, 0, 0, 0, 0] } else { &[first, length] };
    [header, payload.as_bytes()].concat()
}

#[tokio::test(start_paused = true)]
async fn messages_are_swapped_where_that_is_asked_for_and_scrubbed_wherever_a_secret_is_bound() {
    let mut rig = rig(&[]).await;
    for (host, arrives) in [("body.test", SECRET), ("a.test", KEY)] {
        let (mut client, mut origin) = upgraded(&mut rig, host).await;
        client.send([frame(0x01, true, &KEY[..9]), frame(0x80, true, &KEY[9..])].concat()).await;
        origin.expect(frame(0x81, true, arrives)).await;
        origin.send([frame(0x01, false, &SECRET[..9]), frame(0x80, false, &SECRET[9..])].concat()).await;
        client.expect(frame(0x81, false, KEY)).await;
    }
    for (host, refused) in [("other.test", frame(0x81, true, KEY)), ("a.test", frame(0x82, true, "x"))] {
        let (mut client, mut origin) = upgraded(&mut rig, host).await;
        client.send(refused).await;
        client.expect([0x88, 2, 3, 0xf0]).await;
        origin.expect([0x88, 0x82]).await;
    }
    let (mut client, mut origin) = upgraded(&mut rig, "raw.test").await;
    client.send(frame(0x82, true, "x")).await;
    origin.expect(frame(0x82, true, "x")).await;
}

#[tokio::test(start_paused = true)]
async fn an_open_session_follows_a_replaced_secret_and_still_scrubs_the_old_one() {
    let mut rig = rig(&[]).await;
    let (mut client, mut origin) = upgraded(&mut rig, "body.test").await;
    attach(&rig, "the-next-secret").await;
    client.send(frame(0x81, true, KEY)).await;
    origin.expect(frame(0x81, true, "the-next-secret")).await;
    origin.send(frame(0x81, false, &format!("{SECRET} the-next-secret"))).await;
    client.expect(frame(0x81, false, &format!("{KEY} {KEY}"))).await;
}

#[tokio::test(start_paused = true)]
async fn a_client_token_is_needed_for_every_request_and_goes_no_further() {
    let mut rig = rig(&[]).await;
    rig.supervisor.require_client_token("sesame".into());
    for start in ["CONNECT a.test:80", "GET http://a.test/"] {
        for shown in ["X: Bearer sesame", "Proxy-Authorization: Bearer sesam", "Proxy-Authorization: Basic c2VzYW1l"] {
            let mut client = rig.enter(Door::Proxy);
            client.send(format!("{start} HTTP/1.1\r\nHost: a.test\r\n{shown}\r\n\r\n")).await;
            let head = client.head().await;
            assert!(head.starts_with("HTTP/1.1 407 ") && head.contains("Proxy-Authenticate: Basic"), "{head}");
        }
    }
    let mut client = rig.enter(Door::Proxy);
    client.send("GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\nproxy-authorization: basic dTpzZXNhbWU=\r\n\r\n").await;
    let mut origin = rig.origin().await;
    assert_eq!(origin.head().await, "GET / HTTP/1.1\r\nHost: a.test\r\nAccept-Encoding: identity\r\n\r\n");
    origin.send(OK).await;
    client.expect(OK).await;
    client.send("GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n").await;
    assert_refused(client, 407, "proxy_authentication_required").await;
}
