//! This module implements `--ask`, under which a request that has no rule waits until the operator
//! answers.

use tokio::sync::oneshot;
use tokio::time::Instant;
use weir_limits::advisor::ANSWER_WAIT;
use weir_limits::{Deadline, Exceeded, lock};
use weir_text::escape_to_ascii;

use super::advisor::{Advisor, PendingQuestion, new_id};
use crate::draft::{EntryDraft, entry_key};
use crate::edit::add_entry;
use crate::error::AdvisorError;
use crate::learn::Learner;
use crate::missing_rule::MissingRule;
use crate::question::{Answer, Question};
use crate::review;
use crate::text::clipped;

const PROGRAM_COLUMNS: usize = 200;

/// Shows what [`Answer::Always`] would do to the policy.
#[derive(Default)]
struct RulePreview {
    added_lines: String,
    warnings: Vec<String>,
}

/// Removes a question when it is dropped, so that a timed-out or cancelled request leaves no
/// question behind.
struct QuestionGuard<'a> {
    advisor: &'a Advisor,
    id: String,
}

impl Drop for QuestionGuard<'_> {
    fn drop(&mut self) {
        self.advisor.remove_question(&self.id);
    }
}

impl Advisor {
    /// Asks the operator about denied traffic, and waits for the answer. Dropping the future
    /// withdraws the question.
    ///
    /// It fails if too many questions are waiting, or if no answer comes in time.
    pub async fn ask(&self, missing: &MissingRule, deny_reason: &str) -> Result<Answer, Exceeded> {
        let _permit = self.question_budget.try_acquire(1)?;
        let entry = self.draft_entry(missing);
        // Without a preview the operator can still answer `once` or `no`.
        let preview = self.preview(entry.clone()).await.unwrap_or_default();
        let question = Question {
            id: new_id(),
            request: escape_to_ascii(&missing.to_string()),
            program: clipped(
                &review::describe_program(&missing.requester.program),
                PROGRAM_COLUMNS,
            ),
            reason: escape_to_ascii(deny_reason),
            added_lines: preview.added_lines,
            warnings: preview.warnings,
            seconds_left: 0,
        };

        let timeout = Deadline::total(&self.limits, ANSWER_WAIT);
        let deadline = Instant::now() + timeout.remaining();
        let (answer_sender, answer_receiver) = oneshot::channel();
        let _guard = QuestionGuard {
            advisor: self,
            id: question.id.clone(),
        };
        lock(&self.questions).push(PendingQuestion {
            question,
            entry,
            deadline,
            answer_sender,
        });
        self.notify_change();

        let answer = timeout.run(answer_receiver).await?;
        // The sender is dropped only if the question is removed unanswered, which counts as a
        // denial.
        Ok(answer.unwrap_or(Answer::No(String::new())))
    }

    /// Returns the entry that `--learn` would write for this traffic alone, named after its host.
    fn draft_entry(&self, missing: &MissingRule) -> Option<EntryDraft> {
        let mut learner = Learner::default();
        learner.record(missing, &self.limits);
        let entry = learner.entries().pop()?;
        Some(EntryDraft {
            name: entry_key(missing.destination.host.as_str()),
            ..entry
        })
    }

    async fn preview(&self, entry: Option<EntryDraft>) -> Result<RulePreview, AdvisorError> {
        self.run_on_worker(move |store| {
            let amended = add_entry(&store.text(), &entry.ok_or(AdvisorError::NoRuleForRequest)?)?;
            let warnings = review::warnings(&amended, &store.operator_context());
            Ok(RulePreview {
                added_lines: amended.added,
                warnings,
            })
        })
        .await
    }

    /// Returns the waiting questions, the oldest first.
    pub fn questions(&self) -> Vec<Question> {
        let now = Instant::now();
        let with_time_left = |pending: &PendingQuestion| Question {
            seconds_left: (pending.deadline - now).as_secs(),
            ..pending.question.clone()
        };
        lock(&self.questions).iter().map(with_time_left).collect()
    }

    /// Answers the question `id`, and returns a message for the operator.
    ///
    /// If the rule for [`Answer::Always`] cannot be added, the question keeps waiting.
    pub async fn answer(&self, id: &str, answer: Answer) -> Result<String, AdvisorError> {
        let _amend_guard = self.amend_lock.lock().await;
        let entry = match lock(&self.questions)
            .iter()
            .find(|pending| pending.question.id == id)
        {
            Some(pending) => pending.entry.clone(),
            None => return Err(AdvisorError::UnknownQuestion(id.into())),
        };

        let message = match answer {
            Answer::Once => "allowed once".into(),
            Answer::No(_) => "refused".into(),
            Answer::Always => {
                let entry = entry.ok_or(AdvisorError::NoRuleForRequest)?;
                let base_text = self.store()?.text();
                let amended = self
                    .run_on_worker(move |store| Ok(add_entry(&store.text(), &entry)?))
                    .await?;
                self.apply_policy(&base_text, amended.text).await?;
                format!("allowed always: {}", self.approval_message())
            }
        };

        // The request may have timed out or been cancelled while the rule was being added.
        if let Some(pending) = self.remove_question(id) {
            let _ = pending.answer_sender.send(answer);
        }
        Ok(message)
    }

    fn remove_question(&self, id: &str) -> Option<PendingQuestion> {
        let removed = lock(&self.questions)
            .extract_if(.., |pending| pending.question.id == id)
            .next();
        self.notify_change();
        removed
    }
}
