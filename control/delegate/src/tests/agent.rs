//! The loop, and how it ends.

use serde_json::json;
use weir_store::Kind;

use super::far_end::{Answer, call, calls, get, ok, says};
use super::rig::{Rig, has, jump, lacks, until};
use crate::Task;

#[tokio::test]
async fn a_delegation_that_times_out_gives_its_receipts_and_work() {
    let rig = Rig::new(&[]).await;
    let running = rig.run([get(json!({"rows": 101})), get(json!({"text": "a finding"})), Answer::Never]);
    let (stopped, ()) = tokio::join!(running, async {
        until(|| rig.far.seen().prompts.len() == 3).await;
        jump(120).await;
    });
    let (stopped, receipts) = (stopped.unwrap_err(), rig.ledger(Kind::Receipt).await);
    for part in ["delegate.time", "waiting for the model", &receipts[0].subject, "101 JSON rows", "a finding"] {
        has(&stopped, part);
    }
    has(&rig.ledger(Kind::Episode).await[0].detail, "delegate.time");
    assert_eq!(rig.stored().await.unwrap(), "s1");
    assert_eq!(rig.sandboxes.states(), ["s1 suspended"]);
}

#[tokio::test]
async fn a_model_that_never_answers_is_stopped() {
    let rig = Rig::new(&[("delegate.model_calls", "3")]).await;
    assert_eq!(rig.run([get(json!({})), get(json!({}))]).await.unwrap(), "done");
    has(rig.prompt(), "this is your last reply");
    has(rig.run((0..4).map(|_| get(json!({})))).await.unwrap_err(), "delegate.model_calls");
    assert_eq!(rig.far.seen().prompts.len(), 3);
}

#[tokio::test]
async fn a_task_and_its_answer_are_bounded() {
    let rig =
        Rig::new(&[("delegate.task_bytes", "1KiB"), ("result.inline_bytes", "256"), ("model.reply_tokens", "16")])
            .await;
    has(rig.run_task(Task::new("t".repeat(1025)), []).await.unwrap_err(), "delegate.task_bytes");
    has(rig.run_task(Task::new(" "), []).await.unwrap_err(), "`task` is empty");
    assert!(rig.sandboxes.states().is_empty());
    let whole = "a".repeat(256);
    assert_eq!(rig.run_task(Task::new("t".repeat(1024)), [says(&whole)]).await.unwrap(), whole);
    assert_eq!(rig.run([says(&"a".repeat(257))]).await.unwrap(), whole + "\n[cut: 1 more bytes]");
    assert_eq!(rig.prompt()["max_completion_tokens"], 16);
    let cut = ok(json!({"choices": [{"message": {"content": "half"}, "finish_reason": "length"}]}));
    has(rig.run([cut]).await.unwrap(), "model.reply_tokens");
}

#[tokio::test]
async fn calls_run_side_by_side_and_are_bounded() {
    let rig = Rig::new(&[("delegate.calls_at_once", "3"), ("delegate.calls_per_reply", "4")]).await;
    let running = rig.run([calls((0..5).map(|n| ("db__get", json!({"text": n.to_string(), "wait": true}))))]);
    let (answer, ()) = tokio::join!(running, async {
        until(|| rig.fetches() >= 3).await;
        jump(5).await;
        assert_eq!(rig.fetches(), 3);
        rig.far.gate.add_permits(5);
    });
    answer.unwrap();
    assert_eq!(rig.results()[..4], ["0", "1", "2", "3"]);
    has(&rig.results()[4], "delegate.calls_per_reply");
    assert_eq!(rig.fetches(), 4);
}

#[tokio::test]
async fn malformed_calls_are_answered_and_then_given_up_on() {
    let rig = Rig::new(&[]).await;
    let three = || [get(json!("{not json")), call("run_python", json!({})), call("run_python", json!({"code": 1}))];
    rig.run(three()).await.unwrap();
    for (result, cause) in rig.results().iter().zip(["not a JSON object", "`code` is missing", "must be a string"]) {
        has(result, cause);
    }
    let script = [get(json!({"rows": 101}))].into_iter().chain(three()).chain([get(json!([]))]);
    let stopped = rig.run(script).await.unwrap_err();
    for part in ["delegate.malformed_replies", "not a JSON object", "/home/user/weir_results/db__get-"] {
        has(&stopped, part);
    }
}

#[tokio::test]
async fn null_arguments_are_dropped_and_other_empty_ones_are_kept() {
    let rig = Rig::new(&[]).await;
    rig.run([get(json!({"sort": null, "zero": 0, "no": false, "blank": "", "inner": {"a": null}}))]).await.unwrap();
    assert_eq!(
        rig.far.seen().calls[0]["arguments"],
        json!({"zero": 0, "no": false, "blank": "", "inner": {"a": null}})
    );
}

#[tokio::test]
async fn a_settled_call_is_answered_from_memory_until_told_to_stop() {
    for arguments in
        [json!({"error": "no such repo"}), json!({"rpc": -32602}), json!({"rows": 0}), json!({"status": 422})]
    {
        let rig = Rig::new(&[]).await;
        rig.run((0..4).map(|_| get(arguments.clone()))).await.unwrap();
        let results = rig.results();
        assert_eq!(rig.fetches(), 1, "{results:?}");
        has(&results[1], "already made");
        has(&results[1], &results[0]);
        lacks(&results[2], "Stop calling");
        has(&results[3], "Stop calling");
    }
}

#[tokio::test]
async fn a_failure_that_may_pass_runs_again() {
    let texts = ["429 try again in 6.9s", "upstream said 503", "RATE_LIMITED", "timed out", "connection reset"];
    let all =
        texts.map(|text| json!({"error": text})).into_iter().chain([json!({"rpc": -32603}), json!({"status": 429})]);
    let rig = Rig::new(&[]).await;
    rig.run(all.flat_map(|arguments| [get(arguments.clone()), get(arguments)])).await.unwrap();
    assert_eq!(rig.fetches(), 14);
}

#[tokio::test]
async fn no_result_is_cached_and_nothing_settled_outlives_its_delegation() {
    let rig = Rig::new(&[]).await;
    let script =
        || [json!({"text": "a"}), json!({"text": "a"}), json!({"rows": 101}), json!({"rows": 101}), json!({"rows": 0})];
    rig.run(script().map(get)).await.unwrap();
    rig.run(script().map(get)).await.unwrap();
    assert_eq!(rig.fetches(), 10);
    assert!(rig.sandboxes.calls("read").is_empty());
}

#[tokio::test]
async fn the_sub_agent_has_five_operations_with_fixed_names() {
    let rig = Rig::new(&[]).await;
    let script = [
        call("write_file", json!({"path": "d/a", "content": "abc"})),
        call("preview_file", json!({"path": "d/a"})),
        call("list_files", json!({"path": "d"})),
        call("run_python", json!({"code": "1"})),
        call("run_bash", json!({"cmd": "true"})),
        call("preview_file", json!({"path": "b"})),
    ];
    rig.run(script).await.unwrap();
    let expected = ["wrote 3 bytes to /home/user/d/a", "abc", "/home/user/d:\na (3 bytes)", "1", "[no output]"];
    assert_eq!(rig.results()[..5], expected);
    has(&rig.results()[5], "not found");
    assert_eq!(rig.bound(), ["db__get"]);
}
