//! These tests cover an MCP endpoint: buffering and evaluating request bodies, and filtering tool
//! lists.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use super::harness::{Peer, TestHarness, run_until_idle, seconds_taken, status_of, timed};

const ENDPOINTS: &str = "[{ host: mcp.test, port: 80, protocol: mcp, enforcement: enforce,
    mcp: { max_body_bytes: 4MiB }, rules: [{ allow: { method: tools/call, tool: 'a*' } }] }]";
const MIB: usize = 1 << 20;
const LIST_REQUEST: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;
const EVENT_STREAM_HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n";
const LIST_PREFIX: &str = r#"data: {"result":{"tools":"#;
const INSPECTED_BODIES: &str = "memory.inspected_bodies";
const RPC_DENIED: i32 = -32003;
const RPC_HEADER_MISMATCH: i32 = -32020;

fn post_head(length: usize, extra_headers: &str) -> String {
    format!(
        "POST / HTTP/1.1\r\nHost: mcp.test\r\n\
         {extra_headers}Content-Length: {length}\r\n\r\n"
    )
}

fn tool_call(tool: &str, id: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": { "name": tool } })
}

/// Pads `text` with spaces to `length` bytes.
fn padded(text: &str, length: usize) -> String {
    text.to_owned() + &" ".repeat(length - text.len())
}

fn json_head(extra_headers: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n{extra_headers}\r\n")
}

fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

async fn send_post(harness: &TestHarness, extra_headers: &str, body: &str) -> Peer {
    let mut client = harness.connect("mcp.test").await;
    client
        .send(post_head(body.len(), extra_headers) + body)
        .await;
    client
}

/// Sends `tools/list`. Returns the client, and the new upstream that has read the request.
async fn start_tool_listing(harness: &mut TestHarness) -> (Peer, Peer) {
    let client = send_post(harness, "Accept-Encoding: gzip\r\n", LIST_REQUEST).await;
    let mut upstream = harness.accept_upstream().await;
    upstream
        .expect(post_head(LIST_REQUEST.len(), "Accept-Encoding: identity\r\n") + LIST_REQUEST)
        .await;
    (client, upstream)
}

async fn read_json_response(client: &mut Peer) -> (u16, Value) {
    let head = client.read_head().await;
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("Content-Length: "))
        .unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    client.stream.read_exact(&mut body).await.unwrap();
    (status_of(&head), serde_json::from_slice(&body).unwrap())
}

/// Sends a space every 20 seconds in the background, and returns the reading half.
fn drip(peer: Peer) -> Peer<impl AsyncReadExt + AsyncWriteExt + Unpin> {
    let (reader, mut writer) = tokio::io::split(peer.stream);
    tokio::spawn(async move {
        while writer.write_all(b" ").await.is_ok() {
            sleep(Duration::from_secs(20)).await;
        }
    });
    Peer::new(tokio::io::join(reader, tokio::io::sink()))
}

#[tokio::test(start_paused = true)]
async fn a_denied_call_gets_an_error_and_keeps_its_connection() {
    let harness = TestHarness::with_endpoints(ENDPOINTS, &[]);
    // The policy allows only tools whose names start with `a`, and one denied call denies its whole
    // batch. The first id has a quote, which the error must escape.
    let batch = json!([
        tool_call("add", "x\"".into()),
        tool_call("wipe-7f3a", 2.into())
    ])
    .to_string();
    let mut client = send_post(&harness, "", &batch).await;
    let (status, errors) = read_json_response(&mut client).await;
    assert_eq!(
        (status, &errors[0]["id"], &errors[1]["id"]),
        (200, &json!("x\""), &json!(2))
    );
    assert_eq!(errors[1]["error"]["data"]["reason"], "no_rule");
    // The client chooses a tool's name, so the name is not recorded.
    assert!(!harness.summary().contains("7f3a"));

    // The tool is allowed, but the `Mcp-Name` header disagrees with the body.
    let single = tool_call("add", 3.into()).to_string();
    client
        .send(post_head(single.len(), "Mcp-Name: wipe\r\n") + &single)
        .await;
    let (status, error) = read_json_response(&mut client).await;
    assert_eq!(
        (status, &error["id"], &error["error"]["code"]),
        (400, &json!(3), &json!(RPC_HEADER_MISMATCH))
    );

    // A notification has no id that a JSON-RPC error could answer, so it gets an HTTP error.
    let notification = r#"{"jsonrpc":"2.0","method":"tools/call","params":{"name":"wipe"}}"#;
    client
        .send(post_head(notification.len(), "") + notification)
        .await;
    assert_eq!(client.read_error_status().await, 403);
    assert!(!harness.has_dialed().await);
    assert_eq!(
        (
            harness.meter(INSPECTED_BODIES).in_use,
            harness.meter("memory.scratch").in_use
        ),
        (0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn continue_is_sent_only_once_memory_is_reserved() {
    let mut harness = TestHarness::with_endpoints(
        ENDPOINTS,
        &[(INSPECTED_BODIES, "4MiB"), ("memory.body_waiters", "1")],
    );
    let send_expect_continue = async |length| {
        let mut client = harness.connect("mcp.test").await;
        client
            .send(post_head(length, "Expect: 100-continue\r\n"))
            .await;
        run_until_idle().await;
        client
    };
    send_expect_continue(4 * MIB + 1)
        .await
        .expect_limit_error(413, "mcp.body_bytes")
        .await;
    // The first body reserves all the memory, the second fills the queue, and a third is shed.
    let mut first = send_expect_continue(4 * MIB).await;
    let mut second = send_expect_continue(100).await;
    send_expect_continue(100)
        .await
        .expect_limit_error(503, INSPECTED_BODIES)
        .await;
    assert_eq!(first.read_head().await, "HTTP/1.1 100 Continue\r\n\r\n");

    let body = padded(&tool_call("add", 1.into()).to_string(), 4 * MIB);
    first.send(&body).await;
    let mut upstream = harness.accept_upstream().await;
    assert_eq!(upstream.read_head().await, post_head(4 * MIB, ""));
    assert!(second.is_silent().await);
    upstream.expect(&body).await;
    // The reservation has been released, although the upstream has not yet responded.
    assert_eq!(second.read_head().await, "HTTP/1.1 100 Continue\r\n\r\n");
    assert!(first.is_silent().await);
    assert_eq!(harness.meter(INSPECTED_BODIES).in_use, 100);
}

#[tokio::test(start_paused = true)]
async fn a_body_waits_for_scratch_only_if_it_could_fit() {
    let harness = TestHarness::with_endpoints(ENDPOINTS, &[("memory.scratch", "4MiB")]);
    // Parsing JSON reserves five bytes of scratch for each byte, so 1 MiB can never fit in 4 MiB.
    let mut client = send_post(&harness, "", &padded(LIST_REQUEST, MIB)).await;
    assert_eq!(
        seconds_taken(client.expect_limit_error(503, "memory.scratch")).await,
        0
    );
}

#[tokio::test(start_paused = true)]
async fn a_buffered_body_has_idle_and_total_timeouts() {
    let mut harness = TestHarness::with_endpoints(ENDPOINTS, &[]);
    let mut client = harness.connect("mcp.test").await;
    client.send(post_head(100, "")).await;
    // By default, a buffered body may be idle for 30 seconds, and take 120 in all.
    assert_eq!(
        seconds_taken(client.expect_limit_error(408, "http.body_idle")).await,
        30
    );

    let mut client = harness.connect("mcp.test").await;
    client.send(post_head(100, "")).await;
    assert_eq!(
        seconds_taken(drip(client).expect_limit_error(408, "http.body_total")).await,
        120
    );

    let (mut client, mut upstream) = start_tool_listing(&mut harness).await;
    upstream
        .send(json_head("Content-Length: 100\r\n") + "{")
        .await;
    assert_eq!(
        seconds_taken(client.expect_limit_error(504, "http.body_idle")).await,
        30
    );

    let (mut client, mut upstream) = start_tool_listing(&mut harness).await;
    upstream
        .send(format!("{EVENT_STREAM_HEAD}{LIST_PREFIX}["))
        .await;
    let _upstream = drip(upstream);
    let (received, seconds) = timed(client.read_to_end()).await;
    assert!(received.ends_with(&chunk(LIST_PREFIX)), "{received}");
    // The first of the two hits was the dripping request above.
    assert_eq!(
        (
            seconds,
            harness.meter("http.body_total").hits,
            harness.meter(INSPECTED_BODIES).in_use
        ),
        (120, 2, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn forwarding_a_buffered_body_to_a_non_reading_upstream_times_out() {
    let mut harness = TestHarness::with_endpoints(ENDPOINTS, &[("http.body_forward", "10s")]);
    let mut client = send_post(&harness, "", &padded(LIST_REQUEST, MIB)).await;
    let _upstream = harness.accept_upstream().await;
    assert_eq!(harness.meter(INSPECTED_BODIES).in_use, MIB as u64);
    assert_eq!(
        seconds_taken(client.expect_limit_error(504, "http.body_forward")).await,
        10
    );
    assert_eq!(harness.meter(INSPECTED_BODIES).in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn a_buffered_body_is_freed_once_the_upstream_stops_reading() {
    let mut harness = TestHarness::with_endpoints(ENDPOINTS, &[]);
    let mut client = send_post(
        &harness,
        "",
        &padded(&tool_call("a", json!(1)).to_string(), MIB),
    )
    .await;
    let mut upstream = harness.accept_upstream().await;
    upstream
        .send(format!(
            "HTTP/1.1 413 Too Large\r\nContent-Length: 100000\r\n\r\n{}",
            padded("", 100_000)
        ))
        .await;
    drop(upstream);
    run_until_idle().await;
    assert_eq!(
        harness.meter(INSPECTED_BODIES).in_use,
        0,
        "while the client has yet to read the answer"
    );
    assert!(client.read_head().await.starts_with("HTTP/1.1 413 "));
}

#[tokio::test(start_paused = true)]
async fn a_list_of_tools_is_bounded() {
    let mut harness = TestHarness::with_endpoints(ENDPOINTS, &[("mcp.tool_list_bytes", "1KiB")]);
    let reply = |length| {
        padded(
            r#"{"result":{"tools":[{"name":"b"},{"name":"a"}]}}"#,
            length,
        )
    };
    let chunked = |length| {
        json_head("Transfer-Encoding: chunked\r\nConnection: close\r\n")
            + &chunk(&reply(length))
            + &chunk("")
    };
    let (mut client, mut upstream) = start_tool_listing(&mut harness).await;
    upstream.send(chunked(1024)).await;
    // The policy allows only tools whose names start with `a`, so `b` is removed.
    assert_eq!(
        read_json_response(&mut client).await,
        (200, json!({ "result": { "tools": [{ "name": "a" }] } }))
    );
    for oversize in [chunked(1025), json_head("Content-Length: 1025\r\n") + "{"] {
        let (mut client, mut upstream) = start_tool_listing(&mut harness).await;
        upstream.send(oversize).await;
        client.expect_limit_error(502, "mcp.tool_list_bytes").await;
    }

    // In an event stream, the limit counts only the list, from its `[` to its `]`.
    let event = |length: usize| {
        format!(
            "{LIST_PREFIX}{}]}}}}\n\n",
            padded(r#"[{"name":"a"}"#, length - 1)
        )
    };
    let (mut client, mut upstream) = start_tool_listing(&mut harness).await;
    upstream
        .send(EVENT_STREAM_HEAD.to_owned() + &event(1024) + &event(1025))
        .await;
    let received = client.read_to_end().await;
    // The first list arrives. The stream is cut off before the second, and has no last chunk.
    assert_eq!(
        (
            received.matches("name").count(),
            received.ends_with(&chunk(""))
        ),
        (1, false),
        "{received}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_compressed_list_is_rejected_and_other_media_types_pass() {
    let mut harness = TestHarness::with_endpoints(ENDPOINTS, &[]);
    let (mut client, mut upstream) = start_tool_listing(&mut harness).await;
    upstream
        .send(json_head("Content-Encoding: gzip\r\nContent-Length: 9\r\n"))
        .await;
    assert_eq!(client.read_error_status().await, 502);

    let page = "HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 2\r\n\r\nhi";
    let (mut client, mut upstream) = start_tool_listing(&mut harness).await;
    upstream.send(page).await;
    client.expect(page).await;
}

#[tokio::test(start_paused = true)]
async fn a_resumed_stream_is_filtered_per_event_and_buffers_nothing_between() {
    let mut harness = TestHarness::with_endpoints(ENDPOINTS, &[("mcp.tool_list_bytes", "1KiB")]);
    let mut client = harness.connect("mcp.test").await;
    client
        .send(
            "GET / HTTP/1.1\r\nHost: mcp.test\r\nAccept: text/event-stream\r\n\
         Last-Event-ID: 4\r\n\r\n",
        )
        .await;
    let mut upstream = harness.accept_upstream().await;
    upstream.read_head().await;
    upstream.send(EVENT_STREAM_HEAD).await;
    client.read_head().await;
    for _ in 0..2 {
        // An event without a tool list is streamed, so it may be larger than the limit.
        let large = format!(
            "data: {{\"result\":{{\"text\":\"{}\"}}}}\n\n",
            "x".repeat(1500)
        );
        upstream.send(&large).await;
        client.expect(chunk(&large)).await;
        upstream
            .send(format!("{LIST_PREFIX}[{{\"name\":\"b\"}}]}}}}\n\n"))
            .await;
        client
            .expect([LIST_PREFIX, "[]", "}}\n\n"].map(chunk).concat())
            .await;
        sleep(Duration::from_secs(300)).await;
        assert_eq!(harness.meter(INSPECTED_BODIES).in_use, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_denial_is_inserted_between_the_events_of_its_session() {
    // A session is registered only if its `endpoint` event is within 1024 bytes.
    for (length, delivered) in [(1024, 2), (1025, 0)] {
        let mut harness =
            TestHarness::with_endpoints(ENDPOINTS, &[("mcp.undelivered_errors", "1")]);
        // In MCP's legacy HTTP+SSE transport, a client posts to the URL in the `endpoint` event,
        // and reads every response from this stream. The stream is left in the middle of an event.
        let mut stream = harness.connect("mcp.test").await;
        stream
            .send("GET /sse HTTP/1.0\r\nHost: mcp.test\r\nAccept: text/event-stream\r\n\r\n")
            .await;
        let mut upstream = harness.accept_upstream().await;
        let prefix =
            padded("event: endpoint\ndata: http://mcp.test/?id=7", length - 2) + "\n\ndata: {";
        upstream.send(format!("{EVENT_STREAM_HEAD}{prefix}")).await;
        stream.read_head().await;
        stream.expect(prefix).await;

        // The first error waits for the current event to end, the second is queued, and the third
        // exceeds the limit.
        // Those are the calls 1 to 3. Call 0 is for another session, so it is not delivered here.
        for (id, session) in ["?id=8", "?id=7", "?id=7", "?id=7"].into_iter().enumerate() {
            let mut client = harness.connect("mcp.test").await;
            let body = tool_call("wipe", id.into()).to_string();
            client
                .send(post_head(body.len(), "").replacen('/', &format!("/{session}"), 1) + &body)
                .await;
            run_until_idle().await;
        }
        assert!(stream.is_silent().await);
        upstream.send("}\r\n\r\n").await;
        run_until_idle().await;
        drop(upstream);
        let rest = stream.read_to_end().await;
        let errors = rest
            .strip_prefix("}\r\n\r\n")
            .unwrap()
            .lines()
            .filter_map(|line| line.strip_prefix("data: "));
        let ids: Vec<_> = errors
            .map(|error| serde_json::from_str::<Value>(error).unwrap()["id"].clone())
            .collect();
        assert_eq!(ids, [1, 2][..delivered]);
        assert_eq!(
            harness.meter("mcp.undelivered_errors").hits,
            u64::from(delivered > 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_server_gets_an_error_in_place_of_a_denied_response() {
    let response =
        |text: &str| format!(r#"{{"result":{{"text":"{text}"}},"jsonrpc":"2.0","id":"s-1"}}"#);
    let large = response(&"x".repeat(100_000));
    let chunked = "POST / HTTP/1.1\r\nHost: mcp.test\r\nTransfer-Encoding: chunked\r\n\r\n";
    let ambiguous = response(r#"a","text":"b"#);
    // Each body is the client's response to a request from the server, which would otherwise wait
    // for it. Two are over the endpoint's 64 KiB, and the third repeats a key.
    for (request, cause) in [
        (post_head(large.len(), "") + &large, "mcp.body_bytes"),
        (
            chunked.to_owned() + &chunk(&large) + &chunk(""),
            "mcp.body_bytes",
        ),
        (post_head(ambiguous.len(), "") + &ambiguous, "key"),
    ] {
        let mut harness = TestHarness::with_endpoints(&ENDPOINTS.replace("4MiB", "64KiB"), &[]);
        let mut client = harness.connect("mcp.test").await;
        client.send(request).await;
        let mut upstream = harness.accept_upstream().await;
        let head = upstream.read_head().await;
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("Content-Length: "))
            .unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        upstream.stream.read_exact(&mut body).await.unwrap();
        let error: Value = serde_json::from_slice(&body).unwrap();
        assert_eq!(
            (&error["id"], &error["error"]["code"]),
            (&json!("s-1"), &json!(RPC_DENIED))
        );
        assert!(
            error["error"]["message"].as_str().unwrap().contains(cause),
            "{error}"
        );
        upstream
            .send("HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n")
            .await;
        assert!(client.read_head().await.starts_with("HTTP/1.1 202 "));
        assert!(harness.summary().contains(cause));
    }
}

#[tokio::test(start_paused = true)]
async fn an_oversize_body_is_read_only_while_it_may_be_a_response() {
    let harness = TestHarness::with_endpoints(ENDPOINTS, &[]);
    // A body that never starts gets a short wait, a request none, and a response the whole idle
    // timeout.
    for (start, seconds) in [
        ("", 1),
        (r#"{"id":1,"method":"#, 0),
        (r#"{"id":1,"result":"#, 30),
    ] {
        let mut client = harness.connect("mcp.test").await;
        client.send(post_head(4 * MIB + 1, "") + start).await;
        assert_eq!(
            seconds_taken(client.expect_limit_error(413, "mcp.body_bytes")).await,
            seconds
        );
    }
    assert!(!harness.has_dialed().await);
}
