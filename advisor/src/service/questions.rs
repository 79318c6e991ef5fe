//! Denied requests that are held until a person answers.

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::Instant;
use weir_limits::advisor::ANSWER_WAIT;
use weir_limits::{Deadline, Exceeded};
use weir_text::escape_to_ascii;

use crate::draft::EntryDraft;
use crate::learn::{Learner, key};
use crate::missing_rule::MissingRule;
use crate::text::clipped;
use crate::{Advisor, edit, lock, new_id, review};

const NO_RULE: &str = "no rule can name this request";

/// What a person is asked. Every text is printable ASCII.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Question {
    /// What `weir answer` knows it by.
    pub id: String,
    /// The request.
    pub asked: String,
    /// Who sent it.
    pub program: String,
    /// Why the policy denies it.
    pub why: String,
    /// The lines that `always` would add to the policy.
    pub always: String,
    /// What deserves a second look.
    pub flags: Vec<String>,
    /// Until it ends as a denial.
    pub seconds_left: u64,
}

/// What a person says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// This request goes on, and the next is asked about again.
    Once,
    /// The policy gains a rule.
    Always,
    /// It is refused, and the agent is shown the reason.
    No(String),
}

pub(crate) struct Held {
    question: Question,
    entry: Option<EntryDraft>,
    due: Instant,
    reply: oneshot::Sender<Answer>,
}

/// Withdraws the question, however its wait ends.
struct Asking<'a>(&'a Advisor, String);

impl Advisor {
    /// Waits for a person. Dropping the wait withdraws the question.
    pub async fn ask(&self, need: &MissingRule, why: &str) -> Result<Answer, Exceeded> {
        let _place = self.held.try_acquire(1)?;
        let mut learner = Learner::default();
        learner.note(need, &self.limits);
        let entry = learner.entries().pop().map(|entry| EntryDraft { name: key(need.to.host.as_str()), ..entry });
        let previewed = entry.clone();
        let preview = self.with_book(move |book| {
            let amended = edit::add_entry(&book.text(), &previewed.ok_or(NO_RULE)?)?;
            Ok((review::flags(&amended, &book.operator_context()), amended.added))
        });
        let (flags, always) = preview.await.unwrap_or_default();
        let question = Question {
            id: new_id(),
            asked: escape_to_ascii(&need.to_string()),
            program: clipped(&review::program(&need.who.program), 200),
            why: escape_to_ascii(why),
            always,
            flags,
            seconds_left: 0,
        };

        let deadline = Deadline::total(&self.limits, ANSWER_WAIT);
        let (_asking, (reply, answer)) = (Asking(self, question.id.clone()), oneshot::channel());
        lock(&self.questions).push(Held { question, entry, due: Instant::now() + deadline.remaining(), reply });
        self.changed.send_replace(());
        Ok(deadline.run(answer).await?.unwrap_or(Answer::No(String::new())))
    }

    /// Those that wait, the oldest first.
    pub fn questions(&self) -> Vec<Question> {
        let now = Instant::now();
        let shown = |held: &Held| Question { seconds_left: (held.due - now).as_secs(), ..held.question.clone() };
        lock(&self.questions).iter().map(shown).collect()
    }

    /// Gives a person's answer, and says what came of it. If `always` fails, the question still waits.
    pub async fn answer(&self, id: &str, answer: Answer) -> Result<String, String> {
        let _alone = self.amending.lock().await;
        let found = lock(&self.questions).iter().find(|held| held.question.id == id).map(|held| held.entry.clone());
        let entry = found.ok_or_else(|| format!("no question {} waits", escape_to_ascii(id)))?;
        let outcome = match answer {
            Answer::Once => "allowed once".into(),
            Answer::No(_) => "refused".into(),
            Answer::Always => {
                let (entry, base) = (entry.ok_or(NO_RULE)?, self.book()?.text());
                let amended = self.with_book(move |book| edit::add_entry(&book.text(), &entry)).await?;
                self.amend(&base, amended.text).await?;
                format!("allowed always: {}", self.approval_message())
            }
        };
        if let Some(held) = self.withdraw(id) {
            let _ = held.reply.send(answer);
        }
        Ok(outcome)
    }

    fn withdraw(&self, id: &str) -> Option<Held> {
        let held = lock(&self.questions).extract_if(.., |held| held.question.id == id).next();
        self.changed.send_replace(());
        held
    }
}

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        self.0.withdraw(&self.1);
    }
}

impl Question {
    /// All that a person needs in order to answer, but the request itself.
    pub fn details(&self) -> Vec<String> {
        let mut lines = vec![format!("from {}", self.program), format!("held because {}", self.why)];
        lines.extend(self.flags.iter().map(|flag| format!("take care: {flag}")));
        lines.extend((!self.always.is_empty()).then(|| "`always` adds:".into()));
        lines.extend(self.always.lines().map(|line| format!("  {line}")));
        lines.iter().map(|line| escape_to_ascii(line)).collect()
    }
}
