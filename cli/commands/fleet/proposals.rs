//! `weir proposals`, at the gateway.

use std::io;

use serde_json::json;
use weir_advisor::Proposal;
use weir_gateway::Code;
use weir_gateway::proto::{self, Decision};

use super::revisions::print_pushed;
use super::table::print_table;
use super::{GatewayConnection, WorkspaceArg, call, collect_pages};
use crate::error::CliError;
use crate::output::print;

pub(crate) async fn list(gateway: &GatewayConnection, json: bool) -> Result<(), CliError> {
    let mut rows = Vec::new();
    for workspace in &gateway.workspaces(&WorkspaceArg::default()).await? {
        for listed in pending_proposals(gateway, workspace).await? {
            let proposal = parse_proposal(&listed)?;
            let mut row = json!(proposal);
            (row["workspace"], row["sandbox"]) = (json!(workspace), json!(listed.sandbox));
            (row["flags"], row["for"]) = (json!(proposal.review.flags.len()), json!(proposal.destinations()));
            rows.push(row);
        }
    }
    print_table(rows, &["id", "workspace", "sandbox", "flags", "for"], json);
    Ok(())
}

pub(crate) async fn describe(gateway: &GatewayConnection, id: String) -> Result<(), CliError> {
    let workspaces = gateway.workspaces(&WorkspaceArg::default()).await?;
    let id = resolve_id(gateway, &workspaces, id).await?;
    let get = async |workspace| call!(gateway, get_proposal, proto::Named { workspace, name: id.clone() });
    let found = find_in_workspaces(&workspaces, get).await?;
    print(
        io::stdout(),
        &format!("{}\nIt is for the sandbox {}.\n", parse_proposal(&found)?, found.sandbox.escape_debug()),
    );
    Ok(())
}

/// Approves it, unless there is a `refusal`, which the agent is told.
pub(crate) async fn decide(gateway: &GatewayConnection, id: String, rejection: Option<String>) -> Result<(), CliError> {
    let workspaces = gateway.workspaces(&WorkspaceArg::default()).await?;
    let (approve, reason) = (rejection.is_none(), rejection.unwrap_or_default());
    let decision = |workspace| Decision { workspace, id: id.clone(), approve, reason: reason.clone() };
    let pushed =
        find_in_workspaces(&workspaces, async |workspace| call!(gateway, decide_proposal, decision(workspace))).await?;
    if approve {
        print_pushed(&pushed);
    }
    Ok(())
}

async fn pending_proposals(gateway: &GatewayConnection, workspace: &str) -> Result<Vec<proto::Proposal>, CliError> {
    let page = async |listing| call!(gateway, list_proposals, listing).map(|page| (page.proposals, page.next));
    collect_pages(workspace, page).await
}

/// An agent knows only its supervisor's id. That serves to show a proposal, but does not cover the rule, as the
/// gateway's does, and so never to decide on one.
async fn resolve_id(gateway: &GatewayConnection, workspaces: &[String], id: String) -> Result<String, CliError> {
    let mut matching = Vec::new();
    for workspace in workspaces {
        for listed in pending_proposals(gateway, workspace).await? {
            if listed.id == id {
                return Ok(id);
            }
            matching.extend(
                serde_json::from_slice::<Proposal>(&listed.json).is_ok_and(|own| own.id == id).then_some(listed.id),
            );
        }
    }
    Ok(<[String; 1]>::try_from(matching).map_or(id, |[only]| only))
}

/// The answer from whichever workspace has the proposal.
async fn find_in_workspaces<T>(
    workspaces: &[String],
    request: impl AsyncFn(String) -> Result<T, weir_gateway::CallError>,
) -> Result<T, CliError> {
    for workspace in workspaces {
        match request(workspace.clone()).await {
            Err(error) if error.code() == Code::NotFound => {}
            answer => return Ok(answer?),
        }
    }
    Err(CliError::new("no proposal with this id waits at the gateway"))
}

fn parse_proposal(listed: &proto::Proposal) -> Result<Proposal, CliError> {
    let proposal: Proposal =
        serde_json::from_slice(&listed.json).map_err(|_| CliError::new("a proposal is malformed"))?;
    Ok(Proposal { id: listed.id.clone(), ..proposal })
}
