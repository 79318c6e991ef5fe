//! These tests cover when a tool's result is saved to a file, and what its receipt says.
//!
//! By default a result is saved if it has more than 100 rows or 50,000 bytes. The model then gets a
//! *receipt*, which describes the file.

use serde_json::{Value, json};
use weir_limits::Limits;
use weir_store::LedgerKind;

use super::harness::{TestHarness, assert_contains, assert_lacks};
use super::mock_server::{db_get, tool_call};
use crate::Task;
use crate::agent::receipt::Receipt;

/// Returns the receipt for `result`, as if it had been saved at `/f`.
fn receipt(result: &Value) -> Value {
    serde_json::to_value(Receipt::new("/f", &result.to_string(), &Limits::default())).unwrap()
}

/// Returns the content of the file that the tool result at `index` was saved to.
fn saved_file(harness: &TestHarness, index: usize) -> String {
    harness
        .sandboxes
        .file(harness.receipt(index)["saved_to"].as_str().unwrap())
}

#[tokio::test]
async fn a_result_goes_to_a_file_one_past_either_bound() {
    let harness = TestHarness::new(&[]).await;
    let sizes = [
        json!({"rows": 100}),
        json!({"rows": 101}),
        json!({"bytes": 50_000}),
        json!({"bytes": 50_001}),
    ];
    for (size, to_file) in sizes.into_iter().zip([false, true, false, true]) {
        harness.run([db_get(size)]).await.unwrap();
        assert_eq!(
            harness.results()[0].contains("too_large_to_return"),
            to_file
        );
    }
    assert_eq!(saved_file(&harness, 0), "x".repeat(50_001));
}

#[tokio::test]
async fn rows_alone_send_a_result_to_a_file_in_structured_content_too() {
    let harness = TestHarness::new(&[]).await;
    harness
        .run([db_get(json!({"structured": {"items": vec![0; 101]}}))])
        .await
        .unwrap();
    assert_eq!(harness.receipt(0)["rows"], 101);
    assert_eq!(harness.receipt(0)["rows_at"], "items");
    // The file is far below the limit in bytes, so only its rows can have caused it to be saved.
    assert!(saved_file(&harness, 0).len() < 300);
}

#[tokio::test]
async fn the_model_cannot_choose_to_save_a_result() {
    let harness = TestHarness::new(&[]).await;
    harness
        .run([db_get(json!({"save_to_path": "/home/user/x"}))])
        .await
        .unwrap();
    // The five sandbox tools come first. `db__get` follows, and weir has added no parameter to its
    // schema.
    assert_eq!(
        harness.last_prompt()["tools"][5]["function"]["parameters"],
        json!({"type": "object"})
    );
    assert_eq!(harness.results(), ["fine"]);
    assert!(harness.sandboxes.calls("write").is_empty());
}

#[tokio::test]
async fn small_results_go_to_files_once_the_budget_is_spent() {
    // The four results take 100, 100, 1 and 1 tokens. A budget of 0 means no limit.
    // A result is saved if it takes the total past the budget, so the first two just fit in 200.
    for (budget, files) in [("200", 2), ("201", 1), ("0", 0)] {
        let harness = TestHarness::new(&[("result.inline_tokens", budget)]).await;
        harness
            .run([400, 400, 4, 4].map(|bytes| db_get(json!({"bytes": bytes}))))
            .await
            .unwrap();
        assert_eq!(harness.sandboxes.calls("write").len(), files);
        assert_lacks(&harness.results()[1], "too_large");

        // The next delegation has a new budget.
        harness.run([db_get(json!({"bytes": 4}))]).await.unwrap();
        assert_eq!(harness.results(), ["xxxx"]);
    }
}

#[tokio::test]
async fn result_files_are_under_the_home_whatever_the_tool_is_called() {
    // A saved file is named after its tool, whose name the server chooses.
    let harness = TestHarness::new(&[]).await;
    harness
        .server
        .state()
        .extra_tools
        .push("../../tmp/x".into());
    let task = Task {
        tools: vec!["db__../../tmp/x".into()],
        ..Task::new("t")
    };
    harness
        .run_task(task, [tool_call("db__../../tmp/x", json!({"rows": 101}))])
        .await
        .unwrap();
    let receipt = harness.receipt(0);
    assert_lacks(
        receipt["saved_to"]
            .as_str()
            .unwrap()
            .strip_prefix("/home/user/weir_results/")
            .unwrap(),
        "/",
    );
    assert_eq!(harness.server.state().calls[0]["name"], "../../tmp/x");
}

#[tokio::test]
async fn a_file_is_bounded_and_stays_whole_json() {
    let harness =
        TestHarness::new(&[("result.file_rows", "200"), ("result.file_bytes", "60000")]).await;
    let sizes = [
        json!({"rows": 200}),
        json!({"rows": 201}),
        json!({"bytes": 60_000}),
        json!({"bytes": 60_001}),
    ];
    harness.run(sizes.map(db_get)).await.unwrap();

    assert!(harness.receipt(0)["incomplete"].is_null());
    assert!(harness.receipt(2)["incomplete"].is_null());
    assert_contains(
        &harness.receipt(1)["incomplete"],
        "201 rows and the limit result.file_rows",
    );
    assert_contains(&harness.receipt(3)["incomplete"], "result.file_bytes");
    // Each oversized result is cut to the limit, which makes it equal to the one that just fitted.
    assert_eq!(saved_file(&harness, 1), saved_file(&harness, 0));
    assert_eq!(saved_file(&harness, 3), saved_file(&harness, 2));
}

#[tokio::test]
async fn a_result_that_cannot_be_saved_comes_back_cut_and_says_so() {
    let harness = TestHarness::new(&[]).await;
    harness.sandboxes.inner().fail = Some("write");
    harness.run([db_get(json!({"rows": 101}))]).await.unwrap();
    // The model gets the first 100 rows instead, whose ids end at 99.
    for part in [
        "could not be saved",
        r#"{"id":99}]}"#,
        "there were 101 rows",
    ] {
        assert_contains(&harness.results()[0], part);
    }
    assert!(harness.ledger(LedgerKind::Receipt).await.is_empty());
}

#[tokio::test]
async fn a_preview_cannot_pull_a_file_back_into_context() {
    // A preview shows 2,000 bytes by default, and this file has one more.
    let write = || {
        tool_call(
            "write_file",
            json!({"path": "a", "content": "y".repeat(2001)}),
        )
    };
    let reads = || ["preview_file", "read_file"].map(|tool| tool_call(tool, json!({"path": "a"})));
    let harness = TestHarness::new(&[]).await;
    harness
        .run(
            [write()]
                .into_iter()
                .chain(reads())
                .chain([db_get(json!({"bytes": 50_001}))]),
        )
        .await
        .unwrap();
    assert_eq!(
        harness.results()[1],
        "y".repeat(2000) + "\n[cut: 1 more bytes]"
    );
    // A sub-agent has no `read_file`, and the preview reads no more than it shows.
    assert_contains(&harness.results()[2], "there is no tool");
    assert_eq!(harness.sandboxes.calls("read"), ["read 2000 a"]);
    assert_eq!(harness.receipt(3)["head"], "x".repeat(2000));
    assert_eq!(harness.receipt(3)["lines"], 1);

    // A preview size of 0 gives the sub-agent `read_file` in place of `preview_file`.
    let harness = TestHarness::new(&[("result.preview_bytes", "0")]).await;
    harness
        .run([write()].into_iter().chain(reads()))
        .await
        .unwrap();
    assert_eq!(harness.results()[2], "y".repeat(2001));
}

#[test]
fn a_receipt_profiles_every_column_and_says_where_the_rows_are() {
    let rows = json!([{"epss": null, "level": "high"}, {"epss": 0.0068, "level": "low", "n": 1}]);
    let receipt = receipt(&json!({"data": 1, "results": rows}));

    // A column is described by every Python type that it has, and by its first value that is not
    // null. `missing` means that some row lacks the column.
    let columns =
        json!({"epss": "float|null = 0.0068", "level": "str = \"high\"", "n": "int|missing = 1"});
    assert_eq!(receipt["columns"], columns);
    assert_eq!(receipt["rows"], 2);
    assert_eq!(receipt["rows_at"], "results");
    assert!(receipt["sample"].is_null());
    assert_contains(&receipt["next_step"], "json.load(open('/f'))['results']");
}

#[test]
fn a_receipt_is_bounded_however_wide_the_rows() {
    // A receipt shows 64 columns, and 60 characters of each example, which includes the opening
    // quote.
    let row = |columns: usize| {
        (0..columns)
            .map(|n| (format!("c{n:03}"), "v".repeat(100)))
            .collect::<Value>()
    };
    assert!(receipt(&json!([row(64)]))["more_columns"].is_null());
    let wide = receipt(&json!([row(65)]));
    assert_eq!(wide["columns"].as_object().unwrap().len(), 64);
    assert_eq!(wide["more_columns"], 1);
    assert_eq!(
        wide["columns"]["c000"],
        format!("str = \"{}…", "v".repeat(59))
    );

    // Only the first 20 rows are profiled.
    let column_with_null_in_row = |null_row| {
        let rows = (1..=21).map(|row| {
            if row == null_row {
                json!({"a": null})
            } else {
                json!({"a": 1})
            }
        });
        receipt(&rows.collect())["columns"]["a"].clone()
    };
    assert_eq!(column_with_null_in_row(20), "int|null = 1");
    assert_eq!(column_with_null_in_row(21), "int = 1");
}

#[test]
fn rows_that_are_not_objects_get_a_sample() {
    let receipt = receipt(&json!([[1, 2], "b", 3]));
    // A sample is the first two rows.
    assert_eq!(receipt["sample"], json!([[1, 2], "b"]));
    assert_eq!(receipt["rows"], 3);
    assert!(receipt["columns"].is_null());
}
