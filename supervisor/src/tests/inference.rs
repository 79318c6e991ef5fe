//! inference.local between a client and a scripted model.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::lending::{SECRET, credentials};
use super::rig::{Peer, Rig, timed};
use crate::listen::Door;

const CHAT: &str = "POST /v1/chat/completions";
const EVENTS: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";

async fn rig(figures: &[(&str, &str)]) -> Rig {
    let rig = Rig::new(figures);
    let routes = json!([{
        "name": "r", "endpoint": "http://model.test:8000/v1", "model": "m", "api_key": { "env": "KEY" },
        "protocols": ["openai_chat_completions", "openai_embeddings"],
    }]);
    rig.replace_credentials(credentials(&rig, None, routes, SECRET).await);
    rig
}

async fn begin(rig: &Rig, start: &str, framing: &str) -> Peer {
    let mut client = rig.enter(Door::Proxy);
    client.send("CONNECT inference.local:443 HTTP/1.1\r\n\r\n").await;
    assert!(client.head().await.starts_with("HTTP/1.1 200 "));
    client.send(format!("{start} HTTP/1.1\r\nHost: inference.local:443\r\nCookie: c\r\n{framing}\r\n\r\n")).await;
    client
}

/// A call that the model has read.
async fn call(rig: &mut Rig, start: &str) -> (Peer, Peer) {
    let mut client = begin(rig, start, "Content-Length: 19").await;
    client.send(r#"{"a":1,"model":"x"}"#).await;
    let mut model = rig.origin().await;
    let fields = format!("Host: model.test:8000\r\nAccept-Encoding: identity\r\nAuthorization: Bearer {SECRET}\r\n");
    model.expect(format!("{start} HTTP/1.1\r\n{fields}Content-Length: 19\r\n\r\n{{\"model\":\"m\",\"a\":1}}")).await;
    (client, model)
}

fn assert_cut_by(rest: &str, limit: &str) {
    let event = rest.lines().find_map(|line| line.strip_prefix("data: {")).unwrap_or_else(|| panic!("{rest}"));
    assert!(event.contains("proxy_stream_error") && event.contains(limit) && !rest.ends_with("0\r\n\r\n"), "{rest}");
}

#[tokio::test(start_paused = true)]
async fn what_no_route_serves_is_refused_without_a_look_up() {
    let (rig, without) = (rig(&[]).await, Rig::new(&[]));
    for (rig, start, status) in [(&rig, "POST /v1/files", 403), (&rig, "POST /v1/messages", 400), (&without, CHAT, 503)]
    {
        let (sent, document) = begin(rig, start, "Content-Length: 2").await.refusal().await;
        assert_eq!((sent, document["hint"].is_string()), (status, status == 503), "{document}");
        assert!(rig.lookups.lock().unwrap().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn inference_bounds_the_request_and_the_reply() {
    let (mut rig, most) = (rig(&[("inference.reply_bytes", "1KiB")]).await, 10 << 20);
    let mut client = begin(&rig, CHAT, &format!("Content-Length: {most}")).await;
    client.send(format!("{{}}{}", " ".repeat(most - 2))).await;
    assert!(rig.origin().await.head().await.contains("Content-Length: 13\r\n"));
    let mut client = begin(&rig, CHAT, &format!("Content-Length: {}", most + 1)).await;
    assert_eq!(client.refused_by().await, (413, "inference.request_bytes".into()));

    let chunks = |count: usize| format!("2\r\n{{}}\r\n{}0\r\n\r\n", "1\r\n \r\n".repeat(count - 1));
    let mut client = begin(&rig, CHAT, "Transfer-Encoding: chunked").await;
    client.send(chunks(4096)).await;
    assert!(rig.origin().await.head().await.contains("Content-Length: 13\r\n"));
    let mut client = begin(&rig, CHAT, "Transfer-Encoding: chunked").await;
    client.send(chunks(4097)).await;
    assert_eq!(client.refused_by().await, (400, "inference.request_chunks".into()));

    let (mut client, mut model) = call(&mut rig, CHAT).await;
    model.send("HTTP/1.1 200 OK\r\nContent-Length: 1025\r\n\r\n").await;
    assert_eq!(client.refused_by().await, (502, "inference.reply_bytes".into()));
    let (mut client, mut model) = call(&mut rig, CHAT).await;
    model.send(EVENTS).await;
    client.expect(EVENTS).await;
    for _ in 0..4 {
        let chunk = format!("100\r\n{}\r\n", ":".repeat(256));
        model.send(&chunk).await;
        client.expect(&chunk).await;
    }
    model.send("1\r\n:\r\n").await;
    assert_cut_by(&client.rest().await, "inference.reply_bytes");
}

#[tokio::test(start_paused = true)]
async fn inference_ends_a_silent_model() {
    let mut rig = rig(&[]).await;
    let (mut client, _model) = call(&mut rig, "POST /v1/embeddings").await;
    assert_eq!(timed(client.refused_by()).await, ((503, "inference.call".into()), 60));

    let (mut client, mut model) = call(&mut rig, CHAT).await;
    sleep(Duration::from_secs(300)).await;
    model.send(EVENTS).await;
    client.expect(EVENTS).await;
    for _ in 0..40 {
        sleep(Duration::from_secs(119)).await;
        model.send("3\r\n:\n\n\r\n").await;
        client.expect("3\r\n:\n\n\r\n").await;
    }
    let (rest, waited) = timed(client.rest()).await;
    assert_cut_by(&rest, "inference.stream_idle");
    assert_eq!(waited, 120);
}
