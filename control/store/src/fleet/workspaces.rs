//! Workspaces, which own everything else.

use sqlx::Row;
use weir_limits::gateway::WORKSPACES;

use super::sandboxes::STATE_ENDED;
use super::{FleetError, FleetStore, Result};

/// Where the admins' tokens are kept. No workspace can have this name.
pub const ADMIN_WORKSPACE: &str = "*";

impl FleetStore {
    /// Makes an empty workspace.
    pub async fn create_workspace(&self, name: &str) -> Result<()> {
        let mut transaction = self.begin_in(ADMIN_WORKSPACE).await?;
        if !transaction.execute(sql!("INSERT INTO workspaces (name) VALUES ($1) ON CONFLICT DO NOTHING", name)).await? {
            return Err(FleetError::AlreadyExists("workspace", name.into()));
        }
        transaction
            .check_count(WORKSPACES, sql!("SELECT COUNT(*) FROM workspaces WHERE name <> $1", ADMIN_WORKSPACE))
            .await?;
        transaction.commit().await
    }

    /// Deletes a workspace that has no templates and whose sandboxes have all ended, with all that it holds.
    pub async fn delete_workspace(&self, name: &str) -> Result<()> {
        if name == "default" {
            return Err(FleetError::Conflict("the workspace `default` cannot be removed"));
        }
        let mut transaction = self.begin_in(name).await?;
        if transaction.fetch_int(sql!("SELECT COUNT(*) FROM templates WHERE workspace = $1", name)).await? > 0 {
            return Err(FleetError::Conflict("the workspace still has templates"));
        }
        let live = sql!("SELECT COUNT(*) FROM sandboxes WHERE workspace = $1 AND state <> $2", name, STATE_ENDED);
        if transaction.fetch_int(live).await? > 0 {
            return Err(FleetError::Conflict("the workspace still has sandboxes that have not ended"));
        }
        transaction.execute(sql!("DELETE FROM workspaces WHERE name = $1", name)).await?;
        transaction.record_change(name, "").await?;
        transaction.commit().await
    }

    /// Up to `most` names after `after`.
    pub async fn workspaces(&self, after: &str, page_size: u32) -> Result<Vec<String>> {
        let statement = "SELECT name FROM workspaces WHERE name > $1 AND name <> $2 ORDER BY name LIMIT $3";
        self.fetch(sql!(statement, after, ADMIN_WORKSPACE, i64::from(page_size)), |row| row.try_get(0)).await
    }

    /// Tells a workspace that is missing from one that is empty.
    pub(super) async fn require_workspace_if_empty<T>(&self, workspace: &str, found: Vec<T>) -> Result<Vec<T>> {
        let exists = sql!("SELECT name FROM workspaces WHERE name = $1", workspace);
        if found.is_empty() && self.fetch(exists, |_| Ok(())).await?.is_empty() {
            return Err(FleetError::NotFound("workspace", workspace.into()));
        }
        Ok(found)
    }
}
