//! `weir answer`: the questions of `weir run --ask`, from another terminal or a script.

use std::io;
use std::process::ExitCode;

use weir_advisor::{Answer, OperatorRequest, Question};
use weir_text::escape_to_ascii;

use crate::args::SupervisorSelector;
use crate::error::CliError;
use crate::output::{note, print};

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
    answer: Option<AnswerArg>,
    /// With `no`, what the agent is told
    reason: Vec<String>,
    /// List the questions as a JSON array
    #[arg(long, conflicts_with = "id")]
    json: bool,
    #[command(flatten)]
    whereabouts: SupervisorSelector,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum AnswerArg {
    /// Let it through
    Once,
    /// Let it through, and add a rule to the policy
    Always,
    /// Refuse it
    No,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let snapshots = self.whereabouts.snapshots("")?;
        let mut waiting =
            snapshots.iter().flat_map(|(client, all)| all.questions.iter().map(move |asked| (client, asked)));
        let Some((id, choice)) = self.id.zip(self.answer) else {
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
        let answer = match choice {
            AnswerArg::No => Answer::No(self.reason.join(" ")),
            _ if !self.reason.is_empty() => return Err(CliError::new("only `no` takes a reason")),
            AnswerArg::Once => Answer::Once,
            AnswerArg::Always => Answer::Always,
        };
        let missing = || {
            CliError::new(format_args!("no question {} waits; `weir answer` lists those that do", escape_to_ascii(&id)))
        };
        let (client, question) = waiting.find(|(_, question)| question.id == id).ok_or_else(missing)?;
        let message = client.execute(&OperatorRequest::Answer { id, answer })?;
        print(io::stdout(), &format!("{}\n  {message}\n", escape_to_ascii(&question.asked)));
        Ok(ExitCode::SUCCESS)
    }
}

fn describe(question: &Question) -> String {
    let details: String = question.details().iter().map(|line| format!("  {line}\n")).collect();
    format!(
        "{}  {} ({} s left)\n{details}",
        escape_to_ascii(&question.id),
        escape_to_ascii(&question.asked),
        question.seconds_left
    )
}
