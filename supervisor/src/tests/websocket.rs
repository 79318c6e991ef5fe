//! The parsed WebSocket relay: its budgets under saturation, its deadlines, and how sessions end.

use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::time::sleep;

use super::harness::{PIPE_BYTES, Peer, TestHarness, run_until_idle, timed};

const ENDPOINTS: &str = "[
    { host: ws.test, port: 80, protocol: websocket, enforcement: enforce, access: read-write },
    { host: listen.test, port: 80, protocol: websocket, enforcement: enforce, access: read-only },
    { host: audit.test, port: 80, protocol: websocket, enforcement: audit, access: read-only },
    { host: rest.test, port: 80, protocol: rest, enforcement: enforce, access: read-only },
    { host: graphql.test, port: 80, protocol: websocket, enforcement: enforce,
      rules: [{ allow: { method: GET, path: / } }, { allow: { operation_type: subscription } }] }]";
const HOST: &str = "ws.test";
const UPGRADE_HEADERS: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
pub(super) const DEFLATE: &str = "Sec-WebSocket-Extensions: permessage-deflate; client_no_context_takeover\r\n";
pub(super) const ACCEPT: &str = "Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n";

/// First bytes of frames.
pub(super) const TEXT: u8 = 0x81;
pub(super) const BINARY: u8 = 0x82;
const PING: u8 = 0x89;
const TEXT_START: u8 = 0x01;
const CONTINUATION: u8 = 0x00;
const FINAL_CONTINUATION: u8 = 0x80;

fn new_harness(limits: &[(&str, &str)]) -> TestHarness {
    TestHarness::with_endpoints(ENDPOINTS, limits)
}

/// A client's header. Its key is zero, so the payload can be written as it is.
fn frame_header(first_byte: u8, length: usize) -> Vec<u8> {
    match (u8::try_from(length), u16::try_from(length)) {
        (Ok(short @ ..126), _) => vec![first_byte, 0x80 | short, 0, 0, 0, 0],
        (_, Ok(medium)) => [&[first_byte, 0xfe][..], &medium.to_be_bytes(), &[0; 4]].concat(),
        _ => [&[first_byte, 0xff][..], &(length as u64).to_be_bytes(), &[0; 4]].concat(),
    }
}

pub(super) fn frame(first_byte: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    [&frame_header(first_byte, payload.as_ref().len()), payload.as_ref()].concat()
}

pub(super) fn upgrade_request(host: &str, extra_headers: &str) -> String {
    let key = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n";
    format!("GET / HTTP/1.1\r\nHost: {host}\r\n{key}{extra_headers}{UPGRADE_HEADERS}\r\n")
}

pub(super) fn upgrade_response(extra_headers: &str) -> String {
    format!("HTTP/1.1 101 Switching Protocols\r\n{extra_headers}{UPGRADE_HEADERS}\r\n")
}

/// A client and its origin after an upgrade that agreed on compression.
pub(super) async fn open_raw_websocket(harness: &mut TestHarness, host: &str) -> (Peer, Peer) {
    let mut client = harness.connect(host).await;
    client.send(upgrade_request(host, DEFLATE)).await;
    let mut upstream = harness.accept_upstream().await;
    assert_eq!(upstream.read_head().await, upgrade_request(host, DEFLATE));
    upstream.send(upgrade_response(&[ACCEPT, DEFLATE].concat())).await;
    assert!(client.read_head().await.starts_with("HTTP/1.1 101 "));
    (client, upstream)
}

/// A session that has sent `bytes`.
async fn open_and_send(harness: &mut TestHarness, bytes: Vec<u8>) -> (Peer, Peer) {
    let (mut client, upstream) = open_raw_websocket(harness, HOST).await;
    client.send(bytes).await;
    run_until_idle().await;
    (client, upstream)
}

async fn read_all(peer: &mut Peer) -> Vec<u8> {
    let mut bytes = Vec::new();
    peer.0.read_to_end(&mut bytes).await.unwrap();
    bytes
}

/// Both peers get this code, and then nothing more.
pub(super) async fn assert_closed_with((client, upstream): &mut (Peer, Peer), code: u16) {
    assert_eq!(read_all(client).await, [&[0x88, 2][..], &code.to_be_bytes()].concat());
    assert_eq!(read_all(upstream).await, frame(0x88, code.to_be_bytes()));
}

fn assert_no_permits_in_use(harness: &TestHarness) {
    for id in ["websocket.assemblies", "websocket.assembly_waiters", "memory.bodies", "memory.scratch"] {
        assert_eq!(harness.meter(id).in_use, 0, "{id}");
    }
}

#[tokio::test(start_paused = true)]
async fn frames_that_come_with_the_upgrade_are_kept_and_no_http_timer_runs() {
    for host in [HOST, "rest.test"] {
        let mut harness = new_harness(&[]);
        let mut client = harness.connect(host).await;
        client.send([upgrade_request(host, "").into_bytes(), frame(TEXT, "early")].concat()).await;
        let mut upstream = harness.accept_upstream().await;
        upstream.read_head().await;
        assert!(upstream.is_silent().await);
        upstream.send([upgrade_response(ACCEPT).as_bytes(), b"\x81\x05first"].concat()).await;
        client.read_head().await;
        client.expect(b"\x81\x05first").await;
        upstream.expect(frame(TEXT, "early")).await;

        sleep(Duration::from_secs(3 * 3600)).await;
        client.send(frame(TEXT, "later")).await;
        upstream.expect(frame(TEXT, "later")).await;
        upstream.send(b"\x81\x05later").await;
        client.expect(b"\x81\x05later").await;
        assert_eq!(timed(read_all(&mut client)).await, (vec![], 24 * 3600));
    }
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_that_cannot_be_inspected_never_completes() {
    let mut harness = new_harness(&[]);
    for response_headers in ["", &[ACCEPT, DEFLATE].concat()] {
        let mut client = harness.connect(HOST).await;
        client.send(upgrade_request(HOST, "Sec-WebSocket-Extensions: x-other\r\n")).await;
        let mut upstream = harness.accept_upstream().await;
        assert_eq!(upstream.read_head().await, upgrade_request(HOST, ""));
        upstream.send(upgrade_response(response_headers)).await;
        assert_eq!((client.read_error().await.0, upstream.read_to_end().await), (502, String::new()));
    }
    let mut client = harness.connect(HOST).await;
    client.send(upgrade_request(HOST, "").replace("Version: 13", "Version: 8")).await;
    assert_eq!(client.read_error().await.0, 400);
}

#[tokio::test(start_paused = true)]
async fn a_burst_keeps_its_order_and_a_close_is_relayed_both_ways() {
    let mut harness = new_harness(&[("websocket.assemblies", "1"), ("websocket.assembly_waiters", "0")]);
    let burst = [frame(TEXT, "a").repeat(2000), frame(BINARY, "b"), frame(TEXT, "c"), frame(PING, "")].concat();
    let (mut client, mut upstream) =
        open_and_send(&mut harness, [&burst[..], &frame(TEXT_START, "dropped"), &frame(0x88, "")].concat()).await;
    client.half_close().await;
    assert_eq!(read_all(&mut upstream).await, [burst, frame(0x88, "")].concat());
    assert_no_permits_in_use(&harness);
    upstream.send(b"\x88\x00").await;
    drop(upstream);
    assert_eq!((read_all(&mut client).await, harness.summary()), (b"\x88\x00".to_vec(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn frames_after_the_client_close_are_dropped_and_the_close_is_clean() {
    let close = frame(0x88, b"\x03\xe8");
    for after in [frame(TEXT, "late"), frame(PING, ""), close.clone(), frame(FINAL_CONTINUATION, "")] {
        let mut harness = new_harness(&[]);
        let (mut client, mut upstream) = open_and_send(&mut harness, [close.clone(), after].concat()).await;
        upstream.expect(&close).await;
        assert!(upstream.is_silent().await);
        upstream.send(b"\x88\x02\x03\xe8").await;
        drop(upstream);
        assert_eq!((read_all(&mut client).await, harness.summary()), (b"\x88\x02\x03\xe8".to_vec(), String::new()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reserved_opcode_from_the_server_closes_both_sides() {
    let mut session = open_raw_websocket(&mut new_harness(&[]), HOST).await;
    session.1.send(b"\x81\x02hi\x83\x00").await;
    session.0.expect(b"\x81\x02hi").await;
    assert_closed_with(&mut session, 1002).await;
}

#[tokio::test(start_paused = true)]
async fn each_error_has_its_close_code_and_a_line_in_the_summary() {
    let mutation = r#"{"id":"hush","type":"subscribe","payload":{"query":"mutation { hush }"}}"#;
    for (host, bytes, code, summary_text) in [
        ("listen.test", frame(TEXT, "hush"), 1008, "set `access: read-write`"),
        ("graphql.test", frame(TEXT, mutation), 1008, "GraphQL operation"),
        ("graphql.test", frame(TEXT, "hush"), 1008, "JSON"),
        ("graphql.test", frame(BINARY, mutation), 1008, "binary"),
        (HOST, frame(TEXT, b"hush\xff"), 1007, "UTF-8"),
        (HOST, frame(FINAL_CONTINUATION, "hush"), 1002, "continues no message"),
        (HOST, frame_header(TEXT, (4 << 20) + 1), 1009, "websocket.text_message_bytes"),
        (HOST, frame_header(BINARY, (16 << 20) + 1), 1002, "websocket.binary_frame_bytes"),
    ] {
        let mut harness = new_harness(&[]);
        let mut session = open_raw_websocket(&mut harness, host).await;
        session.0.send(bytes).await;
        assert_closed_with(&mut session, code).await;
        assert_no_permits_in_use(&harness);
        assert!(
            harness.summary().contains(summary_text) && !harness.summary().contains("hush"),
            "{}",
            harness.summary()
        );
    }
    let (mut client, mut upstream) = open_raw_websocket(&mut new_harness(&[]), "audit.test").await;
    client.send(frame(TEXT, "only logged")).await;
    upstream.expect(frame(TEXT, "only logged")).await;
}

#[tokio::test(start_paused = true)]
async fn a_close_frame_is_never_written_inside_a_server_frame() {
    let mut harness = new_harness(&[]);
    // Part of a header is held back; a frame that has begun is finished first, or else no close frame is sent.
    for (before, after, expected) in [
        (&b"\x81\x7e\x01"[..], &b""[..], &b"\x88\x02\x03\xea"[..]),
        (b"\x81\x04ha", b"lf\x81\x04next", b"\x81\x04half\x88\x02\x03\xea"),
        (b"\x81\x04ha", b"l", b"\x81\x04hal"),
        (b"\x88\x00", b"", b"\x88\x00"),
    ] {
        let (mut client, mut upstream) = open_raw_websocket(&mut harness, HOST).await;
        upstream.send(before).await;
        run_until_idle().await;
        client.send(frame(FINAL_CONTINUATION, "")).await;
        run_until_idle().await;
        upstream.send(after).await;
        assert_eq!(read_all(&mut client).await, expected);
        assert_eq!(read_all(&mut upstream).await, frame(0x88, b"\x03\xea"));
    }
}

#[tokio::test(start_paused = true)]
async fn assemblies_admit_32_queue_64_and_shed_the_next() {
    let (mut harness, mut sessions) = (new_harness(&[]), Vec::new());
    for _ in 0..32 + 64 {
        sessions.push(open_and_send(&mut harness, frame_header(TEXT, 4)).await);
    }
    let assemblies = harness.meter("websocket.assemblies");
    assert_eq!((assemblies.in_use, assemblies.waiting, harness.meter("memory.bodies").in_use), (32, 64, 32 * 4));
    assert_closed_with(&mut open_and_send(&mut harness, frame_header(TEXT, 4)).await, 1013).await;
    assert!(harness.summary().contains("websocket.assemblies"), "{}", harness.summary());
    open_and_send(&mut harness, frame(BINARY, "needs none")).await.1.expect(frame(BINARY, "needs none")).await;

    for (client, upstream) in &mut sessions[32..] {
        client.send("text").await;
        assert!(upstream.is_silent().await);
    }
    // One client that vanishes makes room for every waiter in turn.
    sessions.remove(0);
    for (_, upstream) in &mut sessions[31..] {
        upstream.expect(frame(TEXT, "text")).await;
    }
    sessions.clear();
    run_until_idle().await;
    assert_no_permits_in_use(&harness);
    assert_eq!(harness.meter("websocket.assemblies").peak, 32);
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_an_assembly_times_out() {
    let mut harness = new_harness(&[("websocket.assemblies", "1")]);
    let mut holder = open_and_send(&mut harness, frame_header(TEXT, 2 * PIPE_BYTES)).await;
    let mut first = open_and_send(&mut harness, frame(TEXT, "a")).await;
    sleep(Duration::from_secs(10)).await;
    // Its origin does not read yet, so the holder keeps the permit for longer than the first waiter waits.
    holder.0.send(vec![b't'; 2 * PIPE_BYTES]).await;
    let mut second = open_and_send(&mut harness, frame(TEXT_START, "b")).await;
    assert_eq!(timed(assert_closed_with(&mut first, 1013)).await.1, 109);

    sleep(Duration::from_secs(9)).await;
    holder.1.expect(frame(TEXT, vec![b't'; 2 * PIPE_BYTES])).await;
    // The time in line was not taken from the message's own deadlines.
    sleep(Duration::from_secs(29)).await;
    second.0.send(frame(FINAL_CONTINUATION, "")).await;
    second.1.expect(frame(TEXT, "b")).await;
}

#[tokio::test(start_paused = true)]
async fn a_message_waits_for_memory_and_for_an_inflater() {
    let mut harness = new_harness(&[("memory.websocket_text", "4MiB"), ("memory.scratch", "4MiB")]);
    let mut holder = open_and_send(&mut harness, frame(TEXT_START, "of unknown length")).await;
    let mut shed = open_and_send(&mut harness, frame(TEXT, "a")).await;
    sleep(Duration::from_secs(20)).await;
    holder.0.send(frame(CONTINUATION, "")).await;
    let mut waiter = open_and_send(&mut harness, frame(TEXT, "b")).await;
    assert_eq!(timed(assert_closed_with(&mut shed, 1013)).await.1, 9);
    drop(holder);
    waiter.1.expect(frame(TEXT, "b")).await;

    let hello = frame(TEXT | 0x40, b"\xf2\x48\xcd\xc9\xc9\x07\x00");
    let scratch = harness.resources().pools.scratch(4 << 20).await.unwrap();
    assert_closed_with(&mut open_and_send(&mut harness, hello.clone()).await, 1013).await;
    let mut waiter = open_and_send(&mut harness, hello).await;
    drop(scratch);
    waiter.1.expect(frame(TEXT, "Hello")).await;
    assert_no_permits_in_use(&harness);
}

#[tokio::test(start_paused = true)]
async fn the_idle_timeout_applies_within_a_message_and_not_between_messages() {
    let mut harness = new_harness(&[]);
    for stalled in
        [frame_header(TEXT, 1), frame(TEXT_START, "a"), [frame(TEXT_START, "a"), vec![FINAL_CONTINUATION]].concat()]
    {
        let mut session = open_and_send(&mut harness, frame(TEXT_START, "in ")).await;
        sleep(Duration::from_millis(29_990)).await;
        session.0.send(frame(FINAL_CONTINUATION, "time")).await;
        session.1.expect(frame(TEXT, "in time")).await;
        sleep(Duration::from_secs(600)).await;
        session.0.send(stalled).await;
        assert_eq!(timed(assert_closed_with(&mut session, 1002)).await.1, 30);
        assert_no_permits_in_use(&harness);
    }
    assert_eq!(harness.meter("websocket.assembly_idle").hits, 3);
}

#[tokio::test(start_paused = true)]
async fn neither_fragments_nor_pings_extend_the_total_timeout() {
    let mut harness = new_harness(&[]);
    for (progress, in_time) in [(CONTINUATION, true), (CONTINUATION, false), (PING, true), (PING, false)] {
        let mut session = open_and_send(&mut harness, frame(TEXT_START, "slow")).await;
        for _ in 0..7 {
            sleep(Duration::from_secs(17)).await;
            session.0.send(frame(progress, "")).await;
            if progress == PING {
                session.1.expect(frame(PING, "")).await;
            }
        }
        if in_time {
            session.0.send(frame(FINAL_CONTINUATION, "")).await;
            session.1.expect(frame(TEXT, "slow")).await;
        } else {
            assert_eq!(timed(assert_closed_with(&mut session, 1002)).await.1, 0);
        }
        assert_no_permits_in_use(&harness);
    }
    let total = harness.meter("websocket.assembly_total");
    assert_eq!((total.hits, total.peak), (2, 120_000));
}

#[tokio::test(start_paused = true)]
async fn pings_that_the_upstream_does_not_read_cannot_keep_an_assembly_permit() {
    let mut harness = new_harness(&[]);
    let (mut client, mut upstream) = open_and_send(&mut harness, frame(TEXT_START, "a")).await;
    let pings = frame(PING, [b'p'; 125]).repeat(PIPE_BYTES / 100);
    client.send(&pings).await;
    assert_eq!(timed(read_all(&mut client)).await, (b"\x88\x02\x03\xea".to_vec(), 30));
    assert!(read_all(&mut upstream).await == pings[..PIPE_BYTES]);
    assert_no_permits_in_use(&harness);
}

#[tokio::test(start_paused = true)]
async fn forwarding_a_message_to_a_non_reading_upstream_times_out() {
    let (mut harness, large) = (new_harness(&[]), frame(TEXT, vec![b't'; 4 * PIPE_BYTES]));
    let (mut client, mut upstream) = open_and_send(&mut harness, large.clone()).await;
    sleep(Duration::from_secs(119)).await;
    assert_eq!(
        (harness.meter("websocket.assemblies").in_use, harness.meter("memory.bodies").in_use),
        (1, 4 * PIPE_BYTES as u64)
    );
    upstream.expect(&large).await;

    // Reading a little does not buy more time.
    client.send(&large).await;
    sleep(Duration::from_secs(100)).await;
    upstream.expect(&large[..PIPE_BYTES]).await;
    assert_eq!(timed(read_all(&mut client)).await, (vec![], 20));
    assert!(
        read_all(&mut upstream).await == large[PIPE_BYTES..2 * PIPE_BYTES],
        "something follows the part of the frame"
    );
    assert_no_permits_in_use(&harness);

    // The deadline and the permit also cover the flush of a message that is small enough to be gathered.
    let (mut client, _non_reading_upstream) = open_and_send(&mut harness, frame(BINARY, vec![0; PIPE_BYTES - 8])).await;
    client.send(frame(TEXT, "")).await;
    assert_eq!(timed(read_all(&mut client)).await, (vec![], 120));
    assert_eq!(harness.meter("websocket.forward").hits, 2);
    assert_no_permits_in_use(&harness);
}
