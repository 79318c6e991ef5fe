//! What stages are told of a WebSocket session, and what becomes of their answers.

use serde_json::json;
use weir_proto::middleware::WebSocketSessionEndReason as Reason;
use weir_proto::middleware::web_socket_message::Payload;
use weir_proto::middleware::web_socket_session_event::Event;

use super::guard::Act;
use super::{Bench, CLOSED, HOST, OPEN, deny, replace};
use crate::tests::rig::{Peer, settle};
use crate::tests::websocket::{ACCEPT, BINARY, TEXT, closed, frame, open, switching, upgrade};

fn subprotocols(names: &str) -> String {
    format!("Sec-WebSocket-Protocol: {names}\r\n")
}

async fn agreed(bench: &mut Bench, offered: &str, selected: &str) -> (Peer, Peer) {
    let mut client = bench.rig.connect(HOST).await;
    client.send(upgrade(HOST, &subprotocols(offered)).replacen('/', "/?q", 1)).await;
    let mut origin = bench.rig.origin().await;
    origin.head().await;
    origin.send(switching(&(subprotocols(selected) + ACCEPT))).await;
    assert!(client.head().await.starts_with("HTTP/1.1 101 "));
    (client, origin)
}

#[tokio::test(start_paused = true)]
async fn a_stage_is_told_of_a_session_from_preflight_to_end() {
    let mut bench = Bench::new(&[CLOSED, CLOSED]).await;
    let (mut client, mut origin) = agreed(&mut bench, "a, b", "b").await;
    bench.guards[0].answers(replace("first"));
    client.send([frame(TEXT, "sent"), frame(BINARY, "unseen")].concat()).await;
    origin.expect([frame(TEXT, "first"), frame(BINARY, "unseen")].concat()).await;
    bench.guards[1].answers(replace(""));
    origin.send(b"\x81\x04back").await;
    client.send([frame(TEXT, "sent"), frame(0x88, "")].concat()).await;
    origin.expect([frame(TEXT, ""), frame(0x88, "")].concat()).await;
    client.expect(b"\x81\x04back").await;
    drop((client, origin));
    settle().await;

    let told = |event: &Event| match event {
        Event::Preflight(preflight) => {
            let to = preflight.target.as_ref().unwrap();
            format!(
                "{} {}://{}{}{} {:?}",
                to.method, to.scheme, to.host, to.path, to.query, preflight.requested_subprotocols
            )
        }
        Event::SessionStart(start) => start.selected_subprotocol.clone(),
        Event::Message(message) => {
            let Some(Payload::Text(text)) = &message.payload else { panic!("only text is sent") };
            format!("{} {text}", message.sequence)
        }
        Event::SessionEnd(end) => format!("{:?}", end.reason()),
    };
    let events: Vec<_> = bench.guards[1].script().events.iter().map(told).collect();
    assert_eq!(events, [r#"GET ws://rest.test/ ["a", "b"]"#, "b", "1 first", "3 first", "NormalClose"]);
    assert_eq!(bench.guards[1].script().requests.len(), 1, "the upgrade passes the HTTP chain");
    let log = bench.end().await;
    let coverage =
        log.lines().filter(|line| line.contains("unsupported_message_type") && line.contains(r#""sequence":2"#));
    assert_eq!(coverage.count(), 2, "{log}");
}

#[tokio::test(start_paused = true)]
async fn a_stage_is_told_why_a_session_ended() {
    let mut bench = Bench::new(&[OPEN, CLOSED]).await;
    let subscribe = |query| json!({"id": "1", "type": "subscribe", "payload": {"query": query}}).to_string();
    for (host, act, sent, code) in [
        ("plain.test", Act::Answer(deny()), frame(TEXT, "sent"), 1008),
        (HOST, Act::Error, frame(TEXT, "sent"), 1008),
        (HOST, Act::Error, frame(TEXT, b"\xff"), 1007),
        (
            "graphql.test",
            Act::Answer(replace(&subscribe("mutation { a }"))),
            frame(TEXT, subscribe("subscription { a }")),
            1008,
        ),
    ] {
        let mut socket = open(&mut bench.rig, host).await;
        bench.guards[1].script().act = act;
        socket.0.send(sent).await;
        closed(&mut socket, code).await;
    }
    drop(bench.socket().await);
    settle().await;

    let mut client = bench.rig.connect(HOST).await;
    client.send(upgrade(HOST, "")).await;
    let mut origin = bench.rig.origin().await;
    origin.head().await;
    origin.send("HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n").await;
    client.head().await;
    settle().await;

    let reasons = [
        Reason::MiddlewareDenial,
        Reason::MiddlewareFailure,
        Reason::ProtocolError,
        Reason::PolicyDenial,
        Reason::PeerDisconnect,
        Reason::UpstreamRejected,
    ];
    assert_eq!(bench.guards[0].endings(), reasons);
    bench.end().await;
}

#[tokio::test(start_paused = true)]
async fn a_denial_of_a_preflight_outranks_a_failure() {
    let bench = Bench::new(&[CLOSED, OPEN, OPEN]).await;
    bench.guards[0].script().preflight = Act::Error;
    bench.guards[1].script().preflight = Act::Answer(deny());
    let (status, json) = bench.no_socket("").await;
    assert_eq!((status, &json["error"], &json["middleware"]), (403, &"middleware_denied".into(), &"s1".into()));
    assert!(!bench.rig.has_dialled().await);
    assert_eq!(bench.guards[2].endings(), [Reason::MiddlewareDenial]);
    bench.end().await;
}

#[tokio::test(start_paused = true)]
async fn an_oversize_message_skips_a_stage_that_fails_open_only_once() {
    let mut bench = Bench::with(&[OPEN], "max_payload_bytes = 4", &[]).await;
    let (mut client, mut origin) = bench.socket().await;
    bench.guards[0].answers(replace("new"));
    client.send([frame(TEXT, "large"), frame(TEXT, "sent")].concat()).await;
    origin.expect([frame(TEXT, "large"), frame(TEXT, "new")].concat()).await;
    drop((client, origin));
    assert!(bench.end().await.contains("request_message_over_capacity"));
}

#[tokio::test(start_paused = true)]
async fn subprotocols_are_bounded_whatever_on_error_says() {
    let mut bench = Bench::new(&[OPEN]).await;
    let many = |count| vec!["a"; count].join(",");
    let long = |length: usize| format!("a,{}", "b".repeat(length - 1));
    for (fits, past, limit) in [(many(32), many(33), "subprotocols"), (long(4096), long(4097), "subprotocol_bytes")] {
        drop(agreed(&mut bench, &fits, "a").await);
        let (status, json) = bench.no_socket(&subprotocols(&past)).await;
        assert_eq!((status, &json["limit"]), (502, &format!("middleware.{limit}").into()));
    }
    let [fits, past] = [256, 257].map(|length| "a".repeat(length));
    let (mut client, mut origin) = agreed(&mut bench, &fits, &fits).await;
    client.send(frame(TEXT, "sent")).await;
    origin.expect(frame(TEXT, "sent")).await;
    closed(&mut agreed(&mut bench, &past, &past).await, 1008).await;
}
