//! This module implements `weir proposals`, with which a person reviews the rules that agents have
//! proposed.
//!
//! An AI agent proposes a rule by calling `policy.local`, a host that its supervisor serves. The
//! command asks this machine's supervisors for their proposals, or the gateway if `WEIR_GATEWAY` is
//! set.

use std::io;
use std::process::ExitCode;

use weir_advisor::{OperatorRequest, OperatorResponse, Proposal, ProposalStatus};
use weir_daemon::operator::SupervisorClient;
use weir_daemon::paths::gateway_file;
use weir_text::escape_to_ascii;

use super::fleet::{self, GatewayConnection};
use crate::args::{ALL_SUPERVISORS, SupervisorSelector};
use crate::error::CliError;
use crate::output::{note, print};

/// The arguments of `weir proposals`.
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
    supervisors: SupervisorSelector,
    /// Ask this machine's supervisors, even if WEIR_GATEWAY is set
    #[arg(long, global = true)]
    local: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the pending proposals of all your running supervisors
    #[command(alias = "list")]
    #[command(after_help = "Example:\n  weir proposals ls --all")]
    Ls {
        /// Also list the proposals that have been approved or rejected
        #[arg(long)]
        all: bool,
        /// Print the list as a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Show what a proposal would change, with warnings about its risks
    #[command(after_help = "Example:\n  weir proposals show 3fa91c07")]
    Show {
        /// The id of the proposal, as `ls` shows it
        id: String,
    },
    /// Apply a proposal, and add it to the policy file
    #[command(after_help = "Example:\n  weir proposals approve 3fa91c07")]
    Approve {
        /// The id of the proposal, as `ls` shows it
        id: String,
    },
    /// Reject a proposal
    #[command(after_help = "Example:\n  weir proposals reject 3fa91c07 --reason 'use the mirror'")]
    Reject {
        /// The id of the proposal, as `ls` shows it
        id: String,
        /// The reason to give the agent
        #[arg(
            long,
            value_name = "TEXT",
            default_value = "",
            hide_default_value = true
        )]
        reason: String,
    },
}

/// A proposal, with the supervisor that has it.
struct LocalProposal<'a> {
    client: &'a SupervisorClient,
    proposal: &'a Proposal,
}

impl Args {
    /// Runs the subcommand against the gateway if there is one, and otherwise against this
    /// machine's supervisors.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        if !self.local && !self.supervisors.is_explicit() && gateway_file().is_some() {
            return fleet::run(async |gateway| self.command.run_at_gateway(gateway).await);
        }

        let responses = self
            .supervisors
            .call_each(ALL_SUPERVISORS, &OperatorRequest::Proposals)?;
        let mut proposals = Vec::new();
        for (client, response) in &responses {
            if let OperatorResponse::Proposals(list) = response {
                proposals.extend(
                    list.iter()
                        .map(|proposal| LocalProposal { client, proposal }),
                );
            }
        }
        print(io::stdout(), &self.command.run_locally(proposals)?);
        Ok(ExitCode::SUCCESS)
    }
}

impl Command {
    async fn run_at_gateway(self, gateway: &GatewayConnection) -> Result<(), CliError> {
        match self {
            Self::Ls { all: true, .. } => Err(CliError::new(
                "a gateway keeps only the proposals that wait; add --local for --all",
            )),
            Self::Ls { json, .. } => fleet::proposals::list(gateway, json).await,
            Self::Show { id } => fleet::proposals::describe(gateway, id).await,
            Self::Approve { id } => fleet::proposals::approve(gateway, id).await,
            Self::Reject { id, reason } => fleet::proposals::reject(gateway, id, reason).await,
        }
    }

    /// Runs the subcommand on the local supervisors' proposals, and returns the text to print.
    fn run_locally(self, mut proposals: Vec<LocalProposal<'_>>) -> Result<String, CliError> {
        match self {
            Self::Ls { all, json } => {
                proposals.retain(|local| all || local.proposal.status == ProposalStatus::Pending);
                Ok(if json {
                    format_json(&proposals)
                } else {
                    format_table(&proposals)
                })
            }
            Self::Show { id } => {
                let client = find(&proposals, &id)?.client;
                match client.call_checked(&OperatorRequest::Show { id })? {
                    OperatorResponse::Proposals(shown) => {
                        Ok(shown.iter().map(ToString::to_string).collect())
                    }
                    _ => Ok(String::new()),
                }
            }
            Self::Approve { id } => {
                let LocalProposal { client, proposal } = find(&proposals, &id)?;
                let message = client.execute(&OperatorRequest::Approve { id: id.clone() })?;
                let mut text = format!("approved {id}: {message}\n");
                for change in &proposal.review.changes {
                    text += &format!("  {}\n", escape_to_ascii(change));
                }
                for flag in &proposal.review.warnings {
                    text += &format!("  take care: {}\n", escape_to_ascii(flag));
                }
                Ok(text)
            }
            Self::Reject { id, reason } => {
                let client = find(&proposals, &id)?.client;
                let message = client.execute(&OperatorRequest::Reject {
                    id: id.clone(),
                    reason,
                })?;
                Ok(format!("rejected {id}: {message}\n"))
            }
        }
    }
}

fn find<'a>(
    proposals: &'a [LocalProposal<'a>],
    id: &str,
) -> Result<&'a LocalProposal<'a>, CliError> {
    let found = proposals.iter().find(|local| local.proposal.id == id);
    found.ok_or_else(|| {
        CliError::new(format!(
            "no running supervisor has a proposal {}",
            escape_to_ascii(id)
        ))
    })
}

fn format_json(proposals: &[LocalProposal<'_>]) -> String {
    let to_json = |local: &LocalProposal<'_>| {
        let mut object = serde_json::json!(local.proposal);
        object["supervisor"] = local.client.id.as_str().into();
        object
    };
    format!(
        "{}\n",
        proposals.iter().map(to_json).collect::<serde_json::Value>()
    )
}

fn format_table(proposals: &[LocalProposal<'_>]) -> String {
    if proposals.is_empty() {
        note("no proposal waits");
        return String::new();
    }
    let mut table = format_row("ID", "STATUS", "SUPERVISOR", "FLAGS", "FOR");
    for LocalProposal { client, proposal } in proposals {
        let id = escape_to_ascii(&proposal.id);
        let flag_count = proposal.review.warnings.len().to_string();
        let summary = format!(
            "{}: {}",
            escape_to_ascii(&proposal.entry.name),
            proposal.destinations()
        );
        table += &format_row(
            &id,
            &proposal.status.to_string(),
            &client.id,
            &flag_count,
            &summary,
        );
    }
    table
}

fn format_row(id: &str, status: &str, supervisor: &str, flag_count: &str, summary: &str) -> String {
    format!("{id:8}  {status:8}  {supervisor:16}  {flag_count:5}  {summary}\n")
}
