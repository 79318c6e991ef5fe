//! These tests cover which traffic the audit log marks as a change, meaning that it may modify an
//! upstream, and when it is recorded.

use std::time::Duration;

use serde_json::Value;
use tempfile::NamedTempFile;
use weir_audit::AuditLog;

use super::harness::{TestHarness, run_until_idle};

const EMPTY_RESPONSE: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
const POLICY: &str = "version: 1
network_policies:
  all:
    binaries: [{ path: '/**' }]
    endpoints:
      - { host: rest.test, port: 80, protocol: rest, access: full }
      - { host: any.test, ports: [25, 80] }
      - { host: tunnel.test, port: 80, tls: skip }
";

fn harness_with_log() -> (TestHarness, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    let harness = TestHarness::with_parts(POLICY, &[("audit.final_flush", "1m")], |parts| {
        parts.log = Some(
            AuditLog::start(
                file.reopen().unwrap(),
                "box",
                "host",
                parts.buffers.limits(),
            )
            .unwrap(),
        );
    });
    (harness, file)
}

/// Closes the audit log, and returns the records that are labelled as changes.
async fn read_change_records(harness: &TestHarness, file: &NamedTempFile) -> Vec<Value> {
    run_until_idle().await;
    assert!(harness.close_log());
    let text = std::fs::read_to_string(file).unwrap();
    let events = text
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    events
        .filter(|event| event["metadata"]["labels"][0] == "change")
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_slow_change_is_recorded_before_it_ends() {
    let (mut harness, file) = harness_with_log();
    // A GET is not a change, so this one is not among the records, although it is slow.
    let (mut client, mut upstream) = harness.start_get("rest.test").await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    upstream.send(EMPTY_RESPONSE).await;
    client.expect(EMPTY_RESPONSE).await;
    // A change that takes longer than 250 ms also gets a record while it is in progress.
    for millis in [249, 251] {
        client
            .send(format!(
                "DELETE /{millis} HTTP/1.1\r\nHost: rest.test\r\n\r\n"
            ))
            .await;
        upstream.read_head().await;
        tokio::time::sleep(Duration::from_millis(millis)).await;
        upstream.send(EMPTY_RESPONSE).await;
        client.expect(EMPTY_RESPONSE).await;
    }
    let changes = read_change_records(&harness, &file).await;
    let recorded = changes.iter().map(|event| {
        (
            event["http_request"]["url"]["path"].as_str(),
            event["status"].as_str(),
        )
    });
    let recorded: Vec<_> = recorded
        .map(|(path, status)| (path.unwrap(), status.unwrap()))
        .collect();
    assert_eq!(
        recorded,
        [
            ("/249", "Success"),
            ("/251", "In Progress"),
            ("/251", "Success")
        ]
    );
    // The two records of one change share an id.
    let request = |index: usize| &changes[index]["metadata"]["correlation_uid"];
    assert!(request(0) != request(1) && request(1) == request(2));
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_is_a_change_and_a_connection_that_only_reads_is_not() {
    let (mut harness, file) = harness_with_log();
    let _reading = harness.start_get("any.test").await;
    // `tls: skip` makes a tunnel, which is a change from when it opens. The connection to port 25
    // becomes one only when its traffic turns out not to be HTTP.
    for host in ["tunnel.test", "any.test:25"] {
        let mut client = harness.connect(host).await;
        client.send("\0not HTTP").await;
        harness.accept_upstream().await.expect("\0not HTTP").await;
    }
    let changes = read_change_records(&harness, &file).await;
    let recorded = changes.iter().map(|event| {
        (
            event["dst_endpoint"]["domain"].as_str(),
            event["activity_name"].as_str(),
        )
    });
    assert_eq!(
        recorded.collect::<Vec<_>>(),
        [
            (Some("tunnel.test"), Some("Open")),
            (Some("any.test"), Some("Traffic"))
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_is_a_change_only_if_the_upstream_accepts_it() {
    const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let (mut harness, file) = harness_with_log();
    let mut client = harness.connect("rest.test").await;
    client
        .send(format!(
            "GET /declined HTTP/1.1\r\nHost: rest.test\r\n{UPGRADE}"
        ))
        .await;
    let mut upstream = harness.accept_upstream().await;
    upstream.read_head().await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    upstream.send(EMPTY_RESPONSE).await;
    client.expect(EMPTY_RESPONSE).await;
    client
        .send(format!(
            "GET /agreed HTTP/1.1\r\nHost: rest.test\r\n{UPGRADE}"
        ))
        .await;
    upstream.read_head().await;
    upstream
        .send(format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}"))
        .await;
    let changes = read_change_records(&harness, &file).await;
    assert_eq!(
        Vec::from_iter(
            changes
                .iter()
                .map(|event| &event["http_request"]["url"]["path"])
        ),
        ["/agreed"]
    );
}
