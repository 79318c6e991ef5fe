//! This module implements `weir answer`, which answers the questions of `weir run --ask` from
//! another terminal or a script.
//!
//! With `--ask`, a supervisor pauses each request that no rule allows. A *question* asks the user
//! whether to allow it.

use std::io;
use std::process::ExitCode;

use weir_advisor::{Answer, OperatorRequest, Question};
use weir_text::escape_to_ascii;

use crate::args::{ALL_SUPERVISORS, SupervisorSelector};
use crate::error::CliError;
use crate::output::{note, print};

/// The arguments of `weir answer`.
#[derive(clap::Args)]
#[command(after_help = "\
With no arguments, it lists the pending questions of all your running supervisors.

Example:
  weir answer
  weir answer 3fa91c07 no 'use the mirror'")]
pub(crate) struct Args {
    /// The id of the question to answer
    #[arg(requires = "answer")]
    id: Option<String>,
    /// What to do with the request
    answer: Option<AnswerArg>,
    /// The reason to give the agent, if the answer is `no`
    reason: Vec<String>,
    /// List the questions as a JSON array
    #[arg(long, conflicts_with = "id")]
    json: bool,
    #[command(flatten)]
    supervisors: SupervisorSelector,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum AnswerArg {
    /// Allow this request only
    Once,
    /// Allow the request, and add a rule for it to the policy
    Always,
    /// Deny the request
    No,
}

impl Args {
    /// Sends the answer to the supervisor that has the question, or lists the questions if no
    /// answer was given.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let snapshots = self.supervisors.snapshots(ALL_SUPERVISORS)?;
        let mut pending = snapshots.iter().flat_map(|(client, snapshot)| {
            snapshot
                .questions
                .iter()
                .map(move |question| (client, question))
        });
        let (Some(id), Some(choice)) = (self.id, self.answer) else {
            let questions: Vec<_> = pending.map(|(_, question)| question).collect();
            print_questions(&questions, self.json);
            return Ok(ExitCode::SUCCESS);
        };

        let answer = match choice {
            AnswerArg::No => Answer::No(self.reason.join(" ")),
            _ if !self.reason.is_empty() => return Err(CliError::new("only `no` takes a reason")),
            AnswerArg::Once => Answer::Once,
            AnswerArg::Always => Answer::Always,
        };
        let Some((client, question)) = pending.find(|(_, question)| question.id == id) else {
            let id = escape_to_ascii(&id);
            return Err(CliError::new(format!(
                "no question {id} waits; `weir answer` lists those that do"
            )));
        };

        let message = client.execute(&OperatorRequest::Answer { id, answer })?;
        print(
            io::stdout(),
            &format!("{}\n  {message}\n", escape_to_ascii(&question.request)),
        );
        Ok(ExitCode::SUCCESS)
    }
}

fn print_questions(questions: &[&Question], as_json: bool) {
    if as_json {
        print(io::stdout(), &format!("{}\n", serde_json::json!(questions)));
        return;
    }
    if questions.is_empty() {
        note("no question waits");
    }
    for question in questions {
        let id = escape_to_ascii(&question.id);
        let request = escape_to_ascii(&question.request);
        let details: String = question
            .details()
            .iter()
            .map(|line| format!("  {line}\n"))
            .collect();
        print(
            io::stdout(),
            &format!(
                "{id}  {request} ({} s left)\n{details}",
                question.seconds_left
            ),
        );
    }
}
