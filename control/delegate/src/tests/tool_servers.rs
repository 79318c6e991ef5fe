//! These tests cover which of a tool server's tools are permitted, and what happens when a server
//! fails.
//!
//! A *tool server* is one of the operator's MCP servers. The mock one, `db`, has five tools: the
//! read-only `get`, `count` and `search`, and `write` and `unmarked`.

use std::path::Path;

use serde_json::json;
use weir_limits::delegate::{SERVER_CALL, SERVER_START};

use super::harness::{TestHarness, advance_clock, assert_contains, default_seconds, wait_until};
use super::mock_server::{MockResponse, db_get, tool_call};
use crate::{Config, Task, ToolServer, Transport};

fn task_with_tools(tools: &[&str]) -> Task {
    Task {
        tools: tools.iter().map(|&tool| tool.into()).collect(),
        ..Task::new("the task")
    }
}

#[tokio::test]
async fn a_tool_that_may_write_is_denied_however_it_is_named() {
    let mut harness = TestHarness::new(&[]).await;
    // Only a tool that its server marks as read-only is permitted. Naming `db__write` as a core
    // tool, in a skill or in the task does not change that.
    harness.config.core_tools.push("db__write".into());
    harness.add_skill("edit", "allowed-tools: db__write");
    let indirect_write = || tool_call("call_tool", json!({"name": "db__write"}));
    let script = [
        tool_call("load_skill", json!({"name": "edit"})),
        indirect_write(),
        tool_call("db__write", json!({})),
        tool_call("db__unmarked", json!({})),
    ];
    harness
        .run_task(task_with_tools(&["db__write", "db__*"]), script)
        .await
        .unwrap();
    assert_eq!(
        harness.advertised_tools(),
        [
            "db__get",
            "db__count",
            "db__search",
            "find_skills",
            "load_skill",
            "call_tool"
        ]
    );
    harness.assert_results_contain(&["not permitted"; 4]);
    assert_contains(harness.first_message(), "`db__write` is not permitted");

    harness.config.progressive_disclosure = false;
    harness
        .run([
            tool_call("find_tools", json!({"query": "write"})),
            indirect_write(),
        ])
        .await
        .unwrap();
    assert_contains(&harness.results()[0], r#""matches":0"#);
    assert_eq!(harness.tool_call_count(), 0);
}

#[tokio::test]
async fn treat_as_read_only_takes_exact_names_and_allow_and_deny_take_globs() {
    let mut harness = TestHarness::new(&[]).await;
    let entry = format!(
        "name = 'db'\n\
         url = '{}/mcp'\n\
         treat_as_read_only = ['unmarked', 'w*']\n\
         allow = ['*t', 'un*', 'write']\n\
         deny = ['c*']",
        harness.server.url
    );
    harness.config.tool_servers = vec![toml::from_str(&entry).unwrap()];
    harness.run_task(task_with_tools(&["*"]), []).await.unwrap();
    // A tool must be read-only, allowed and not denied. `count` is denied, `search` is not allowed,
    // and `write` is not read-only, because `w*` is taken as a literal name.
    assert_eq!(harness.advertised_tools(), ["db__get", "db__unmarked"]);
}

#[test]
fn an_invalid_entry_says_what_is_expected() {
    for (text, cause) in [
        // A server's name cannot contain `__`, which separates it from a tool's name.
        (
            "tool_server = [{ name = 'a__b', command = ['x'] }]",
            "a tool server's name",
        ),
        ("tool_server = [{ name = 'a' }]", "either `command`"),
        (
            "tool_server = [{ name = 'a', url = 'localhost:1' }]",
            "http://",
        ),
        (
            "tool_server = [{ name = 'a', command = ['x'], deny = ['['] }]",
            "glob",
        ),
        (
            "model = { api = 'other', name = 'm' }",
            "`openai` or `anthropic`",
        ),
    ] {
        assert_contains(toml::from_str::<Config>(text).unwrap_err(), cause);
    }
}

#[tokio::test]
async fn an_expired_login_is_not_mistaken_for_a_missing_tool() {
    let harness = TestHarness::new(&[]).await;
    harness.server.state().outage = Some(MockResponse::new(401, ""));
    // The core tool is wanted and the only server is down, so the whole delegation fails.
    assert_contains(
        harness.run([]).await.unwrap_err(),
        "the tool server `db` answered with status 401",
    );
}

#[tokio::test]
async fn a_server_that_is_down_stops_only_the_task_that_names_its_tools() {
    let mut harness = TestHarness::new(&[]).await;
    let transport = Transport::Stdio {
        command: vec!["./absent".into()],
        env: Default::default(),
    };
    harness
        .config
        .tool_servers
        .push(ToolServer::new("gone", transport));
    harness.run([]).await.unwrap();
    assert_contains(
        harness.first_message(),
        "the tool server `gone` cannot be started: ./absent",
    );
    assert_contains(
        harness
            .run_task(task_with_tools(&["gone__x"]), [])
            .await
            .unwrap_err(),
        "`gone` cannot be started",
    );
}

#[tokio::test]
async fn a_tool_server_that_never_answers_counts_as_down() {
    let harness = TestHarness::new(&[]).await;
    harness.server.state().outage = Some(MockResponse::Never);
    let time_out = async {
        wait_until(|| !harness.server.state().methods.is_empty()).await;
        advance_clock(default_seconds(SERVER_START)).await;
    };
    let (result, ()) = tokio::join!(harness.run([]), time_out);
    assert_contains(result.unwrap_err(), "tool_server.start");
}

#[tokio::test]
async fn a_slow_tool_times_out_and_may_be_called_again() {
    let harness = TestHarness::new(&[]).await;
    let was_cancelled = || {
        harness
            .server
            .state()
            .methods
            .contains(&"notifications/cancelled".into())
    };
    let time_out_first_call = async {
        wait_until(|| harness.tool_call_count() == 1).await;
        advance_clock(default_seconds(SERVER_CALL)).await;
        wait_until(|| harness.tool_call_count() == 2 && was_cancelled()).await;
        harness.server.gate.add_permits(2);
    };
    let (answer, ()) = tokio::join!(
        harness.run(vec![db_get(json!({"wait": true})); 2]),
        time_out_first_call
    );

    answer.unwrap();
    assert_contains(&harness.results()[0], "tool_server.call");
    assert_eq!(harness.results()[1], "fine");
}

#[tokio::test]
async fn a_malformed_result_is_a_server_error_and_the_next_call_works() {
    let harness = TestHarness::new(&[]).await;
    harness
        .run([db_get(json!({"malformed": true})), db_get(json!({}))])
        .await
        .unwrap();
    assert_contains(
        &harness.results()[0],
        "the tool server `db` sent a malformed",
    );
    assert_eq!(harness.results()[1], "fine");
}

#[tokio::test]
async fn a_message_from_a_tool_server_is_bounded() {
    let harness = TestHarness::new(&[("delegate.message_bytes", "64KiB")]).await;
    // The limit includes the JSON-RPC envelope, so 65,400 bytes of text fit and 65,536 do not.
    harness
        .run([
            db_get(json!({"bytes": 65_400})),
            db_get(json!({"bytes": 65_536})),
            db_get(json!({})),
        ])
        .await
        .unwrap();
    assert_eq!(harness.receipt(0)["bytes"], 65_400);
    assert_contains(&harness.results()[1], "delegate.message_bytes");
    assert_eq!(harness.results()[2], "fine");
}

#[tokio::test]
async fn a_servers_list_of_tools_is_bounded() {
    let harness = TestHarness::new(&[("tool_server.tools", "5")]).await;
    harness.run([]).await.unwrap();
    harness.server.state().extra_tools.push("sixth".into());
    assert_contains(harness.run([]).await.unwrap_err(), "tool_server.tools");
}

/// An MCP server that keeps running after its input is closed. Like some older servers, it also
/// exits if its first request is not `initialize`.
const NEVER_EXITING_SERVER: &str = r#"
import json, os, sys, time
open("pid", "w").write(str(os.getpid()))
hello = {"protocolVersion": "2024-11-05", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        result = {"initialize": hello, "tools/list": {"tools": []}}.get(message["method"]) or sys.exit()
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
time.sleep(600)
"#;

#[tokio::test]
async fn a_tool_server_that_will_not_exit_is_killed() {
    let mut harness = TestHarness::new(&[]).await;
    let command = ["python3", "-c", NEVER_EXITING_SERVER]
        .map(Into::into)
        .into();
    harness.config.tool_servers = vec![ToolServer::new(
        "db",
        Transport::Stdio {
            command,
            env: Default::default(),
        },
    )];
    let delegator = harness.open().await.unwrap();
    assert!(
        delegator
            .conversation("ann", "t")
            .unwrap()
            .state
            .servers
            .catalog()
            .await
            .unavailable
            .is_empty()
    );

    let process = Path::new("/proc")
        .join(std::fs::read_to_string(harness.directory.path().join("pid")).unwrap());
    assert!(process.exists());

    delegator.close().await;
    // A killed process loses its `exe` link at once, even before its parent has reaped it.
    wait_until(|| !process.join("exe").exists()).await;
}
