//! These tests cover what goes into the prompts: the advertised tools, the trimmed history and the
//! budget note.
//!
//! A tool is *disclosed* when a skill that declares it is used. With *progressive disclosure*, that
//! is the only way in which a sub-agent can find more tools.

use serde_json::{Value, json};

use super::harness::{TestHarness, assert_contains, assert_lacks};
use super::mock_server::{db_get, tool_call};
use crate::Task;

#[tokio::test]
async fn advertised_tools_are_the_union_of_core_disclosed_and_named() {
    let mut harness = TestHarness::new(&[]).await;
    harness.server.state().extra_tools.push("unasked".into());
    harness.add_skill("tally", "tools_required: [db__count]");
    let turn = harness.begin_turn().await;
    turn.render_skill("tally", "").await.unwrap();
    turn.end().await.unwrap();
    harness
        .run_task(
            Task {
                tools: vec!["db__search".into()],
                ..Task::new("t")
            },
            [],
        )
        .await
        .unwrap();
    // `db__get` is core, the skill disclosed `db__count`, and the task names `db__search`. The last
    // three are offered because a skill is configured.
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
    assert_lacks(harness.last_prompt(), "unasked");
}

#[tokio::test]
async fn under_progressive_disclosure_only_a_loaded_skill_unlocks_a_tool_and_there_is_no_search() {
    // Progressive disclosure is on by default.
    let mut harness = TestHarness::new(&[]).await;
    harness.add_skill("tally", "allowed-tools: db__count");
    let call_tool = |name| {
        tool_call(
            "call_tool",
            json!({"name": name, "arguments": {"rows": 101}}),
        )
    };
    let script = [
        call_tool("db__count"),
        tool_call("find_tools", json!({"query": "count"})),
        tool_call("find_skills", json!({"query": "tally"})),
        tool_call("load_skill", json!({"name": "tally"})),
        call_tool("db__search"),
        call_tool("db__count"),
    ];
    harness.run(script).await.unwrap();

    harness.assert_results_contain(&[
        "no loaded skill",
        "there is no tool",
        "About tally",
        "db__count",
        "no loaded skill",
        "too_large_to_return",
    ]);
    assert_eq!(harness.tool_call_count(), 1);
}

#[tokio::test]
async fn without_skills_there_are_no_discovery_tools() {
    let harness = TestHarness::new(&[]).await;
    // With no skill to load, `call_tool` does not exist, so this call reaches no server.
    harness
        .run([tool_call("call_tool", json!({"name": "db__count"}))])
        .await
        .unwrap();
    assert_eq!(harness.advertised_tools(), ["db__get"]);
    assert_eq!(harness.tool_call_count(), 0);
}

#[tokio::test]
async fn a_skill_that_declares_no_tools_says_so() {
    let mut harness = TestHarness::new(&[]).await;
    harness.add_skill("prose", "");
    harness
        .run([tool_call("load_skill", json!({"name": "prose"}))])
        .await
        .unwrap();
    assert_contains(&harness.results()[0], "declares no tools");
}

#[tokio::test]
async fn without_progressive_disclosure_every_permitted_tool_can_be_found() {
    let mut harness = TestHarness::new(&[]).await;
    harness.config.progressive_disclosure = false;
    harness.server.state().extra_tools = (0..13).map(|number| format!("extra{number}")).collect();
    let script = [
        tool_call("find_tools", json!({"query": "extra"})),
        tool_call("call_tool", json!({"name": "db__extra12"})),
    ];
    harness.run(script).await.unwrap();

    assert_eq!(
        harness.advertised_tools(),
        ["db__get", "find_tools", "call_tool"]
    );
    let found: Value = serde_json::from_str(&harness.results()[0]).unwrap();
    // A search shows at most 12 tools, and cuts each description to 200 characters and an ellipsis.
    assert_eq!(found["matches"], 13);
    assert_eq!(found["shown"].as_array().unwrap().len(), 12);
    assert_eq!(
        found["shown"][0]["description"]
            .as_str()
            .unwrap()
            .chars()
            .count(),
        201
    );
    assert_eq!(harness.results()[1], "fine");
}

#[tokio::test]
async fn trimming_keeps_to_the_budget_and_leaves_the_history_alone() {
    // The same delegation runs twice, to check that trimming is deterministic.
    let mut runs = Vec::new();
    for _ in 0..2 {
        // A token is estimated at four bytes. Both the model's calls and their results count.
        let harness = TestHarness::new(&[
            ("delegate.history_tokens", "2000"),
            ("delegate.model_calls", "20"),
        ])
        .await;
        let error = harness
            .run((0..20).map(|n| db_get(json!({"bytes": 1000, "n": n}))))
            .await
            .unwrap_err();
        let prompts = harness.server.state().prompts.clone();
        let size = |prompt: &Value| prompt["messages"].to_string().len();
        // The budget is 8,000 bytes. The allowance of 600 is for each message's framing and the
        // budget note.
        assert!(
            prompts
                .iter()
                .all(|prompt| size(prompt) - size(&prompts[0]) < 8000 + 600)
        );
        // Eight results of 1,000 bytes overflow the budget, so the prompt after the eighth is the
        // first to be trimmed.
        assert_lacks(&prompts[7], "earlier calls");
        assert_contains(&prompts[8], "earlier calls");
        // Trimmed calls are summarised in the first message, and the newest result stays whole.
        assert_contains(
            harness.first_message(),
            r#"db__get {"bytes":1000,"n":0} -> xxx"#,
        );
        assert_eq!(harness.results().last().unwrap().len(), 1000);
        // The error's summary is made from the untrimmed history, so it has every call.
        assert_eq!(error.to_string().matches("db__get {").count(), 20);
        runs.push(
            prompts
                .iter()
                .map(|prompt| prompt["messages"][1].clone())
                .collect::<Vec<_>>(),
        );
    }
    assert_eq!(runs[0], runs[1]);
}

#[tokio::test]
async fn the_budget_note_appears_late_is_current_and_comes_last() {
    let harness = TestHarness::new(&[("delegate.tokens", "8000")]).await;
    assert_contains(
        harness
            .run((0..20).map(|_| db_get(json!({}))))
            .await
            .unwrap_err(),
        "delegate.tokens",
    );
    let prompts = harness.server.state().prompts.clone();
    // Eight replies reach the limit without exceeding it, so the model is called a ninth time.
    assert_eq!(prompts.len(), 9);

    // Each reply uses 1,000 tokens, so three quarters are spent after six.
    for prompt in &prompts[..6] {
        assert_lacks(prompt, "Budget");
    }
    for (prompt, left) in prompts[6..].iter().zip([2000, 1000, 0]) {
        assert_contains(
            prompt["messages"].as_array().unwrap().last().unwrap(),
            &format!("Budget: {left} tokens"),
        );
        assert_eq!(prompt.to_string().matches("Budget").count(), 1);
    }
}
