//! Pushes under `git.push`.

use super::rig::{Peer, Rig, timed};

const ENDPOINTS: &str = "[{ host: git.test, port: 80, protocol: rest, enforcement: enforce, access: full,
    git: { push: ['refs/heads/agent/**'] } }]";
const SHARE: &str = "memory.inspected_bodies";

fn head(length: usize, more: &str) -> String {
    format!("POST /r/git-receive-pack HTTP/1.1\r\nHost: git.test\r\n{more}Content-Length: {length}\r\n\r\n")
}

fn commands(branch: &str, capabilities: &str) -> String {
    let line = format!("{} {} refs/heads/{branch}\0{capabilities}", "0".repeat(40), "1".repeat(40));
    format!("{:04x}{line}0000", line.len() + 4)
}

async fn sent(rig: &Rig, bytes: String) -> Peer {
    let mut client = rig.connect("git.test").await;
    client.send(bytes).await;
    client
}

#[tokio::test(start_paused = true)]
async fn nothing_is_dialled_before_the_last_command_and_the_pack_is_not_waited_for() {
    let mut rig = Rig::with_endpoints(ENDPOINTS, &[]);
    let commands = commands("agent/a", "report-status");
    let (most, last) = commands.split_at(commands.len() - 1);
    let mut client = sent(&rig, head(1 << 30, "Expect: 100-continue\r\n")).await;
    assert_eq!(client.head().await, "HTTP/1.1 100 Continue\r\n\r\n");
    client.send(most).await;
    assert!(!rig.has_dialled().await);
    client.send(format!("{last}PACK")).await;
    let mut origin = rig.origin().await;
    origin.expect(head(1 << 30, "") + &commands + "PACK").await;
    client.send("more").await;
    origin.expect("more").await;
    assert_eq!(rig.reading(SHARE).in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn a_refused_push_is_answered_in_the_clients_own_terms() {
    let rig = Rig::with_endpoints(ENDPOINTS, &[]);
    let body = commands("main", "report-status") + "PACK";
    let mut client = sent(&rig, head(body.len(), "Connection: close\r\n") + &body).await;
    assert!(client.head().await.starts_with("HTTP/1.1 200"));
    assert!(client.rest().await.contains("ng refs/heads/main weir: "));

    // One whose pack never ends is told when the time for a body is up.
    let mut client = sent(&rig, head(1 << 30, "") + &body).await;
    let (answer, seconds) = timed(client.head()).await;
    assert_eq!((answer.contains("Connection: close"), seconds), (true, 30));

    let silent = commands("main", "");
    let (status, answer) = sent(&rig, head(silent.len(), "") + &silent).await.refusal().await;
    assert_eq!((status, answer["reason"].as_str()), (403, Some("ref_not_listed")));
    let allowed = commands("agent/a", "report-status");
    assert_eq!(sent(&rig, head(allowed.len(), "Content-Encoding: gzip\r\n") + &allowed).await.refusal().await.0, 403);
    assert!(!rig.has_dialled().await);
}

#[tokio::test(start_paused = true)]
async fn the_commands_of_a_push_are_bounded_in_size_and_time() {
    let mut rig = Rig::with_endpoints(ENDPOINTS, &[("git.push_commands_bytes", "1KiB")]);
    let of_size = |size: usize| commands("agent/a", &" ".repeat(size - commands("agent/a", "").len()));
    let mut client = sent(&rig, head(1025, "") + &of_size(1025)).await;
    assert_eq!(client.refused_by().await, (413, "git.push_commands_bytes".into()));
    let mut client = sent(&rig, head(1024, "") + "0100").await;
    assert_eq!(timed(client.refused_by()).await, ((408, "http.body_idle".into()), 30));
    assert_eq!((rig.has_dialled().await, rig.reading(SHARE).in_use), (false, 0));
    let _client = sent(&rig, head(1024, "") + &of_size(1024)).await;
    rig.origin().await.expect(head(1024, "") + &of_size(1024)).await;
}
