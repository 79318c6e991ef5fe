//! This module sets up everything that a test of one conversation needs, and has the tests' shared
//! assertions.
//!
//! Unless a test says otherwise, the conversation is `t` and its owner is `ann`.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;
use weir_limits::{Layer, Limit, Limits, Settings};
use weir_store::{ConversationKey, ConversationRecord, LedgerEntry, LedgerKind, Store};

use super::fake_sandboxes::FakeSandboxes;
use super::mock_server::{MockResponse, MockServer};
use crate::{Config, Conversation, Delegator, Error, Task, Turn};

/// The number of sandbox tools, which come first in every prompt's list of tools.
const SANDBOX_TOOL_COUNT: usize = 5;

/// A configuration whose model and tool server are a [`MockServer`], with fake sandboxes and a real
/// store.
pub(super) struct TestHarness {
    /// A temporary directory that serves as both the state directory and the operator file's
    /// directory.
    pub(super) directory: TempDir,
    pub(super) server: MockServer,
    pub(super) sandboxes: FakeSandboxes,
    pub(super) config: Config,
    pub(super) limits: Limits,
}

/// Returns the default limits, with each `(id, value)` in `overrides` applied.
pub(super) fn limits(overrides: &[(&str, &str)]) -> Limits {
    let mut settings = Settings::default();
    for (id, value) in overrides {
        settings.set(Layer::Operator, id, value).unwrap();
    }
    Limits::new(&settings)
}

pub(super) fn key(id: &str) -> ConversationKey {
    ConversationKey {
        deployment: "default".into(),
        owner: "ann".into(),
        id: id.into(),
    }
}

/// Polls until another task makes `condition` true.
pub(super) async fn wait_until(condition: impl Fn() -> bool) {
    let started = tokio::time::Instant::now();
    while !condition() {
        assert!(
            started.elapsed() < Duration::from_secs(120),
            "the condition never became true"
        );
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Returns the default value of a timeout, in seconds.
pub(super) fn default_seconds(timeout: Limit) -> u64 {
    Limits::default().time(timeout).as_secs()
}

/// Moves tokio's clock forward. The clock is not left paused, because it would then run ahead of
/// real sockets and of the store's threads.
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
    /// Creates a harness with the given limits. Its tool server is called `db`, and `db__get` is
    /// the only core tool.
    pub(super) async fn new(overrides: &[(&str, &str)]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let server = MockServer::start().await;
        let url = &server.url;
        let text = format!(
            "core_tools = ['db__get']\n\
             model = {{ api = 'openai', base_url = '{url}/v1', name = 'm' }}\n\
             tool_server = [{{ name = 'db', url = '{url}/mcp' }}]"
        );
        let config = Config {
            file: Some(directory.path().join("config.toml")),
            ..toml::from_str(&text).unwrap()
        };
        Self {
            directory,
            server,
            sandboxes: FakeSandboxes::default(),
            config,
            limits: limits(overrides),
        }
    }

    /// Writes a file on the host, in the operator file's directory.
    pub(super) fn write_file(&self, name: &str, text: &str) {
        let path = self.directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Configures a skill called `name`, with `extra_front_matter` added to its `SKILL.md`.
    pub(super) fn add_skill(&mut self, name: &str, extra_front_matter: &str) {
        self.config.skills = vec!["skills".into()];
        let text = format!(
            "---\nname: {name}\ndescription: About {name}\n{extra_front_matter}\n---\n\
             Do {name} on $ARGUMENTS."
        );
        self.write_file(&format!("skills/{name}/SKILL.md"), &text);
    }

    /// Opens a new delegator. Each has its own connections and locks, as another process would.
    pub(super) async fn open(&self) -> Result<Delegator, Error> {
        Delegator::open(
            self.config.clone(),
            &self.limits,
            self.directory.path(),
            Arc::new(self.sandboxes.clone()),
        )
        .await
    }

    pub(super) async fn conversation(&self) -> Conversation {
        self.open().await.unwrap().conversation("ann", "t").unwrap()
    }

    /// Begins a turn through a new delegator.
    pub(super) async fn begin_turn(&self) -> Turn {
        self.conversation().await.begin().await.unwrap()
    }

    /// Runs a whole turn of the conversation `id`, which leaves it with a suspended sandbox that
    /// holds `kept.txt`.
    pub(super) async fn run_turn(&self, id: &str) {
        let turn = self
            .open()
            .await
            .unwrap()
            .conversation("ann", id)
            .unwrap()
            .begin()
            .await
            .unwrap();
        turn.write_file("kept.txt", b"kept", None).await.unwrap();
        turn.end().await.unwrap();
    }

    /// Calls [`run_task`](Self::run_task) with the task "the task".
    pub(super) async fn run(
        &self,
        script: impl IntoIterator<Item = MockResponse>,
    ) -> Result<String, Error> {
        self.run_task(Task::new("the task"), script).await
    }

    /// Runs a whole turn with one delegation. The model replies with each item of `script`, and
    /// then with "done".
    pub(super) async fn run_task(
        &self,
        task: Task,
        script: impl IntoIterator<Item = MockResponse>,
    ) -> Result<String, Error> {
        self.server.state().script = script.into_iter().collect();
        self.server.state().prompts.clear();
        let turn = self.begin_turn().await;
        let answer = turn.delegate(&task, &|_| {}).await;
        turn.end().await.unwrap();
        answer
    }

    /// Returns the body of the last request to the model.
    pub(super) fn last_prompt(&self) -> Value {
        self.server.state().prompts.last().unwrap().clone()
    }

    /// Returns the first user message of the last prompt.
    pub(super) fn first_message(&self) -> String {
        self.last_prompt()["messages"][1]["content"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Returns the tool results in the last prompt.
    pub(super) fn results(&self) -> Vec<String> {
        let prompt = self.last_prompt();
        let results = prompt["messages"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|message| message["role"] == "tool");
        results
            .map(|message| message["content"].as_str().unwrap().into())
            .collect()
    }

    /// Asserts that the last prompt has one tool result for each of `parts`, and that each contains
    /// its part.
    #[track_caller]
    pub(super) fn assert_results_contain(&self, parts: &[&str]) {
        let results = self.results();
        assert_eq!(results.len(), parts.len(), "{results:?}");
        for (result, part) in results.iter().zip(parts) {
            assert_contains(result, part);
        }
    }

    /// Returns the tool result at `index`, which must be a receipt.
    pub(super) fn receipt(&self, index: usize) -> Value {
        let receipt: Value = serde_json::from_str(&self.results()[index]).unwrap();
        assert_eq!(receipt["status"], "too_large_to_return");
        receipt
    }

    /// Returns the names of the tools in the last prompt, except for the sandbox's.
    pub(super) fn advertised_tools(&self) -> Vec<String> {
        let prompt = self.last_prompt();
        let tools = prompt["tools"].as_array().unwrap()[SANDBOX_TOOL_COUNT..].iter();
        tools
            .map(|tool| tool["function"]["name"].as_str().unwrap().into())
            .collect()
    }

    /// Returns the number of tool calls that have reached the tool server.
    pub(super) fn tool_call_count(&self) -> usize {
        self.server.state().calls.len()
    }

    /// Opens a new connection to the store.
    pub(super) async fn store(&self) -> Store {
        Store::open(None, self.directory.path(), &Limits::default())
            .await
            .unwrap()
    }

    pub(super) async fn record(&self, id: &str) -> Option<ConversationRecord> {
        self.store().await.conversation(&key(id)).await.unwrap()
    }

    /// Returns the sandbox id in the conversation's stored record.
    pub(super) async fn stored_sandbox(&self) -> Option<String> {
        self.record("t").await?.sandbox.map(|sandbox| sandbox.id)
    }

    pub(super) async fn ledger(&self, kind: LedgerKind) -> Vec<LedgerEntry> {
        self.store().await.ledger(&key("t"), kind).await.unwrap()
    }
}
