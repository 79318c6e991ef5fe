//! These tests cover git pushes to an endpoint that has `git.push` rules.

use super::harness::{Peer, TestHarness, seconds_taken, timed};

const ENDPOINTS: &str =
    "[{ host: git.test, port: 80, protocol: rest, enforcement: enforce, access: full,
    git: { push: ['refs/heads/agent/**'] } }]";
const INSPECTED_BODIES: &str = "memory.inspected_bodies";

fn push_head(length: usize, extra_headers: &str) -> String {
    format!(
        "POST /r/git-receive-pack HTTP/1.1\r\nHost: git.test\r\n\
         {extra_headers}Content-Length: {length}\r\n\r\n"
    )
}

/// Returns the pkt-lines that start a push which creates `branch`.
fn push_commands(branch: &str, capabilities: &str) -> String {
    // A command is the old and the new object id and the ref. Its 4-digit length counts itself, and
    // `0000` ends the list.
    let line = format!(
        "{} {} refs/heads/{branch}\0{capabilities}",
        "0".repeat(40),
        "1".repeat(40)
    );
    format!("{:04x}{line}0000", line.len() + 4)
}

async fn connect_and_send(harness: &TestHarness, bytes: String) -> Peer {
    let mut client = harness.connect("git.test").await;
    client.send(bytes).await;
    client
}

#[tokio::test(start_paused = true)]
async fn nothing_is_dialed_before_the_last_command_and_the_pack_streams() {
    let mut harness = TestHarness::with_endpoints(ENDPOINTS, &[]);
    let commands = push_commands("agent/a", "report-status");
    let (start, last) = commands.split_at(commands.len() - 1);
    let mut client =
        connect_and_send(&harness, push_head(1 << 30, "Expect: 100-continue\r\n")).await;
    assert_eq!(client.read_head().await, "HTTP/1.1 100 Continue\r\n\r\n");
    client.send(start).await;
    assert!(!harness.has_dialed().await);
    client.send(format!("{last}PACK")).await;
    let mut upstream = harness.accept_upstream().await;
    upstream
        .expect(push_head(1 << 30, "") + &commands + "PACK")
        .await;
    client.send("more").await;
    upstream.expect("more").await;
    assert_eq!(harness.meter(INSPECTED_BODIES).in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn a_denied_push_gets_a_git_status_report() {
    let harness = TestHarness::with_endpoints(ENDPOINTS, &[]);
    let body = push_commands("main", "report-status") + "PACK";
    let mut client = connect_and_send(
        &harness,
        push_head(body.len(), "Connection: close\r\n") + &body,
    )
    .await;
    // A client that asks for `report-status` gets its denial in git's format, in which `ng` marks a
    // rejected ref.
    assert!(client.read_head().await.starts_with("HTTP/1.1 200"));
    assert!(
        client
            .read_to_end()
            .await
            .contains("ng refs/heads/main weir: ")
    );

    // A client whose pack never ends gets the report when the body times out.
    let mut client = connect_and_send(&harness, push_head(1 << 30, "") + &body).await;
    let (response, seconds) = timed(client.read_head()).await;
    assert_eq!(
        (response.contains("Connection: close"), seconds),
        (true, 30)
    );

    // Without that capability, the denial is an ordinary error response.
    let without_report = push_commands("main", "");
    let (status, response) = connect_and_send(
        &harness,
        push_head(without_report.len(), "") + &without_report,
    )
    .await
    .read_error()
    .await;
    assert_eq!(
        (status, response["reason"].as_str()),
        (403, Some("ref_not_listed"))
    );
    // The commands of a compressed push cannot be read, so it is rejected whatever its branch.
    let allowed = push_commands("agent/a", "report-status");
    let compressed = push_head(allowed.len(), "Content-Encoding: gzip\r\n") + &allowed;
    assert_eq!(
        connect_and_send(&harness, compressed)
            .await
            .read_error_status()
            .await,
        403
    );
    assert!(!harness.has_dialed().await);
}

#[tokio::test(start_paused = true)]
async fn the_commands_of_a_push_are_bounded_in_size_and_time() {
    let mut harness =
        TestHarness::with_endpoints(ENDPOINTS, &[("git.push_commands_bytes", "1KiB")]);
    let of_size = |size: usize| {
        push_commands(
            "agent/a",
            &" ".repeat(size - push_commands("agent/a", "").len()),
        )
    };
    let mut client = connect_and_send(&harness, push_head(1025, "") + &of_size(1025)).await;
    client
        .expect_limit_error(413, "git.push_commands_bytes")
        .await;
    // This pkt-line declares 256 bytes that never arrive, and `http.body_idle` is 30 seconds.
    let mut client = connect_and_send(&harness, push_head(1024, "") + "0100").await;
    assert_eq!(
        seconds_taken(client.expect_limit_error(408, "http.body_idle")).await,
        30
    );
    assert_eq!(
        (
            harness.has_dialed().await,
            harness.meter(INSPECTED_BODIES).in_use
        ),
        (false, 0)
    );
    let _client = connect_and_send(&harness, push_head(1024, "") + &of_size(1024)).await;
    harness
        .accept_upstream()
        .await
        .expect(push_head(1024, "") + &of_size(1024))
        .await;
}
