//! This module implements `weir proposals` for a fleet, where the gateway collects every
//! supervisor's proposed rules.
//!
//! A *proposal* is a policy rule that an AI agent in a sandbox has asked for. Its *flags* are
//! warnings about its risks.

use std::io;

use serde_json::json;
use weir_advisor::Proposal;
use weir_gateway::Code;
use weir_gateway::proto::{self, Decision, Pushed};

use super::connection::{GatewayConnection, WorkspaceArg, call, collect_pages};
use super::revisions::print_pushed;
use super::table::print_table;
use crate::error::CliError;
use crate::output::print;

/// Prints the pending proposals of every workspace that the token can see.
pub(crate) async fn list(gateway: &GatewayConnection, json: bool) -> Result<(), CliError> {
    let mut rows = Vec::new();
    for workspace in &gateway.workspaces(&WorkspaceArg::default()).await? {
        for listed in pending_proposals(gateway, workspace).await? {
            let proposal = parse_proposal(&listed)?;
            let mut row = json!(proposal);
            row["workspace"] = json!(workspace);
            row["sandbox"] = json!(listed.sandbox);
            row["flags"] = json!(proposal.review.warnings.len());
            row["for"] = json!(proposal.destinations());
            rows.push(row);
        }
    }
    print_table(rows, &["id", "workspace", "sandbox", "flags", "for"], json);
    Ok(())
}

/// Prints one proposal in full. `id` is the gateway's id for it, or the id that its supervisor gave
/// it.
pub(crate) async fn describe(gateway: &GatewayConnection, id: String) -> Result<(), CliError> {
    let workspaces = gateway.workspaces(&WorkspaceArg::default()).await?;
    let id = resolve_id(gateway, &workspaces, id).await?;
    let get = async |workspace| {
        call!(
            gateway,
            get_proposal,
            proto::Named {
                workspace,
                name: id.clone()
            }
        )
    };
    let found = find_in_workspaces(&workspaces, get).await?;
    let proposal = parse_proposal(&found)?;
    print(
        io::stdout(),
        &format!(
            "{proposal}\nIt is for the sandbox {}.\n",
            found.sandbox.escape_debug()
        ),
    );
    Ok(())
}

/// Approves a proposal, and prints the version of the policy revision that adds its rule.
pub(crate) async fn approve(gateway: &GatewayConnection, id: String) -> Result<(), CliError> {
    let pushed = send_decision(
        gateway,
        Decision {
            id,
            approve: true,
            ..Decision::default()
        },
    )
    .await?;
    print_pushed(&pushed);
    Ok(())
}

/// Rejects a proposal. The agent that made it is told `reason`.
pub(crate) async fn reject(
    gateway: &GatewayConnection,
    id: String,
    reason: String,
) -> Result<(), CliError> {
    send_decision(
        gateway,
        Decision {
            id,
            approve: false,
            reason,
            ..Decision::default()
        },
    )
    .await?;
    Ok(())
}

/// Sends `decision` to whichever workspace has its proposal.
async fn send_decision(
    gateway: &GatewayConnection,
    decision: Decision,
) -> Result<Pushed, CliError> {
    let workspaces = gateway.workspaces(&WorkspaceArg::default()).await?;
    let decide = async |workspace| {
        call!(
            gateway,
            decide_proposal,
            Decision {
                workspace,
                ..decision.clone()
            }
        )
    };
    find_in_workspaces(&workspaces, decide).await
}

async fn pending_proposals(
    gateway: &GatewayConnection,
    workspace: &str,
) -> Result<Vec<proto::Proposal>, CliError> {
    let fetch_page = async |listing| {
        call!(gateway, list_proposals, listing).map(|page| (page.proposals, page.next))
    };
    collect_pages(workspace, fetch_page).await
}

/// Returns the gateway's id for a proposal if `id` is a supervisor's id for exactly one, and
/// otherwise `id` itself.
///
/// An agent knows only the supervisor's id. That id is good enough to show a proposal, but never to
/// decide on one, because only the gateway's id is derived from the proposed rule.
async fn resolve_id(
    gateway: &GatewayConnection,
    workspaces: &[String],
    id: String,
) -> Result<String, CliError> {
    let mut matching = Vec::new();
    for workspace in workspaces {
        for listed in pending_proposals(gateway, workspace).await? {
            if listed.id == id {
                return Ok(id);
            }
            if serde_json::from_slice::<Proposal>(&listed.json)
                .is_ok_and(|proposal| proposal.id == id)
            {
                matching.push(listed.id);
            }
        }
    }
    Ok(if matching.len() == 1 {
        matching.remove(0)
    } else {
        id
    })
}

/// Sends `request` for each workspace in turn, and returns the response from the one that has the
/// proposal.
async fn find_in_workspaces<T>(
    workspaces: &[String],
    request: impl AsyncFn(String) -> Result<T, weir_gateway::CallError>,
) -> Result<T, CliError> {
    for workspace in workspaces {
        match request(workspace.clone()).await {
            Err(error) if error.code() == Code::NotFound => {}
            result => return Ok(result?),
        }
    }
    Err(CliError::new(
        "no proposal with this id waits at the gateway",
    ))
}

/// Parses the JSON that the supervisor sent, and replaces the supervisor's id with the gateway's.
fn parse_proposal(listed: &proto::Proposal) -> Result<Proposal, CliError> {
    let proposal: Proposal = serde_json::from_slice(&listed.json)
        .map_err(|_| CliError::new("a proposal is malformed"))?;
    Ok(Proposal {
        id: listed.id.clone(),
        ..proposal
    })
}
