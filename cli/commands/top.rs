//! This module implements `weir top`, a live view of the traffic, denials and limits of one
//! supervisor (a sandbox's proxy).
//!
//! Under `weir run --ask`, the supervisor pauses each request that no rule allows. The view lists
//! those requests as *questions*, and the user can allow or deny each one.

mod interactive;
mod view;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use weir_advisor::{OperatorRequest, OperatorResponse, StatusSnapshot};
use weir_daemon::operator::SupervisorClient;
use weir_daemon::runtime::new_runtime;
use weir_text::escape_to_ascii;

use self::interactive::InteractiveView;
use crate::args::SupervisorSelector;
use crate::error::CliError;
use crate::output::{note, print};
use crate::terminal::{TerminalSize, terminal_size};

/// The arguments of `weir top`.
#[derive(clap::Args)]
#[command(after_help = "\
Keys: Tab or an arrow key selects a question. Then o allows the request once, a allows it
always, and n denies it. q quits.

Example:
  weir run --ask -- claude     # in one terminal
  weir top                     # in another")]
pub(crate) struct Args {
    /// The id of a supervisor or a sandbox, or a prefix of it [default: the only running
    /// supervisor]
    id: Option<String>,
    /// Print the whole view once and exit. This is the default when the output is not a terminal
    #[arg(long)]
    once: bool,
    /// Print the view's data once, as JSON
    #[arg(long, conflicts_with = "once")]
    json: bool,
    /// Print the supervisor's Prometheus metrics once. This works without --admin
    #[arg(long, conflicts_with_all = ["once", "json"])]
    metrics: bool,
    #[command(flatten)]
    supervisors: SupervisorSelector,
}

impl Args {
    /// Shows the selected supervisor, either once or interactively.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let (client, snapshot) = self.select_supervisor()?;
        if self.metrics {
            if let OperatorResponse::Metrics(page) =
                client.call_checked(&OperatorRequest::Metrics)?
            {
                print(io::stdout(), &page);
            }
        } else if self.json {
            print(io::stdout(), &format!("{}\n", serde_json::json!(snapshot)));
        } else if self.once || !io::stdin().is_terminal() || !io::stdout().is_terminal() {
            let unlimited_height = TerminalSize {
                height: usize::MAX,
                ..terminal_size()
            };
            let selected_question = None;
            let lines = view::render(&snapshot, unlimited_height, selected_question);
            print(
                io::stdout(),
                &lines
                    .into_iter()
                    .map(|line| line.text + "\n")
                    .collect::<String>(),
            );
        } else {
            let runtime = new_runtime()?;
            let result = runtime.block_on(InteractiveView::new(client, snapshot).run());
            // A blocking read of the keyboard is still in progress, so the runtime must not wait
            // for it.
            runtime.shutdown_background();
            if let Some(exit_reason) = result.map_err(CliError::cannot("show the view"))? {
                note(exit_reason);
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Returns the one running supervisor that matches the id, with its status. No match, or
    /// several, is an error.
    fn select_supervisor(&self) -> Result<(SupervisorClient, StatusSnapshot), CliError> {
        let mut matches = self
            .supervisors
            .snapshots(self.id.as_deref().unwrap_or_default())?;
        if matches.len() > 1 {
            let mut message = "name one of these, as in `weir top ID`:".to_owned();
            for (client, snapshot) in &matches {
                message += &format!("\n  {}  {}", client.id, escape_to_ascii(&snapshot.command));
            }
            return Err(CliError::new(message));
        }
        matches.pop().ok_or_else(|| match &self.id {
            Some(id) => CliError::new(format_args!(
                "no running supervisor's id starts with {}",
                escape_to_ascii(id)
            )),
            None => CliError::new(
                "no supervisor is running; start `weir run` or `weir proxy` first, or give its \
                 --state-dir",
            ),
        })
    }
}
