//! These tests cover the limits on HTTP/2 connections, streams, windows and frames.

use std::future::poll_fn;

use bytes::Bytes;
use h2::{Reason, SendStream};
use http::{HeaderMap, Response};
use tokio::io::AsyncReadExt;
use weir_limits::Settings;
use weir_net::NetworkConfig;

use super::harness::{PIPE_BYTES, Peer, TestHarness, run_until_idle, timed};
use super::http2_peers::{Http2Client, accept_http2_upstream};
use crate::Generation;

/// This is the client preface, followed by an empty SETTINGS frame.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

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
    let mut harness = TestHarness::new(&[("http2.connections", "1")]);
    let only = Http2Client::new(&harness, "rest.test").await;
    assert_eq!(only.get().await.unwrap().status(), 503, "its upstream would be a second");
    let mut second = harness.connect("rest.test").await;
    second.send(PREFACE).await;
    assert_eq!(second.read_to_end().await, "");
    harness.start_get("rest.test").await;
    assert_eq!(harness.meter("http2.connections").hits, 2);
}

#[tokio::test(start_paused = true)]
async fn streams_are_budgeted_across_connections_and_destinations() {
    let mut harness = TestHarness::new(&[("http2.streams", "4")]);
    let busy = Http2Client::new(&harness, "rest.test").await;
    let other = Http2Client::new(&harness, "other.test").await;
    let responses = [busy.get(), busy.get(), busy.get()];
    let mut busy_upstream = accept_http2_upstream(&mut harness).await;
    let mut first = busy_upstream.recv().await.unwrap();
    let mut second = busy_upstream.recv().await.unwrap();
    let _others = [other.get(), other.get()];
    let _other_upstream = accept_http2_upstream(&mut harness).await;
    let _quiet = Http2Client::new(&harness, "plain.test").await.get();
    let mut quiet_upstream = harness.accept_upstream().await;
    assert!(quiet_upstream.is_silent().await && busy_upstream.is_empty());
    let streams = harness.meter("http2.streams");
    let share = harness.meter("egress.destination_percent");
    assert_eq!((streams.in_use, streams.hits, share.hits), (4, 1, 1));

    // The host with no active stream is served before the host that has waited longer.
    first.1.send_response(Response::new(()), true).unwrap();
    assert!(!quiet_upstream.is_silent().await && busy_upstream.is_empty());
    second.1.send_response(Response::new(()), true).unwrap();
    busy_upstream.recv().await.unwrap().1.send_response(Response::new(()), true).unwrap();
    for response in responses {
        assert_eq!(response.await.unwrap().status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn the_queue_of_streams_is_bounded_in_size_and_time() {
    let mut harness = TestHarness::new(&[("http2.streams", "1"), ("http2.waiting_bytes", "7KiB")]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let _served = client.get();
    let waiting = client.get();
    let (_, mut cancelled) = client.open("GET", &[]);
    let _upstream = accept_http2_upstream(&mut harness).await;
    let (rejected, waited) = timed(client.get()).await;
    assert_eq!((rejected.unwrap_err().reason(), waited), (Some(Reason::REFUSED_STREAM), 0));

    let both = harness.meter("http2.waiting_bytes").in_use;
    cancelled.send_reset(Reason::CANCEL);
    run_until_idle().await;
    assert_eq!(harness.meter("http2.waiting_bytes").in_use, both / 2);

    assert_eq!(waiting.await.unwrap_err().reason(), Some(Reason::REFUSED_STREAM));
    assert_eq!(harness.meter("http2.stream_wait").peak, 600_000);
    assert_eq!((harness.meter("http2.waiting_bytes").in_use, harness.meter("http2.waiting_bytes").hits), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn streams_per_connection_are_bounded() {
    let mut harness = TestHarness::new(&[("http2.connection_streams", "2")]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let _responses = [client.get(), client.get(), client.get()];
    let mut upstream = accept_http2_upstream(&mut harness).await;
    let mut first = upstream.recv().await.unwrap();
    let _second = upstream.recv().await.unwrap();
    run_until_idle().await;
    assert!(upstream.is_empty());
    first.1.send_response(Response::new(()), true).unwrap();
    assert!(upstream.recv().await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_stalled_stream_buffers_one_window_and_blocks_no_other() {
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
    let (_, mut respond) = accept_http2_upstream(&mut harness).await.recv().await.unwrap();
    let mut download = respond.send_response(Response::new(()), false).unwrap();
    let queued = fill_window(&mut download).await;
    assert!((256 << 10..=(256 + 64 + 64) << 10).contains(&queued), "{queued}");
    assert_eq!(timed(poll_fn(|cx| download.poll_reset(cx))).await.1, 1799);
}

/// Returns a client that opens its windows wide, sends `count` requests, and never reads.
async fn non_reading_client(harness: &TestHarness, count: u8) -> Peer {
    let large_initial_window = b"\0\0\x06\x04\0\0\0\0\0\0\x04\x10\0\0\0";
    let large_window_update = b"\0\0\x04\x08\0\0\0\0\0\x10\0\0\0";
    let mut bytes = [PREFACE, large_initial_window, large_window_update].concat();
    for id in (0..count).map(|n| 2 * n + 1) {
        // This is a HEADERS frame for `GET http://rest.test/`.
        bytes.extend([0, 0, 14, 1, 5, 0, 0, 0, id, 0x82, 0x86, 0x84, 1, 9].iter().chain(b"rest.test"));
    }
    let mut client = harness.connect("rest.test").await;
    client.send(bytes).await;
    client
}

#[tokio::test(start_paused = true)]
async fn frames_queued_for_a_non_reading_client_are_bounded() {
    let mut harness = TestHarness::new(&[]);
    let _client = non_reading_client(&harness, 1).await;
    let (_, mut respond) = accept_http2_upstream(&mut harness).await.recv().await.unwrap();
    let mut download = respond.send_response(Response::new(()), false).unwrap();
    // Once the pipe is full, the send buffer alone would admit thousands of one-byte frames.
    download.send_data(vec![0; PIPE_BYTES + 1024].into(), false).unwrap();
    for _ in 0..2000 {
        download.send_data("x".into(), false).unwrap();
        run_until_idle().await;
    }
    assert_eq!(harness.meter("http2.queued_frames").peak, 32);
}

#[tokio::test(start_paused = true)]
async fn a_stream_keeps_its_permit_until_its_last_head_is_written() {
    let mut harness = TestHarness::new(&[]);
    let mut client = non_reading_client(&harness, 20).await;
    let mut upstream = accept_http2_upstream(&mut harness).await;
    for _ in 0..20 {
        let head = Response::builder().status(204).header("x", "~".repeat(15_000)).body(()).unwrap();
        upstream.recv().await.unwrap().1.send_response(head, true).unwrap();
    }
    run_until_idle().await;
    assert!(harness.meter("http2.streams").in_use >= 14, "a pipe and a write buffer hold six at most");
    while !client.is_silent().await {
        client.0.read_buf(&mut Vec::with_capacity(PIPE_BYTES)).await.unwrap();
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
    let (request, _respond) = accept_http2_upstream(&mut harness).await.recv().await.unwrap();
    let mut body = request.into_body();
    let mut pieces = Vec::new();
    while let Some(piece) = body.data().await {
        pieces.push(piece.unwrap());
    }
    assert_eq!((pieces.len(), pieces.concat(), body.trailers().await.unwrap()), (3, sent, Some(trailers)));
}

#[tokio::test(start_paused = true)]
async fn a_header_list_is_bounded() {
    let harness = TestHarness::new(&[]);
    let client = Http2Client::new(&harness, "rest.test").await;
    let others = ":methodDELETE:schemehttp:authorityrest.test:path/x".len() + 5 * 32;
    for (size, status) in [(16_384, 403), (16_385, 431), (30_000, 431)] {
        let response = client.open("DELETE", &[("x", &"a".repeat(size - others))]).0.await.unwrap();
        assert_eq!(response.status(), status, "{size}");
    }
    assert_eq!(harness.meter("http2.header_list_bytes").hits, 1);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_resets_ends_the_connection() {
    let harness = TestHarness::new(&[("http2.resets", "10")]);
    for (count, hits) in [(10_u8, 0), (11, 1)] {
        let mut bytes = PREFACE.to_vec();
        for id in (0..count).map(|n| 2 * n + 1) {
            // Each stream is opened with HEADERS, and at once cancelled with RST_STREAM.
            bytes.extend([0, 0, 3, 1, 5, 0, 0, 0, id, 0x82, 0x86, 0x84]);
            bytes.extend([0, 0, 4, 3, 0, 0, 0, 0, id, 0, 0, 0, 8]);
        }
        let mut client: Peer = harness.connect("rest.test").await;
        client.send(bytes).await;
        let mut frames = Vec::new();
        let seconds = timed(client.0.read_buf(&mut frames)).await.1;
        run_until_idle().await;
        assert_eq!(
            (seconds, harness.meter("http2.resets").hits, harness.meter("http2.connections").in_use),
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
    // The upstream sends SETTINGS after the preface, and then acknowledges the PING, whose payload h2 chooses.
    let mut received = Vec::new();
    let ping = loop {
        received.push(upstream.0.read_u8().await.unwrap());
        match received.last_chunk::<17>() {
            Some([0, 0, 8, 6, 0, 0, 0, 0, 0, bytes @ ..]) => break *bytes,
            _ if received.len() == 24 => upstream.send([0, 0, 0, 4, 0, 0, 0, 0, 0]).await,
            _ => {}
        }
    };
    upstream.send([&[0, 0, 8, 6, 1, 0, 0, 0, 0][..], &ping].concat()).await;
    run_until_idle().await;
    // This HEADERS frame declares 50 bytes, and has only one.
    upstream.send([0, 0, 50, 1, 4, 0, 0, 0, 1, 0x88]).await;
    let (response, seconds) = timed(response).await;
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

    let generation = Generation::clone(&harness.supervisor.generation());
    harness.supervisor.reload(generation, &Settings::default(), NetworkConfig::default());
    run_until_idle().await;
    assert_eq!(harness.meter("http2.streams").in_use, 3);
}
