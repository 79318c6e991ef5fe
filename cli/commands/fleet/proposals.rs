//! `weir proposals`, at the gateway.

use std::io;

use serde_json::json;
use weir_advisor::Proposal;
use weir_gateway::Code;
use weir_gateway::proto::{self, Decision};

use super::revisions::announce;
use super::table::show;
use super::{Remote, Workspace, call, pages};
use crate::{Failure, print};

pub(crate) async fn list(remote: &Remote, json: bool) -> Result<(), Failure> {
    let mut rows = Vec::new();
    for workspace in &remote.workspaces(&Workspace::default()).await? {
        for listed in waiting(remote, workspace).await? {
            let proposal = read(&listed)?;
            let mut row = json!(proposal);
            (row["workspace"], row["sandbox"]) = (json!(workspace), json!(listed.sandbox));
            (row["flags"], row["for"]) = (json!(proposal.review.flags.len()), json!(proposal.destinations()));
            rows.push(row);
        }
    }
    show(rows, &["id", "workspace", "sandbox", "flags", "for"], json);
    Ok(())
}

pub(crate) async fn describe(remote: &Remote, id: String) -> Result<(), Failure> {
    let workspaces = remote.workspaces(&Workspace::default()).await?;
    let id = central_id(remote, &workspaces, id).await?;
    let get = async |workspace| call!(remote, get_proposal, proto::Named { workspace, name: id.clone() });
    let found = first(&workspaces, get).await?;
    print(io::stdout(), &format!("{}\nIt is for the sandbox {}.\n", read(&found)?, found.sandbox.escape_debug()));
    Ok(())
}

/// Approves it, unless there is a `refusal`, which the agent is told.
pub(crate) async fn decide(remote: &Remote, id: String, refusal: Option<String>) -> Result<(), Failure> {
    let workspaces = remote.workspaces(&Workspace::default()).await?;
    let (approve, reason) = (refusal.is_none(), refusal.unwrap_or_default());
    let decision = |workspace| Decision { workspace, id: id.clone(), approve, reason: reason.clone() };
    let pushed = first(&workspaces, async |workspace| call!(remote, decide_proposal, decision(workspace))).await?;
    if approve {
        announce(&pushed);
    }
    Ok(())
}

async fn waiting(remote: &Remote, workspace: &str) -> Result<Vec<proto::Proposal>, Failure> {
    let page = async |listing| call!(remote, list_proposals, listing).map(|page| (page.proposals, page.next));
    pages(workspace, page).await
}

/// An agent knows only its supervisor's id. That serves to show a proposal, but does not cover the rule, as the
/// gateway's does, and so never to decide on one.
async fn central_id(remote: &Remote, workspaces: &[String], id: String) -> Result<String, Failure> {
    let mut meant = Vec::new();
    for workspace in workspaces {
        for listed in waiting(remote, workspace).await? {
            if listed.id == id {
                return Ok(id);
            }
            meant.extend(
                serde_json::from_slice::<Proposal>(&listed.json).is_ok_and(|own| own.id == id).then_some(listed.id),
            );
        }
    }
    Ok(<[String; 1]>::try_from(meant).map_or(id, |[only]| only))
}

/// The answer from whichever workspace has the proposal.
async fn first<T>(
    workspaces: &[String],
    ask: impl AsyncFn(String) -> Result<T, weir_gateway::CallError>,
) -> Result<T, Failure> {
    for workspace in workspaces {
        match ask(workspace.clone()).await {
            Err(error) if error.code() == Code::NotFound => {}
            answer => return Ok(answer?),
        }
    }
    Err(Failure::new("no proposal with this id waits at the gateway"))
}

fn read(listed: &proto::Proposal) -> Result<Proposal, Failure> {
    let proposal: Proposal =
        serde_json::from_slice(&listed.json).map_err(|_| Failure::new("a proposal is malformed"))?;
    Ok(Proposal { id: listed.id.clone(), ..proposal })
}
