//! These tests cover the sub-agent's loop: its limits, its handling of malformed and repeated
//! calls, and how it ends.
//!
//! Each test scripts the replies of a mock model. `db_get` is a reply that calls a mock tool, whose
//! arguments choose its result. More than 100 rows are saved to a file, for which the model gets a
//! *receipt*.

use serde_json::json;
use weir_store::LedgerKind;

use super::harness::{
    TestHarness, advance_clock, assert_contains, assert_lacks, default_seconds, wait_until,
};
use super::mock_server::{MockResponse, db_get, json_response, text_reply, tool_call, tool_calls};
use crate::Task;

#[tokio::test]
async fn a_delegation_that_times_out_gives_its_receipts_and_work() {
    let harness = TestHarness::new(&[]).await;
    let script = [
        db_get(json!({"rows": 101})),
        db_get(json!({"text": "a finding"})),
        MockResponse::Never,
    ];
    let time_out = async {
        wait_until(|| harness.server.state().prompts.len() == 3).await;
        advance_clock(default_seconds(weir_limits::delegate::DELEGATION_TIME)).await;
    };
    let (result, ()) = tokio::join!(harness.run(script), time_out);

    let error = result.unwrap_err();
    let receipts = harness.ledger(LedgerKind::Receipt).await;
    for part in [
        "delegate.time",
        "waiting for the model",
        &receipts[0].subject,
        "101 JSON rows",
        "a finding",
    ] {
        assert_contains(&error, part);
    }
    assert_contains(
        &harness.ledger(LedgerKind::Episode).await[0].detail,
        "delegate.time",
    );
    // A delegation that times out does not fail its turn, so the sandbox is kept with its files.
    assert_eq!(harness.stored_sandbox().await.unwrap(), "s1");
    assert_eq!(harness.sandboxes.states(), ["s1 suspended"]);
}

#[tokio::test]
async fn a_model_that_never_answers_is_stopped() {
    let harness = TestHarness::new(&[("delegate.model_calls", "3")]).await;
    // Two replies call a tool, and the third and last that is allowed is the mock's "done".
    assert_eq!(
        harness
            .run([db_get(json!({})), db_get(json!({}))])
            .await
            .unwrap(),
        "done"
    );
    assert_contains(harness.last_prompt(), "this is your last reply");

    // Here the third reply calls a tool too, so the delegation stops without an answer.
    assert_contains(
        harness
            .run((0..4).map(|_| db_get(json!({}))))
            .await
            .unwrap_err(),
        "delegate.model_calls",
    );
    assert_eq!(harness.server.state().prompts.len(), 3);
}

#[tokio::test]
async fn a_task_and_its_answer_are_bounded() {
    let harness = TestHarness::new(&[
        ("delegate.task_bytes", "1KiB"),
        ("result.inline_bytes", "256"),
        ("model.reply_tokens", "16"),
    ])
    .await;
    assert_contains(
        harness
            .run_task(Task::new("t".repeat(1025)), [])
            .await
            .unwrap_err(),
        "delegate.task_bytes",
    );
    assert_contains(
        harness.run_task(Task::new(" "), []).await.unwrap_err(),
        "`task` is empty",
    );
    // A task is checked before a sandbox is opened for it.
    assert!(harness.sandboxes.states().is_empty());

    // The limit on an inline result also bounds the final answer.
    let longest_answer = "a".repeat(256);
    let answer = harness
        .run_task(Task::new("t".repeat(1024)), [text_reply(&longest_answer)])
        .await
        .unwrap();
    assert_eq!(answer, longest_answer);
    assert_eq!(
        harness.run([text_reply(&"a".repeat(257))]).await.unwrap(),
        longest_answer + "\n[cut: 1 more bytes]"
    );

    assert_eq!(harness.last_prompt()["max_completion_tokens"], 16);
    // A `finish_reason` of "length" means that the model ran out of tokens. Its text is still
    // returned, with a note that names the limit.
    let truncated = json_response(
        json!({"choices": [{"message": {"content": "half"}, "finish_reason": "length"}]}),
    );
    assert_contains(
        harness.run([truncated]).await.unwrap(),
        "model.reply_tokens",
    );
}

#[tokio::test]
async fn calls_run_concurrently_and_are_bounded() {
    let harness = TestHarness::new(&[
        ("delegate.calls_at_once", "3"),
        ("delegate.calls_per_reply", "4"),
    ])
    .await;
    let five_calls = tool_calls(
        (0..5).map(|number| ("db__get", json!({"text": number.to_string(), "wait": true}))),
    );
    let release_calls = async {
        wait_until(|| harness.tool_call_count() >= 3).await;
        // However long the first three calls block, the fourth does not start.
        advance_clock(5).await;
        assert_eq!(harness.tool_call_count(), 3);
        harness.server.gate.add_permits(5);
    };
    let (answer, ()) = tokio::join!(harness.run([five_calls]), release_calls);

    answer.unwrap();
    assert_eq!(harness.results()[..4], ["0", "1", "2", "3"]);
    assert_contains(&harness.results()[4], "delegate.calls_per_reply");
    assert_eq!(harness.tool_call_count(), 4);
}

#[tokio::test]
async fn malformed_calls_are_reported_to_the_model_and_then_end_the_delegation() {
    let harness = TestHarness::new(&[]).await;
    let malformed_calls = || {
        [
            db_get(json!("{not json")),
            tool_call("run_python", json!({})),
            tool_call("run_python", json!({"code": 1})),
        ]
    };
    // Three replies in a row may be malformed, so the model gets each error and goes on.
    harness.run(malformed_calls()).await.unwrap();
    harness.assert_results_contain(&["not a JSON object", "`code` is missing", "must be a string"]);

    // A fourth malformed reply in a row exceeds the limit.
    let script = [db_get(json!({"rows": 101}))]
        .into_iter()
        .chain(malformed_calls())
        .chain([db_get(json!([]))]);
    let error = harness.run(script).await.unwrap_err();
    // The error names the limit and the last mistake, and lists the file that the first call saved.
    for part in [
        "delegate.malformed_replies",
        "not a JSON object",
        "/home/user/weir_results/db__get-",
    ] {
        assert_contains(&error, part);
    }
}

#[tokio::test]
async fn null_arguments_are_dropped_and_other_empty_ones_are_kept() {
    let harness = TestHarness::new(&[]).await;
    // Models write null for an argument that they do not supply, and some servers reject it. Only
    // top-level nulls are removed.
    let arguments =
        json!({"sort": null, "zero": 0, "no": false, "blank": "", "inner": {"a": null}});
    harness.run([db_get(arguments)]).await.unwrap();
    assert_eq!(
        harness.server.state().calls[0]["arguments"],
        json!({"zero": 0, "no": false, "blank": "", "inner": {"a": null}})
    );
}

#[tokio::test]
async fn a_repeated_failed_call_is_answered_from_the_cache() {
    // A call is cached if it found nothing or failed for a lasting reason. The code -32602 and the
    // status 422 blame the request, and an error's text counts as lasting unless it suggests
    // otherwise.
    let invalid_params = json!({"rpc": -32602});
    let not_worth_repeating = [
        json!({"error": "no such repo"}),
        invalid_params,
        json!({"rows": 0}),
        json!({"status": 422}),
    ];
    for arguments in not_worth_repeating {
        let harness = TestHarness::new(&[]).await;
        harness
            .run((0..4).map(|_| db_get(arguments.clone())))
            .await
            .unwrap();
        let results = harness.results();
        assert_eq!(harness.tool_call_count(), 1, "{results:?}");
        assert_contains(&results[1], "already made");
        assert_contains(&results[1], &results[0]);
        // The third repeat in a row, which is the fourth call, also tells the model to stop.
        assert_lacks(&results[2], "Stop calling");
        assert_contains(&results[3], "Stop calling");
    }
}

#[tokio::test]
async fn a_transient_failure_is_not_cached() {
    // Each text has a phrase or an HTTP status that suggests a passing failure. The match ignores
    // case, and reads `_` as a space.
    let texts = [
        "429 try again in 6.9s",
        "upstream said 503",
        "RATE_LIMITED",
        "timed out",
        "connection reset",
    ];
    let mut failures = texts.map(|text| json!({"error": text})).to_vec();
    let internal_error = json!({"rpc": -32603});
    failures.extend([internal_error, json!({"status": 429})]);
    let failure_count = failures.len();
    let each_twice = failures
        .into_iter()
        .flat_map(|arguments| [db_get(arguments.clone()), db_get(arguments)]);

    let harness = TestHarness::new(&[]).await;
    harness.run(each_twice).await.unwrap();
    assert_eq!(harness.tool_call_count(), 2 * failure_count);
}

#[tokio::test]
async fn data_is_never_cached_and_the_cache_ends_with_its_delegation() {
    let harness = TestHarness::new(&[]).await;
    let script = || {
        [
            json!({"text": "a"}),
            json!({"text": "a"}),
            json!({"rows": 101}),
            json!({"rows": 101}),
            json!({"rows": 0}),
        ]
    };
    // Results with data are fetched each time. The empty result is cached, but it is asked for only
    // once in each delegation.
    harness.run(script().map(db_get)).await.unwrap();
    harness.run(script().map(db_get)).await.unwrap();
    assert_eq!(harness.tool_call_count(), 2 * script().len());
    // A repeat of a large result is not answered from the file that it was saved to either.
    assert!(harness.sandboxes.calls("read").is_empty());
}

#[tokio::test]
async fn the_sub_agent_has_five_operations_with_fixed_names() {
    let harness = TestHarness::new(&[]).await;
    let script = [
        tool_call("write_file", json!({"path": "d/a", "content": "abc"})),
        tool_call("preview_file", json!({"path": "d/a"})),
        tool_call("list_files", json!({"path": "d"})),
        tool_call("run_python", json!({"code": "1"})),
        tool_call("run_bash", json!({"cmd": "true"})),
        tool_call("preview_file", json!({"path": "b"})),
    ];
    harness.run(script).await.unwrap();
    // The fake sandbox echoes Python code, and prints nothing for a shell command.
    let expected = [
        "wrote 3 bytes to /home/user/d/a",
        "abc",
        "/home/user/d:\na (3 bytes)",
        "1",
        "[no output]",
    ];
    assert_eq!(harness.results()[..5], expected);
    assert_contains(&harness.results()[5], "not found");
    assert_eq!(harness.advertised_tools(), ["db__get"]);
}
