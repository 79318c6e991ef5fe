//! One conversation, with all that it needs.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;
use weir_limits::{Layer, Limits, Settings};
use weir_store::{ConversationKey, ConversationRecord, LedgerEntry, LedgerKind, Store};

use super::fake_sandboxes::FakeSandboxes;
use super::mock_server::{MockResponse, MockServer};
use crate::{Config, Conversation, Delegator, Error, Task};

pub(super) struct TestHarness {
    pub(super) directory: TempDir,
    pub(super) server: MockServer,
    pub(super) sandboxes: FakeSandboxes,
    pub(super) config: Config,
    pub(super) limits: Limits,
}

pub(super) fn limits(overrides: &[(&str, &str)]) -> Limits {
    let mut settings = Settings::default();
    overrides.iter().for_each(|(id, value)| settings.set(Layer::Operator, id, value).unwrap());
    Limits::new(&settings)
}

pub(super) fn key(id: &str) -> ConversationKey {
    ConversationKey { deployment: "default".into(), owner: "ann".into(), id: id.into() }
}

/// Waits for what another task is about to do.
pub(super) async fn wait_until(condition: impl Fn() -> bool) {
    let started = tokio::time::Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120), "it never happened");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Moves the clock. It is not left paused, since it would then run ahead of real sockets and of the store's threads.
pub(super) async fn advance_clock(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

#[track_caller]
pub(super) fn assert_contains(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

#[track_caller]
pub(super) fn assert_lacks(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(!text.contains(part), "{part:?} is in: {text}");
}

impl TestHarness {
    /// `db__get` is the one core tool.
    pub(super) async fn new(overrides: &[(&str, &str)]) -> Self {
        let (directory, server) = (tempfile::tempdir().unwrap(), MockServer::start().await);
        let url = &server.url;
        let text = format!(
            "core_tools = ['db__get']\nmodel = {{ api = 'openai', base_url = '{url}/v1', name = 'm' }}\n\
             tool_server = [{{ name = 'db', url = '{url}/mcp' }}]"
        );
        let config = Config { file: Some(directory.path().join("config.toml")), ..toml::from_str(&text).unwrap() };
        Self { directory, server, sandboxes: FakeSandboxes::default(), config, limits: limits(overrides) }
    }

    pub(super) fn write_file(&self, name: &str, text: &str) {
        let path = self.directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub(super) fn add_skill(&mut self, name: &str, front: &str) {
        self.config.skills = vec!["skills".into()];
        let text = format!("---\nname: {name}\ndescription: About {name}\n{front}\n---\nDo {name} on $ARGUMENTS.");
        self.write_file(&format!("skills/{name}/SKILL.md"), &text);
    }

    /// Each has its own connections and locks, as another process would.
    pub(super) async fn open(&self) -> Result<Delegator, Error> {
        Delegator::open(self.config.clone(), &self.limits, self.directory.path(), Arc::new(self.sandboxes.clone()))
            .await
    }

    pub(super) async fn conversation(&self) -> Conversation {
        self.open().await.unwrap().conversation("ann", "t").unwrap()
    }

    /// A whole turn that leaves `id` with a suspended sandbox.
    pub(super) async fn run_turn(&self, id: &str) {
        let turn = self.open().await.unwrap().conversation("ann", id).unwrap().begin().await.unwrap();
        turn.write_file("kept.txt", b"kept", None).await.unwrap();
        turn.end().await.unwrap();
    }

    pub(super) async fn run(&self, script: impl IntoIterator<Item = MockResponse>) -> Result<String, Error> {
        self.run_task(Task::new("the task"), script).await
    }

    /// A whole turn of one delegation. When its script runs out, the model says "done".
    pub(super) async fn run_task(
        &self,
        task: Task,
        script: impl IntoIterator<Item = MockResponse>,
    ) -> Result<String, Error> {
        self.server.state().script = script.into_iter().collect();
        self.server.state().prompts.clear();
        let turn = self.conversation().await.begin().await.unwrap();
        let answer = turn.delegate(&task, &|_| {}).await;
        turn.end().await.unwrap();
        answer
    }

    pub(super) fn last_prompt(&self) -> Value {
        self.server.state().prompts.last().unwrap().clone()
    }

    /// The model's first message.
    pub(super) fn first_message(&self) -> String {
        self.last_prompt()["messages"][1]["content"].as_str().unwrap().into()
    }

    /// The results in the last prompt.
    pub(super) fn results(&self) -> Vec<String> {
        let prompt = self.last_prompt();
        let results = prompt["messages"].as_array().unwrap().iter().filter(|message| message["role"] == "tool");
        results.map(|message| message["content"].as_str().unwrap().into()).collect()
    }

    pub(super) fn receipt(&self, index: usize) -> Value {
        let receipt: Value = serde_json::from_str(&self.results()[index]).unwrap();
        assert_eq!(receipt["status"], "too_large_to_return");
        receipt
    }

    /// The tools in the last prompt, after the sandbox's five.
    pub(super) fn advertised_tools(&self) -> Vec<String> {
        let prompt = self.last_prompt();
        prompt["tools"].as_array().unwrap()[5..]
            .iter()
            .map(|tool| tool["function"]["name"].as_str().unwrap().into())
            .collect()
    }

    pub(super) fn tool_call_count(&self) -> usize {
        self.server.state().calls.len()
    }

    pub(super) async fn store(&self) -> Store {
        Store::open(None, self.directory.path(), &Limits::default()).await.unwrap()
    }

    pub(super) async fn record(&self, id: &str) -> Option<ConversationRecord> {
        self.store().await.conversation(&key(id)).await.unwrap()
    }

    /// The sandbox's id, as a new connection reads it.
    pub(super) async fn stored_sandbox(&self) -> Option<String> {
        self.record("t").await?.sandbox.map(|sandbox| sandbox.id)
    }

    pub(super) async fn ledger(&self, kind: LedgerKind) -> Vec<LedgerEntry> {
        self.store().await.ledger(&key("t"), kind).await.unwrap()
    }
}
