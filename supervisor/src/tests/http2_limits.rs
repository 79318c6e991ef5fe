//! These tests cover the limits on HTTP/2 connections, streams, windows and frames.

use std::future::poll_fn;

use bytes::Bytes;
use h2::{Reason, SendStream};
use http::{HeaderMap, Response};
use tokio::io::AsyncReadExt;
use weir_limits::Settings;
use weir_net::NetworkConfig;

use super::harness::{PIPE_BYTES, Peer, TestHarness, run_until_idle, seconds_taken, timed};
use super::http2_peers::{
    ACK, CLIENT_MAGIC, CONNECTION_STREAM, END_HEADERS, END_STREAM, FrameType, Http2Client,
    NO_FLAGS, PING_PAYLOAD_BYTES, accept_http2_upstream, client_preface, empty_settings,
};
use crate::Generation;

/// These are HPACK's static indexes for `:method: GET`, `:scheme: http` and `:path: /`.
const HPACK_GET_ROOT: &[u8] = &[0x82, 0x86, 0x84];
/// This is `:authority` (index 1) with a literal value of 9 bytes.
const HPACK_AUTHORITY: &[u8] = b"\x01\x09rest.test";
/// This is HPACK's static index for `:status: 200`.
const HPACK_STATUS_200: u8 = 0x88;
const SETTINGS_INITIAL_WINDOW_SIZE: u16 = 0x4;

/// Returns the ids of a client's first `count` streams, which are odd.
fn client_stream_ids(count: u32) -> impl Iterator<Item = u32> {
    (0..count).map(|n| 2 * n + 1)
}

/// Queues bytes until the flow-control window is full, and returns how many were queued.
async fn fill_window(stream: &mut SendStream<Bytes>) -> usize {
    let mut queued = 0;
    loop {
        stream.reserve_capacity(16_384);
        run_until_idle().await;
        match stream.capacity() {
            0 => return queued,
            capacity => {
                stream.send_data(vec![0; capacity].into(), false).unwrap();
                queued += capacity;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn over_the_http2_connection_limit_only_http1_is_served() {
    // The limit counts connections to clients and to upstreams together.
    let mut harness = TestHarness::new(&[("http2.connections", "1")]);
    let only = Http2Client::new(&harness, "rest.test").await;
    assert_eq!(
        only.get().await.unwrap().status(),
        503,
        "its upstream would be a second"
    );
    let mut second = harness.connect("rest.test").await;
    second.send(client_preface()).await;
    assert_eq!(second.read_to_end().await, "");
    harness.start_get("rest.test").await;
    assert_eq!(harness.meter("http2.connections").hits, 2);
}

#[tokio::test(start_paused = true)]
async fn streams_are_budgeted_across_connections_and_destinations() {
    let mut harness = TestHarness::new(&[("http2.streams", "4")]);
    let busy = Http2Client::new(&harness, "rest.test").await;
    let other = Http2Client::new(&harness, "other.test").await;
    // One host may use half of the four streams, so the third of these waits for its host's share.
    // other.test takes the remaining two, and plain.test then waits for the total.
    let responses = [busy.get(), busy.get(), busy.get()];
    let mut busy_upstream = accept_http2_upstream(&mut harness).await;
    let (_first_request, mut first) = busy_upstream.recv().await.unwrap();
    let (_second_request, mut second) = busy_upstream.recv().await.unwrap();
    let _others = [other.get(), other.get()];
    let _other_upstream = accept_http2_upstream(&mut harness).await;
    let _quiet = Http2Client::new(&harness, "plain.test").await.get();
    // An endpoint without a `protocol` is dialed at CONNECT, before any stream is admitted.
    let mut quiet_upstream = harness.accept_upstream().await;
    assert!(quiet_upstream.is_silent().await && busy_upstream.is_empty());
    let streams = harness.meter("http2.streams");
    let share = harness.meter("egress.destination_percent");
    assert_eq!((streams.in_use, streams.hits, share.hits), (4, 1, 1));

    // The host with no active stream is served before the host that has waited longer.
    first.send_response(Response::new(()), true).unwrap();
    assert!(!quiet_upstream.is_silent().await && busy_upstream.is_empty());
    second.send_response(Response::new(()), true).unwrap();
    let (_, mut third) = busy_upstream.recv().await.unwrap();
    third.send_response(Response::new(()), true).unwrap();
    for response in responses {
        assert_eq!(response.await.unwrap().status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn the_queue_of_streams_is_bounded_in_size_and_time() {
    // A waiting stream counts as a little over 3 KiB, so the queue holds two.
    let mut harness = TestHarness::new(&[("http2.streams", "1"), ("http2.waiting_bytes", "7KiB")]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let _served = client.get();
    let waiting = client.get();
    let (_, mut cancelled) = client.open("GET", &[]);
    let _upstream = accept_http2_upstream(&mut harness).await;
    let (rejected, waited) = timed(client.get()).await;
    assert_eq!(
        (rejected.unwrap_err().reason(), waited),
        (Some(Reason::REFUSED_STREAM), 0)
    );

    let both = harness.meter("http2.waiting_bytes").in_use;
    cancelled.send_reset(Reason::CANCEL);
    run_until_idle().await;
    assert_eq!(harness.meter("http2.waiting_bytes").in_use, both / 2);

    assert_eq!(
        waiting.await.unwrap_err().reason(),
        Some(Reason::REFUSED_STREAM)
    );
    assert_eq!(
        harness.meter("http2.stream_wait").peak,
        600_000,
        "the wait is ten minutes, in milliseconds"
    );
    assert_eq!(
        (
            harness.meter("http2.waiting_bytes").in_use,
            harness.meter("http2.waiting_bytes").hits
        ),
        (0, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn streams_per_connection_are_bounded() {
    let mut harness = TestHarness::new(&[("http2.connection_streams", "2")]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let _responses = [client.get(), client.get(), client.get()];
    let mut upstream = accept_http2_upstream(&mut harness).await;
    let (_first_request, mut first) = upstream.recv().await.unwrap();
    let _second = upstream.recv().await.unwrap();
    run_until_idle().await;
    assert!(upstream.is_empty());
    first.send_response(Response::new(()), true).unwrap();
    assert!(upstream.recv().await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_stalled_stream_buffers_one_window_and_blocks_no_other() {
    // No upstream ever answers, so nothing drains. Each stream still gets its own full window,
    // which is the 64 KiB of `http2.client_window_bytes`.
    let harness = TestHarness::new(&[]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let mut stalled = Vec::new();
    for _ in 0..5 {
        let (response, mut upload) = client.open("POST", &[]);
        assert_eq!(fill_window(&mut upload).await, 64 * 1024);
        stalled.push((response, upload));
    }
}

#[tokio::test(start_paused = true)]
async fn an_upstream_runs_one_window_ahead_of_a_non_reading_client() {
    let mut harness = TestHarness::new(&[]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let _unread = client.get();
    let (_, mut respond) = accept_http2_upstream(&mut harness)
        .await
        .recv()
        .await
        .unwrap();
    let mut download = respond.send_response(Response::new(()), false).unwrap();
    let queued = fill_window(&mut download).await;
    // Beyond the upstream's window, the client's window and the send buffer may each take 64 KiB.
    let upstream_window = 256 * 1024;
    assert!(
        (upstream_window..=upstream_window + 2 * 64 * 1024).contains(&queued),
        "{queued}"
    );
    // `egress.stall` is 1800 seconds, and began while the window was being filled.
    assert_eq!(
        seconds_taken(poll_fn(|cx| download.poll_reset(cx))).await,
        1799
    );
}

/// Returns a client that opens its windows wide, sends `count` requests, and never reads.
async fn non_reading_client(harness: &TestHarness, count: u32) -> Peer {
    let large_window = (256_u32 << 20).to_be_bytes();
    let setting = [
        &SETTINGS_INITIAL_WINDOW_SIZE.to_be_bytes()[..],
        &large_window,
    ]
    .concat();
    let mut bytes = client_preface();
    bytes.extend(FrameType::Settings.frame(NO_FLAGS, CONNECTION_STREAM, &setting));
    bytes.extend(FrameType::WindowUpdate.frame(NO_FLAGS, CONNECTION_STREAM, &large_window));

    let request = [HPACK_GET_ROOT, HPACK_AUTHORITY].concat();
    for id in client_stream_ids(count) {
        bytes.extend(FrameType::Headers.frame(END_STREAM | END_HEADERS, id, &request));
    }
    let mut client = harness.connect("rest.test").await;
    client.send(bytes).await;
    client
}

#[tokio::test(start_paused = true)]
async fn frames_queued_for_a_non_reading_client_are_bounded() {
    let mut harness = TestHarness::new(&[]);
    let _client = non_reading_client(&harness, 1).await;
    let (_, mut respond) = accept_http2_upstream(&mut harness)
        .await
        .recv()
        .await
        .unwrap();
    let mut download = respond.send_response(Response::new(()), false).unwrap();
    // Once the pipe is full, the send buffer alone would admit thousands of one-byte frames.
    download
        .send_data(vec![0; PIPE_BYTES + 1024].into(), false)
        .unwrap();
    for _ in 0..2000 {
        download.send_data("x".into(), false).unwrap();
        run_until_idle().await;
    }
    // The limit is fixed at 32 frames for each stream.
    assert_eq!(harness.meter("http2.queued_frames").peak, 32);
}

#[tokio::test(start_paused = true)]
async fn a_stream_keeps_its_permit_until_its_last_head_is_written() {
    let mut harness = TestHarness::new(&[]);
    let mut client = non_reading_client(&harness, 20).await;
    let mut upstream = accept_http2_upstream(&mut harness).await;
    for _ in 0..20 {
        let head = Response::builder()
            .status(204)
            .header("x", "~".repeat(15_000))
            .body(())
            .unwrap();
        let (_, mut respond) = upstream.recv().await.unwrap();
        respond.send_response(head, true).unwrap();
    }
    run_until_idle().await;
    assert!(
        harness.meter("http2.streams").in_use >= 14,
        "a pipe and a write buffer hold six at most"
    );
    while !client.is_silent().await {
        client
            .stream
            .read_buf(&mut Vec::with_capacity(PIPE_BYTES))
            .await
            .unwrap();
    }
    assert_eq!(harness.meter("http2.streams").in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn coalesced_small_frames_arrive_in_order_with_their_trailers() {
    let mut harness = TestHarness::new(&[]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let (_response, mut upload) = client.open("POST", &[]);
    let sent: Vec<u8> = (0..=250).cycle().take(40_000).collect();
    for chunk in sent.chunks(300) {
        upload.send_data(chunk.to_vec().into(), false).unwrap();
    }
    let trailers = HeaderMap::from_iter([("sum".parse().unwrap(), 7.into())]);
    upload.send_trailers(trailers.clone()).unwrap();
    run_until_idle().await;
    let (request, _respond) = accept_http2_upstream(&mut harness)
        .await
        .recv()
        .await
        .unwrap();
    let mut body = request.into_body();
    let mut pieces = Vec::new();
    while let Some(piece) = body.data().await {
        pieces.push(piece.unwrap());
    }
    // The 40,000 bytes have been packed into three blocks of at most 16 KiB.
    assert_eq!(
        (
            pieces.len(),
            pieces.concat(),
            body.trailers().await.unwrap()
        ),
        (3, sent, Some(trailers))
    );
}

#[tokio::test(start_paused = true)]
async fn a_header_list_is_bounded() {
    let harness = TestHarness::new(&[]);
    let client = Http2Client::new(&harness, "rest.test").await;
    // HTTP/2 counts each of the five fields as its name, its value and 32 bytes. The limit is 16
    // KiB.
    let size_without_value = ":methodDELETE:schemehttp:authorityrest.test:path/x".len() + 5 * 32;
    // 403 is the policy's denial of DELETE, which shows that the head was accepted.
    for (size, status) in [(16_384, 403), (16_385, 431), (30_000, 431)] {
        let response = client
            .request("DELETE", &[("x", &"a".repeat(size - size_without_value))])
            .await
            .unwrap();
        assert_eq!(response.status(), status, "{size}");
    }
    // h2 itself rejects a list that is over the limit by more than 4 KiB, and that counts no hit.
    assert_eq!(harness.meter("http2.header_list_bytes").hits, 1);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_resets_ends_the_connection() {
    let harness = TestHarness::new(&[("http2.resets", "10")]);
    for (count, hits) in [(10, 0), (11, 1)] {
        let mut bytes = client_preface();
        for id in client_stream_ids(count) {
            bytes.extend(FrameType::Headers.frame(END_STREAM | END_HEADERS, id, HPACK_GET_ROOT));
            bytes.extend(FrameType::RstStream.frame(
                NO_FLAGS,
                id,
                &u32::from(Reason::CANCEL).to_be_bytes(),
            ));
        }
        let mut client: Peer = harness.connect("rest.test").await;
        client.send(bytes).await;
        let mut frames = Vec::new();
        let seconds = seconds_taken(client.stream.read_buf(&mut frames)).await;
        run_until_idle().await;
        // The first connection stays open. The second is ended, and adds nothing to the one in use.
        assert_eq!(
            (
                seconds,
                harness.meter("http2.resets").hits,
                harness.meter("http2.connections").in_use
            ),
            (0, hits, 1 - hits)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_stalls_in_a_head_is_reported_as_a_timeout() {
    let mut harness = TestHarness::new(&[]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let response = client.get();
    let mut upstream = harness.accept_upstream().await;
    // The upstream sends SETTINGS after the preface, and then acknowledges the PING, whose payload
    // h2 chooses.
    let ping_header = FrameType::Ping.header(NO_FLAGS, CONNECTION_STREAM, PING_PAYLOAD_BYTES);
    let mut received = Vec::new();
    while !received.ends_with(&ping_header) {
        received.push(upstream.stream.read_u8().await.unwrap());
        if received == CLIENT_MAGIC {
            upstream.send(empty_settings()).await;
        }
    }
    let mut ping_payload = [0; PING_PAYLOAD_BYTES];
    upstream.stream.read_exact(&mut ping_payload).await.unwrap();
    upstream
        .send(FrameType::Ping.frame(ACK, CONNECTION_STREAM, &ping_payload))
        .await;
    run_until_idle().await;

    // This HEADERS frame declares 50 bytes, and has only one.
    let (stream_id, declared_length) = (1, 50);
    upstream
        .send(
            [
                FrameType::Headers.header(END_HEADERS, stream_id, declared_length),
                vec![HPACK_STATUS_200],
            ]
            .concat(),
        )
        .await;
    let (response, seconds) = timed(response).await;
    // `http.head_idle` is 30 seconds.
    assert_eq!((response.unwrap().status().as_u16(), seconds), (504, 30));
    assert!(harness.summary().contains("http.head_idle"));
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_raises_the_stream_limit_wakes_the_queue() {
    let mut harness = TestHarness::new(&[("http2.streams", "1")]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let _responses = [client.get(), client.get(), client.get()];
    let _upstream = accept_http2_upstream(&mut harness).await;
    run_until_idle().await;
    assert_eq!(harness.meter("http2.streams").in_use, 1);

    // The default settings allow 200 streams.
    let generation = Generation::clone(&harness.supervisor.generation());
    harness
        .supervisor
        .reload(generation, &Settings::default(), NetworkConfig::default());
    run_until_idle().await;
    assert_eq!(harness.meter("http2.streams").in_use, 3);
}
