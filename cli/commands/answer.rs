//! `weir answer`: the questions of `weir run --ask`, from another terminal or a script.

use std::io;
use std::process::ExitCode;

use weir_advisor::{Answer, Call, Question};
use weir_text::plain;

use crate::supervisor::operator::client::Whereabouts;
use crate::{Failure, note, print};

#[derive(clap::Args)]
#[command(after_help = "\
With no arguments it lists the questions that wait, in all of your running supervisors.

Example:
  weir answer
  weir answer 3fa91c07 no 'use the mirror'")]
pub(crate) struct Args {
    /// The question
    #[arg(requires = "answer")]
    id: Option<String>,
    /// What becomes of the request
    answer: Option<Word>,
    /// With `no`, what the agent is told
    reason: Vec<String>,
    /// List the questions as a JSON array
    #[arg(long, conflicts_with = "id")]
    json: bool,
    #[command(flatten)]
    whereabouts: Whereabouts,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Word {
    /// Let it through
    Once,
    /// Let it through, and add a rule to the policy
    Always,
    /// Refuse it
    No,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        let found = self.whereabouts.snapshots("")?;
        let mut waiting = found.iter().flat_map(|(remote, all)| all.questions.iter().map(move |asked| (remote, asked)));
        let Some((id, word)) = self.id.zip(self.answer) else {
            let questions: Vec<_> = waiting.map(|(_, question)| question).collect();
            if self.json {
                print(io::stdout(), &format!("{}\n", serde_json::json!(questions)));
            } else if questions.is_empty() {
                note("no question waits");
            } else {
                print(io::stdout(), &questions.into_iter().map(describe).collect::<String>());
            }
            return Ok(ExitCode::SUCCESS);
        };
        let answer = match word {
            Word::No => Answer::No(self.reason.join(" ")),
            _ if !self.reason.is_empty() => return Err(Failure::new("only `no` takes a reason")),
            Word::Once => Answer::Once,
            Word::Always => Answer::Always,
        };
        let missing =
            || Failure::new(format_args!("no question {} waits; `weir answer` lists those that do", plain(&id)));
        let (remote, question) = waiting.find(|(_, question)| question.id == id).ok_or_else(missing)?;
        let done = remote.order(&Call::Answer { id, answer })?;
        print(io::stdout(), &format!("{}\n  {done}\n", plain(&question.asked)));
        Ok(ExitCode::SUCCESS)
    }
}

fn describe(question: &Question) -> String {
    let details: String = question.details().iter().map(|line| format!("  {line}\n")).collect();
    format!("{}  {} ({} s left)\n{details}", plain(&question.id), plain(&question.asked), question.seconds_left)
}
