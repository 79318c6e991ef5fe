//! This module implements `weir sandbox ls` and `weir sandbox forget` for the sandboxes that a
//! gateway knows.

use serde_json::json;

use super::connection::{GatewayConnection, WorkspaceArg, call, collect_pages};
use super::table::{print_table, unix_seconds};
use crate::error::CliError;

/// Prints the sandboxes of one workspace, or of every workspace that the token can see.
pub(crate) async fn list(
    gateway: &GatewayConnection,
    within: &WorkspaceArg,
    json: bool,
) -> Result<(), CliError> {
    let mut rows = Vec::new();
    for workspace in gateway.workspaces(within).await? {
        let fetch_page = async |listing| {
            call!(gateway, list_sandboxes, listing).map(|page| (page.sandboxes, page.next))
        };
        for sandbox in collect_pages(&workspace, fetch_page).await? {
            let state = sandbox
                .state()
                .as_str_name()
                .trim_start_matches("STATE_")
                .to_lowercase();
            let enrollment = sandbox.enrollment.unwrap_or_default();
            let failure = sandbox.failure.unwrap_or_default();
            rows.push(json!({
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
            }));
        }
    }
    print_table(
        rows,
        &[
            "id",
            "workspace",
            "host",
            "backend",
            "state",
            "seen",
            "policy",
            "refused",
        ],
        json,
    );
    Ok(())
}

/// Deletes a sandbox's record, token, own policy and logs from the gateway.
pub(crate) async fn forget(
    gateway: &GatewayConnection,
    within: &WorkspaceArg,
    id: &str,
) -> Result<(), CliError> {
    call!(gateway, delete_sandbox, within.named(id))?;
    Ok(())
}
