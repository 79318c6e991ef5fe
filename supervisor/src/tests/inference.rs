//! These tests cover inference.local, the built-in host that forwards to the operator's model,
//! between a client and a scripted model.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::credentials::{SECRET, load_credentials};
use super::harness::{Peer, TestHarness, seconds_taken, timed};
use super::http2_peers::Http2Client;
use crate::ListenerKind;

const CHAT: &str = "POST /v1/chat/completions";
const EVENT_STREAM_HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\
         Transfer-Encoding: chunked\r\n\r\n";

async fn harness_with_model(limits: &[(&str, &str)]) -> TestHarness {
    let harness = TestHarness::new(limits);
    let routes = json!([{
        "name": "r", "endpoint": "http://model.test:8000/v1", "model": "m", "api_key": { "env": "KEY" },
        "protocols": ["openai_chat_completions", "openai_embeddings"],
    }]);
    harness.replace_credentials(load_credentials(&harness, None, routes, SECRET).await);
    harness
}

async fn send_head(harness: &TestHarness, request_line: &str, framing: &str) -> Peer {
    let mut client = harness.open_connection(ListenerKind::Proxy);
    client
        .send("CONNECT inference.local:443 HTTP/1.1\r\n\r\n")
        .await;
    assert!(client.read_head().await.starts_with("HTTP/1.1 200 "));
    client
        .send(format!(
            "{request_line} HTTP/1.1\r\nHost: inference.local:443\r\n\
             Cookie: c\r\n{framing}\r\n\r\n"
        ))
        .await;
    client
}

/// Sends a call. Returns the client, and the model that has read the rewritten request.
async fn start_call(harness: &mut TestHarness, request_line: &str) -> (Peer, Peer) {
    let mut client = send_head(harness, request_line, "Content-Length: 19").await;
    client.send(r#"{"a":1,"model":"x"}"#).await;
    let mut model = harness.accept_upstream().await;
    // The client's cookie is dropped, and the route's key and model name are put in.
    let headers = format!(
        "Host: model.test:8000\r\nAccept-Encoding: identity\r\n\
         Authorization: Bearer {SECRET}\r\n"
    );
    model
        .expect(format!(
            "{request_line} HTTP/1.1\r\n{headers}Content-Length: 19\r\n\r\n\
             {{\"model\":\"m\",\"a\":1}}"
        ))
        .await;
    (client, model)
}

/// Asserts that an event stream ends with an error event that names `limit`, and has no last chunk.
fn assert_truncated_by(rest: &str, limit: &str) {
    let event = rest
        .lines()
        .find_map(|line| line.strip_prefix("data: {"))
        .unwrap_or_else(|| panic!("{rest}"));
    assert!(
        event.contains("proxy_stream_error")
            && event.contains(limit)
            && !rest.ends_with("0\r\n\r\n"),
        "{rest}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_with_no_route_is_rejected_without_a_lookup() {
    let harness = harness_with_model(&[]).await;
    let no_routes = TestHarness::new(&[]);
    // The first path belongs to no known protocol, and the second to Anthropic's, which the route
    // does not list. Only the error for having no routes at all comes with a hint.
    for (harness, request_line, status) in [
        (&harness, "POST /v1/files", 403),
        (&harness, "POST /v1/messages", 400),
        (&no_routes, CHAT, 503),
    ] {
        let (actual_status, document) = send_head(harness, request_line, "Content-Length: 2")
            .await
            .read_error()
            .await;
        assert_eq!(
            (actual_status, document["hint"].is_string()),
            (status, status == 503),
            "{document}"
        );
        assert!(harness.lookups.lock().unwrap().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn inference_bounds_the_request_and_the_reply() {
    let mut harness = harness_with_model(&[("inference.reply_bytes", "1KiB")]).await;
    // This is the default of `inference.request_bytes`.
    let max = 10 << 20;
    let mut client = send_head(&harness, CHAT, &format!("Content-Length: {max}")).await;
    client.send(format!("{{}}{}", " ".repeat(max - 2))).await;
    // The padded `{}` is rewritten to the 13 bytes of `{"model":"m"}`.
    assert!(
        harness
            .accept_upstream()
            .await
            .read_head()
            .await
            .contains("Content-Length: 13\r\n")
    );
    let mut client = send_head(&harness, CHAT, &format!("Content-Length: {}", max + 1)).await;
    client
        .expect_limit_error(413, "inference.request_bytes")
        .await;

    // By default, a request may have 4096 chunks. These also hold a padded `{}`.
    let chunks = |count: usize| format!("2\r\n{{}}\r\n{}0\r\n\r\n", "1\r\n \r\n".repeat(count - 1));
    let mut client = send_head(&harness, CHAT, "Transfer-Encoding: chunked").await;
    client.send(chunks(4096)).await;
    assert!(
        harness
            .accept_upstream()
            .await
            .read_head()
            .await
            .contains("Content-Length: 13\r\n")
    );
    let mut client = send_head(&harness, CHAT, "Transfer-Encoding: chunked").await;
    client.send(chunks(4097)).await;
    client
        .expect_limit_error(400, "inference.request_chunks")
        .await;

    let (mut client, mut model) = start_call(&mut harness, CHAT).await;
    model
        .send("HTTP/1.1 200 OK\r\nContent-Length: 1025\r\n\r\n")
        .await;
    client
        .expect_limit_error(502, "inference.reply_bytes")
        .await;
    let (mut client, mut model) = start_call(&mut harness, CHAT).await;
    model.send(EVENT_STREAM_HEAD).await;
    client.expect(EVENT_STREAM_HEAD).await;
    // Four chunks of 256 (hex 100) bytes reach the limit exactly, and one more byte exceeds it.
    for _ in 0..4 {
        let chunk = format!("100\r\n{}\r\n", ":".repeat(256));
        model.send(&chunk).await;
        client.expect(&chunk).await;
    }
    model.send("1\r\n:\r\n").await;
    assert_truncated_by(&client.read_to_end().await, "inference.reply_bytes");
}

#[tokio::test(start_paused = true)]
async fn inference_times_out_on_a_silent_model() {
    let mut harness = harness_with_model(&[]).await;
    // A call that generates no text has a total timeout of a minute. A chat call does not.
    let (mut client, _model) = start_call(&mut harness, "POST /v1/embeddings").await;
    assert_eq!(
        seconds_taken(client.expect_limit_error(503, "inference.call")).await,
        60
    );

    let (mut client, mut model) = start_call(&mut harness, CHAT).await;
    sleep(Duration::from_secs(300)).await;
    model.send(EVENT_STREAM_HEAD).await;
    client.expect(EVENT_STREAM_HEAD).await;
    // A stream has no total timeout, as long as each pause is within the 120 seconds of
    // `inference.stream_idle`.
    for _ in 0..40 {
        sleep(Duration::from_secs(119)).await;
        model.send("3\r\n:\n\n\r\n").await;
        client.expect("3\r\n:\n\n\r\n").await;
    }
    let (rest, waited) = timed(client.read_to_end()).await;
    assert_truncated_by(&rest, "inference.stream_idle");
    assert_eq!(waited, 120);
}

#[tokio::test(start_paused = true)]
async fn an_http2_client_gets_the_error_event_before_its_stream_is_reset() {
    let mut harness = harness_with_model(&[]).await;
    let client = Http2Client::new(&harness, "inference.local:443").await;
    let request = http::Request::post("http://inference.local:443/v1/chat/completions")
        .body(())
        .unwrap();
    let (response, mut upload) = client.sender.clone().send_request(request, false).unwrap();
    upload.send_data("{}".into(), true).unwrap();

    let mut model = harness.accept_upstream().await;
    model.send(EVENT_STREAM_HEAD).await;

    let mut events = response.await.unwrap().into_body();
    let event = events.data().await.unwrap().unwrap();
    assert_truncated_by(str::from_utf8(&event).unwrap(), "inference.stream_idle");
    assert!(events.data().await.unwrap().is_err());
}
