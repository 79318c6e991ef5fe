//! Protocols other than HTTP: where they are relayed, and where they are refused.

use super::rig::{Rig, timed};

const ENDPOINTS: &str =
    "[{ host: plain.test, ports: [25, 80] }, { host: rest.test, ports: [25, 80], protocol: rest, access: full }]";

fn rig() -> Rig {
    Rig::with_endpoints(ENDPOINTS, &[])
}

fn summary(rig: &Rig) -> String {
    rig.supervisor.summary().to_string()
}

#[tokio::test(start_paused = true)]
async fn an_origin_may_speak_first_where_no_protocol_is_set() {
    let mut rig = rig();
    let (mut client, mut origin) = (rig.connect("plain.test:25").await, rig.origin().await);
    origin.send("220 ready\r\n").await;
    client.expect("220 ready\r\n").await;
    client.send("QUIT\r\n").await;
    origin.expect("QUIT\r\n").await;
}

#[tokio::test(start_paused = true)]
async fn a_protocol_whose_server_speaks_first_is_refused_where_rules_apply() {
    let mut rig = rig();
    let mut client = rig.connect("rest.test:25").await;
    let (mut origin, waited) = timed(rig.origin()).await;
    origin.send("220 ready\r\n").await;
    assert_eq!((timed(client.rest()).await, waited), ((String::new(), 0), 1));
    assert!(summary(&rig).contains("set `tls: skip` on the endpoint"), "{}", summary(&rig));
}

#[tokio::test(start_paused = true)]
async fn a_slow_http_client_is_served_whatever_became_of_the_look_for_a_greeting() {
    let mut rig = rig();
    let mut client = rig.connect("rest.test:25").await;
    drop(rig.origin().await);
    assert!(client.is_quiet().await);
    let request = "GET / HTTP/1.1\r\nHost: rest.test:25\r\n\r\n";
    client.send(request).await;
    rig.origin().await.expect(request).await;
}

#[tokio::test(start_paused = true)]
async fn another_protocol_is_refused_at_once_under_rules_and_on_the_ports_of_the_web() {
    for destination in ["rest.test:25", "plain.test:80"] {
        let rig = rig();
        let mut client = rig.connect(destination).await;
        client.send("*1\r\n$4\r\nPING\r\n").await;
        let ((status, refusal), waited) = timed(client.refusal()).await;
        assert_eq!((status, &refusal["error"], waited), (403, &"unsupported_l7_protocol".into(), 0));
        assert!(summary(&rig).contains("`tls: skip`"));
    }
}

#[tokio::test(start_paused = true)]
async fn http_with_any_method_is_parsed_and_never_relayed() {
    let mut rig = rig();
    let (mut client, _origin) = (rig.connect("plain.test:25").await, rig.origin().await);
    client.send("PROPFIND / HTTP/1.1\r\nHost: elsewhere.test\r\n\r\n").await;
    assert_eq!(client.refusal().await.1["error"], "request_authority_mismatch");

    // A request line that comes in pieces looks at first like another protocol's word.
    let (mut client, mut origin) = (rig.connect("plain.test:25").await, rig.origin().await);
    client.send("PROP").await;
    origin.expect("PROP").await;
    client.send("FIND / HTTP/1.1\r\nHost: elsewhere.test\r\n\r\n").await;
    assert_eq!(origin.rest().await, "");
    assert!(summary(&rig).contains("turned out to carry HTTP"));
}

#[tokio::test(start_paused = true)]
async fn the_preface_of_an_http2_server_is_not_taken_for_a_greeting() {
    let mut rig = rig();
    let (mut client, mut origin) = (rig.connect("plain.test:25").await, rig.origin().await);
    origin.send(b"\0\0\0\x04\0\0\0\0\0").await;
    assert!(client.is_quiet().await);
}

#[tokio::test(start_paused = true)]
async fn a_switch_to_another_protocol_is_offered_only_where_nothing_needs_to_read_it() {
    let request = |host: &str, upgrade: &str| format!("POST /attach HTTP/1.1\r\nHost: {host}\r\n{upgrade}\r\n");
    let upgrade = |protocol: &str| format!("Connection: Upgrade\r\nUpgrade: {protocol}\r\n");
    let switch = format!("HTTP/1.1 101 UPGRADED\r\n{}\r\n", upgrade("tcp"));

    let mut rig = rig();
    let (mut client, mut origin) = (rig.connect("plain.test").await, rig.origin().await);
    client.send(request("plain.test", &upgrade("tcp"))).await;
    origin.expect(request("plain.test", &upgrade("tcp"))).await;
    origin.send(format!("{switch}$ ")).await;
    client.expect(format!("{switch}$ ")).await;
    client.send("ls\n").await;
    origin.expect("ls\n").await;

    for (host, protocol) in [("rest.test", "tcp"), ("plain.test", "h2c"), ("plain.test", "tcp, TLS/1.2")] {
        let mut client = rig.connect(host).await;
        client.send(request(host, &upgrade(protocol))).await;
        let mut origin = rig.origin().await;
        origin.expect(request(host, "")).await;
        origin.send(&switch).await;
        assert_eq!(client.refusal().await.0, 502, "{host} {protocol}");
    }
}
