//! `weir proposals`: reviewing the rules that agents have proposed at policy.local.

use std::io;
use std::process::ExitCode;

use weir_advisor::{OperatorRequest, OperatorResponse, Proposal, ProposalStatus};
use weir_daemon::operator::SupervisorClient;
use weir_daemon::paths::gateway_file;
use weir_text::escape_to_ascii;

use super::fleet;
use crate::args::SupervisorSelector;
use crate::error::CliError;
use crate::output::{note, print};

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir proposals ls
  weir proposals show 3fa91c07
  weir proposals reject 3fa91c07 --reason 'use the mirror'")]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    whereabouts: SupervisorSelector,
    /// Ask this machine's supervisors, even with WEIR_GATEWAY set
    #[arg(long, global = true)]
    local: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the proposals that wait, in all of your running supervisors
    #[command(alias = "list")]
    #[command(after_help = "Example:\n  weir proposals ls --all")]
    Ls {
        /// List those that have been decided too
        #[arg(long)]
        all: bool,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Say what a proposal would change, and what about it deserves care
    #[command(after_help = "Example:\n  weir proposals show 3fa91c07")]
    Show {
        /// As `ls` gives it
        id: String,
    },
    /// Put a proposal in force, and add it to the policy file
    #[command(after_help = "Example:\n  weir proposals approve 3fa91c07")]
    Approve {
        /// As `ls` gives it
        id: String,
    },
    /// Refuse a proposal
    #[command(after_help = "Example:\n  weir proposals reject 3fa91c07 --reason 'use the mirror'")]
    Reject {
        /// As `ls` gives it
        id: String,
        /// What the agent is told
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        reason: String,
    },
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        if !self.local && !self.whereabouts.is_explicit() && gateway_file().is_some() {
            return fleet::run(async |client| match self.command {
                Command::Ls { all: true, .. } => {
                    Err(CliError::new("a gateway keeps only the proposals that wait; add --local for --all"))
                }
                Command::Ls { json, .. } => fleet::proposals::list(client, json).await,
                Command::Show { id } => fleet::proposals::describe(client, id).await,
                Command::Approve { id } => fleet::proposals::decide(client, id, None).await,
                Command::Reject { id, reason } => fleet::proposals::decide(client, id, Some(reason)).await,
            });
        }
        let held =
            |(client, outcome)| (client, if let OperatorResponse::Proposals(all) = outcome { all } else { Vec::new() });
        let found: Vec<(SupervisorClient, Vec<Proposal>)> =
            self.whereabouts.call_each("", &OperatorRequest::Proposals)?.into_iter().map(held).collect();
        let mut every = found.iter().flat_map(|(client, all)| all.iter().map(move |proposal| (client, proposal)));
        let mut find = |id: &str| {
            let missing =
                || CliError::new(format_args!("no running supervisor has a proposal {}", escape_to_ascii(id)));
            every.find(|(_, proposal)| proposal.id == id).ok_or_else(missing)
        };
        let text = match self.command {
            Command::Ls { all, json } => format_list(
                &every.filter(|(_, proposal)| all || proposal.status == ProposalStatus::Pending).collect::<Vec<_>>(),
                json,
            ),
            Command::Show { id } => match find(&id)?.0.call_checked(&OperatorRequest::Show { id })? {
                OperatorResponse::Proposals(shown) => shown.iter().map(ToString::to_string).collect(),
                _ => String::new(),
            },
            Command::Approve { id } => {
                let (client, proposal) = find(&id)?;
                let message = client.execute(&OperatorRequest::Approve { id: id.clone() })?;
                let flags = proposal.review.flags.iter().map(|flag| format!("take care: {flag}"));
                let lines = proposal.review.changes.iter().cloned().chain(flags);
                format!("approved {id}: {message}\n")
                    + &lines.map(|line| format!("  {}\n", escape_to_ascii(&line))).collect::<String>()
            }
            Command::Reject { id, reason } => {
                format!(
                    "rejected {id}: {}\n",
                    find(&id)?.0.execute(&OperatorRequest::Reject { id: id.clone(), reason })?
                )
            }
        };
        print(io::stdout(), &text);
        Ok(ExitCode::SUCCESS)
    }
}

fn format_list(proposals: &[(&SupervisorClient, &Proposal)], json: bool) -> String {
    if json {
        let item = |(client, proposal): &(&SupervisorClient, &Proposal)| {
            let mut item = serde_json::json!(proposal);
            item["supervisor"] = client.id.as_str().into();
            item
        };
        return format!("{}\n", proposals.iter().map(item).collect::<serde_json::Value>());
    }
    if proposals.is_empty() {
        note("no proposal waits");
        return String::new();
    }
    let row = |[id, status, supervisor, flags, rest]: [&str; 5]| {
        format!("{id:8}  {status:8}  {supervisor:16}  {flags:5}  {rest}\n")
    };
    let rows = proposals.iter().map(|(client, proposal)| {
        let rest = format!("{}: {}", escape_to_ascii(&proposal.entry.name), proposal.destinations());
        let flags = proposal.review.flags.len().to_string();
        row([&escape_to_ascii(&proposal.id), &proposal.status.to_string(), &client.id, &flags, &rest])
    });
    [row(["ID", "STATUS", "SUPERVISOR", "FLAGS", "FOR"])].into_iter().chain(rows).collect()
}
