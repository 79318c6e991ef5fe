//! The MCP server, a line at a time.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::task::JoinHandle;

use super::far_end::{Answer, get};
use super::rig::{Rig, has, jump, lacks, until};
use crate::{Conversation, Error, serve};

struct Host(BufReader<DuplexStream>, JoinHandle<Result<(), Error>>);

impl Host {
    async fn start(conversation: Conversation) -> Self {
        let (near, far) = tokio::io::duplex(1 << 16);
        let (input, output) = tokio::io::split(far);
        let mut host =
            Self(BufReader::new(near), tokio::spawn(serve(conversation, input, output, std::future::pending())));
        let hello =
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "h", "version": "1"}});
        host.ask("initialize", hello).await;
        host.send(json!({"method": "notifications/initialized"})).await;
        host
    }

    async fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.0.write_all(format!("{message}\n").as_bytes()).await.unwrap();
    }

    async fn receive(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).await.unwrap();
        serde_json::from_str(&line).unwrap()
    }

    async fn ask(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({"id": fastrand::u32(1000..), "method": method, "params": params})).await;
        self.receive().await
    }

    async fn python(&mut self) -> Value {
        self.ask("tools/call", json!({"name": "sandbox__run_python", "arguments": {"code": "1"}})).await["result"]
            .take()
    }

    async fn tools(&mut self) -> Vec<String> {
        let listed = self.ask("tools/list", json!({})).await;
        let names = listed["result"]["tools"].as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap());
        names.map(|name| name.strip_prefix("sandbox__").unwrap().into()).collect()
    }

    async fn leave(self) {
        drop(self.0);
        self.1.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn the_host_gets_four_direct_tools_and_no_shell_and_they_can_be_turned_off() {
    let mut rig = Rig::new(&[]).await;
    let mut host = Host::start(rig.conversation().await).await;
    assert_eq!(host.tools().await, ["delegate", "run_python", "read_file", "write_file", "list_files"]);
    let listed = host.ask("tools/list", json!({})).await;
    has(&listed, "db__count");
    lacks(&listed, "db__write");
    lacks(&listed, r#""destructiveHint":true"#);
    assert!(Host::start(rig.conversation().await.without_sandbox()).await.tools().await.is_empty());
    rig.config.direct_tools = false;
    let mut host = Host::start(rig.conversation().await).await;
    assert_eq!(host.tools().await, ["delegate"]);
    assert!(host.python().await.is_null() && rig.thread("t").await.is_none());
}

#[tokio::test]
async fn an_idle_turn_ends_and_the_next_call_starts_another() {
    let rig = Rig::new(&[("delegate.turn_idle", "10m")]).await;
    let mut host = Host::start(rig.conversation().await).await;
    for _ in 0..2 {
        host.python().await;
        jump(400).await;
    }
    host.ask("ping", json!({})).await;
    assert!(rig.sandboxes.calls("suspend").is_empty());
    jump(200).await;
    until(|| rig.sandboxes.states() == ["s1 suspended"]).await;
    assert_eq!(host.python().await["content"][0]["text"], "1");
    assert_eq!(rig.sandboxes.states(), ["s1 running"]);
    host.leave().await;
    assert_eq!((rig.stored().await.unwrap(), rig.sandboxes.states()), ("s1".into(), vec!["s1 suspended".into()]));
}

#[tokio::test]
async fn calls_from_the_host_are_bounded_and_can_be_cancelled() {
    let rig = Rig::new(&[("delegate.host_calls", "1")]).await;
    rig.far.seen().script = [get(json!({"rows": 101})), get(json!({"wait": true})), Answer::Never].into();
    let mut host = Host::start(rig.conversation().await).await;
    let params = json!({"name": "sandbox__delegate", "arguments": {"task": "t"}});
    host.send(json!({"id": 1, "method": "tools/call", "params": params})).await;
    until(|| rig.fetches() == 2).await;
    has(host.python().await, "delegate.host_calls");
    host.send(json!({"method": "notifications/cancelled", "params": {"requestId": 1}})).await;
    until(|| rig.far.seen().methods.contains(&"notifications/cancelled".into())).await;
    assert_eq!(host.python().await["content"][0]["text"], "1");
    host.leave().await;
    assert_eq!((rig.ledger(weir_store::Kind::Receipt).await.len(), rig.far.seen().prompts.len()), (1, 2));
    assert_eq!(rig.sandboxes.states(), ["s1 suspended"]);
}

#[tokio::test]
async fn a_slow_tool_server_does_not_hold_up_the_hosts_list() {
    let rig = Rig::new(&[]).await;
    rig.far.seen().outage = Some(0);
    let mut host = Host::start(rig.conversation().await).await;
    host.send(json!({"id": 1, "method": "tools/list"})).await;
    until(|| !rig.far.seen().methods.is_empty()).await;
    jump(5).await;
    has(host.receive().await, "will need: db__*\"");
}
