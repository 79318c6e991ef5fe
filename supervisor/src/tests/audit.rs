//! Which traffic the audit log takes for a change, and when it is recorded.

use std::time::Duration;

use serde_json::Value;
use tempfile::NamedTempFile;
use weir_audit::Log;

use super::rig::{Rig, settle};

const EMPTY: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
const POLICY: &str = "version: 1
network_policies:
  all:
    binaries: [{ path: '/**' }]
    endpoints:
      - { host: rest.test, port: 80, protocol: rest, access: full }
      - { host: any.test, ports: [25, 80] }
      - { host: tunnel.test, port: 80, tls: skip }
";

fn logged() -> (Rig, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    let rig = Rig::with_parts(POLICY, &[("audit.final_flush", "1m")], |parts| {
        parts.log = Some(Log::start(file.reopen().unwrap(), "box", "host", parts.buffers.limits()).unwrap());
    });
    (rig, file)
}

async fn changes(rig: &Rig, file: &NamedTempFile) -> Vec<Value> {
    settle().await;
    assert!(rig.supervisor.0.log.as_ref().unwrap().close());
    let text = std::fs::read_to_string(file).unwrap();
    let events = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.filter(|event| event["metadata"]["labels"][0] == "change").collect()
}

#[tokio::test(start_paused = true)]
async fn a_slow_change_is_recorded_before_it_ends() {
    let (mut rig, file) = logged();
    let (mut client, mut origin) = rig.asked("rest.test").await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    origin.send(EMPTY).await;
    client.expect(EMPTY).await;
    for millis in [249, 251] {
        client.send(format!("DELETE /{millis} HTTP/1.1\r\nHost: rest.test\r\n\r\n")).await;
        origin.head().await;
        tokio::time::sleep(Duration::from_millis(millis)).await;
        origin.send(EMPTY).await;
        client.expect(EMPTY).await;
    }
    let changes = changes(&rig, &file).await;
    let seen = changes.iter().map(|it| (it["http_request"]["url"]["path"].as_str(), it["status"].as_str()));
    let seen: Vec<_> = seen.map(|(path, status)| (path.unwrap(), status.unwrap())).collect();
    assert_eq!(seen, [("/249", "Success"), ("/251", "In Progress"), ("/251", "Success")]);
    let request = |place: usize| &changes[place]["metadata"]["correlation_uid"];
    assert!(request(0) != request(1) && request(1) == request(2));
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_is_a_change_and_a_connection_that_only_reads_is_not() {
    let (mut rig, file) = logged();
    let _reading = rig.asked("any.test").await;
    for host in ["tunnel.test", "any.test:25"] {
        let mut client = rig.connect(host).await;
        client.send("\0not HTTP").await;
        rig.origin().await.expect("\0not HTTP").await;
    }
    let changes = changes(&rig, &file).await;
    let seen = changes.iter().map(|it| (it["dst_endpoint"]["domain"].as_str(), it["activity_name"].as_str()));
    assert_eq!(seen.collect::<Vec<_>>(), [(Some("tunnel.test"), Some("Open")), (Some("any.test"), Some("Traffic"))]);
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_is_a_change_only_if_the_origin_agrees() {
    const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let (mut rig, file) = logged();
    let mut client = rig.connect("rest.test").await;
    client.send(format!("GET /declined HTTP/1.1\r\nHost: rest.test\r\n{UPGRADE}")).await;
    let mut origin = rig.origin().await;
    origin.head().await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    origin.send(EMPTY).await;
    client.expect(EMPTY).await;
    client.send(format!("GET /agreed HTTP/1.1\r\nHost: rest.test\r\n{UPGRADE}")).await;
    origin.head().await;
    origin.send(format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}")).await;
    let changes = changes(&rig, &file).await;
    assert_eq!(Vec::from_iter(changes.iter().map(|it| &it["http_request"]["url"]["path"])), ["/agreed"]);
}
