//! These tests check that every wait has a timeout, and that no timeout ends a healthy exchange.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use super::harness::{PIPE_BYTES, Peer, TestHarness, get_request, timed};
use crate::ListenerKind;

const CHUNKED_HEAD: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
const EMPTY_RESPONSE: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

async fn sleep_secs(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

/// Sends a byte every 20 seconds in the background, until a write fails.
fn drip(mut peer: impl AsyncWriteExt + Send + Unpin + 'static) {
    tokio::spawn(async move {
        while peer.write_all(b"x").await.is_ok() {
            sleep_secs(20).await;
        }
    });
}

#[tokio::test(start_paused = true)]
async fn a_silent_connection_is_closed() {
    let harness = TestHarness::new(&[]);
    assert_eq!(timed(harness.open_connection(ListenerKind::Proxy).read_to_end()).await, (String::new(), 30));
    assert_eq!(timed(harness.connect("rest.test").await.read_to_end()).await, (String::new(), 30));
    assert_eq!(timed(harness.open_connection(ListenerKind::Dns).read_to_end()).await, (String::new(), 30));
    assert_eq!(harness.meter("egress.first_bytes").hits, 3);
}

#[tokio::test(start_paused = true)]
async fn a_denied_captured_connection_that_stays_silent_times_out() {
    let harness = TestHarness::new(&[]);
    let mut client = harness.open_connection(ListenerKind::Captured("192.0.2.9:25".parse().unwrap()));
    assert_eq!(timed(client.read_to_end()).await, (String::new(), 5));
    assert!(harness.summary().contains("--allow 192.0.2.9:25"));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_head_times_out() {
    let mut harness = TestHarness::new(&[]);
    let mut client = harness.open_connection(ListenerKind::Proxy);
    client.send("CONNECT rest.test:80 HT").await;
    assert_eq!(timed(client.read_limit_error()).await, ((408, "http.head_idle".into()), 30));

    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send("HTTP/1.1 200 OK\r\n").await;
    assert_eq!(timed(client.read_limit_error()).await, ((504, "http.head_idle".into()), 30));
}

#[tokio::test(start_paused = true)]
async fn a_slow_head_times_out() {
    let mut harness = TestHarness::new(&[]);
    let mut client = harness.connect("rest.test").await;
    client.send("GET / HTTP/1.1\r\nX: ").await;
    let (reader, writer) = tokio::io::split(client.0);
    drip(writer);
    let mut client = Peer(tokio::io::BufReader::new(tokio::io::join(reader, tokio::io::sink())));
    assert_eq!(timed(client.read_limit_error()).await, ((408, "http.head_total".into()), 60));

    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send("HTTP/1.1 200 OK\r\nX: ").await;
    drip(upstream.0);
    assert_eq!(timed(client.read_limit_error()).await, ((504, "http.head_total".into()), 60));
}

#[tokio::test(start_paused = true)]
async fn chunk_lines_and_trailers_have_the_head_timeouts() {
    for (prefix, drips, limit, seconds) in [
        ("1;", true, "http.head_total", 60),
        ("1;", false, "http.head_idle", 30),
        ("0\r\nX: ", true, "http.head_total", 60),
    ] {
        let mut harness = TestHarness::new(&[]);
        let (mut client, mut upstream) = harness.start_get("rest.test").await;
        upstream.send(format!("{CHUNKED_HEAD}1")).await;
        sleep_secs(29).await;
        upstream.send("\r\nx\r\n").await;
        client.expect(format!("{CHUNKED_HEAD}1\r\nx\r\n")).await;
        sleep_secs(1000).await;
        upstream.send(prefix).await;
        let _silent = if drips {
            drip(upstream.0);
            None
        } else {
            Some(upstream)
        };
        assert_eq!(timed(client.read_to_end()).await, (String::new(), seconds));
        assert!(harness.summary().contains(limit), "{limit}");
    }
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send(format!("{CHUNKED_HEAD}1\r\nx\r")).await;
    assert_eq!(timed(client.read_to_end()).await.1, 30);
}

#[tokio::test(start_paused = true)]
async fn an_http2_head_times_out() {
    let headers = &b"\0\x01\0\x01\x05\0\0\0\x01"[..];
    let ping = &b"\0\0\x08\x06\0\0\0\0\0"[..];
    let idle = [headers, &headers[..5], ping].map(|prefix| (prefix, false, "http.head_idle", 30));
    for (prefix, drips, limit, seconds) in [(headers, true, "http.head_total", 60)].into_iter().chain(idle) {
        let harness = TestHarness::new(&[]);
        let mut client = harness.connect("rest.test").await;
        client.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await;
        sleep_secs(100).await;
        client.send(prefix).await;
        let (mut reader, writer) = tokio::io::split(client.0);
        let _silent = if drips {
            drip(writer);
            None
        } else {
            Some(writer)
        };
        assert_eq!(timed(tokio::io::copy(&mut reader, &mut tokio::io::sink())).await.1, seconds);
        assert!(harness.summary().contains(limit), "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_keep_alive_is_closed() {
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send(EMPTY_RESPONSE).await;
    client.expect(EMPTY_RESPONSE).await;
    assert_eq!(timed(client.read_to_end()).await, (String::new(), 600));
}

#[tokio::test(start_paused = true)]
async fn an_upstream_may_take_until_the_response_timeout() {
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    sleep_secs(1799).await;
    upstream.send(EMPTY_RESPONSE).await;
    client.expect(EMPTY_RESPONSE).await;

    client.send(get_request("rest.test")).await;
    assert_eq!(timed(client.read_limit_error()).await, ((504, "http.response_wait".into()), 1800));
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_a_response_starts_when_the_upload_ends() {
    let mut harness = TestHarness::new(&[]);
    let mut client = harness.connect("rest.test").await;
    client.send("PUT / HTTP/1.1\r\nHost: rest.test\r\nContent-Length: 4\r\n\r\n").await;
    let mut upstream = harness.accept_upstream().await;
    for _ in 0..4 {
        sleep_secs(1700).await;
        client.send("x").await;
    }
    upstream.read_head().await;
    upstream.expect("xxxx").await;
    upstream.send(EMPTY_RESPONSE).await;
    client.expect(EMPTY_RESPONSE).await;
}

#[tokio::test(start_paused = true)]
async fn a_stream_may_be_silent_until_the_stall_timeout() {
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send(CHUNKED_HEAD).await;
    client.expect(CHUNKED_HEAD).await;
    for seconds in [1; 90].into_iter().chain([150]).chain([1799; 20]) {
        sleep_secs(seconds).await;
        upstream.send("1\r\nx\r\n").await;
        client.expect("1\r\nx\r\n").await;
    }
    assert_eq!(timed(client.read_to_end()).await, (String::new(), 1800), "cut, with no last chunk");
    assert_eq!(harness.meter("egress.stall").hits, 1);
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_applies_backpressure_to_the_upstream() {
    for framing in ["Content-Length: 999999999\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\nfffffff\r\n"] {
        let mut harness = TestHarness::new(&[]);
        let (_stalled_client, mut upstream) = harness.start_get("rest.test").await;
        upstream.send(format!("HTTP/1.1 200 OK\r\n{framing}")).await;
        let mut written = 0;
        let flood = async {
            while let Ok(length) = upstream.0.write(&[0; 4096]).await {
                written += length;
            }
        };
        assert_eq!(timed(flood).await.1, 1800);
        assert!(written <= 2 * PIPE_BYTES + 2 * 64 * 1024, "{written} bytes fit between the upstream and the client");
        assert_eq!(harness.meter("memory.streams").in_use, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_close_delimited_body_may_pause_for_five_seconds() {
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send("HTTP/1.1 200 OK\r\n\r\n").await;
    client.expect(CHUNKED_HEAD).await;
    sleep(Duration::from_millis(4990)).await;
    upstream.send("x").await;
    assert_eq!(timed(client.read_to_end()).await, ("1\r\nx\r\n".into(), 5), "cut, with no last chunk");
    assert!(harness.summary().contains("http.eof_idle"));

    for stream in ["text/event-stream", "application/x-ndjson; charset=utf-8"] {
        let (mut client, mut upstream) = harness.start_get("rest.test").await;
        upstream.send(format!("HTTP/1.1 200 OK\r\nContent-Type: {stream}\r\n\r\n")).await;
        client.read_head().await;
        sleep_secs(150).await;
        upstream.send("x").await;
        drop(upstream);
        client.expect("1\r\nx\r\n0\r\n\r\n").await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_tunnel_times_out() {
    let mut harness = TestHarness::new(&[("egress.tunnel_idle", "1h")]);
    let mut client = harness.connect("tunnel.test").await;
    let mut upstream = harness.accept_upstream().await;
    for _ in 0..3 {
        sleep_secs(3599).await;
        upstream.send("x").await;
        client.expect("x").await;
    }
    assert_eq!(timed(client.read_to_end()).await, (String::new(), 3600));
}
