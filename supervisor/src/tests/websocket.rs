//! The parsed WebSocket relay: its budgets under saturation, its deadlines, and how sessions end.

use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::time::sleep;

use super::rig::{PIPE, Peer, Rig, settle, timed};

const ENDPOINTS: &str = "[
    { host: ws.test, port: 80, protocol: websocket, enforcement: enforce, access: read-write },
    { host: listen.test, port: 80, protocol: websocket, enforcement: enforce, access: read-only },
    { host: audit.test, port: 80, protocol: websocket, enforcement: audit, access: read-only },
    { host: rest.test, port: 80, protocol: rest, enforcement: enforce, access: read-only },
    { host: graphql.test, port: 80, protocol: websocket, enforcement: enforce,
      rules: [{ allow: { method: GET, path: / } }, { allow: { operation_type: subscription } }] }]";
const WS: &str = "ws.test";
const SWITCH: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
pub(super) const DEFLATE: &str = "Sec-WebSocket-Extensions: permessage-deflate; client_no_context_takeover\r\n";
pub(super) const ACCEPT: &str = "Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n";

/// First bytes of frames.
pub(super) const TEXT: u8 = 0x81;
pub(super) const BINARY: u8 = 0x82;
const PING: u8 = 0x89;
const FIRST: u8 = 0x01;
const MIDDLE: u8 = 0x00;
const LAST: u8 = 0x80;

fn rig(figures: &[(&str, &str)]) -> Rig {
    Rig::with_endpoints(ENDPOINTS, figures)
}

/// A client's header. Its key is zero, so the payload can be written as it is.
fn header(first: u8, length: usize) -> Vec<u8> {
    match (u8::try_from(length), u16::try_from(length)) {
        (Ok(short @ ..126), _) => vec![first, 0x80 | short, 0, 0, 0, 0],
        (_, Ok(medium)) => [&[first, 0xfe][..], &medium.to_be_bytes(), &[0; 4]].concat(),
        _ => [&[first, 0xff][..], &(length as u64).to_be_bytes(), &[0; 4]].concat(),
    }
}

pub(super) fn frame(first: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    [&header(first, payload.as_ref().len()), payload.as_ref()].concat()
}

pub(super) fn upgrade(host: &str, more: &str) -> String {
    let key = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n";
    format!("GET / HTTP/1.1\r\nHost: {host}\r\n{key}{more}{SWITCH}\r\n")
}

pub(super) fn switching(more: &str) -> String {
    format!("HTTP/1.1 101 Switching Protocols\r\n{more}{SWITCH}\r\n")
}

/// A client and its origin after an upgrade that agreed on compression.
pub(super) async fn open(rig: &mut Rig, host: &str) -> (Peer, Peer) {
    let mut client = rig.connect(host).await;
    client.send(upgrade(host, DEFLATE)).await;
    let mut origin = rig.origin().await;
    assert_eq!(origin.head().await, upgrade(host, DEFLATE));
    origin.send(switching(&[ACCEPT, DEFLATE].concat())).await;
    assert!(client.head().await.starts_with("HTTP/1.1 101 "));
    (client, origin)
}

/// A session that has sent `bytes`.
async fn sent(rig: &mut Rig, bytes: Vec<u8>) -> (Peer, Peer) {
    let (mut client, origin) = open(rig, WS).await;
    client.send(bytes).await;
    settle().await;
    (client, origin)
}

async fn all_of(peer: &mut Peer) -> Vec<u8> {
    let mut bytes = Vec::new();
    peer.0.read_to_end(&mut bytes).await.unwrap();
    bytes
}

/// Both peers get this code, and then nothing more.
pub(super) async fn closed((client, origin): &mut (Peer, Peer), code: u16) {
    assert_eq!(all_of(client).await, [&[0x88, 2][..], &code.to_be_bytes()].concat());
    assert_eq!(all_of(origin).await, frame(0x88, code.to_be_bytes()));
}

fn holds_nothing(rig: &Rig) {
    for id in ["websocket.assemblies", "websocket.assembly_waiters", "memory.bodies", "memory.scratch"] {
        assert_eq!(rig.reading(id).in_use, 0, "{id}");
    }
}

fn summary(rig: &Rig) -> String {
    rig.supervisor.summary().to_string()
}

#[tokio::test(start_paused = true)]
async fn frames_that_come_with_the_upgrade_are_kept_and_no_http_timer_runs() {
    for host in [WS, "rest.test"] {
        let mut rig = rig(&[]);
        let mut client = rig.connect(host).await;
        client.send([upgrade(host, "").into_bytes(), frame(TEXT, "early")].concat()).await;
        let mut origin = rig.origin().await;
        origin.head().await;
        assert!(origin.is_quiet().await);
        origin.send([switching(ACCEPT).as_bytes(), b"\x81\x05first"].concat()).await;
        client.head().await;
        client.expect(b"\x81\x05first").await;
        origin.expect(frame(TEXT, "early")).await;

        sleep(Duration::from_secs(3 * 3600)).await;
        client.send(frame(TEXT, "later")).await;
        origin.expect(frame(TEXT, "later")).await;
        origin.send(b"\x81\x05later").await;
        client.expect(b"\x81\x05later").await;
        assert_eq!(timed(all_of(&mut client)).await, (vec![], 24 * 3600));
    }
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_that_cannot_be_inspected_never_completes() {
    let mut rig = rig(&[]);
    for answer in ["", &[ACCEPT, DEFLATE].concat()] {
        let mut client = rig.connect(WS).await;
        client.send(upgrade(WS, "Sec-WebSocket-Extensions: x-other\r\n")).await;
        let mut origin = rig.origin().await;
        assert_eq!(origin.head().await, upgrade(WS, ""));
        origin.send(switching(answer)).await;
        assert_eq!((client.refusal().await.0, origin.rest().await), (502, String::new()));
    }
    let mut client = rig.connect(WS).await;
    client.send(upgrade(WS, "").replace("Version: 13", "Version: 8")).await;
    assert_eq!(client.refusal().await.0, 400);
}

#[tokio::test(start_paused = true)]
async fn a_burst_keeps_its_order_and_a_close_is_relayed_both_ways() {
    let mut rig = rig(&[("websocket.assemblies", "1"), ("websocket.assembly_waiters", "0")]);
    let burst = [frame(TEXT, "a").repeat(2000), frame(BINARY, "b"), frame(TEXT, "c"), frame(PING, "")].concat();
    let (mut client, mut origin) =
        sent(&mut rig, [&burst[..], &frame(FIRST, "dropped"), &frame(0x88, "")].concat()).await;
    client.half_close().await;
    assert_eq!(all_of(&mut origin).await, [burst, frame(0x88, "")].concat());
    holds_nothing(&rig);
    origin.send(b"\x88\x00").await;
    drop(origin);
    assert_eq!((all_of(&mut client).await, summary(&rig)), (b"\x88\x00".to_vec(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn what_follows_the_clients_close_is_dropped_and_the_close_is_clean() {
    let close = frame(0x88, b"\x03\xe8");
    for after in [frame(TEXT, "late"), frame(PING, ""), close.clone(), frame(LAST, "")] {
        let mut rig = rig(&[]);
        let (mut client, mut origin) = sent(&mut rig, [close.clone(), after].concat()).await;
        origin.expect(&close).await;
        assert!(origin.is_quiet().await);
        origin.send(b"\x88\x02\x03\xe8").await;
        drop(origin);
        assert_eq!((all_of(&mut client).await, summary(&rig)), (b"\x88\x02\x03\xe8".to_vec(), String::new()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reserved_opcode_from_the_server_closes_both_sides() {
    let mut session = open(&mut rig(&[]), WS).await;
    session.1.send(b"\x81\x02hi\x83\x00").await;
    session.0.expect(b"\x81\x02hi").await;
    closed(&mut session, 1002).await;
}

#[tokio::test(start_paused = true)]
async fn each_refusal_has_its_close_code_and_a_line_in_the_summary() {
    let mutation = r#"{"id":"hush","type":"subscribe","payload":{"query":"mutation { hush }"}}"#;
    for (host, bytes, code, shown) in [
        ("listen.test", frame(TEXT, "hush"), 1008, "set `access: read-write`"),
        ("graphql.test", frame(TEXT, mutation), 1008, "GraphQL operation"),
        ("graphql.test", frame(TEXT, "hush"), 1008, "JSON"),
        ("graphql.test", frame(BINARY, mutation), 1008, "binary"),
        (WS, frame(TEXT, b"hush\xff"), 1007, "UTF-8"),
        (WS, frame(LAST, "hush"), 1002, "continues no message"),
        (WS, header(TEXT, (4 << 20) + 1), 1009, "websocket.text_message_bytes"),
        (WS, header(BINARY, (16 << 20) + 1), 1002, "websocket.binary_frame_bytes"),
    ] {
        let mut rig = rig(&[]);
        let mut session = open(&mut rig, host).await;
        session.0.send(bytes).await;
        closed(&mut session, code).await;
        holds_nothing(&rig);
        assert!(summary(&rig).contains(shown) && !summary(&rig).contains("hush"), "{}", summary(&rig));
    }
    let (mut client, mut origin) = open(&mut rig(&[]), "audit.test").await;
    client.send(frame(TEXT, "only logged")).await;
    origin.expect(frame(TEXT, "only logged")).await;
}

#[tokio::test(start_paused = true)]
async fn our_close_frame_never_lands_inside_a_servers_frame() {
    let mut rig = rig(&[]);
    // Part of a header is held back; a frame that has begun is finished first, or else no close frame is sent.
    for (before, after, expected) in [
        (&b"\x81\x7e\x01"[..], &b""[..], &b"\x88\x02\x03\xea"[..]),
        (b"\x81\x04ha", b"lf\x81\x04next", b"\x81\x04half\x88\x02\x03\xea"),
        (b"\x81\x04ha", b"l", b"\x81\x04hal"),
        (b"\x88\x00", b"", b"\x88\x00"),
    ] {
        let (mut client, mut origin) = open(&mut rig, WS).await;
        origin.send(before).await;
        settle().await;
        client.send(frame(LAST, "")).await;
        settle().await;
        origin.send(after).await;
        assert_eq!(all_of(&mut client).await, expected);
        assert_eq!(all_of(&mut origin).await, frame(0x88, b"\x03\xea"));
    }
}

#[tokio::test(start_paused = true)]
async fn assemblies_admit_32_queue_64_and_shed_the_next() {
    let (mut rig, mut sessions) = (rig(&[]), Vec::new());
    for _ in 0..32 + 64 {
        sessions.push(sent(&mut rig, header(TEXT, 4)).await);
    }
    let assemblies = rig.reading("websocket.assemblies");
    assert_eq!((assemblies.in_use, assemblies.waiting, rig.reading("memory.bodies").in_use), (32, 64, 32 * 4));
    closed(&mut sent(&mut rig, header(TEXT, 4)).await, 1013).await;
    assert!(summary(&rig).contains("websocket.assemblies"), "{}", summary(&rig));
    sent(&mut rig, frame(BINARY, "needs none")).await.1.expect(frame(BINARY, "needs none")).await;

    for (client, origin) in &mut sessions[32..] {
        client.send("text").await;
        assert!(origin.is_quiet().await);
    }
    // One client that vanishes makes room for every waiter in turn.
    sessions.remove(0);
    for (_, origin) in &mut sessions[31..] {
        origin.expect(frame(TEXT, "text")).await;
    }
    sessions.clear();
    settle().await;
    holds_nothing(&rig);
    assert_eq!(rig.reading("websocket.assemblies").peak, 32);
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_an_assembly_ends() {
    let mut rig = rig(&[("websocket.assemblies", "1")]);
    let mut holder = sent(&mut rig, header(TEXT, 2 * PIPE)).await;
    let mut first = sent(&mut rig, frame(TEXT, "a")).await;
    sleep(Duration::from_secs(10)).await;
    // Its origin does not read yet, so the holder keeps the permit for longer than the first waiter waits.
    holder.0.send(vec![b't'; 2 * PIPE]).await;
    let mut second = sent(&mut rig, frame(FIRST, "b")).await;
    assert_eq!(timed(closed(&mut first, 1013)).await.1, 109);

    sleep(Duration::from_secs(9)).await;
    holder.1.expect(frame(TEXT, vec![b't'; 2 * PIPE])).await;
    // The time in line was not taken from the message's own deadlines.
    sleep(Duration::from_secs(29)).await;
    second.0.send(frame(LAST, "")).await;
    second.1.expect(frame(TEXT, "b")).await;
}

#[tokio::test(start_paused = true)]
async fn a_message_waits_for_memory_and_for_an_inflater() {
    let mut rig = rig(&[("memory.websocket_text", "4MiB"), ("memory.scratch", "4MiB")]);
    let mut holder = sent(&mut rig, frame(FIRST, "of unknown length")).await;
    let mut shed = sent(&mut rig, frame(TEXT, "a")).await;
    sleep(Duration::from_secs(20)).await;
    holder.0.send(frame(MIDDLE, "")).await;
    let mut patient = sent(&mut rig, frame(TEXT, "b")).await;
    assert_eq!(timed(closed(&mut shed, 1013)).await.1, 9);
    drop(holder);
    patient.1.expect(frame(TEXT, "b")).await;

    let hello = frame(TEXT | 0x40, b"\xf2\x48\xcd\xc9\xc9\x07\x00");
    let scratch = rig.supervisor.0.pools.scratch(4 << 20).await.unwrap();
    closed(&mut sent(&mut rig, hello.clone()).await, 1013).await;
    let mut patient = sent(&mut rig, hello).await;
    drop(scratch);
    patient.1.expect(frame(TEXT, "Hello")).await;
    holds_nothing(&rig);
}

#[tokio::test(start_paused = true)]
async fn silence_ends_a_message_and_not_a_session() {
    let mut rig = rig(&[]);
    for stalled in [header(TEXT, 1), frame(FIRST, "a"), [frame(FIRST, "a"), vec![LAST]].concat()] {
        let mut session = sent(&mut rig, frame(FIRST, "in ")).await;
        sleep(Duration::from_millis(29_990)).await;
        session.0.send(frame(LAST, "time")).await;
        session.1.expect(frame(TEXT, "in time")).await;
        sleep(Duration::from_secs(600)).await;
        session.0.send(stalled).await;
        assert_eq!(timed(closed(&mut session, 1002)).await.1, 30);
        holds_nothing(&rig);
    }
    assert_eq!(rig.reading("websocket.assembly_idle").hits, 3);
}

#[tokio::test(start_paused = true)]
async fn neither_fragments_nor_pings_extend_the_total() {
    let mut rig = rig(&[]);
    for (progress, in_time) in [(MIDDLE, true), (MIDDLE, false), (PING, true), (PING, false)] {
        let mut session = sent(&mut rig, frame(FIRST, "slow")).await;
        for _ in 0..7 {
            sleep(Duration::from_secs(17)).await;
            session.0.send(frame(progress, "")).await;
            if progress == PING {
                session.1.expect(frame(PING, "")).await;
            }
        }
        if in_time {
            session.0.send(frame(LAST, "")).await;
            session.1.expect(frame(TEXT, "slow")).await;
        } else {
            assert_eq!(timed(closed(&mut session, 1002)).await.1, 0);
        }
        holds_nothing(&rig);
    }
    let total = rig.reading("websocket.assembly_total");
    assert_eq!((total.hits, total.peak), (2, 120_000));
}

#[tokio::test(start_paused = true)]
async fn pings_that_the_origin_does_not_take_hold_no_assembly() {
    let mut rig = rig(&[]);
    let (mut client, mut origin) = sent(&mut rig, frame(FIRST, "a")).await;
    let pings = frame(PING, [b'p'; 125]).repeat(PIPE / 100);
    client.send(&pings).await;
    assert_eq!(timed(all_of(&mut client)).await, (b"\x88\x02\x03\xea".to_vec(), 30));
    assert!(all_of(&mut origin).await == pings[..PIPE]);
    holds_nothing(&rig);
}

#[tokio::test(start_paused = true)]
async fn a_message_is_not_kept_for_a_deaf_origin() {
    let (mut rig, large) = (rig(&[]), frame(TEXT, vec![b't'; 4 * PIPE]));
    let (mut client, mut origin) = sent(&mut rig, large.clone()).await;
    sleep(Duration::from_secs(119)).await;
    assert_eq!((rig.reading("websocket.assemblies").in_use, rig.reading("memory.bodies").in_use), (1, 4 * PIPE as u64));
    origin.expect(&large).await;

    // Reading a little does not buy more time.
    client.send(&large).await;
    sleep(Duration::from_secs(100)).await;
    origin.expect(&large[..PIPE]).await;
    assert_eq!(timed(all_of(&mut client)).await, (vec![], 20));
    assert!(all_of(&mut origin).await == large[PIPE..2 * PIPE], "something follows the part of the frame");
    holds_nothing(&rig);

    // The deadline and the permit also cover the flush of a message that is small enough to be gathered.
    let (mut client, _deaf) = sent(&mut rig, frame(BINARY, vec![0; PIPE - 8])).await;
    client.send(frame(TEXT, "")).await;
    assert_eq!(timed(all_of(&mut client)).await, (vec![], 120));
    assert_eq!(rig.reading("websocket.forward").hits, 2);
    holds_nothing(&rig);
}
