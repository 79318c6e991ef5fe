//! What reaches the origin, and what comes back.

use super::rig::{Rig, get};
use crate::listen::Door;

const EMPTY: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

#[tokio::test(start_paused = true)]
async fn interim_responses_are_counted() {
    const HINT: &str = "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n";
    let mut rig = Rig::new(&[]);
    let (mut client, mut origin) = rig.asked("rest.test").await;
    origin.send(HINT.repeat(16) + EMPTY).await;
    client.expect(HINT.repeat(16) + EMPTY).await;

    client.send(get("rest.test")).await;
    origin.head().await;
    origin.send(HINT.repeat(17) + EMPTY).await;
    client.expect(HINT.repeat(16)).await;
    assert_eq!(client.refused_by().await, (502, "http.interim_responses".into()));
}

#[tokio::test(start_paused = true)]
async fn an_upstream_is_shared_unless_it_was_authenticated() {
    let mut rig = Rig::new(&[]);
    let (mut first, mut origin) = rig.asked("rest.test").await;
    origin.send(EMPTY).await;
    first.expect(EMPTY).await;

    let mut second = rig.connect("rest.test").await;
    for request in [get("rest.test").replace("\r\n\r\n", "\r\nAuthorization: NTLM abc\r\n\r\n"), get("rest.test")] {
        second.send(&request).await;
        origin.expect(&request).await;
        origin.send(EMPTY).await;
        second.expect(EMPTY).await;
    }
    first.send(get("rest.test")).await;
    rig.origin().await.expect(get("rest.test")).await;
}

#[tokio::test(start_paused = true)]
async fn only_a_harmless_request_is_repeated_when_a_kept_upstream_has_closed() {
    let mut rig = Rig::new(&[]);
    let (mut client, mut origin) = rig.asked("rest.test").await;
    origin.send(EMPTY).await;
    client.expect(EMPTY).await;

    client.send(get("rest.test")).await;
    origin.head().await;
    drop(origin);
    let mut origin = rig.origin().await;
    origin.expect(get("rest.test")).await;
    origin.send(EMPTY).await;
    client.expect(EMPTY).await;

    client.send(get("rest.test").replace("GET", "POST")).await;
    origin.head().await;
    drop(origin);
    assert_eq!(client.refusal().await.0, 502);
    assert!(!rig.has_dialled().await);
}

#[tokio::test(start_paused = true)]
async fn an_early_answer_reaches_a_client_that_is_still_sending() {
    let mut rig = Rig::new(&[]);
    let mut client = rig.connect("rest.test").await;
    client.send("PUT / HTTP/1.1\r\nHost: rest.test\r\nContent-Length: 99\r\n\r\nstart").await;
    rig.origin().await.send("HTTP/1.1 413 No\r\nContent-Length: 0\r\n\r\n").await;
    assert_eq!(client.rest().await, "HTTP/1.1 413 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_half_closes_still_gets_its_answer() {
    let mut rig = Rig::new(&[]);
    let mut client = rig.connect("plain.test").await;
    client.send("GET / HTTP/1.0\r\n\r\n").await;
    client.half_close().await;
    let mut origin = rig.origin().await;
    origin.expect(get("plain.test")).await;
    origin.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n").await;
    assert_eq!(client.rest().await, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nhi");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_half_closes_gets_an_answer_however_slow() {
    for (seconds, interim) in [(3, ""), (600, ""), (3, "HTTP/1.1 103 Early Hints\r\n\r\n")] {
        let mut rig = Rig::new(&[]);
        let (mut client, mut origin) = rig.asked("rest.test").await;
        client.half_close().await;
        for response in [interim, "HTTP/1.1 204 No Content\r\n\r\n"] {
            tokio::time::sleep(std::time::Duration::from_secs(seconds)).await;
            origin.send(response).await;
        }
        assert_eq!(client.rest().await, format!("{interim}HTTP/1.1 204 No Content\r\n\r\n"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_half_closes_is_waited_for_only_so_long() {
    for (silence, expected) in [(59, "ab"), (61, "a")] {
        let mut rig = Rig::new(&[("http.half_closed_wait", "1m")]);
        let (mut client, mut origin) = rig.asked("rest.test").await;
        client.half_close().await;
        origin.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\na").await;
        tokio::time::sleep(std::time::Duration::from_secs(silence)).await;
        if silence < 60 {
            origin.send("b").await;
        }
        client.head().await;
        assert_eq!(client.rest().await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_field_value_that_is_not_utf8_is_passed_on() {
    let mut rig = Rig::new(&[]);
    let request = b"GET / HTTP/1.1\r\nHost: rest.test\r\nCookie: name=Ren\xe9\r\n\r\n";
    let mut client = rig.connect("rest.test").await;
    client.send(request).await;
    rig.origin().await.expect(request).await;
}

#[tokio::test(start_paused = true)]
async fn a_suggested_rule_allows_one_path_and_no_pattern() {
    let endpoint = "{ host: a.test, port: 80, protocol: rest, enforcement: enforce, rules: [RULE] }";
    let rig =
        Rig::with_endpoints(&format!("[{endpoint}]").replace("RULE", "{ allow: { method: GET, path: /a } }"), &[]);
    let mut client = rig.connect("a.test").await;
    client.send("GET /** HTTP/1.1\r\nHost: a.test\r\n\r\n").await;
    let message = client.refusal().await.1["message"].as_str().unwrap().to_owned();
    assert!(message.contains(r#"path: "/\\*\\*" }"#), "{message}");
}

#[tokio::test(start_paused = true)]
async fn a_switch_of_protocol_needs_both_sides_and_keeps_early_bytes() {
    const SWITCH: &str = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let mut rig = Rig::new(&[]);
    let (mut client, mut origin) = rig.asked("rest.test").await;
    origin.send(SWITCH).await;
    assert_eq!(client.refusal().await.0, 502);

    let mut client = rig.connect("plain.test").await;
    client.send("GET / HTTP/1.1\r\nHost: plain.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n").await;
    let mut origin = rig.origin().await;
    origin.head().await;
    origin.send([SWITCH.as_bytes(), b"\x81\x02hi"].concat()).await;
    client.expect([SWITCH.as_bytes(), b"\x81\x02hi"].concat()).await;
}

#[tokio::test(start_paused = true)]
async fn a_denied_request_is_told_why_and_what_would_allow_it() {
    let rig = Rig::new(&[]);
    let mut client = rig.enter(Door::Proxy);
    client.send("DELETE http://rest.test/a?token=secret HTTP/1.1\r\nHost: rest.test\r\n\r\n").await;
    let (status, answer) = client.refusal().await;
    assert_eq!((status, &answer["error"], &answer["rule"]), (403, &"policy_denied".into(), &"DELETE /a".into()));
    assert!(answer["message"].as_str().unwrap().contains("set `access: full` on the endpoint at line 4"), "{answer}");
    assert!(!format!("{answer}{}", rig.supervisor.summary()).contains("secret"));
    assert!(!rig.has_dialled().await);
}
