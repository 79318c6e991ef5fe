//! `weir sandbox ls` and `forget`, across a fleet.

use serde_json::json;

use super::table::{seconds, show};
use super::{Remote, Workspace, call, pages};
use crate::Failure;

pub(crate) async fn list(remote: &Remote, within: &Workspace, json: bool) -> Result<(), Failure> {
    let mut rows = Vec::new();
    for workspace in remote.workspaces(within).await? {
        let page = async |listing| call!(remote, list_sandboxes, listing).map(|page| (page.sandboxes, page.next));
        rows.extend(pages(&workspace, page).await?.into_iter().map(|sandbox| {
            let state = sandbox.state().as_str_name().trim_start_matches("STATE_").to_lowercase();
            let (what, failure) = (sandbox.enrollment.unwrap_or_default(), sandbox.failure.unwrap_or_default());
            json!({
                "id": what.name,
                "workspace": what.workspace,
                "host": what.host,
                "backend": what.backend,
                "template": what.template,
                "state": state,
                "created": seconds(sandbox.created),
                "seen": seconds(sandbox.seen),
                "policy": sandbox.in_force.map(|id| id.to_string()),
                "refused": failure.revision.map(|id| id.to_string()),
                "error": failure.error,
                "dropped_logs": sandbox.dropped_logs,
            })
        }));
    }
    show(rows, &["id", "workspace", "host", "backend", "state", "seen", "policy", "refused"], json);
    Ok(())
}

pub(crate) async fn forget(remote: &Remote, within: &Workspace, id: &str) -> Result<(), Failure> {
    Ok(call!(remote, delete_sandbox, within.named(id)).map(drop)?)
}
