//! Bodies that are held to be judged, and lists that are held to be filtered.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use super::rig::{Peer, Rig, settle, timed};

const ENDPOINTS: &str = "[{ host: mcp.test, port: 80, protocol: mcp, enforcement: enforce,
    mcp: { max_body_bytes: 4MiB }, rules: [{ allow: { method: tools/call, tool: 'a*' } }] }]";
const MIB: usize = 1 << 20;
const LIST: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;
const EVENTS: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n";
const LIST_BEGINS: &str = r#"data: {"result":{"tools":"#;
const SHARE: &str = "memory.inspected_bodies";

fn head(length: usize, more: &str) -> String {
    format!("POST / HTTP/1.1\r\nHost: mcp.test\r\n{more}Content-Length: {length}\r\n\r\n")
}

fn call(tool: &str, id: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": { "name": tool } })
}

fn padded(text: &str, length: usize) -> String {
    text.to_owned() + &" ".repeat(length - text.len())
}

fn json_head(more: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n{more}\r\n")
}

fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

async fn posted(rig: &Rig, more: &str, body: &str) -> Peer {
    let mut client = rig.connect("mcp.test").await;
    client.send(head(body.len(), more) + body).await;
    client
}

/// A client whose `tools/list` has reached a new origin, which has read it.
async fn listing(rig: &mut Rig) -> (Peer, Peer) {
    let client = posted(rig, "Accept-Encoding: gzip\r\n", LIST).await;
    let mut origin = rig.origin().await;
    origin.expect(head(LIST.len(), "Accept-Encoding: identity\r\n") + LIST).await;
    (client, origin)
}

async fn answer(client: &mut Peer) -> (u16, Value) {
    let head = client.head().await;
    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    client.0.read_exact(&mut body).await.unwrap();
    (head[9..12].parse().unwrap(), serde_json::from_slice(&body).unwrap())
}

/// Sends a space every 20 s, and gives the half that reads.
fn drip(peer: Peer) -> Peer<impl AsyncReadExt + AsyncWriteExt + Unpin> {
    let (reader, mut writer) = tokio::io::split(peer.0);
    tokio::spawn(async move {
        while writer.write_all(b" ").await.is_ok() {
            sleep(Duration::from_secs(20)).await;
        }
    });
    Peer(tokio::io::BufReader::new(tokio::io::join(reader, tokio::io::sink())))
}

#[tokio::test(start_paused = true)]
async fn a_denied_call_gets_an_error_and_keeps_its_connection() {
    let rig = Rig::with_endpoints(ENDPOINTS, &[]);
    let batch = json!([call("add", "x\"".into()), call("wipe-7f3a", 2.into())]).to_string();
    let mut client = posted(&rig, "", &batch).await;
    let (status, errors) = answer(&mut client).await;
    assert_eq!((status, &errors[0]["id"], &errors[1]["id"]), (200, &json!("x\""), &json!(2)));
    assert_eq!(errors[1]["error"]["data"]["reason"], "no_rule");
    assert!(!rig.supervisor.summary().to_string().contains("7f3a"));

    let single = call("add", 3.into()).to_string();
    client.send(head(single.len(), "Mcp-Name: wipe\r\n") + &single).await;
    let (status, error) = answer(&mut client).await;
    assert_eq!((status, &error["id"], &error["error"]["code"]), (400, &json!(3), &json!(-32020)));

    let notification = r#"{"jsonrpc":"2.0","method":"tools/call","params":{"name":"wipe"}}"#;
    client.send(head(notification.len(), "") + notification).await;
    assert_eq!(client.refusal().await.0, 403);
    assert!(!rig.has_dialled().await);
    assert_eq!((rig.reading(SHARE).in_use, rig.reading("memory.scratch").in_use), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_body_is_asked_for_only_once_there_is_room() {
    let mut rig = Rig::with_endpoints(ENDPOINTS, &[(SHARE, "4MiB"), ("memory.body_waiters", "1")]);
    let asking = async |length| {
        let mut client = rig.connect("mcp.test").await;
        client.send(head(length, "Expect: 100-continue\r\n")).await;
        settle().await;
        client
    };
    assert_eq!(asking(4 * MIB + 1).await.refused_by().await, (413, "mcp.body_bytes".into()));
    let (mut first, mut second) = (asking(4 * MIB).await, asking(100).await);
    assert_eq!(asking(100).await.refused_by().await, (503, SHARE.into()));
    assert_eq!(first.head().await, "HTTP/1.1 100 Continue\r\n\r\n");

    let body = padded(&call("add", 1.into()).to_string(), 4 * MIB);
    first.send(&body).await;
    let mut origin = rig.origin().await;
    assert_eq!(origin.head().await, head(4 * MIB, ""));
    assert!(second.is_quiet().await);
    origin.expect(&body).await;
    // The room is free although the origin has yet to answer.
    assert_eq!(second.head().await, "HTTP/1.1 100 Continue\r\n\r\n");
    assert!(first.is_quiet().await);
    assert_eq!(rig.reading(SHARE).in_use, 100);
}

#[tokio::test(start_paused = true)]
async fn a_body_waits_for_scratch_only_if_it_could_fit() {
    let rig = Rig::with_endpoints(ENDPOINTS, &[("memory.scratch", "4MiB")]);
    let mut client = posted(&rig, "", &padded(LIST, MIB)).await;
    assert_eq!(timed(client.refused_by()).await, ((503, "memory.scratch".into()), 0));
}

#[tokio::test(start_paused = true)]
async fn a_held_body_has_idle_and_total_deadlines() {
    let mut rig = Rig::with_endpoints(ENDPOINTS, &[]);
    let mut client = rig.connect("mcp.test").await;
    client.send(head(100, "")).await;
    assert_eq!(timed(client.refused_by()).await, ((408, "http.body_idle".into()), 30));

    let mut client = rig.connect("mcp.test").await;
    client.send(head(100, "")).await;
    assert_eq!(timed(drip(client).refused_by()).await, ((408, "http.body_total".into()), 120));

    let (mut client, mut origin) = listing(&mut rig).await;
    origin.send(json_head("Content-Length: 100\r\n") + "{").await;
    assert_eq!(timed(client.refused_by()).await, ((504, "http.body_idle".into()), 30));

    let (mut client, mut origin) = listing(&mut rig).await;
    origin.send(format!("{EVENTS}{LIST_BEGINS}[")).await;
    let _origin = drip(origin);
    let (received, seconds) = timed(client.rest()).await;
    assert!(received.ends_with(&chunk(LIST_BEGINS)), "{received}");
    assert_eq!((seconds, rig.reading("http.body_total").hits, rig.reading(SHARE).in_use), (120, 2, 0));
}

#[tokio::test(start_paused = true)]
async fn a_held_body_is_not_kept_for_a_deaf_origin() {
    let mut rig = Rig::with_endpoints(ENDPOINTS, &[("http.body_forward", "10s")]);
    let mut client = posted(&rig, "", &padded(LIST, MIB)).await;
    let _origin = rig.origin().await;
    assert_eq!(rig.reading(SHARE).in_use, MIB as u64);
    assert_eq!(timed(client.refused_by()).await, ((504, "http.body_forward".into()), 10));
    assert_eq!(rig.reading(SHARE).in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn a_held_body_is_freed_once_the_origin_has_stopped_reading() {
    let mut rig = Rig::with_endpoints(ENDPOINTS, &[]);
    let mut client = posted(&rig, "", &padded(&call("a", json!(1)).to_string(), MIB)).await;
    let mut origin = rig.origin().await;
    origin.send(format!("HTTP/1.1 413 Too Large\r\nContent-Length: 100000\r\n\r\n{}", padded("", 100_000))).await;
    drop(origin);
    settle().await;
    assert_eq!(rig.reading(SHARE).in_use, 0, "while the client has yet to read the answer");
    assert!(client.head().await.starts_with("HTTP/1.1 413 "));
}

#[tokio::test(start_paused = true)]
async fn a_list_of_tools_is_bounded() {
    let mut rig = Rig::with_endpoints(ENDPOINTS, &[("mcp.tool_list_bytes", "1KiB")]);
    let reply = |length| padded(r#"{"result":{"tools":[{"name":"b"},{"name":"a"}]}}"#, length);
    let chunked =
        |length| json_head("Transfer-Encoding: chunked\r\nConnection: close\r\n") + &chunk(&reply(length)) + &chunk("");
    let (mut client, mut origin) = listing(&mut rig).await;
    origin.send(chunked(1024)).await;
    assert_eq!(answer(&mut client).await, (200, json!({ "result": { "tools": [{ "name": "a" }] } })));
    for oversize in [chunked(1025), json_head("Content-Length: 1025\r\n") + "{"] {
        let (mut client, mut origin) = listing(&mut rig).await;
        origin.send(oversize).await;
        assert_eq!(client.refused_by().await, (502, "mcp.tool_list_bytes".into()));
    }

    let event = |length: usize| format!("{LIST_BEGINS}{}]}}}}\n\n", padded(r#"[{"name":"a"}"#, length - 1));
    let (mut client, mut origin) = listing(&mut rig).await;
    origin.send(EVENTS.to_owned() + &event(1024) + &event(1025)).await;
    let received = client.rest().await;
    assert_eq!((received.matches("name").count(), received.ends_with(&chunk(""))), (1, false), "{received}");
}

#[tokio::test(start_paused = true)]
async fn a_compressed_list_is_refused_and_another_type_passes() {
    let mut rig = Rig::with_endpoints(ENDPOINTS, &[]);
    let (mut client, mut origin) = listing(&mut rig).await;
    origin.send(json_head("Content-Encoding: gzip\r\nContent-Length: 9\r\n")).await;
    assert_eq!(client.refusal().await.0, 502);

    let page = "HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 2\r\n\r\nhi";
    let (mut client, mut origin) = listing(&mut rig).await;
    origin.send(page).await;
    client.expect(page).await;
}

#[tokio::test(start_paused = true)]
async fn a_resumed_stream_is_filtered_event_by_event_and_holds_nothing_between() {
    let mut rig = Rig::with_endpoints(ENDPOINTS, &[("mcp.tool_list_bytes", "1KiB")]);
    let mut client = rig.connect("mcp.test").await;
    client.send("GET / HTTP/1.1\r\nHost: mcp.test\r\nAccept: text/event-stream\r\nLast-Event-ID: 4\r\n\r\n").await;
    let mut origin = rig.origin().await;
    origin.head().await;
    origin.send(EVENTS).await;
    client.head().await;
    for _ in 0..2 {
        let large = format!("data: {{\"result\":{{\"text\":\"{}\"}}}}\n\n", "x".repeat(1500));
        origin.send(&large).await;
        client.expect(chunk(&large)).await;
        origin.send(format!("{LIST_BEGINS}[{{\"name\":\"b\"}}]}}}}\n\n")).await;
        client.expect([LIST_BEGINS, "[]", "}}\n\n"].map(chunk).concat()).await;
        sleep(Duration::from_secs(300)).await;
        assert_eq!(rig.reading(SHARE).in_use, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_denial_is_put_between_the_events_of_its_session() {
    for (length, delivered) in [(1024, 2), (1025, 0)] {
        let mut rig = Rig::with_endpoints(ENDPOINTS, &[("mcp.undelivered_errors", "1")]);
        let mut stream = rig.connect("mcp.test").await;
        stream.send("GET /sse HTTP/1.0\r\nHost: mcp.test\r\nAccept: text/event-stream\r\n\r\n").await;
        let mut origin = rig.origin().await;
        let begun = padded("event: endpoint\ndata: http://mcp.test/?id=7", length - 2) + "\n\ndata: {";
        origin.send(format!("{EVENTS}{begun}")).await;
        stream.head().await;
        stream.expect(begun).await;

        // One is taken up, and waits for the event under way. One more is queued, and the next is past the bound.
        for (id, session) in ["?id=8", "?id=7", "?id=7", "?id=7"].into_iter().enumerate() {
            let (mut client, body) = (rig.connect("mcp.test").await, call("wipe", id.into()).to_string());
            client.send(head(body.len(), "").replacen('/', &format!("/{session}"), 1) + &body).await;
            settle().await;
        }
        assert!(stream.is_quiet().await);
        origin.send("}\r\n\r\n").await;
        settle().await;
        drop(origin);
        let rest = stream.rest().await;
        let errors = rest.strip_prefix("}\r\n\r\n").unwrap().lines().filter_map(|line| line.strip_prefix("data: "));
        let ids: Vec<_> = errors.map(|error| serde_json::from_str::<Value>(error).unwrap()["id"].clone()).collect();
        assert_eq!(ids, [1, 2][..delivered]);
        assert_eq!(rig.reading("mcp.undelivered_errors").hits, u64::from(delivered > 0));
    }
}

#[tokio::test(start_paused = true)]
async fn the_server_gets_an_error_in_place_of_a_refused_response() {
    let response = |text: &str| format!(r#"{{"result":{{"text":"{text}"}},"jsonrpc":"2.0","id":"s-1"}}"#);
    let large = response(&"x".repeat(100_000));
    let chunked = "POST / HTTP/1.1\r\nHost: mcp.test\r\nTransfer-Encoding: chunked\r\n\r\n";
    let ambiguous = response(r#"a","text":"b"#);
    for (request, cause) in [
        (head(large.len(), "") + &large, "mcp.body_bytes"),
        (chunked.to_owned() + &chunk(&large) + &chunk(""), "mcp.body_bytes"),
        (head(ambiguous.len(), "") + &ambiguous, "key"),
    ] {
        let mut rig = Rig::with_endpoints(&ENDPOINTS.replace("4MiB", "64KiB"), &[]);
        let mut client = rig.connect("mcp.test").await;
        client.send(request).await;
        let mut origin = rig.origin().await;
        let head = origin.head().await;
        let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        origin.0.read_exact(&mut body).await.unwrap();
        let error: Value = serde_json::from_slice(&body).unwrap();
        assert_eq!((&error["id"], &error["error"]["code"]), (&json!("s-1"), &json!(-32003)));
        assert!(error["error"]["message"].as_str().unwrap().contains(cause), "{error}");
        origin.send("HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n").await;
        assert!(client.head().await.starts_with("HTTP/1.1 202 "));
        assert!(rig.supervisor.summary().to_string().contains(cause));
    }
}

#[tokio::test(start_paused = true)]
async fn an_oversize_body_is_read_only_while_it_may_be_a_response() {
    let rig = Rig::with_endpoints(ENDPOINTS, &[]);
    for (start, seconds) in [("", 1), (r#"{"id":1,"method":"#, 0), (r#"{"id":1,"result":"#, 30)] {
        let mut client = rig.connect("mcp.test").await;
        client.send(head(4 * MIB + 1, "") + start).await;
        assert_eq!(timed(client.refused_by()).await, ((413, "mcp.body_bytes".into()), seconds));
    }
    assert!(!rig.has_dialled().await);
}
