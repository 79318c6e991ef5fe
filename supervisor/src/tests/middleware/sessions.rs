//! These tests cover the events that middleware stages get for a WebSocket session, and how their
//! results are applied.
//!
//! A stage is one middleware entry of the policy. The preflight is its first event, in which it
//! decides on the upgrade.

use serde_json::json;
use tokio_tungstenite::tungstenite::Message;
use weir_proto::middleware::WebSocketSessionEndReason as Reason;
use weir_proto::middleware::web_socket_message::Payload;
use weir_proto::middleware::web_socket_session_event::Event;

use super::harness::{FAIL_CLOSED, FAIL_OPEN, HOST, MiddlewareHarness};
use super::mock_service::Behavior;
use super::results::{deny, replace};
use crate::tests::harness::run_until_idle;
use crate::tests::websocket_peers::{
    ACCEPT, INVALID_TEXT, POLICY_VIOLATION, RawWebSocket, TEXT, WebSocketPair, frame,
    upgrade_request, upgrade_response,
};

fn subprotocols(names: &str) -> String {
    format!("Sec-WebSocket-Protocol: {names}\r\n")
}

async fn open_with_subprotocol(
    harness: &mut MiddlewareHarness,
    offered: &str,
    selected: &str,
) -> WebSocketPair {
    let mut client = harness.proxy.connect(HOST).await;
    client
        // The query is added to show that a preflight's target leaves it out.
        .send(upgrade_request(HOST, &subprotocols(offered)).replacen('/', "/?q", 1))
        .await;
    let mut upstream = harness.proxy.accept_upstream().await;
    upstream.read_head().await;
    upstream
        .send(upgrade_response(&(subprotocols(selected) + ACCEPT)))
        .await;
    assert!(client.read_head().await.starts_with("HTTP/1.1 101 "));
    WebSocketPair::after_handshake(client, upstream).await
}

#[tokio::test(start_paused = true)]
async fn a_stage_receives_session_events_from_preflight_to_end() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED, FAIL_CLOSED]).await;
    let mut socket = open_with_subprotocol(&mut harness, "a, b", "b").await;
    harness.services[0].respond_with(replace("first"));
    socket.send_from_client("sent").await;
    socket.send_from_client(Message::binary("unseen")).await;
    socket.expect_at_server("first").await;
    socket.expect_at_server(Message::binary("unseen")).await;

    harness.services[1].respond_with(replace(""));
    socket.send_from_server("back").await;
    socket.send_from_client("sent").await;
    socket.send_from_client(Message::Close(None)).await;
    socket.expect_at_server("").await;
    socket.expect_at_server(Message::Close(None)).await;
    socket.expect_at_client("back").await;
    drop(socket);
    run_until_idle().await;

    let describe = |event: &Event| match event {
        Event::Preflight(preflight) => {
            let to = preflight.target.as_ref().unwrap();
            format!(
                "{} {}://{}{}{} {:?}",
                to.method, to.scheme, to.host, to.path, to.query, preflight.requested_subprotocols
            )
        }
        Event::SessionStart(start) => start.selected_subprotocol.clone(),
        Event::Message(message) => {
            let Some(Payload::Text(text)) = &message.payload else {
                panic!("only text is sent")
            };
            format!("{} {text}", message.sequence)
        }
        Event::SessionEnd(end) => format!("{:?}", end.reason()),
    };
    let events: Vec<_> = harness.services[1]
        .script()
        .events
        .iter()
        .map(describe)
        .collect();
    // Message 2 was binary, and no stage is sent those.
    assert_eq!(
        events,
        [
            r#"GET ws://rest.test/ ["a", "b"]"#,
            "b",
            "1 first",
            "3 first",
            "NormalClose"
        ]
    );
    assert_eq!(
        harness.services[1].script().requests.len(),
        1,
        "the upgrade passes the HTTP chain"
    );
    let log = harness.finish_and_read_log().await;
    // Each of the two stages records that it did not see the binary message.
    let coverage = log.lines().filter(|line| {
        line.contains("unsupported_message_type") && line.contains(r#""sequence":2"#)
    });
    assert_eq!(coverage.count(), 2, "{log}");
}

#[tokio::test(start_paused = true)]
async fn a_stage_receives_the_reason_that_a_session_ended() {
    let mut harness = MiddlewareHarness::new(&[FAIL_OPEN, FAIL_CLOSED]).await;
    let subscribe =
        |query| json!({"id": "1", "type": "subscribe", "payload": {"query": query}}).to_string();
    // graphql.test allows only subscriptions, and the policy evaluates the stage's replacement.
    for (host, behavior, sent, code) in [
        (
            "plain.test",
            Behavior::Respond(deny()),
            frame(TEXT, "sent"),
            POLICY_VIOLATION,
        ),
        (HOST, Behavior::Error, frame(TEXT, "sent"), POLICY_VIOLATION),
        (HOST, Behavior::Error, frame(TEXT, b"\xff"), INVALID_TEXT),
        (
            "graphql.test",
            Behavior::Respond(replace(&subscribe("mutation { a }"))),
            frame(TEXT, subscribe("subscription { a }")),
            POLICY_VIOLATION,
        ),
    ] {
        let mut socket = RawWebSocket::open_with_deflate(&mut harness.proxy, host).await;
        harness.services[1].script().behavior = behavior;
        socket.client.send(sent).await;
        socket.assert_closed_with(code).await;
    }
    drop(harness.open_websocket().await);
    run_until_idle().await;

    let mut client = harness.proxy.connect(HOST).await;
    client.send(upgrade_request(HOST, "")).await;
    let mut upstream = harness.proxy.accept_upstream().await;
    upstream.read_head().await;
    upstream
        .send("HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        .await;
    client.read_head().await;
    run_until_idle().await;

    // The first four reasons are those of the cases above. The last two are for the dropped session
    // and for the 404.
    let reasons = [
        Reason::MiddlewareDenial,
        Reason::MiddlewareFailure,
        Reason::ProtocolError,
        Reason::PolicyDenial,
        Reason::PeerDisconnect,
        Reason::UpstreamRejected,
    ];
    assert_eq!(harness.services[0].end_reasons(), reasons);
    harness.finish_and_read_log().await;
}

#[tokio::test(start_paused = true)]
async fn a_denial_of_a_preflight_outranks_a_failure() {
    let harness = MiddlewareHarness::new(&[FAIL_CLOSED, FAIL_OPEN, FAIL_OPEN]).await;
    harness.services[0].script().preflight = Behavior::Error;
    harness.services[1].script().preflight = Behavior::Respond(deny());
    let (status, json) = harness.rejected_upgrade("").await;
    assert_eq!(
        (status, &json["error"], &json["middleware"]),
        (403, &"middleware_denied".into(), &"s1".into())
    );
    assert!(!harness.proxy.has_dialed().await);
    assert_eq!(
        harness.services[2].end_reasons(),
        [Reason::MiddlewareDenial]
    );
    harness.finish_and_read_log().await;
}

#[tokio::test(start_paused = true)]
async fn an_oversize_message_skips_a_stage_that_fails_open_only_once() {
    let mut harness =
        MiddlewareHarness::with_config(&[FAIL_OPEN], "max_payload_bytes = 4", &[]).await;
    let mut socket = harness.open_websocket().await;
    harness.services[0].respond_with(replace("new"));
    // "large" is one byte over the stage's limit. It skips the stage, which stays in the session.
    socket.send_from_client("large").await;
    socket.send_from_client("sent").await;
    socket.expect_at_server("large").await;
    socket.expect_at_server("new").await;
    drop(socket);
    assert!(
        harness
            .finish_and_read_log()
            .await
            .contains("request_message_over_capacity")
    );
}

#[tokio::test(start_paused = true)]
async fn subprotocols_are_bounded_whatever_on_error_says() {
    let mut harness = MiddlewareHarness::new(&[FAIL_OPEN]).await;
    let many = |count| vec!["a"; count].join(",");
    let long = |length: usize| format!("a,{}", "b".repeat(length - 1));
    // A client may offer 32 subprotocols, whose names may have 4096 bytes without the commas.
    for (fits, too_large, limit) in [
        (many(32), many(33), "subprotocols"),
        (long(4096), long(4097), "subprotocol_bytes"),
    ] {
        drop(open_with_subprotocol(&mut harness, &fits, "a").await);
        let (status, json) = harness.rejected_upgrade(&subprotocols(&too_large)).await;
        assert_eq!(
            (status, &json["limit"]),
            (502, &format!("middleware.{limit}").into())
        );
    }
    // The name that the upstream selects may have 256 bytes.
    let [fits, too_large] = [256, 257].map(|length| "a".repeat(length));
    let mut socket = open_with_subprotocol(&mut harness, &fits, &fits).await;
    socket.send_from_client("sent").await;
    socket.expect_at_server("sent").await;
    open_with_subprotocol(&mut harness, &too_large, &too_large)
        .await
        .assert_closed_with(POLICY_VIOLATION)
        .await;
}
