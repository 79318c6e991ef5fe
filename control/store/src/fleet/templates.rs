//! This module stores workload templates: named settings from which sandboxes are created.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::TEMPLATES;

use super::error::{FleetError, Result};
use super::store::FleetStore;
use crate::sql::{get_u64, sql, sql_int};

/// A workload template as it is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredTemplate {
    /// The name, which is unique within the workspace.
    pub name: String,
    /// The time of creation.
    pub created: u64,
    /// A copy of the workload's image name, so that a listing need not read the workload.
    pub image: String,
    /// The encoded `Workload` message. [`FleetStore::templates`] leaves it empty.
    pub workload: Vec<u8>,
}

impl FleetStore {
    /// Stores a new template. Fails if the name is in use or the workspace is at its template
    /// limit.
    pub async fn create_template(&self, workspace: &str, template: &StoredTemplate) -> Result<()> {
        let StoredTemplate {
            name,
            created,
            image,
            workload,
        } = template;
        let mut transaction = self.begin_in(workspace).await?;
        let insert = "INSERT INTO templates VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
        if !transaction
            .execute(sql!(
                insert,
                workspace,
                name,
                sql_int(*created),
                image,
                workload
            ))
            .await?
        {
            return Err(FleetError::already_exists("template", name));
        }
        let count = sql!(
            "SELECT COUNT(*) FROM templates WHERE workspace = $1",
            workspace
        );
        transaction.check_count(TEMPLATES, count).await?;
        transaction.commit().await
    }

    /// Returns one template, with its workload.
    pub async fn template(&self, workspace: &str, name: &str) -> Result<StoredTemplate> {
        let query = sql!(
            "SELECT * FROM templates WHERE workspace = $1 AND name = $2",
            workspace,
            name
        );
        let templates = self.fetch(query, template_from_row).await?;
        let mut templates = self
            .require_workspace_if_empty(workspace, templates)
            .await?;
        templates
            .pop()
            .ok_or_else(|| FleetError::not_found("template", name))
    }

    /// Returns a page of a workspace's templates, ordered by name and without their workloads.
    pub async fn templates(
        &self,
        workspace: &str,
        after: &str,
        page_size: u32,
    ) -> Result<Vec<StoredTemplate>> {
        let statement = "SELECT name, created_at, image FROM templates
                         WHERE workspace = $1 AND name > $2 ORDER BY name LIMIT $3";
        let templates = self
            .fetch(
                sql!(statement, workspace, after, i64::from(page_size)),
                summary_from_row,
            )
            .await?;
        self.require_workspace_if_empty(workspace, templates).await
    }

    /// Deletes a template. Sandboxes that were created from it are not affected.
    pub async fn delete_template(&self, workspace: &str, name: &str) -> Result<()> {
        let mut transaction = self.begin_in(workspace).await?;
        let delete = sql!(
            "DELETE FROM templates WHERE workspace = $1 AND name = $2",
            workspace,
            name
        );
        if !transaction.execute(delete).await? {
            return Err(FleetError::not_found("template", name));
        }
        transaction.commit().await
    }
}

/// Reads every field of a template except its workload.
fn summary_from_row(row: &AnyRow) -> sqlx::Result<StoredTemplate> {
    Ok(StoredTemplate {
        name: row.try_get("name")?,
        created: get_u64(row, "created_at")?,
        image: row.try_get("image")?,
        workload: Vec::new(),
    })
}

fn template_from_row(row: &AnyRow) -> sqlx::Result<StoredTemplate> {
    Ok(StoredTemplate {
        workload: row.try_get("workload")?,
        ..summary_from_row(row)?
    })
}
