//! `weir sandbox ls` and `forget`, across a fleet.

use serde_json::json;

use super::table::{print_table, unix_seconds};
use super::{GatewayConnection, WorkspaceArg, call, collect_pages};
use crate::error::CliError;

pub(crate) async fn list(gateway: &GatewayConnection, within: &WorkspaceArg, json: bool) -> Result<(), CliError> {
    let mut rows = Vec::new();
    for workspace in gateway.workspaces(within).await? {
        let page = async |listing| call!(gateway, list_sandboxes, listing).map(|page| (page.sandboxes, page.next));
        rows.extend(collect_pages(&workspace, page).await?.into_iter().map(|sandbox| {
            let state = sandbox.state().as_str_name().trim_start_matches("STATE_").to_lowercase();
            let (enrollment, failure) = (sandbox.enrollment.unwrap_or_default(), sandbox.failure.unwrap_or_default());
            json!({
                "id": enrollment.name,
                "workspace": enrollment.workspace,
                "host": enrollment.host,
                "backend": enrollment.backend,
                "template": enrollment.template,
                "state": state,
                "created": unix_seconds(sandbox.created),
                "seen": unix_seconds(sandbox.seen),
                "policy": sandbox.in_force.map(|id| id.to_string()),
                "refused": failure.revision.map(|id| id.to_string()),
                "error": failure.error,
                "dropped_logs": sandbox.dropped_logs,
            })
        }));
    }
    print_table(rows, &["id", "workspace", "host", "backend", "state", "seen", "policy", "refused"], json);
    Ok(())
}

pub(crate) async fn forget(gateway: &GatewayConnection, within: &WorkspaceArg, id: &str) -> Result<(), CliError> {
    Ok(call!(gateway, delete_sandbox, within.named(id)).map(drop)?)
}
