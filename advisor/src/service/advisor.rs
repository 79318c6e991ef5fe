//! This module defines the state of an [`Advisor`], and the access to the policy that all its
//! features share.
//!
//! Each supervisor has one advisor, which turns denials into policy rules. It learns them from
//! traffic (`--learn`), asks the operator questions (`--ask`), or takes proposals from the AI agent
//! in the sandbox.

use std::sync::{Arc, Mutex, OnceLock};

use tokio::sync::{oneshot, watch};
use tokio::time::Instant;
use weir_audit::Record;
use weir_limits::advisor::{HELD_REQUESTS, LOCAL_REQUESTS, POLLERS};
use weir_limits::{Budget, Limits, lock};
use weir_text::escape_to_ascii;

use crate::draft::EntryDraft;
use crate::error::AdvisorError;
use crate::learn::{LearnedPolicy, Learner};
use crate::missing_rule::MissingRule;
use crate::proposal::Proposal;
use crate::question::{Answer, Question};
use crate::store::PolicyStore;
use crate::traffic::RecentTraffic;

/// The advisor serves its API to the sandbox under this name, on port 80.
pub const POLICY_LOCAL_HOST: &str = "policy.local";

/// Says what happens to traffic that no rule allows. Without a mode, such traffic is denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdvisorMode {
    /// The traffic is allowed and recorded.
    Learn,
    /// The traffic waits for the operator's answer.
    Ask,
}

impl AdvisorMode {
    /// Returns the flag that turns the mode on. The audit log shows it as the rule for the traffic
    /// that the mode allows.
    pub fn flag(self) -> &'static str {
        match self {
            Self::Learn => "--learn",
            Self::Ask => "--ask",
        }
    }
}

/// Holds one supervisor's learned rules, questions, proposals and recent traffic.
pub struct Advisor {
    pub(super) limits: Limits,
    pub(super) started: Instant,
    store: OnceLock<Arc<dyn PolicyStore>>,
    mode: OnceLock<AdvisorMode>,
    pub(crate) traffic: RecentTraffic,
    learner: Mutex<Learner>,
    pub(super) questions: Mutex<Vec<PendingQuestion>>,
    pub(super) proposals: Mutex<Vec<Proposal>>,
    /// These budgets bound the waiting questions, the requests to policy.local, and its long polls.
    pub(super) question_budget: Budget,
    pub(super) local_request_budget: Budget,
    pub(super) long_poll_budget: Budget,
    /// Serializes changes to the policy. It is locked from reading the policy's text until the new
    /// text is applied.
    pub(super) amend_lock: tokio::sync::Mutex<()>,
    change_signal: watch::Sender<()>,
}

/// A question whose request is waiting for an answer.
pub(super) struct PendingQuestion {
    pub(super) question: Question,
    /// Holds the entry that [`Answer::Always`] adds, or `None` if no rule can express the request.
    pub(super) entry: Option<EntryDraft>,
    pub(super) deadline: Instant,
    pub(super) answer_sender: oneshot::Sender<Answer>,
}

impl Advisor {
    /// Creates an advisor. Until it is given a policy store, it only records traffic.
    pub fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            started: Instant::now(),
            store: OnceLock::new(),
            mode: OnceLock::new(),
            traffic: RecentTraffic::new(limits),
            learner: Mutex::default(),
            questions: Mutex::default(),
            proposals: Mutex::default(),
            question_budget: Budget::new(limits, HELD_REQUESTS),
            local_request_budget: Budget::new(limits, LOCAL_REQUESTS),
            long_poll_budget: Budget::new(limits, POLLERS),
            amend_lock: tokio::sync::Mutex::default(),
            change_signal: watch::Sender::default(),
        }
    }

    /// Gives the advisor access to the running policy. Calls after the first have no effect.
    pub fn set_policy_store(&self, store: impl PolicyStore) {
        self.store.get_or_init(|| Arc::new(store));
    }

    /// Turns on `--learn` or `--ask`. Calls after the first have no effect.
    pub fn set_mode(&self, mode: AdvisorMode) {
        self.mode.get_or_init(|| mode);
    }

    /// Returns the mode that is on, if any.
    pub fn mode(&self) -> Option<AdvisorMode> {
        self.mode.get().copied()
    }

    /// Returns a receiver that is notified whenever a question or a proposal is added, removed or
    /// decided.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.change_signal.subscribe()
    }

    /// Counts a decision for `weir top`, and stores it if it is a denial.
    pub fn record(&self, record: &Record<'_>) {
        self.traffic.record(record);
    }

    /// Records traffic that `--learn` has allowed.
    pub fn learn(&self, missing: &MissingRule) {
        lock(&self.learner).record(missing, &self.limits);
    }

    /// Returns the running policy with rules added for everything that was passed to
    /// [`Self::learn`].
    pub fn learned_policy(&self) -> Result<LearnedPolicy, AdvisorError> {
        Ok(lock(&self.learner).build_policy(self.store()?.as_ref()))
    }

    /// Returns the message that tells the operator where an approved rule has been saved.
    pub fn approval_message(&self) -> String {
        match self.store.get().and_then(|store| store.file()) {
            Some(file) => format!(
                "the rule is in force, and in {}",
                escape_to_ascii(&file.to_string_lossy())
            ),
            None => {
                "the rule is in force until this supervisor ends, as it has no policy file".into()
            }
        }
    }

    /// Wakes the receivers that [`Self::changes`] has returned.
    pub(super) fn notify_change(&self) {
        self.change_signal.send_replace(());
    }

    /// Returns the policy store, or an error if none has been set.
    pub(super) fn store(&self) -> Result<&Arc<dyn PolicyStore>, AdvisorError> {
        self.store.get().ok_or(AdvisorError::NoPolicyStore)
    }

    /// Runs `job` on a worker thread, because parsing or compiling a large policy takes seconds.
    ///
    /// All such jobs use the same queue key, so only one copy of the policy is being built at a
    /// time.
    pub(super) async fn run_on_worker<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn PolicyStore) -> Result<T, AdvisorError> + Send + 'static,
    ) -> Result<T, AdvisorError> {
        let store = Arc::clone(self.store()?);
        self.limits
            .workers()
            .run(POLICY_LOCAL_HOST, move || job(store.as_ref()))
            .await?
    }

    /// Applies `new_text`, provided that the running policy is still the `base_text` from which it
    /// was made.
    pub(super) async fn apply_policy(
        &self,
        base_text: &str,
        new_text: String,
    ) -> Result<(), AdvisorError> {
        let store = self.store()?;
        if *store.text() != *base_text {
            return Err(AdvisorError::PolicyChanged);
        }
        store.apply(new_text).await.map_err(AdvisorError::Store)
    }
}

/// Returns an id for a question or a proposal. It is short enough to type, and is not a secret.
pub(super) fn new_id() -> String {
    format!("{:08x}", fastrand::u32(..))
}
