//! These tests cover what middleware stages, which are the policy's middleware entries, are sent of
//! an HTTP request, and how their results are applied.

use serde_json::json;
use weir_proto::middleware::{Finding, HttpRequestResult, HttpRequestTarget};

use super::harness::{FAIL_CLOSED, FAIL_OPEN, HOST, MiddlewareHarness, post_head};
use super::mock_service::Behavior;
use super::results::{SERVICE_TEXT, allow, deny, remove_header, replace, write_header};
use crate::tests::harness::get_request;
use crate::tests::http2_peers::{Http2Client, accept_http2_upstream};

const JSON: &str = "Content-Type: application/json\r\n";

fn rpc_call(id: &str, method: &str) -> String {
    json!({"jsonrpc": "2.0", "id": id, "method": method}).to_string()
}

#[tokio::test(start_paused = true)]
async fn each_stage_sees_the_previous_output_and_no_protected_header() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED, FAIL_CLOSED]).await;
    let header_mutations = vec![
        remove_header("x-gone"),
        write_header("X-OpenShell-Middleware-Seen", "yes"),
    ];
    let finding = Finding {
        r#type: SERVICE_TEXT.into(),
        label: SERVICE_TEXT.into(),
        count: 3,
        ..<_>::default()
    };
    harness.services[0].respond_with(HttpRequestResult {
        header_mutations,
        findings: vec![finding],
        ..replace("first")
    });
    harness.services[1].respond_with(replace("second!"));
    // The first four headers are protected, `X-Hop` because `Connection` names it. Stages do not
    // see them. The rest arrive in order, with lower-case names and trimmed values.
    let fields = "Authorization: a\r\nCookie: b\r\nX-Amz-Date: c\r\nX-Hop: d\r\n\
             X-Api-Key:  1 \r\nX-Gone: 2\r\nX-Api-Key: 3";
    let start = format!(
        "POST /a/../b?c=%20 HTTP/1.1\r\nHost: {HOST}\r\n\
         Connection: close, x-hop\r\n{fields}\r\n"
    );
    let client = harness
        .start_raw(
            HOST,
            start + "Transfer-Encoding: chunked\r\n\r\n2\r\nse\r\n2\r\nnt\r\n0\r\n\r\n",
        )
        .await;
    let (head, body) = harness.outcome(client).await.unwrap();
    assert_eq!(body, "second!");
    assert!(
        head.contains("Authorization: a")
            && head.contains("middleware-seen: yes")
            && !head.contains("Gone"),
        "{head}"
    );

    let [first, second] = [0, 1].map(|n| harness.services[n].script().requests.remove(0));
    let headers = [&first, &second].map(|seen| {
        seen.headers
            .iter()
            .map(|header| format!("{}={}", header.name, header.value))
            .collect::<Vec<_>>()
            .join(" ")
    });
    assert_eq!(
        headers,
        [
            "x-api-key=1 x-gone=2 x-api-key=3",
            "x-api-key=1 x-api-key=3 x-openshell-middleware-seen=yes"
        ]
    );
    assert_eq!(
        (&first.body[..], &second.body[..]),
        (&b"sent"[..], &b"first"[..])
    );
    let [scheme, host, method, path, query] =
        ["http", HOST, "POST", "/b", "c=%20"].map(String::from);
    assert_eq!(
        first.target,
        Some(HttpRequestTarget {
            scheme,
            host,
            port: 80,
            method,
            path,
            query
        })
    );
    // Phase 1 is `PRE_CREDENTIALS`.
    assert_eq!(
        (first.phase, &*first.middleware_name, &first.context),
        (1, "g0", &second.context)
    );
    // The harness gives each stage the config `level: 2`, and protobuf carries numbers as doubles.
    assert_eq!(first.config.unwrap().fields["level"], 2.0.into());
    // A finding's type and label are the service's own text, so fixed ones replace them in the log.
    assert!(
        harness
            .finish_and_read_log()
            .await
            .contains(r#""uid":"g0.finding","title":"External middleware finding"},"count":3"#)
    );
}

#[tokio::test(start_paused = true)]
async fn a_stage_can_empty_or_add_a_body() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    harness.services[0].respond_with(replace(""));
    assert!(
        harness
            .post("sent")
            .await
            .unwrap()
            .0
            .contains("Content-Length: 0\r\n")
    );
    harness.services[0].respond_with(HttpRequestResult {
        has_body: false,
        ..replace("ignored")
    });
    assert_eq!(harness.forwarded_body("sent").await, Ok("sent".into()));
    drop(harness.proxy.start_get(HOST).await);
    harness.services[0].respond_with(replace("given"));
    let client = harness
        .start_raw(
            HOST,
            get_request(HOST).replace("\r\n\r\n", "\r\nConnection: close\r\n\r\n"),
        )
        .await;
    assert_eq!(harness.outcome(client).await.unwrap().1, "given");
    harness.finish_and_read_log().await;
}

#[tokio::test(start_paused = true)]
async fn a_denial_ends_the_chain_whatever_on_error_says() {
    let harness = MiddlewareHarness::new(&[FAIL_OPEN, FAIL_OPEN]).await;
    harness.services[0].respond_with(deny());
    for host in [HOST, "plain.test"] {
        let mut client = harness.proxy.connect(host).await;
        client.send(get_request(host)).await;
        let (status, json) = client.read_error().await;
        // `s0` is the first stage's key, and `all` is the name of the harness's network policy.
        let keys =
            ["error", "middleware", "reason_code", "policy"].map(|key| json[key].as_str().unwrap());
        assert_eq!(
            (status, keys),
            (403, ["middleware_denied", "s0", "not_today", "all"])
        );
    }
    assert!(harness.services[1].script().requests.is_empty());
    assert!(
        harness
            .finish_and_read_log()
            .await
            .contains("\"middleware_denied:s0:not_today\"")
    );
}

#[tokio::test(start_paused = true)]
async fn the_policy_runs_again_after_each_change() {
    let mut harness = MiddlewareHarness::new(&[FAIL_OPEN, FAIL_OPEN]).await;
    // rpc.test and audit.test allow only the JSON-RPC method `read`, and audit.test does not
    // enforce that. The second stage would restore an allowed body, but the policy runs before it
    // does.
    let allowed = rpc_call("mine", "read");
    harness.services[1].respond_with(replace(&allowed));
    for changed in [rpc_call(SERVICE_TEXT, "write"), SERVICE_TEXT.into()] {
        harness.services[0].respond_with(replace(&changed));
        let (status, json) = harness
            .post_to("rpc.test", JSON, &allowed)
            .await
            .unwrap_err();
        // The error is a JSON-RPC error, and has the client's id and not the rewritten one.
        assert_eq!((status, &json["id"]), (200, &"mine".into()));
        assert_eq!(json["error"]["data"]["error"], "middleware_failed");
    }
    assert!(
        harness.post_to("audit.test", JSON, &allowed).await.is_err(),
        "audit forgives no body that can't be read"
    );
    assert!(
        harness
            .post_to("rpc.test", JSON, &rpc_call("mine", "write"))
            .await
            .is_err()
    );
    // The last request was denied before any stage saw it.
    assert_eq!(
        [0, 1].map(|n| harness.services[n].script().requests.len()),
        [3, 0]
    );

    // In audit mode a readable violation passes, so the second stage now runs.
    harness.services[0].respond_with(replace(&rpc_call("mine", "write")));
    assert_eq!(
        harness
            .post_to("audit.test", JSON, &allowed)
            .await
            .unwrap()
            .1,
        allowed
    );
    assert!(
        harness
            .finish_and_read_log()
            .await
            .lines()
            .last()
            .unwrap()
            .contains("status_detail"),
        "the violation is on record"
    );
}

#[tokio::test(start_paused = true)]
async fn a_denied_call_is_answered_with_its_own_id() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    harness.services[0].respond_with(deny());
    // An id is kept for the error response only if it has at most 1024 bytes, including its two
    // quotes.
    let id = "i".repeat(1024 - 2);
    let (status, json) = harness
        .post_to("rpc.test", JSON, &rpc_call(&id, "read"))
        .await
        .unwrap_err();
    assert_eq!(
        (status, &json["id"], &json["error"]["data"]["reason_code"]),
        (200, &id[..].into(), &"not_today".into())
    );
    assert_eq!(
        harness
            .post_to("rpc.test", JSON, &rpc_call(&(id + "i"), "read"))
            .await
            .unwrap_err()
            .0,
        403
    );
    harness.finish_and_read_log().await;
}

#[tokio::test(start_paused = true)]
async fn trailers_are_rejected_under_both_modes() {
    for mode in [FAIL_CLOSED, FAIL_OPEN] {
        let mut harness = MiddlewareHarness::new(&[mode]).await;
        let start =
            format!("POST / HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n");
        // A stage cannot see trailers, so they would reach the upstream unchecked.
        let client = harness
            .start_raw(HOST, start + "1\r\na\r\n0\r\nX-Unseen: b\r\n\r\n")
            .await;
        assert_eq!(harness.outcome(client).await.unwrap_err().0, 403);
        assert!(
            harness
                .finish_and_read_log()
                .await
                .contains("request_trailers_unsupported")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn continue_is_sent_and_the_response_streams_without_a_permit() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    let mut client = harness.proxy.connect(HOST).await;
    client
        .send(post_head(HOST, "Expect: 100-continue\r\n", 4))
        .await;
    assert!(client.read_head().await.starts_with("HTTP/1.1 100 "));
    client.send("sent").await;
    let mut upstream = harness.proxy.accept_upstream().await;
    assert!(!upstream.read_head().await.contains("Expect"));
    upstream.expect("sent").await;
    upstream
        .send(
            "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\
         Transfer-Encoding: chunked\r\n\r\n",
        )
        .await;
    assert!(client.read_head().await.starts_with("HTTP/1.1 200 "));
    for event in ["1\r\na\r\n", "1\r\nb\r\n"] {
        upstream.send(event).await;
        client.expect(event).await;
    }
    // This asserts that no permit is in use, while the response is still open.
    harness.finish_and_read_log().await;
}

#[tokio::test(start_paused = true)]
async fn http2_streams_pass_through_the_same_chain() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    let client = Http2Client::new(&harness.proxy, HOST).await;
    let post = || {
        let (response, mut body) = client.open("POST", &[]);
        body.send_data("sent".into(), true).unwrap();
        response
    };
    harness.services[0].respond_with(deny());
    assert_eq!(post().await.unwrap().status(), 403);
    harness.services[0].script().behavior = Behavior::Hang;
    assert_eq!(client.get().await.unwrap().status(), 403);

    let mut streams = None;
    for (result, expected) in [
        (replace("longer"), "longer"),
        (replace(""), ""),
        (allow(), "sent"),
    ] {
        harness.services[0].respond_with(result);
        let response = post();
        if streams.is_none() {
            streams = Some(accept_http2_upstream(&mut harness.proxy).await);
        }
        let (mut request, mut reply) = streams.as_mut().unwrap().recv().await.unwrap();
        let mut body = Vec::new();
        while let Some(data) = request.body_mut().data().await {
            body.extend(data.unwrap());
        }
        assert_eq!(body, expected.as_bytes());
        reply.send_response(<_>::default(), true).unwrap();
        assert_eq!(response.await.unwrap().status(), 200);
    }
    harness.finish_and_read_log().await;
}

#[tokio::test(start_paused = true)]
async fn other_protocols_follow_on_error() {
    // No stage can inspect what is not HTTP, so it passes only if every stage fails open.
    let harness = MiddlewareHarness::new(&[FAIL_OPEN, FAIL_CLOSED]).await;
    let mut client = harness.proxy.connect("plain.test:25").await;
    client.send("\0\0 not HTTP\r\n\r\n").await;
    assert!(client.read_error_status().await >= 400 && !harness.proxy.has_dialed().await);

    let mut harness = MiddlewareHarness::new(&[FAIL_OPEN]).await;
    let mut client = harness.proxy.connect("plain.test:25").await;
    client.send("\0\0 not HTTP").await;
    harness
        .proxy
        .accept_upstream()
        .await
        .expect("\0\0 not HTTP")
        .await;
    assert!(
        harness
            .finish_and_read_log()
            .await
            .contains("openshell.middleware.traffic_uninspectable")
    );
}

#[tokio::test(start_paused = true)]
async fn a_service_without_the_binding_is_skipped() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED, FAIL_CLOSED]).await;
    // The mock's bindings are for HTTP requests and for WebSocket messages, in that order. So the
    // first service gets only the session's events, and the second only the upgrade request.
    for (n, service) in harness.services.iter().enumerate() {
        service.script().manifest.bindings.remove(n);
    }
    harness.reload().await;
    drop(harness.open_websocket().await);
    let seen = |n: usize| {
        let script = harness.services[n].script();
        (script.requests.is_empty(), script.events.is_empty())
    };
    assert_eq!([0, 1].map(seen), [(true, false), (false, true)]);
    assert!(
        harness
            .finish_and_read_log()
            .await
            .contains("binding_not_selected")
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_registry_applies_to_open_connections() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    let (mut client, mut upstream) = harness.proxy.start_get(HOST).await;
    upstream.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    client.read_head().await;
    harness.services = vec![<_>::default()];
    harness.services[0].respond_with(deny());
    harness.reload().await;
    client.send(get_request(HOST)).await;
    assert_eq!(client.read_error_status().await, 403);
}
