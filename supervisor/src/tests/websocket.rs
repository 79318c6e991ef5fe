//! These tests cover the inspected WebSocket relay: its handshake, the order of its frames, and how sessions end.

use std::time::Duration;

use tokio::time::sleep;
use tokio_tungstenite::tungstenite::Message;

use super::harness::{run_until_idle, timed};
use super::websocket_harness::{HOST, assert_no_permits_in_use, new_harness, open_and_send};
use super::websocket_peers::{
    ACCEPT, BINARY, CLOSE, DEFLATE, FINAL_CONTINUATION, PING, RawWebSocket, TEXT, TEXT_START, WebSocketPair,
    close_message, frame, frame_header, read_all, upgrade_request, upgrade_response,
};

#[tokio::test(start_paused = true)]
async fn an_independent_client_and_server_exchange_every_kind_of_frame() {
    // The relay parses the first host's messages, and passes the second host's through.
    for host in [HOST, "rest.test"] {
        let mut harness = new_harness(&[]);
        let mut socket = WebSocketPair::open(&mut harness, host).await;
        for message in [Message::text("é".repeat(10_000)), Message::text(""), Message::binary(vec![0xff; 300])] {
            socket.send_from_client(message.clone()).await;
            socket.expect_at_server(message.clone()).await;
            socket.send_from_server(message.clone()).await;
            socket.expect_at_client(message).await;
        }

        socket.send_from_client(Message::Ping("ping".into())).await;
        socket.expect_at_server(Message::Ping("ping".into())).await;
        socket.send_from_server(Message::Pong("ping".into())).await;
        socket.expect_at_client(Message::Pong("ping".into())).await;

        socket.send_from_client(close_message(1000)).await;
        socket.expect_at_server(close_message(1000)).await;
        assert_no_permits_in_use(&harness);
        assert_eq!(harness.summary(), "");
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
    let RawWebSocket { mut client, mut upstream } =
        open_and_send(&mut harness, [&burst[..], &frame(TEXT_START, "dropped"), &frame(CLOSE, "")].concat()).await;
    client.half_close().await;
    assert_eq!(read_all(&mut upstream).await, [burst, frame(CLOSE, "")].concat());
    assert_no_permits_in_use(&harness);
    upstream.send(b"\x88\x00").await;
    drop(upstream);
    assert_eq!((read_all(&mut client).await, harness.summary()), (b"\x88\x00".to_vec(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn frames_after_the_client_close_are_dropped_and_the_close_is_clean() {
    let close = frame(CLOSE, b"\x03\xe8");
    for after in [frame(TEXT, "late"), frame(PING, ""), close.clone(), frame(FINAL_CONTINUATION, "")] {
        let mut harness = new_harness(&[]);
        let RawWebSocket { mut client, mut upstream } =
            open_and_send(&mut harness, [close.clone(), after].concat()).await;
        upstream.expect(&close).await;
        assert!(upstream.is_silent().await);
        upstream.send(b"\x88\x02\x03\xe8").await;
        drop(upstream);
        assert_eq!((read_all(&mut client).await, harness.summary()), (b"\x88\x02\x03\xe8".to_vec(), String::new()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reserved_opcode_from_the_server_closes_both_sides() {
    let mut session = RawWebSocket::open_with_deflate(&mut new_harness(&[]), HOST).await;
    session.upstream.send(b"\x81\x02hi\x83\x00").await;
    session.client.expect(b"\x81\x02hi").await;
    session.assert_closed_with(1002).await;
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
        let mut session = RawWebSocket::open_with_deflate(&mut harness, host).await;
        session.client.send(bytes).await;
        session.assert_closed_with(code).await;
        assert_no_permits_in_use(&harness);
        assert!(
            harness.summary().contains(summary_text) && !harness.summary().contains("hush"),
            "{}",
            harness.summary()
        );
    }

    let mut audited = WebSocketPair::open(&mut new_harness(&[]), "audit.test").await;
    audited.send_from_client("only logged").await;
    audited.expect_at_server("only logged").await;
}

#[tokio::test(start_paused = true)]
async fn a_close_frame_is_never_written_inside_a_server_frame() {
    let mut harness = new_harness(&[]);
    // A partial header is withheld. A frame that has started is finished first, or else no close frame is sent.
    for (before, after, expected) in [
        (&b"\x81\x7e\x01"[..], &b""[..], &b"\x88\x02\x03\xea"[..]),
        (b"\x81\x04ha", b"lf\x81\x04next", b"\x81\x04half\x88\x02\x03\xea"),
        (b"\x81\x04ha", b"l", b"\x81\x04hal"),
        (b"\x88\x00", b"", b"\x88\x00"),
    ] {
        let RawWebSocket { mut client, mut upstream } = RawWebSocket::open_with_deflate(&mut harness, HOST).await;
        upstream.send(before).await;
        run_until_idle().await;
        client.send(frame(FINAL_CONTINUATION, "")).await;
        run_until_idle().await;
        upstream.send(after).await;
        assert_eq!(read_all(&mut client).await, expected);
        assert_eq!(read_all(&mut upstream).await, frame(CLOSE, b"\x03\xea"));
    }
}
