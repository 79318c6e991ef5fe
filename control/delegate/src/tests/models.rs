//! The two wire formats, keys and retries.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use super::far_end::{Answer, get, ok, says};
use super::rig::{Rig, has, lacks};
use crate::model::retry_after;
use crate::secret::Host;
use crate::{Api, Secret};

fn busy(wait: &'static str) -> Answer {
    Answer::Http(429, wait, "slow down".into())
}

#[tokio::test]
async fn a_busy_model_is_tried_again_when_it_says() {
    let rig = Rig::new(&[]).await;
    let began = tokio::time::Instant::now();
    rig.run([busy("retry-after: 2\r\n")]).await.unwrap();
    assert!(began.elapsed() >= Duration::from_secs(2));
    rig.run((0..3).map(|_| busy("retry-after: 0\r\n"))).await.unwrap();
    has(rig.run((0..4).map(|_| busy("retry-after: 0\r\n"))).await.unwrap_err(), "status 429: slow down");
    has(rig.run([busy("retry-after: 3600\r\n")]).await.unwrap_err(), "asks for a wait of 3600 s");
    rig.run([Answer::Http(503, "", String::new())]).await.unwrap();

    assert_eq!(retry_after("Thu, 01 Jan 1970 00:00:09 GMT", UNIX_EPOCH), Some(Duration::from_secs(9)));
    assert_eq!(["-1", "NaN", "1e99", "soon"].map(|value| retry_after(value, UNIX_EPOCH)), [None; 4]);
}

#[tokio::test]
async fn a_refusal_is_quoted_briefly_without_the_key_and_not_retried() {
    let mut rig = Rig::new(&[]).await;
    rig.write("key", "sk-secret\n");
    rig.config.model.as_mut().unwrap().api_key = Some(Secret::File("key".into()));
    let body = json!({"error": {"message": format!("bad sk-secret\x1b{}", "z".repeat(500))}});
    let stopped = rig.run([Answer::Http(401, "", body.to_string())]).await.unwrap_err();
    has(&stopped, &format!("status 401: bad [key] {}…", "z".repeat(190)));
    assert_eq!(rig.far.seen().prompts.len(), 1);
    has(&rig.far.seen().heads[0], "authorization: Bearer sk-secret\r\n");

    has(rig.run([Answer::Http(307, "location: /elsewhere\r\n", String::new())]).await.unwrap_err(), "status 307");
}

#[tokio::test]
async fn a_key_comes_from_a_file_or_a_command_and_is_bounded() {
    let rig = Rig::new(&[]).await;
    let host = Host::new(&rig.config, &rig.limits);
    let command = |words: &[&str]| Secret::Command(words.iter().map(|&word| word.into()).collect());
    for secret in [Secret::File("key".into()), command(&["cat", "key"])] {
        rig.write("key", &"k".repeat(16_384));
        assert_eq!(host.read(&secret).await.unwrap().len(), 16_384);
        rig.write("key", &"k".repeat(16_385));
        has(host.read(&secret).await.unwrap_err(), "delegate.secret_bytes");
    }
    has(host.read(&command(&["false"])).await.unwrap_err(), "exit status: 1");
}

#[tokio::test]
async fn a_reply_from_the_model_is_bounded() {
    let rig = Rig::new(&[("model.reply_bytes", "1KiB")]).await;
    let padded = |bytes| Answer::Http(200, "", format!("{:bytes$}", r#"{"choices":[{"message":{"content":"a"}}]}"#));
    rig.run([padded(1024)]).await.unwrap();
    has(rig.run([padded(1025)]).await.unwrap_err(), "model.reply_bytes");
}

#[tokio::test]
async fn a_malformed_reply_names_its_fault_and_keeps_the_work() {
    let rig = Rig::new(&[]).await;
    let message = |message| ok(json!({"choices": [{"message": message}]}));
    for (reply, fault) in [
        (Answer::Http(200, "", "<html>".into()), "it is not JSON"),
        (ok(json!([])), "it has no message"),
        (message(json!({"tool_calls": 1})), "not a list"),
        (message(json!({"tool_calls": [1, {"function": []}]})), "has no name"),
        (says(""), "it is empty"),
    ] {
        let stopped = rig.run([get(json!({"rows": 101})), reply]).await.unwrap_err();
        has(&stopped, fault);
        has(&stopped, "101 JSON rows");
    }
}

#[tokio::test]
async fn anthropic_gets_its_own_blocks_back_and_results_in_one_message() {
    let mut rig = Rig::new(&[("delegate.model_calls", "2")]).await;
    rig.write("key", "sk-secret");
    let model = rig.config.model.as_mut().unwrap();
    (model.api, model.api_key) = (Api::Anthropic, Some(Secret::File("key".into())));
    let blocks = json!([
        {"type": "thinking", "thinking": "hm", "signature": "signed"},
        {"type": "tool_use", "id": "a", "name": "db__get", "input": {"text": "one"}},
        {"type": "tool_use", "id": "b", "name": "db__get", "input": {"error": "two"}},
    ]);
    let script = [ok(json!({"content": blocks})), ok(json!({"content": [{"type": "text", "text": "answer"}]}))];
    assert_eq!(rig.run(script).await.unwrap(), "answer");
    let (messages, head) = (rig.prompt()["messages"].clone(), rig.far.seen().heads[0].clone());
    assert_eq!(messages[1]["content"], blocks);
    let results = &messages[2]["content"];
    assert_eq!(results[0], json!({"type": "tool_result", "tool_use_id": "a", "content": "one", "is_error": false}));
    assert_eq!((&results[1]["is_error"], &results[1]["cache_control"]["type"]), (&json!(true), &json!("ephemeral")));
    has(&results[2]["text"], "Budget");
    has(&head, "POST /v1/messages ");
    has(&head, "x-api-key: sk-secret");
    lacks(&head, "authorization");
}
