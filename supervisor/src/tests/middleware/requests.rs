//! What stages are sent of a request, and what becomes of their answers.

use serde_json::json;
use weir_proto::middleware::{Finding, HttpRequestResult, HttpRequestTarget};

use super::failures::{remove, write};
use super::guard::Act;
use super::{Bench, CLOSED, HOST, OPEN, OWN_WORDS, allow, deny, head, replace};
use crate::tests::http2::{Client, origin};
use crate::tests::rig::get;

const JSON: &str = "Content-Type: application/json\r\n";

fn call(id: &str, method: &str) -> String {
    json!({"jsonrpc": "2.0", "id": id, "method": method}).to_string()
}

#[tokio::test(start_paused = true)]
async fn each_stage_sees_what_the_last_one_left_and_no_protected_header() {
    let mut bench = Bench::new(&[CLOSED, CLOSED]).await;
    let header_mutations = vec![remove("x-gone"), write("X-OpenShell-Middleware-Seen", "yes")];
    let finding = Finding { r#type: OWN_WORDS.into(), label: OWN_WORDS.into(), count: 3, ..<_>::default() };
    bench.guards[0].answers(HttpRequestResult { header_mutations, findings: vec![finding], ..replace("first") });
    bench.guards[1].answers(replace("second!"));
    let fields =
        "Authorization: a\r\nCookie: b\r\nX-Amz-Date: c\r\nX-Hop: d\r\nX-Api-Key:  1 \r\nX-Gone: 2\r\nX-Api-Key: 3";
    let start = format!("POST /a/../b?c=%20 HTTP/1.1\r\nHost: {HOST}\r\nConnection: close, x-hop\r\n{fields}\r\n");
    let client =
        bench.start_raw(HOST, start + "Transfer-Encoding: chunked\r\n\r\n2\r\nse\r\n2\r\nnt\r\n0\r\n\r\n").await;
    let (head, body) = bench.finish(client).await.unwrap();
    assert_eq!(body, "second!");
    assert!(
        head.contains("Authorization: a") && head.contains("middleware-seen: yes") && !head.contains("Gone"),
        "{head}"
    );

    let [first, second] = [0, 1].map(|n| bench.guards[n].script().requests.remove(0));
    let headers = [&first, &second].map(|seen| {
        seen.headers.iter().map(|header| format!("{}={}", header.name, header.value)).collect::<Vec<_>>().join(" ")
    });
    assert_eq!(
        headers,
        ["x-api-key=1 x-gone=2 x-api-key=3", "x-api-key=1 x-api-key=3 x-openshell-middleware-seen=yes"]
    );
    assert_eq!((&first.body[..], &second.body[..]), (&b"sent"[..], &b"first"[..]));
    let [scheme, host, method, path, query] = ["http", HOST, "POST", "/b", "c=%20"].map(String::from);
    assert_eq!(first.target, Some(HttpRequestTarget { scheme, host, port: 80, method, path, query }));
    assert_eq!((first.phase, &*first.middleware_name, &first.context), (1, "g0", &second.context));
    assert_eq!(first.config.unwrap().fields["level"], 2.0.into());
    assert!(bench.end().await.contains(r#""uid":"g0.finding","title":"External middleware finding"},"count":3"#));
}

#[tokio::test(start_paused = true)]
async fn a_body_can_be_emptied_or_given() {
    let mut bench = Bench::new(&[CLOSED]).await;
    bench.guards[0].answers(replace(""));
    assert!(bench.post("sent").await.unwrap().0.contains("Content-Length: 0\r\n"));
    bench.guards[0].answers(HttpRequestResult { has_body: false, ..replace("ignored") });
    assert_eq!(bench.arrives("sent").await, Ok("sent".into()));
    drop(bench.rig.asked(HOST).await);
    bench.guards[0].answers(replace("given"));
    let client = bench.start_raw(HOST, get(HOST).replace("\r\n\r\n", "\r\nConnection: close\r\n\r\n")).await;
    assert_eq!(bench.finish(client).await.unwrap().1, "given");
    bench.end().await;
}

#[tokio::test(start_paused = true)]
async fn a_denial_ends_the_chain_whatever_on_error_says() {
    let bench = Bench::new(&[OPEN, OPEN]).await;
    bench.guards[0].answers(deny());
    for host in [HOST, "plain.test"] {
        let mut client = bench.rig.connect(host).await;
        client.send(get(host)).await;
        let (status, json) = client.refusal().await;
        let keys = ["error", "middleware", "reason_code", "policy"].map(|key| json[key].as_str().unwrap());
        assert_eq!((status, keys), (403, ["middleware_denied", "s0", "not_today", "all"]));
    }
    assert!(bench.guards[1].script().requests.is_empty());
    assert!(bench.end().await.contains("\"middleware_denied:s0:not_today\""));
}

#[tokio::test(start_paused = true)]
async fn the_policy_runs_again_after_each_change() {
    let mut bench = Bench::new(&[OPEN, OPEN]).await;
    let allowed = call("mine", "read");
    bench.guards[1].answers(replace(&allowed));
    for changed in [call(OWN_WORDS, "write"), OWN_WORDS.into()] {
        bench.guards[0].answers(replace(&changed));
        let (status, json) = bench.post_to("rpc.test", JSON, &allowed).await.unwrap_err();
        assert_eq!((status, &json["id"]), (200, &"mine".into()));
        assert_eq!(json["error"]["data"]["error"], "middleware_failed");
    }
    assert!(bench.post_to("audit.test", JSON, &allowed).await.is_err(), "audit forgives no body that can't be read");
    assert!(bench.post_to("rpc.test", JSON, &call("mine", "write")).await.is_err());
    assert_eq!([0, 1].map(|n| bench.guards[n].script().requests.len()), [3, 0]);

    bench.guards[0].answers(replace(&call("mine", "write")));
    assert_eq!(bench.post_to("audit.test", JSON, &allowed).await.unwrap().1, allowed);
    assert!(bench.end().await.lines().last().unwrap().contains("status_detail"), "the violation is on record");
}

#[tokio::test(start_paused = true)]
async fn a_refused_call_is_answered_under_its_own_id() {
    let mut bench = Bench::new(&[CLOSED]).await;
    bench.guards[0].answers(deny());
    let id = "i".repeat(1024 - 2);
    let (status, json) = bench.post_to("rpc.test", JSON, &call(&id, "read")).await.unwrap_err();
    assert_eq!(
        (status, &json["id"], &json["error"]["data"]["reason_code"]),
        (200, &id[..].into(), &"not_today".into())
    );
    assert_eq!(bench.post_to("rpc.test", JSON, &call(&(id + "i"), "read")).await.unwrap_err().0, 403);
    bench.end().await;
}

#[tokio::test(start_paused = true)]
async fn trailers_are_refused_under_both_modes() {
    for mode in [CLOSED, OPEN] {
        let mut bench = Bench::new(&[mode]).await;
        let start = format!("POST / HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n");
        let client = bench.start_raw(HOST, start + "1\r\na\r\n0\r\nX-Unseen: b\r\n\r\n").await;
        assert_eq!(bench.finish(client).await.unwrap_err().0, 403);
        assert!(bench.end().await.contains("request_trailers_unsupported"));
    }
}

#[tokio::test(start_paused = true)]
async fn the_client_is_told_to_continue_and_the_reply_streams_with_no_permit_held() {
    let mut bench = Bench::new(&[CLOSED]).await;
    let mut client = bench.rig.connect(HOST).await;
    client.send(head(HOST, "Expect: 100-continue\r\n", 4)).await;
    assert!(client.head().await.starts_with("HTTP/1.1 100 "));
    client.send("sent").await;
    let mut origin = bench.rig.origin().await;
    assert!(!origin.head().await.contains("Expect"));
    origin.expect("sent").await;
    origin.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n").await;
    assert!(client.head().await.starts_with("HTTP/1.1 200 "));
    for event in ["1\r\na\r\n", "1\r\nb\r\n"] {
        origin.send(event).await;
        client.expect(event).await;
    }
    bench.end().await;
}

#[tokio::test(start_paused = true)]
async fn http2_streams_pass_through_the_same_chain() {
    let mut bench = Bench::new(&[CLOSED]).await;
    let client = Client::new(&bench.rig, HOST).await;
    let post = || {
        let (response, mut body) = client.open("POST", &[]);
        body.send_data("sent".into(), true).unwrap();
        response
    };
    bench.guards[0].answers(deny());
    assert_eq!(post().await.unwrap().status(), 403);
    bench.guards[0].script().act = Act::Silence;
    assert_eq!(client.get().await.unwrap().status(), 403);

    let mut streams = None;
    for (result, expected) in [(replace("longer"), "longer"), (replace(""), ""), (allow(), "sent")] {
        bench.guards[0].answers(result);
        let response = post();
        if streams.is_none() {
            streams = Some(origin(&mut bench.rig).await);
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
    bench.end().await;
}

#[tokio::test(start_paused = true)]
async fn what_is_not_http_follows_on_error() {
    let bench = Bench::new(&[OPEN, CLOSED]).await;
    let mut client = bench.rig.connect("plain.test:25").await;
    client.send("\0\0 not HTTP\r\n\r\n").await;
    assert!(client.refusal().await.0 >= 400 && !bench.rig.has_dialled().await);

    let mut bench = Bench::new(&[OPEN]).await;
    let mut client = bench.rig.connect("plain.test:25").await;
    client.send("\0\0 not HTTP").await;
    bench.rig.origin().await.expect("\0\0 not HTTP").await;
    assert!(bench.end().await.contains("openshell.middleware.traffic_uninspectable"));
}

#[tokio::test(start_paused = true)]
async fn a_service_without_the_binding_is_left_out() {
    let mut bench = Bench::new(&[CLOSED, CLOSED]).await;
    for (n, guard) in bench.guards.iter().enumerate() {
        guard.script().manifest.bindings.remove(n);
    }
    assert_eq!(bench.register("").await, []);
    drop(bench.socket().await);
    let seen = |n: usize| {
        let script = bench.guards[n].script();
        (script.requests.is_empty(), script.events.is_empty())
    };
    assert_eq!([0, 1].map(seen), [(true, false), (false, true)]);
    assert!(bench.end().await.contains("binding_not_selected"));
}

#[tokio::test(start_paused = true)]
async fn a_new_registry_reaches_a_connection_that_is_open() {
    let mut bench = Bench::new(&[CLOSED]).await;
    let (mut client, mut origin) = bench.rig.asked(HOST).await;
    origin.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    client.head().await;
    bench.guards = vec![<_>::default()];
    bench.guards[0].answers(deny());
    assert_eq!(bench.register("").await, []);
    client.send(get(HOST)).await;
    assert_eq!(client.refusal().await.0, 403);
}
