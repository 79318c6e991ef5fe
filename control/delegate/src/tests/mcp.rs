//! These tests drive the MCP server with raw JSON-RPC messages.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::task::JoinHandle;
use weir_store::LedgerKind;

use super::harness::{
    TestHarness, advance_clock, assert_contains, assert_lacks, default_seconds, wait_until,
};
use super::mock_server::{MockResponse, db_get};
use crate::{Conversation, Error, serve};

/// An MCP host that is connected to a server through an in-memory stream.
struct MockHost {
    stream: BufReader<DuplexStream>,
    server_task: JoinHandle<Result<(), Error>>,
}

impl MockHost {
    /// Starts a server for `conversation`, and completes the handshake.
    async fn start(conversation: Conversation) -> Self {
        let (client, server) = tokio::io::duplex(1 << 16);
        let (input, output) = tokio::io::split(server);
        let server_task = tokio::spawn(serve(conversation, input, output, std::future::pending()));
        let mut host = Self {
            stream: BufReader::new(client),
            server_task,
        };

        let params = json!({
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "h", "version": "1"},
        });
        host.request("initialize", params).await;
        host.send(json!({"method": "notifications/initialized"}))
            .await;
        host
    }

    async fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.stream
            .write_all(format!("{message}\n").as_bytes())
            .await
            .unwrap();
    }

    async fn receive(&mut self) -> Value {
        let mut line = String::new();
        self.stream.read_line(&mut line).await.unwrap();
        serde_json::from_str(&line).unwrap()
    }

    /// Sends a request, and returns the next message. Its id is above those that tests choose by
    /// hand.
    async fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({"id": fastrand::u32(1000..), "method": method, "params": params}))
            .await;
        self.receive().await
    }

    /// Calls `sandbox__run_python` with the code `1`, and returns the result, or null for a
    /// JSON-RPC error.
    async fn run_python(&mut self) -> Value {
        let params = json!({"name": "sandbox__run_python", "arguments": {"code": "1"}});
        self.request("tools/call", params).await["result"].take()
    }

    /// Returns the names of the server's tools, without their prefix.
    async fn tools(&mut self) -> Vec<String> {
        let listed = self.request("tools/list", json!({})).await;
        let names = listed["result"]["tools"]
            .as_array()
            .unwrap()
            .iter()
            .map(|tool| tool["name"].as_str().unwrap());
        names
            .map(|name| name.strip_prefix("sandbox__").unwrap().into())
            .collect()
    }

    /// Closes the stream, and waits for the server to finish.
    async fn disconnect(self) {
        drop(self.stream);
        self.server_task.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn the_host_gets_four_direct_tools_and_no_shell_and_they_can_be_turned_off() {
    let mut harness = TestHarness::new(&[]).await;
    let mut host = MockHost::start(harness.conversation().await).await;
    assert_eq!(
        host.tools().await,
        [
            "delegate",
            "run_python",
            "read_file",
            "write_file",
            "list_files"
        ]
    );
    let listed = host.request("tools/list", json!({})).await;
    // The description of `delegate` names the tools that a sub-agent may be given, which are the
    // read-only ones.
    assert_contains(&listed, "db__count");
    assert_lacks(&listed, "db__write");
    // The sandbox isolates every effect, so no tool is marked as destructive.
    assert_lacks(&listed, r#""destructiveHint":true"#);

    let mut host = MockHost::start(harness.conversation().await.without_sandbox()).await;
    assert!(host.tools().await.is_empty());

    harness.config.direct_tools = false;
    let mut host = MockHost::start(harness.conversation().await).await;
    assert_eq!(host.tools().await, ["delegate"]);
    assert!(host.run_python().await.is_null());
    assert!(harness.record("t").await.is_none());
}

#[tokio::test]
async fn an_idle_turn_ends_and_the_next_call_starts_another() {
    let harness = TestHarness::new(&[("delegate.turn_idle", "10m")]).await;
    let mut host = MockHost::start(harness.conversation().await).await;
    // Each call restarts the idle timer, so two pauses of 400 s do not add up to its 600 s.
    for _ in 0..2 {
        host.run_python().await;
        advance_clock(400).await;
    }
    host.request("ping", json!({})).await;
    assert!(harness.sandboxes.calls("suspend").is_empty());

    // This makes 600 s since the last call.
    advance_clock(200).await;
    wait_until(|| harness.sandboxes.states() == ["s1 suspended"]).await;

    assert_eq!(host.run_python().await["content"][0]["text"], "1");
    assert_eq!(harness.sandboxes.states(), ["s1 running"]);
    host.disconnect().await;
    assert_eq!(harness.stored_sandbox().await.unwrap(), "s1");
    assert_eq!(harness.sandboxes.states(), ["s1 suspended"]);
}

#[tokio::test]
async fn calls_from_the_host_are_bounded_and_can_be_cancelled() {
    let harness = TestHarness::new(&[("delegate.host_calls", "1")]).await;
    harness.server.state().script = [
        db_get(json!({"rows": 101})),
        db_get(json!({"wait": true})),
        MockResponse::Never,
    ]
    .into();
    let mut host = MockHost::start(harness.conversation().await).await;
    let params = json!({"name": "sandbox__delegate", "arguments": {"task": "t"}});
    host.send(json!({"id": 1, "method": "tools/call", "params": params}))
        .await;
    // The delegation is now blocked in its second tool call, and is the one call that the host may
    // have running.
    wait_until(|| harness.tool_call_count() == 2).await;
    assert_contains(host.run_python().await, "delegate.host_calls");

    host.send(json!({"method": "notifications/cancelled", "params": {"requestId": 1}}))
        .await;
    // The cancellation is passed on to the tool server, for the call that is blocked there.
    wait_until(|| {
        harness
            .server
            .state()
            .methods
            .contains(&"notifications/cancelled".into())
    })
    .await;
    assert_eq!(host.run_python().await["content"][0]["text"], "1");

    host.disconnect().await;
    // The file from the first call is kept, and the model was not called again after the second.
    assert_eq!(harness.ledger(LedgerKind::Receipt).await.len(), 1);
    assert_eq!(harness.server.state().prompts.len(), 2);
    assert_eq!(harness.sandboxes.states(), ["s1 suspended"]);
}

#[tokio::test]
async fn a_slow_tool_server_does_not_delay_the_tool_list() {
    let harness = TestHarness::new(&[]).await;
    harness.server.state().outage = Some(MockResponse::Never);
    let mut host = MockHost::start(harness.conversation().await).await;
    host.send(json!({"id": 1, "method": "tools/list"})).await;
    wait_until(|| !harness.server.state().methods.is_empty()).await;
    advance_clock(default_seconds(weir_limits::delegate::LISTING_WAIT)).await;
    // The list of tool names ends the description of `delegate`. Without the server's answer, it
    // has only the server's glob, which the closing quote shows.
    assert_contains(host.receive().await, "will need: db__*\"");
}
