//! Workspaces, which own everything else.

use sqlx::Row;
use weir_limits::gateway::WORKSPACES;

use super::sandboxes::ENDED;
use super::{Fleet, FleetError, Result};

/// Where the admins' tokens are kept. No workspace can have this name.
pub const ADMINS: &str = "*";

impl Fleet {
    /// Makes an empty workspace.
    pub async fn create_workspace(&self, name: &str) -> Result<()> {
        let mut write = self.write(ADMINS).await?;
        if !write.run(sql!("INSERT INTO workspaces (name) VALUES ($1) ON CONFLICT DO NOTHING", name)).await? {
            return Err(FleetError::Exists("workspace", name.into()));
        }
        write.admit(WORKSPACES, sql!("SELECT COUNT(*) FROM workspaces WHERE name <> $1", ADMINS)).await?;
        write.commit().await
    }

    /// Deletes a workspace that has no templates and whose sandboxes have all ended, with all that it holds.
    pub async fn delete_workspace(&self, name: &str) -> Result<()> {
        if name == "default" {
            return Err(FleetError::Conflict("the workspace `default` cannot be removed"));
        }
        let mut write = self.write(name).await?;
        if write.number(sql!("SELECT COUNT(*) FROM templates WHERE workspace = $1", name)).await? > 0 {
            return Err(FleetError::Conflict("the workspace still has templates"));
        }
        let live = sql!("SELECT COUNT(*) FROM sandboxes WHERE workspace = $1 AND state <> $2", name, ENDED);
        if write.number(live).await? > 0 {
            return Err(FleetError::Conflict("the workspace still has sandboxes that have not ended"));
        }
        write.run(sql!("DELETE FROM workspaces WHERE name = $1", name)).await?;
        write.announce(name, "").await?;
        write.commit().await
    }

    /// Up to `most` names after `after`.
    pub async fn workspaces(&self, after: &str, most: u32) -> Result<Vec<String>> {
        let text = "SELECT name FROM workspaces WHERE name > $1 AND name <> $2 ORDER BY name LIMIT $3";
        self.read(sql!(text, after, ADMINS, i64::from(most)), |row| row.try_get(0)).await
    }

    /// Tells a workspace that is missing from one that is empty.
    pub(super) async fn listed<T>(&self, workspace: &str, found: Vec<T>) -> Result<Vec<T>> {
        let exists = sql!("SELECT name FROM workspaces WHERE name = $1", workspace);
        if found.is_empty() && self.read(exists, |_| Ok(())).await?.is_empty() {
            return Err(FleetError::Missing("workspace", workspace.into()));
        }
        Ok(found)
    }
}
