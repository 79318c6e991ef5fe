//! Workload templates.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::TEMPLATES;

use super::{FleetError, FleetStore, Result, get_u64};
use crate::sql_int;

/// What sandboxes can be made from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredTemplate {
    /// Its name in its workspace.
    pub name: String,
    /// When it was made.
    pub created: u64,
    /// The one part of the workload that a list shows.
    pub image: String,
    /// As the gateway's contract encodes it. Empty in a list.
    pub workload: Vec<u8>,
}

impl FleetStore {
    /// Counts and inserts in one step.
    pub async fn create_template(&self, workspace: &str, template: &StoredTemplate) -> Result<()> {
        let StoredTemplate { name, created, image, workload } = template;
        let mut transaction = self.begin_in(workspace).await?;
        let statement = "INSERT INTO templates VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
        if !transaction.execute(sql!(statement, workspace, name, sql_int(*created), image, workload)).await? {
            return Err(FleetError::AlreadyExists("template", name.clone()));
        }
        transaction
            .check_count(TEMPLATES, sql!("SELECT COUNT(*) FROM templates WHERE workspace = $1", workspace))
            .await?;
        transaction.commit().await
    }

    /// One template, whole.
    pub async fn template(&self, workspace: &str, name: &str) -> Result<StoredTemplate> {
        let query = sql!("SELECT * FROM templates WHERE workspace = $1 AND name = $2", workspace, name);
        let found = self
            .fetch(query, |row| Ok(StoredTemplate { workload: row.try_get("workload")?, ..summary_from_row(row)? }));
        self.require_workspace_if_empty(workspace, found.await?)
            .await?
            .pop()
            .ok_or_else(|| FleetError::NotFound("template", name.into()))
    }

    /// Up to `most` templates, by name.
    pub async fn templates(&self, workspace: &str, after: &str, page_size: u32) -> Result<Vec<StoredTemplate>> {
        let statement = "SELECT name, created_at, image FROM templates
                    WHERE workspace = $1 AND name > $2 ORDER BY name LIMIT $3";
        self.require_workspace_if_empty(
            workspace,
            self.fetch(sql!(statement, workspace, after, i64::from(page_size)), summary_from_row).await?,
        )
        .await
    }

    /// Sandboxes that were made from it are not touched.
    pub async fn delete_template(&self, workspace: &str, name: &str) -> Result<()> {
        let mut transaction = self.begin_in(workspace).await?;
        if !transaction
            .execute(sql!("DELETE FROM templates WHERE workspace = $1 AND name = $2", workspace, name))
            .await?
        {
            return Err(FleetError::NotFound("template", name.into()));
        }
        transaction.commit().await
    }
}

fn summary_from_row(row: &AnyRow) -> sqlx::Result<StoredTemplate> {
    let (name, image) = (row.try_get("name")?, row.try_get("image")?);
    Ok(StoredTemplate { name, created: get_u64(row, "created_at")?, image, workload: Vec::new() })
}
