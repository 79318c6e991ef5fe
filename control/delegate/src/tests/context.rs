//! Which tools a sub-agent is told of, and what is sent again.

use serde_json::{Value, json};

use super::far_end::{call, get};
use super::rig::{Rig, has, lacks};
use crate::Task;

#[tokio::test]
async fn the_bound_set_is_a_union_and_never_the_catalogue() {
    let mut rig = Rig::new(&[]).await;
    rig.far.seen().more_tools.push("unasked".into());
    rig.skill("tally", "tools_required: [db__count]");
    let turn = rig.conversation().await.begin().await.unwrap();
    turn.render_skill("tally", "").await.unwrap();
    turn.end().await.unwrap();
    rig.run_task(Task { tools: vec!["db__search".into()], ..Task::new("t") }, []).await.unwrap();
    assert_eq!(rig.bound(), ["db__get", "db__count", "db__search", "find_skills", "load_skill", "call_tool"]);
    lacks(rig.prompt(), "unasked");
}

#[tokio::test]
async fn under_progressive_disclosure_only_a_loaded_skill_unlocks_a_tool_and_there_is_no_search() {
    let mut rig = Rig::new(&[]).await;
    rig.skill("tally", "allowed-tools: db__count");
    let through = |name| call("call_tool", json!({"name": name, "arguments": {"rows": 101}}));
    let script = [
        through("db__count"),
        call("find_tools", json!({"query": "count"})),
        call("find_skills", json!({"query": "tally"})),
        call("load_skill", json!({"name": "tally"})),
        through("db__search"),
        through("db__count"),
    ];
    rig.run(script).await.unwrap();
    let expected =
        ["no loaded skill", "there is no tool", "About tally", "db__count", "no loaded skill", "too_large_to_return"];
    rig.results().iter().zip(expected).for_each(|(result, part)| has(result, part));
    assert_eq!(rig.fetches(), 1);
}

#[tokio::test]
async fn without_skills_there_are_no_discovery_tools() {
    let rig = Rig::new(&[]).await;
    rig.run([call("call_tool", json!({"name": "db__count"}))]).await.unwrap();
    assert_eq!((rig.bound(), rig.fetches()), (vec!["db__get".into()], 0));
}

#[tokio::test]
async fn a_skill_that_declares_no_tools_says_so() {
    let mut rig = Rig::new(&[]).await;
    rig.skill("prose", "");
    rig.run([call("load_skill", json!({"name": "prose"}))]).await.unwrap();
    has(&rig.results()[0], "declares no tools");
}

#[tokio::test]
async fn without_progressive_disclosure_every_permitted_tool_can_be_found() {
    let mut rig = Rig::new(&[]).await;
    rig.config.progressive_disclosure = false;
    rig.far.seen().more_tools = (0..13).map(|n| format!("extra{n}")).collect();
    rig.run([call("find_tools", json!({"query": "extra"})), call("call_tool", json!({"name": "db__extra12"}))])
        .await
        .unwrap();
    assert_eq!(rig.bound(), ["db__get", "find_tools", "call_tool"]);
    let found: Value = serde_json::from_str(&rig.results()[0]).unwrap();
    assert_eq!((&found["matches"], found["shown"].as_array().unwrap().len()), (&json!(13), 12));
    assert_eq!(found["shown"][0]["description"].as_str().unwrap().chars().count(), 201);
    assert_eq!(rig.results()[1], "fine");
}

#[tokio::test]
async fn trimming_keeps_to_the_budget_and_leaves_the_history_alone() {
    let mut runs = Vec::new();
    for _ in 0..2 {
        let rig = Rig::new(&[("delegate.history_tokens", "2000"), ("delegate.model_calls", "20")]).await;
        let stopped = rig.run((0..20).map(|n| get(json!({"bytes": 1000, "n": n})))).await.unwrap_err();
        let prompts = rig.far.seen().prompts.clone();
        let size = |prompt: &Value| prompt["messages"].to_string().len();
        // The rest is the framing of each message, and the budget note.
        assert!(prompts.iter().all(|prompt| size(prompt) - size(&prompts[0]) < 8000 + 600));
        lacks(&prompts[7], "earlier calls");
        has(&prompts[8], "earlier calls");
        has(rig.opening(), r#"db__get {"bytes":1000,"n":0} -> xxx"#);
        assert_eq!(rig.results().last().unwrap().len(), 1000);
        assert_eq!(stopped.to_string().matches("db__get {").count(), 20);
        runs.push(prompts.iter().map(|prompt| prompt["messages"][1].clone()).collect::<Vec<_>>());
    }
    assert_eq!(runs[0], runs[1]);
}

#[tokio::test]
async fn the_budget_note_is_silent_then_live_and_always_last() {
    let rig = Rig::new(&[("delegate.tokens", "8000")]).await;
    has(rig.run((0..20).map(|_| get(json!({})))).await.unwrap_err(), "delegate.tokens");
    let prompts = rig.far.seen().prompts.clone();
    assert_eq!(prompts.len(), 9);
    prompts[..6].iter().for_each(|prompt| lacks(prompt, "Budget"));
    for (prompt, left) in prompts[6..].iter().zip([2000, 1000, 0]) {
        has(prompt["messages"].as_array().unwrap().last().unwrap(), &format!("Budget: {left} tokens"));
        assert_eq!(prompt.to_string().matches("Budget").count(), 1);
    }
}
