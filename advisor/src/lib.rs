//! From denials to rules.
//!
//! A denied request is reduced to a [`MissingRule`]. Under `--learn` needs are gathered, and under `--ask` each is held for a
//! person's [`Answer`]. An agent may also send a [`Proposal`] of its own. All three come to an [`EntryDraft`], which [`add`]
//! writes into the policy's text and a [`ChangeReview`] puts into plain words. Nothing here opens a file or a socket.

mod draft;
mod edit;
mod learn;
mod missing_rule;
mod operator;
mod review;
mod service;
mod submission;
#[cfg(test)]
mod tests;
mod text;
mod traffic;
mod view;
mod yaml_value;

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};

use tokio::sync::watch;
use tokio::time::Instant;
use weir_audit::Record;
use weir_limits::advisor::{HELD_REQUESTS, LOCAL_REQUESTS, POLLERS};
use weir_limits::lock;
use weir_limits::{Budget, Limits};
use weir_text::escape_to_ascii;

pub use crate::draft::{EndpointDraft, EntryDraft, RuleDraft};
pub use crate::edit::{AmendedPolicy, add_entry};
pub use crate::learn::LearnedPolicy;
use crate::learn::Learner;
pub use crate::missing_rule::MissingRule;
pub use crate::operator::{LimitGauge, OperatorRequest, OperatorResponse, StatusSnapshot};
pub use crate::review::{ChangeReview, OperatorContext};
pub use crate::service::policy_local::{LocalResponse, POLICY_LOCAL_HOST, denial_guidance};
pub use crate::service::proposals::{Proposal, ProposalStatus};
use crate::service::questions::Held;
pub use crate::service::questions::{Answer, Question};
pub use crate::submission::{Submission, is_forbidden_host};
pub use crate::text::counted;
use crate::traffic::Traffic;
pub use crate::traffic::{RecentDenial, TrafficCounts};
pub use crate::view::{Line, Tone, view, wrapped};

/// The policy in force, and the way to change it.
pub trait PolicyStore: Send + Sync + 'static {
    /// Its text, which is empty if there is no policy.
    fn text(&self) -> Arc<str>;
    /// Its file, if it has one.
    fn file(&self) -> Option<PathBuf>;
    /// What the operator has set beside it.
    fn operator_context(&self) -> OperatorContext;
    /// Would this text load?
    fn validate(&self, text: &str) -> Result<(), String>;
    /// Puts a text that a person has approved in force, and in the file.
    fn apply(&self, text: String) -> Pin<Box<dyn Future<Output = Result<(), String>> + Send + '_>>;
}

/// What becomes of traffic that no rule allows, if it is not simply denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdvisorMode {
    /// It goes on, and is noted.
    Learn,
    /// It is held for a person.
    Ask,
}

/// One supervisor's questions, proposals, learning and recent traffic.
pub struct Advisor {
    limits: Limits,
    started: Instant,
    book: OnceLock<Arc<dyn PolicyStore>>,
    mode: OnceLock<AdvisorMode>,
    traffic: Traffic,
    learner: Mutex<Learner>,
    questions: Mutex<Vec<Held>>,
    proposals: Mutex<Vec<Proposal>>,
    held: Budget,
    local_requests: Budget,
    pollers: Budget,
    /// Held from reading the policy's text until the changed text is in force.
    amending: tokio::sync::Mutex<()>,
    changed: watch::Sender<()>,
}

impl AdvisorMode {
    /// The flag that turns it on, which the audit log gives as the rule of what it lets through.
    pub fn flag(self) -> &'static str {
        match self {
            Self::Learn => "--learn",
            Self::Ask => "--ask",
        }
    }
}

impl Advisor {
    /// One that only watches, until it is given a book.
    pub fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            started: Instant::now(),
            book: OnceLock::new(),
            mode: OnceLock::new(),
            traffic: Traffic::new(limits),
            learner: Mutex::default(),
            questions: Mutex::default(),
            proposals: Mutex::default(),
            held: Budget::new(limits, HELD_REQUESTS),
            local_requests: Budget::new(limits, LOCAL_REQUESTS),
            pollers: Budget::new(limits, POLLERS),
            amending: tokio::sync::Mutex::default(),
            changed: watch::Sender::default(),
        }
    }

    /// Gives it the policy. Only the first call counts.
    pub fn set_policy_store(&self, book: impl PolicyStore) {
        let _ = self.book.set(Arc::new(book));
    }

    /// Turns a mode on. Only the first call counts.
    pub fn set_mode(&self, mode: AdvisorMode) {
        let _ = self.mode.set(mode);
    }

    /// The mode that is on.
    pub fn mode(&self) -> Option<AdvisorMode> {
        self.mode.get().copied()
    }

    /// Fires when a question or a proposal comes, goes or is decided.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Counts a decision, and keeps it if it is a denial.
    pub fn record(&self, record: &Record<'_>) {
        self.traffic.record(record);
    }

    /// Notes what was let through.
    pub fn learn(&self, need: &MissingRule) {
        lock(&self.learner).note(need, &self.limits);
    }

    /// The policy in force, with rules for all that has been noted.
    pub fn learned_policy(&self) -> Result<LearnedPolicy, String> {
        Ok(lock(&self.learner).finish(&**self.book()?))
    }

    fn book(&self) -> Result<&Arc<dyn PolicyStore>, String> {
        self.book.get().ok_or_else(|| "this supervisor's policy cannot be changed".into())
    }

    /// Runs `work` on a worker, since reading or compiling a large policy takes seconds. Such jobs share one key, so
    /// only one copy of the policy is made at a time.
    async fn with_book<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn PolicyStore) -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let book = Arc::clone(self.book()?);
        self.limits.workers().run(POLICY_LOCAL_HOST, move || work(&*book)).await.map_err(|busy| busy.to_string())?
    }

    /// Puts `text` in force, unless the policy is no longer the `base` that it was made from.
    async fn amend(&self, base: &str, text: String) -> Result<(), String> {
        let book = self.book()?;
        if *book.text() != *base {
            return Err("the policy changed while the rule was being added; try again".into());
        }
        book.apply(text).await
    }

    /// Where an approved rule has gone.
    pub fn approval_message(&self) -> String {
        match self.book.get().and_then(|book| book.file()) {
            Some(file) => format!("the rule is in force, and in {}", escape_to_ascii(&file.to_string_lossy())),
            None => "the rule is in force until this supervisor ends, as it has no policy file".into(),
        }
    }
}

/// Short enough to type. It is a name, and no secret.
fn new_id() -> String {
    format!("{:08x}", fastrand::u32(..))
}
