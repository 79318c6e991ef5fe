//! These tests cover the model client: both wire formats, API keys, retries and malformed replies.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;
use weir_secrets::ExposeSecret;

use super::harness::{TestHarness, assert_contains, assert_lacks};
use super::mock_server::{MockResponse, db_get, json_response, text_reply};
use crate::host_environment::HostEnvironment;
use crate::model::parse_retry_after;
use crate::{Api, Secret};

/// Returns a 429 response that asks for a wait of `seconds`.
fn busy(seconds: u64) -> MockResponse {
    MockResponse::new(429, "slow down").with_header("retry-after", seconds)
}

#[tokio::test]
async fn a_busy_model_is_retried_as_retry_after_says() {
    let harness = TestHarness::new(&[]).await;
    let started = tokio::time::Instant::now();
    harness.run([busy(2)]).await.unwrap();
    assert!(started.elapsed() >= Duration::from_secs(2));

    // Three retries are allowed, so a fourth failure is final.
    harness.run(vec![busy(0); 3]).await.unwrap();
    assert_contains(
        harness.run(vec![busy(0); 4]).await.unwrap_err(),
        "status 429: slow down",
    );
    // A wait that would outlast the delegation's deadline fails at once.
    assert_contains(
        harness.run([busy(3600)]).await.unwrap_err(),
        "asks for a wait of 3600 s",
    );
    // A 503 is retried even without `Retry-After`.
    harness.run([MockResponse::new(503, "")]).await.unwrap();

    assert_eq!(
        parse_retry_after("Thu, 01 Jan 1970 00:00:09 GMT", UNIX_EPOCH),
        Some(Duration::from_secs(9))
    );
    assert_eq!(
        ["-1", "NaN", "1e99", "soon"].map(|value| parse_retry_after(value, UNIX_EPOCH)),
        [None; 4]
    );
}

#[tokio::test]
async fn a_client_error_is_quoted_briefly_without_the_key_and_not_retried() {
    let mut harness = TestHarness::new(&[]).await;
    harness.write_file("key", "sk-secret\n");
    harness.config.model.as_mut().unwrap().api_key = Some(Secret::File("key".into()));
    let body = json!({"error": {"message": format!("bad sk-secret\x1b{}", "z".repeat(500))}});
    let error = harness
        .run([MockResponse::new(401, body)])
        .await
        .unwrap_err();
    // The quote is cut at 200 characters, of which `bad [key] ` takes 10.
    assert_contains(
        &error,
        &format!("status 401: bad [key] {}…", "z".repeat(190)),
    );
    assert_eq!(harness.server.state().prompts.len(), 1);
    assert_contains(
        &harness.server.state().heads[0],
        "authorization: Bearer sk-secret\r\n",
    );

    // A redirect is not followed.
    let redirect = MockResponse::new(307, "").with_header("location", "/elsewhere");
    assert_contains(harness.run([redirect]).await.unwrap_err(), "status 307");
}

#[tokio::test]
async fn a_key_comes_from_a_file_or_a_command_and_is_bounded() {
    let harness = TestHarness::new(&[]).await;
    let host = HostEnvironment::new(&harness.config, &harness.limits);
    let command = |words: &[&str]| Secret::Command(words.iter().map(|&word| word.into()).collect());
    let max_bytes = harness.limits.size(weir_limits::delegate::SECRET_BYTES);
    for secret in [Secret::File("key".into()), command(&["cat", "key"])] {
        harness.write_file("key", &"k".repeat(max_bytes));
        assert_eq!(
            host.read_secret(&secret)
                .await
                .unwrap()
                .expose_secret()
                .len(),
            max_bytes
        );
        harness.write_file("key", &"k".repeat(max_bytes + 1));
        assert_contains(
            host.read_secret(&secret).await.unwrap_err(),
            "delegate.secret_bytes",
        );
    }
    assert_contains(
        host.read_secret(&command(&["false"])).await.unwrap_err(),
        "exit status: 1",
    );
}

#[tokio::test]
async fn a_reply_from_the_model_is_bounded() {
    let harness = TestHarness::new(&[("model.reply_bytes", "1KiB")]).await;
    let body = r#"{"choices":[{"message":{"content":"a"}}]}"#;
    let padded = |bytes| MockResponse::new(200, format!("{body:bytes$}"));
    harness.run([padded(1024)]).await.unwrap();
    assert_contains(
        harness.run([padded(1025)]).await.unwrap_err(),
        "model.reply_bytes",
    );
}

#[tokio::test]
async fn a_malformed_reply_names_its_cause_and_keeps_the_work() {
    let harness = TestHarness::new(&[]).await;
    let message = |message| json_response(json!({"choices": [{"message": message}]}));
    for (reply, cause) in [
        (MockResponse::new(200, "<html>"), "it is not JSON"),
        (json_response(json!([])), "it has no message"),
        (message(json!({"tool_calls": 1})), "not a list"),
        (
            message(json!({"tool_calls": [1, {"function": []}]})),
            "has no name",
        ),
        (text_reply(""), "it is empty"),
    ] {
        // The first call's result is large enough to be saved to a file, which the error must list.
        let error = harness
            .run([db_get(json!({"rows": 101})), reply])
            .await
            .unwrap_err();
        assert_contains(&error, cause);
        assert_contains(&error, "101 JSON rows");
    }
}

#[tokio::test]
async fn anthropic_gets_its_own_blocks_back_and_results_in_one_message() {
    // With two model calls allowed, the second prompt ends with a note about the budget.
    let mut harness = TestHarness::new(&[("delegate.model_calls", "2")]).await;
    harness.write_file("key", "sk-secret");
    let model = harness.config.model.as_mut().unwrap();
    model.api = Api::Anthropic;
    model.api_key = Some(Secret::File("key".into()));
    let blocks = json!([
        {"type": "thinking", "thinking": "hm", "signature": "signed"},
        {"type": "tool_use", "id": "a", "name": "db__get", "input": {"text": "one"}},
        {"type": "tool_use", "id": "b", "name": "db__get", "input": {"error": "two"}},
    ]);
    let script = [
        json_response(json!({"content": blocks})),
        json_response(json!({"content": [{"type": "text", "text": "answer"}]})),
    ];
    assert_eq!(harness.run(script).await.unwrap(), "answer");

    let messages = harness.last_prompt()["messages"].clone();
    assert_eq!(messages[1]["content"], blocks);
    let results = &messages[2]["content"];
    assert_eq!(
        results[0],
        json!({"type": "tool_result", "tool_use_id": "a", "content": "one", "is_error": false})
    );
    assert_eq!(results[1]["is_error"], true);
    // The API caches a prompt up to this marker. The note changes with each call, so it follows the
    // marker.
    assert_eq!(results[1]["cache_control"]["type"], "ephemeral");
    assert_contains(&results[2]["text"], "Budget");

    let head = harness.server.state().heads[0].clone();
    assert_contains(&head, "POST /v1/messages ");
    assert_contains(&head, "x-api-key: sk-secret");
    assert_lacks(&head, "authorization");
}
