//! Tool servers: what is permitted, and what happens when one fails.

use std::path::Path;

use serde_json::json;

use super::far_end::{call, get};
use super::rig::{Rig, has, jump, until};
use crate::{Config, Task, ToolServer, Transport};

fn naming(tools: &[&str]) -> Task {
    Task { tools: tools.iter().map(|&tool| tool.into()).collect(), ..Task::new("the task") }
}

#[tokio::test]
async fn a_tool_that_may_write_is_out_of_reach_however_it_is_named() {
    let mut rig = Rig::new(&[]).await;
    rig.config.core_tools.push("db__write".into());
    rig.skill("edit", "allowed-tools: db__write");
    let through = || call("call_tool", json!({"name": "db__write"}));
    let script = [
        call("load_skill", json!({"name": "edit"})),
        through(),
        call("db__write", json!({})),
        call("db__unmarked", json!({})),
    ];
    rig.run_task(naming(&["db__write", "db__*"]), script).await.unwrap();
    assert_eq!(rig.bound(), ["db__get", "db__count", "db__search", "find_skills", "load_skill", "call_tool"]);
    rig.results().iter().for_each(|result| has(result, "not permitted"));
    has(rig.opening(), "`db__write` is not permitted");

    rig.config.progressive_disclosure = false;
    rig.run([call("find_tools", json!({"query": "write"})), through()]).await.unwrap();
    has(&rig.results()[0], r#""matches":0"#);
    assert_eq!(rig.fetches(), 0);
}

#[tokio::test]
async fn the_operator_vouches_by_exact_name_and_narrows_by_glob() {
    let mut rig = Rig::new(&[]).await;
    let keys = "treat_as_read_only = ['unmarked', 'w*']\nallow = ['*t', 'un*', 'write']\ndeny = ['c*']";
    rig.config.tool_servers =
        vec![toml::from_str(&format!("name = 'db'\nurl = '{}/mcp'\n{keys}", rig.far.url)).unwrap()];
    rig.run_task(naming(&["*"]), []).await.unwrap();
    assert_eq!(rig.bound(), ["db__get", "db__unmarked"]);
}

#[test]
fn a_wrong_entry_says_what_is_wanted() {
    for (text, cause) in [
        ("tool_server = [{ name = 'a__b', command = ['x'] }]", "a tool server's name"),
        ("tool_server = [{ name = 'a' }]", "either `command`"),
        ("tool_server = [{ name = 'a', url = 'localhost:1' }]", "http://"),
        ("tool_server = [{ name = 'a', command = ['x'], deny = ['['] }]", "glob"),
        ("model = { api = 'other', name = 'm' }", "`openai` or `anthropic`"),
    ] {
        has(toml::from_str::<Config>(text).unwrap_err(), cause);
    }
}

#[tokio::test]
async fn an_expired_login_is_not_mistaken_for_a_missing_tool() {
    let rig = Rig::new(&[]).await;
    rig.far.seen().outage = Some(401);
    has(rig.run([]).await.unwrap_err(), "the tool server `db` answered with status 401");
}

#[tokio::test]
async fn a_server_that_is_down_stops_only_the_task_that_names_its_tools() {
    let mut rig = Rig::new(&[]).await;
    let transport = Transport::Stdio { command: vec!["./absent".into()], env: Default::default() };
    rig.config.tool_servers.push(ToolServer::new("gone", transport));
    rig.run([]).await.unwrap();
    has(rig.opening(), "the tool server `gone` cannot be started: ./absent");
    has(rig.run_task(naming(&["gone__x"]), []).await.unwrap_err(), "`gone` cannot be started");
}

#[tokio::test]
async fn a_tool_server_that_never_answers_counts_as_down() {
    let rig = Rig::new(&[]).await;
    rig.far.seen().outage = Some(0);
    let (stopped, ()) = tokio::join!(rig.run([]), async {
        until(|| !rig.far.seen().methods.is_empty()).await;
        jump(30).await;
    });
    has(stopped.unwrap_err(), "tool_server.start");
}

#[tokio::test]
async fn a_slow_tool_is_given_up_on_and_may_be_called_again() {
    let rig = Rig::new(&[]).await;
    let (answer, ()) = tokio::join!(rig.run([get(json!({"wait": true})), get(json!({"wait": true}))]), async {
        until(|| rig.fetches() == 1).await;
        jump(60).await;
        until(|| rig.fetches() == 2 && rig.far.seen().methods.contains(&"notifications/cancelled".into())).await;
        rig.far.gate.add_permits(2);
    });
    answer.unwrap();
    has(&rig.results()[0], "tool_server.call");
    assert_eq!(rig.results()[1], "fine");
}

#[tokio::test]
async fn a_malformed_result_is_the_servers_fault_and_the_next_call_works() {
    let rig = Rig::new(&[]).await;
    rig.run([get(json!({"malformed": true})), get(json!({}))]).await.unwrap();
    has(&rig.results()[0], "the tool server `db` sent a malformed");
    assert_eq!(rig.results()[1], "fine");
}

#[tokio::test]
async fn a_message_from_a_tool_server_is_bounded() {
    let rig = Rig::new(&[("delegate.message_bytes", "64KiB")]).await;
    rig.run([get(json!({"bytes": 65_400})), get(json!({"bytes": 65_536})), get(json!({}))]).await.unwrap();
    assert_eq!(rig.receipt(0)["bytes"], 65_400);
    has(&rig.results()[1], "delegate.message_bytes");
    assert_eq!(rig.results()[2], "fine");
}

#[tokio::test]
async fn a_servers_list_of_tools_is_bounded() {
    let rig = Rig::new(&[("tool_server.tools", "5")]).await;
    rig.run([]).await.unwrap();
    rig.far.seen().more_tools.push("sixth".into());
    has(rig.run([]).await.unwrap_err(), "tool_server.tools");
}

/// It also exits at any first request but `initialize`, as some older servers do.
const STUBBORN: &str = r#"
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
    let mut rig = Rig::new(&[]).await;
    let command = ["python3", "-c", STUBBORN].map(Into::into).into();
    rig.config.tool_servers = vec![ToolServer::new("db", Transport::Stdio { command, env: Default::default() })];
    let delegator = rig.open().await.unwrap();
    assert!(delegator.conversation("ann", "t").unwrap().shared.servers.catalogue().await.down.is_empty());
    let process = Path::new("/proc").join(std::fs::read_to_string(rig.directory.path().join("pid")).unwrap());
    assert!(process.exists());
    delegator.close().await;
    until(|| !process.join("exe").exists()).await;
}
