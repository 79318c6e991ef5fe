//! These tests check that every wait has a timeout, and that no timeout ends a healthy exchange.
//!
//! The clock is paused, so the waits take no real time. The expected durations are the limits'
//! default values.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use super::harness::{PIPE_BYTES, Peer, TestHarness, get_request, seconds_taken, timed};
use super::http2_peers::{
    CONNECTION_STREAM, END_HEADERS, END_STREAM, FrameType, NO_FLAGS, PING_PAYLOAD_BYTES,
    client_preface,
};
use crate::ListenerKind;

const CHUNKED_HEAD: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
const EMPTY_RESPONSE: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

/// The default of `egress.stall`, which bounds a pause within a body.
const STALL_SECONDS: u64 = 1800;
/// The default of `http.response_wait`.
const RESPONSE_WAIT_SECONDS: u64 = 1800;

/// Says what a peer does after it has sent the start of a head, and so which timeout ends it.
#[derive(Clone, Copy)]
enum Stall {
    /// It sends nothing more, and keeps its connection open.
    Silent,
    /// It sends one byte at a time, often enough to avoid the idle timeout.
    Dripping,
}

impl Stall {
    /// Stalls in the background.
    fn start(self, peer: impl AsyncWriteExt + Send + Unpin + 'static) {
        match self {
            Self::Dripping => drip(peer),
            Self::Silent => {
                tokio::spawn(async move {
                    let _kept_open = peer;
                    std::future::pending::<()>().await;
                });
            }
        }
    }

    /// Asserts that the right timeout ended the stall, after `seconds`.
    fn assert_timed_out(self, harness: &TestHarness, seconds: u64) {
        let (limit, expected_seconds) = match self {
            Self::Silent => ("http.head_idle", 30),
            Self::Dripping => ("http.head_total", 60),
        };
        assert_eq!(seconds, expected_seconds, "{limit}");
        assert!(harness.summary().contains(limit), "{limit}");
    }
}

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
    assert_eq!(
        seconds_taken(harness.open_connection(ListenerKind::Proxy).expect_end()).await,
        30
    );
    assert_eq!(
        seconds_taken(harness.connect("rest.test").await.expect_end()).await,
        30
    );
    assert_eq!(
        seconds_taken(harness.open_connection(ListenerKind::Dns).expect_end()).await,
        30
    );
    assert_eq!(harness.meter("egress.first_bytes").hits, 3);
}

#[tokio::test(start_paused = true)]
async fn a_denied_captured_connection_that_stays_silent_times_out() {
    let harness = TestHarness::new(&[]);
    // A denied client gets the 5 seconds of `egress.refusal` to send a request that can be
    // answered.
    let mut client =
        harness.open_connection(ListenerKind::Captured("192.0.2.9:25".parse().unwrap()));
    assert_eq!(seconds_taken(client.expect_end()).await, 5);
    assert!(harness.summary().contains("--allow 192.0.2.9:25"));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_head_times_out() {
    let mut harness = TestHarness::new(&[]);
    let mut client = harness.open_connection(ListenerKind::Proxy);
    client.send("CONNECT rest.test:80 HT").await;
    assert_eq!(
        seconds_taken(client.expect_limit_error(408, "http.head_idle")).await,
        30
    );

    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send("HTTP/1.1 200 OK\r\n").await;
    assert_eq!(
        seconds_taken(client.expect_limit_error(504, "http.head_idle")).await,
        30
    );
}

#[tokio::test(start_paused = true)]
async fn a_slow_head_times_out() {
    let mut harness = TestHarness::new(&[]);
    let mut client = harness.connect("rest.test").await;
    client.send("GET / HTTP/1.1\r\nX: ").await;
    let (reader, writer) = tokio::io::split(client.stream);
    drip(writer);
    let mut client = Peer::new(tokio::io::join(reader, tokio::io::sink()));
    assert_eq!(
        seconds_taken(client.expect_limit_error(408, "http.head_total")).await,
        60
    );

    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send("HTTP/1.1 200 OK\r\nX: ").await;
    drip(upstream.stream);
    assert_eq!(
        seconds_taken(client.expect_limit_error(504, "http.head_total")).await,
        60
    );
}

#[tokio::test(start_paused = true)]
async fn chunk_lines_and_trailers_have_the_head_timeouts() {
    let partial_chunk_line = "1;";
    let partial_trailers = "0\r\nX: ";
    for (prefix, stall) in [
        (partial_chunk_line, Stall::Dripping),
        (partial_chunk_line, Stall::Silent),
        (partial_trailers, Stall::Dripping),
    ] {
        let mut harness = TestHarness::new(&[]);
        let (mut client, mut upstream) = harness.start_get("rest.test").await;
        // A slow first chunk line and a long pause between chunks do not count against the next
        // line.
        upstream.send(format!("{CHUNKED_HEAD}1")).await;
        sleep_secs(29).await;
        upstream.send("\r\nx\r\n").await;
        client.expect(format!("{CHUNKED_HEAD}1\r\nx\r\n")).await;
        sleep_secs(1000).await;
        upstream.send(prefix).await;
        stall.start(upstream.stream);
        stall.assert_timed_out(&harness, seconds_taken(client.expect_end()).await);
    }

    // Half of the CRLF that ends a chunk has the idle timeout too.
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send(format!("{CHUNKED_HEAD}1\r\nx\r")).await;
    assert_eq!(seconds_taken(client.read_to_end()).await, 30);
}

#[tokio::test(start_paused = true)]
async fn an_http2_head_times_out() {
    // These two frame headers declare a payload that never arrives in full.
    let (stream_id, declared_length) = (1, 256);
    let headers = FrameType::Headers.header(END_STREAM | END_HEADERS, stream_id, declared_length);
    let ping = FrameType::Ping.header(NO_FLAGS, CONNECTION_STREAM, PING_PAYLOAD_BYTES);
    let partial_frame_header = headers[..5].to_vec();
    for (prefix, stall) in [
        (&headers, Stall::Dripping),
        (&headers, Stall::Silent),
        (&partial_frame_header, Stall::Silent),
        (&ping, Stall::Silent),
    ] {
        let harness = TestHarness::new(&[]);
        let mut client = harness.connect("rest.test").await;
        client.send(client_preface()).await;
        // A pause between frames does not count against the timeouts of a head.
        sleep_secs(100).await;
        client.send(prefix).await;
        let (mut reader, writer) = tokio::io::split(client.stream);
        stall.start(writer);
        let seconds_until_close =
            seconds_taken(tokio::io::copy(&mut reader, &mut tokio::io::sink())).await;
        stall.assert_timed_out(&harness, seconds_until_close);
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_keep_alive_is_closed() {
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send(EMPTY_RESPONSE).await;
    client.expect(EMPTY_RESPONSE).await;
    assert_eq!(seconds_taken(client.expect_end()).await, 600);
}

#[tokio::test(start_paused = true)]
async fn an_upstream_may_take_until_the_response_timeout() {
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    sleep_secs(RESPONSE_WAIT_SECONDS - 1).await;
    upstream.send(EMPTY_RESPONSE).await;
    client.expect(EMPTY_RESPONSE).await;

    client.send(get_request("rest.test")).await;
    assert_eq!(
        seconds_taken(client.expect_limit_error(504, "http.response_wait")).await,
        RESPONSE_WAIT_SECONDS
    );
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_a_response_starts_when_the_upload_ends() {
    let mut harness = TestHarness::new(&[]);
    let mut client = harness.connect("rest.test").await;
    client
        .send("PUT / HTTP/1.1\r\nHost: rest.test\r\nContent-Length: 4\r\n\r\n")
        .await;
    let mut upstream = harness.accept_upstream().await;
    // Each pause is within the stall timeout, and together they far exceed the response timeout.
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
    // The stream outlasts the timeouts for heads and buffered bodies, and then runs for ten hours.
    let short_pauses = [1; 90];
    let medium_pause = [150];
    let longest_pauses = [STALL_SECONDS - 1; 20];
    for seconds in short_pauses
        .into_iter()
        .chain(medium_pause)
        .chain(longest_pauses)
    {
        sleep_secs(seconds).await;
        upstream.send("1\r\nx\r\n").await;
        client.expect("1\r\nx\r\n").await;
    }
    assert_eq!(
        seconds_taken(client.expect_end()).await,
        STALL_SECONDS,
        "the body is cut off, with no last chunk"
    );
    assert_eq!(harness.meter("egress.stall").hits, 1);
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_applies_backpressure_to_the_upstream() {
    for framing in [
        "Content-Length: 999999999\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\nfffffff\r\n",
    ] {
        let mut harness = TestHarness::new(&[]);
        let (_stalled_client, mut upstream) = harness.start_get("rest.test").await;
        upstream.send(format!("HTTP/1.1 200 OK\r\n{framing}")).await;
        let mut written = 0;
        let flood = async {
            while let Ok(length) = upstream.stream.write(&[0; 4096]).await {
                written += length;
            }
        };
        assert_eq!(seconds_taken(flood).await, STALL_SECONDS);
        // The two connections and two of the supervisor's own buffers are all that may hold data.
        let relay_buffer_bytes = 64 * 1024;
        assert!(
            written <= 2 * PIPE_BYTES + 2 * relay_buffer_bytes,
            "{written} bytes fit between the upstream and the client"
        );
        assert_eq!(harness.meter("memory.streams").in_use, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_close_delimited_body_may_pause_for_five_seconds() {
    let mut harness = TestHarness::new(&[]);
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    upstream.send("HTTP/1.1 200 OK\r\n\r\n").await;
    // The supervisor sends such a body in chunks, so that the client can tell a cut from an end.
    client.expect(CHUNKED_HEAD).await;
    sleep(Duration::from_millis(4990)).await;
    upstream.send("x").await;
    let (rest, seconds) = timed(client.read_to_end()).await;
    assert_eq!(
        (rest.as_str(), seconds),
        ("1\r\nx\r\n", 5),
        "the body is cut off, with no last chunk"
    );
    assert!(harness.summary().contains("http.eof_idle"));

    // A media type that is known to stream may pause for longer.
    for stream in ["text/event-stream", "application/x-ndjson; charset=utf-8"] {
        let (mut client, mut upstream) = harness.start_get("rest.test").await;
        upstream
            .send(format!("HTTP/1.1 200 OK\r\nContent-Type: {stream}\r\n\r\n"))
            .await;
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
    assert_eq!(seconds_taken(client.expect_end()).await, 3600);
}
