//! These tests cover the inspected WebSocket relay: its handshake, the order of its frames, and how
//! sessions end.

use std::time::Duration;

use tokio::time::sleep;
use tokio_tungstenite::tungstenite::Message;

use super::harness::{run_until_idle, timed};
use super::websocket_harness::{HOST, assert_no_permits_in_use, new_harness, open_and_send};
use super::websocket_peers::{
    ACCEPT, BINARY, CLOSE, DEFLATE, FINAL_CONTINUATION, INVALID_TEXT, MESSAGE_TOO_BIG,
    NORMAL_CLOSURE, PING, POLICY_VIOLATION, PROTOCOL_ERROR, RawWebSocket, TEXT, TEXT_START,
    WebSocketPair, close_message, frame, frame_header, read_all, server_frame, upgrade_request,
    upgrade_response,
};

#[tokio::test(start_paused = true)]
async fn an_independent_client_and_server_exchange_every_kind_of_frame() {
    // The relay parses the first host's messages, and passes the second host's through.
    for host in [HOST, "rest.test"] {
        let mut harness = new_harness(&[]);
        let mut socket = WebSocketPair::open(&mut harness, host).await;
        for message in [
            Message::text("é".repeat(10_000)),
            Message::text(""),
            Message::binary(vec![0xff; 300]),
        ] {
            socket.send_from_client(message.clone()).await;
            socket.expect_at_server(message.clone()).await;
            socket.send_from_server(message.clone()).await;
            socket.expect_at_client(message).await;
        }

        socket.send_from_client(Message::Ping("ping".into())).await;
        socket.expect_at_server(Message::Ping("ping".into())).await;
        socket.send_from_server(Message::Pong("ping".into())).await;
        socket.expect_at_client(Message::Pong("ping".into())).await;

        socket.send_from_client(close_message(NORMAL_CLOSURE)).await;
        socket.expect_at_server(close_message(NORMAL_CLOSURE)).await;
        assert_no_permits_in_use(&harness);
        assert_eq!(harness.summary(), "");
    }
}

#[tokio::test(start_paused = true)]
async fn frames_that_come_with_the_upgrade_are_kept_and_no_http_timer_runs() {
    for host in [HOST, "rest.test"] {
        let mut harness = new_harness(&[]);
        let mut client = harness.connect(host).await;
        client
            .send([upgrade_request(host, "").into_bytes(), frame(TEXT, "early")].concat())
            .await;
        let mut upstream = harness.accept_upstream().await;
        upstream.read_head().await;
        assert!(upstream.is_silent().await);
        upstream
            .send(
                [
                    upgrade_response(ACCEPT).into_bytes(),
                    server_frame(TEXT, "first"),
                ]
                .concat(),
            )
            .await;
        client.read_head().await;
        client.expect(server_frame(TEXT, "first")).await;
        upstream.expect(frame(TEXT, "early")).await;

        sleep(Duration::from_secs(3 * 3600)).await;
        client.send(frame(TEXT, "later")).await;
        upstream.expect(frame(TEXT, "later")).await;
        upstream.send(server_frame(TEXT, "later")).await;
        client.expect(server_frame(TEXT, "later")).await;
        // Only the idle timeout for tunnels, which is a day, ends the session.
        assert_eq!(timed(read_all(&mut client)).await, (vec![], 24 * 3600));
    }
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_that_cannot_be_inspected_never_completes() {
    let mut harness = new_harness(&[]);
    // The first response lacks the accept key, and the second accepts an extension that was not
    // offered. The offer of `x-other` is removed, because the relay knows only permessage-deflate.
    for response_headers in ["", &[ACCEPT, DEFLATE].concat()] {
        let mut client = harness.connect(HOST).await;
        client
            .send(upgrade_request(
                HOST,
                "Sec-WebSocket-Extensions: x-other\r\n",
            ))
            .await;
        let mut upstream = harness.accept_upstream().await;
        assert_eq!(upstream.read_head().await, upgrade_request(HOST, ""));
        upstream.send(upgrade_response(response_headers)).await;
        assert_eq!(
            (
                client.read_error_status().await,
                upstream.read_to_end().await
            ),
            (502, String::new())
        );
    }
    let mut client = harness.connect(HOST).await;
    client
        .send(upgrade_request(HOST, "").replace("Version: 13", "Version: 8"))
        .await;
    assert_eq!(client.read_error_status().await, 400);
}

#[tokio::test(start_paused = true)]
async fn a_burst_keeps_its_order_and_a_close_is_relayed_both_ways() {
    // With one permit and no queue, a message that kept its permit would make the next one fail.
    let mut harness = new_harness(&[
        ("websocket.assemblies", "1"),
        ("websocket.assembly_waiters", "0"),
    ]);
    let burst = [
        frame(TEXT, "a").repeat(2000),
        frame(BINARY, "b"),
        frame(TEXT, "c"),
        frame(PING, ""),
    ]
    .concat();
    let RawWebSocket {
        mut client,
        mut upstream,
    } = open_and_send(
        &mut harness,
        [&burst[..], &frame(TEXT_START, "dropped"), &frame(CLOSE, "")].concat(),
    )
    .await;
    client.half_close().await;
    // The close frame came before the last text message was complete, so that message is dropped.
    assert_eq!(
        read_all(&mut upstream).await,
        [burst, frame(CLOSE, "")].concat()
    );
    assert_no_permits_in_use(&harness);
    upstream.send(server_frame(CLOSE, "")).await;
    drop(upstream);
    assert_eq!(
        (read_all(&mut client).await, harness.summary()),
        (server_frame(CLOSE, ""), String::new())
    );
}

#[tokio::test(start_paused = true)]
async fn frames_after_the_client_close_are_dropped_and_the_close_is_clean() {
    let close = frame(CLOSE, NORMAL_CLOSURE.to_be_bytes());
    let server_close = server_frame(CLOSE, NORMAL_CLOSURE.to_be_bytes());
    for after in [
        frame(TEXT, "late"),
        frame(PING, ""),
        close.clone(),
        frame(FINAL_CONTINUATION, ""),
    ] {
        let mut harness = new_harness(&[]);
        let RawWebSocket {
            mut client,
            mut upstream,
        } = open_and_send(&mut harness, [close.clone(), after].concat()).await;
        upstream.expect(&close).await;
        assert!(upstream.is_silent().await);
        upstream.send(&server_close).await;
        drop(upstream);
        assert_eq!(
            (read_all(&mut client).await, harness.summary()),
            (server_close.clone(), String::new())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reserved_opcode_from_the_server_closes_both_sides() {
    let mut session = RawWebSocket::open_with_deflate(&mut new_harness(&[]), HOST).await;
    let reserved_opcode = 0x83;
    session
        .upstream
        .send([server_frame(TEXT, "hi"), server_frame(reserved_opcode, "")].concat())
        .await;
    session.client.expect(server_frame(TEXT, "hi")).await;
    session.assert_closed_with(PROTOCOL_ERROR).await;
}

#[tokio::test(start_paused = true)]
async fn each_error_has_its_close_code_and_a_line_in_the_summary() {
    // "hush" stands for a message's contents, which must never appear in the summary.
    let mutation = r#"{"id":"hush","type":"subscribe","payload":{"query":"mutation { hush }"}}"#;
    // listen.test is `read-only`, which allows no text. graphql.test allows only subscriptions, in
    // JSON text. A text message may have 4 MiB, and a binary frame 16 MiB.
    for (host, bytes, code, summary_text) in [
        (
            "listen.test",
            frame(TEXT, "hush"),
            POLICY_VIOLATION,
            "set `access: read-write`",
        ),
        (
            "graphql.test",
            frame(TEXT, mutation),
            POLICY_VIOLATION,
            "GraphQL operation",
        ),
        (
            "graphql.test",
            frame(TEXT, "hush"),
            POLICY_VIOLATION,
            "JSON",
        ),
        (
            "graphql.test",
            frame(BINARY, mutation),
            POLICY_VIOLATION,
            "binary",
        ),
        (HOST, frame(TEXT, b"hush\xff"), INVALID_TEXT, "UTF-8"),
        (
            HOST,
            frame(FINAL_CONTINUATION, "hush"),
            PROTOCOL_ERROR,
            "continues no message",
        ),
        (
            HOST,
            frame_header(TEXT, (4 << 20) + 1),
            MESSAGE_TOO_BIG,
            "websocket.text_message_bytes",
        ),
        (
            HOST,
            frame_header(BINARY, (16 << 20) + 1),
            PROTOCOL_ERROR,
            "websocket.binary_frame_bytes",
        ),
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

    // audit.test is `read-only` too, but does not enforce its rules.
    let mut audited = WebSocketPair::open(&mut new_harness(&[]), "audit.test").await;
    audited.send_from_client("only logged").await;
    audited.expect_at_server("only logged").await;
}

#[tokio::test(start_paused = true)]
async fn a_close_frame_is_never_written_inside_a_server_frame() {
    let mut harness = new_harness(&[]);
    let close = server_frame(CLOSE, PROTOCOL_ERROR.to_be_bytes());
    let own_close = server_frame(CLOSE, "");
    let text = server_frame(TEXT, "half");
    let (text_start, text_end) = text.split_at(text.len() - "lf".len());
    // This header announces a 16-bit length, and has only one byte of it.
    let partial_header = vec![TEXT, 126, 1];

    // Each case is what the server sends before and after the client's protocol error, and what the
    // client receives.
    for (before, after, expected) in [
        // A partial header is withheld.
        (partial_header, vec![], close.clone()),
        // A frame that has started is finished first, and the next is dropped.
        (
            text_start.to_vec(),
            [text_end, &server_frame(TEXT, "next")].concat(),
            [&text[..], &close].concat(),
        ),
        // If that frame never ends, no close frame is sent.
        (
            text_start.to_vec(),
            b"l".to_vec(),
            [text_start, b"l"].concat(),
        ),
        // No close frame follows the server's own.
        (own_close.clone(), vec![], own_close),
    ] {
        let RawWebSocket {
            mut client,
            mut upstream,
        } = RawWebSocket::open_with_deflate(&mut harness, HOST).await;
        upstream.send(before).await;
        run_until_idle().await;
        client.send(frame(FINAL_CONTINUATION, "")).await;
        run_until_idle().await;
        upstream.send(after).await;
        assert_eq!(read_all(&mut client).await, expected);
        assert_eq!(
            read_all(&mut upstream).await,
            frame(CLOSE, PROTOCOL_ERROR.to_be_bytes())
        );
    }
}
