//! This module stores workspaces, which are a gateway's tenants. Every token, template, sandbox and
//! revision belongs to one workspace.

use sqlx::Row;
use weir_limits::gateway::WORKSPACES;

use super::error::{FleetError, Result};
use super::sandbox_state::STATE_ENDED;
use super::store::FleetStore;
use crate::sql::sql;

/// The pseudo-workspace that holds admins' tokens. Its name is not valid for a real workspace.
pub const ADMIN_WORKSPACE: &str = "*";

/// The workspace that always exists.
pub const DEFAULT_WORKSPACE: &str = "default";

/// The value that, in place of a sandbox's name, selects the workspace as a whole.
pub const WHOLE_WORKSPACE: &str = "";

impl FleetStore {
    /// Creates an empty workspace.
    pub async fn create_workspace(&self, name: &str) -> Result<()> {
        // The new workspace has no row to lock yet, so creations queue on the admins' row.
        let mut transaction = self.begin_in(ADMIN_WORKSPACE).await?;
        let insert = sql!(
            "INSERT INTO workspaces (name) VALUES ($1) ON CONFLICT DO NOTHING",
            name
        );
        if !transaction.execute(insert).await? {
            return Err(FleetError::already_exists("workspace", name));
        }
        let count = sql!(
            "SELECT COUNT(*) FROM workspaces WHERE name <> $1",
            ADMIN_WORKSPACE
        );
        transaction.check_count(WORKSPACES, count).await?;
        transaction.commit().await
    }

    /// Deletes a workspace and everything in it. Fails if it has any template, or any sandbox that
    /// has not ended.
    pub async fn delete_workspace(&self, name: &str) -> Result<()> {
        if name == DEFAULT_WORKSPACE {
            return Err(FleetError::Conflict(
                "the workspace `default` cannot be removed",
            ));
        }

        let mut transaction = self.begin_in(name).await?;
        let templates = sql!("SELECT COUNT(*) FROM templates WHERE workspace = $1", name);
        if transaction.fetch_int(templates).await? > 0 {
            return Err(FleetError::Conflict("the workspace still has templates"));
        }
        let live_sandboxes = sql!(
            "SELECT COUNT(*) FROM sandboxes WHERE workspace = $1 AND state <> $2",
            name,
            STATE_ENDED
        );
        if transaction.fetch_int(live_sandboxes).await? > 0 {
            return Err(FleetError::Conflict(
                "the workspace still has sandboxes that have not ended",
            ));
        }

        transaction
            .execute(sql!("DELETE FROM workspaces WHERE name = $1", name))
            .await?;
        transaction.record_change(name, WHOLE_WORKSPACE).await?;
        transaction.commit().await
    }

    /// Returns a page of the workspace names that sort after `after`.
    pub async fn workspaces(&self, after: &str, page_size: u32) -> Result<Vec<String>> {
        let statement = "SELECT name FROM workspaces WHERE name > $1 AND name <> $2
                         ORDER BY name LIMIT $3";
        self.fetch(
            sql!(statement, after, ADMIN_WORKSPACE, i64::from(page_size)),
            |row| row.try_get("name"),
        )
        .await
    }

    /// Returns `rows`, unless they are empty because the workspace does not exist.
    pub(super) async fn require_workspace_if_empty<T>(
        &self,
        workspace: &str,
        rows: Vec<T>,
    ) -> Result<Vec<T>> {
        if rows.is_empty()
            && !self
                .exists(sql!(
                    "SELECT name FROM workspaces WHERE name = $1",
                    workspace
                ))
                .await?
        {
            return Err(FleetError::not_found("workspace", workspace));
        }
        Ok(rows)
    }
}
