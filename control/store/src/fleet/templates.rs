//! Workload templates.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::TEMPLATES;

use super::{Fleet, FleetError, Result, unsigned};
use crate::count;

/// What sandboxes can be made from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Template {
    /// Its name in its workspace.
    pub name: String,
    /// When it was made.
    pub created: u64,
    /// The one part of the workload that a list shows.
    pub image: String,
    /// As the gateway's contract encodes it. Empty in a list.
    pub workload: Vec<u8>,
}

impl Fleet {
    /// Counts and inserts in one step.
    pub async fn create_template(&self, workspace: &str, template: &Template) -> Result<()> {
        let Template { name, created, image, workload } = template;
        let mut write = self.write(workspace).await?;
        let text = "INSERT INTO templates VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
        if !write.run(sql!(text, workspace, name, count(*created), image, workload)).await? {
            return Err(FleetError::Exists("template", name.clone()));
        }
        write.admit(TEMPLATES, sql!("SELECT COUNT(*) FROM templates WHERE workspace = $1", workspace)).await?;
        write.commit().await
    }

    /// One template, whole.
    pub async fn template(&self, workspace: &str, name: &str) -> Result<Template> {
        let query = sql!("SELECT * FROM templates WHERE workspace = $1 AND name = $2", workspace, name);
        let found = self.read(query, |row| Ok(Template { workload: row.try_get("workload")?, ..summary(row)? }));
        self.listed(workspace, found.await?).await?.pop().ok_or_else(|| FleetError::Missing("template", name.into()))
    }

    /// Up to `most` templates, by name.
    pub async fn templates(&self, workspace: &str, after: &str, most: u32) -> Result<Vec<Template>> {
        let text = "SELECT name, created_at, image FROM templates
                    WHERE workspace = $1 AND name > $2 ORDER BY name LIMIT $3";
        self.listed(workspace, self.read(sql!(text, workspace, after, i64::from(most)), summary).await?).await
    }

    /// Sandboxes that were made from it are not touched.
    pub async fn delete_template(&self, workspace: &str, name: &str) -> Result<()> {
        let mut write = self.write(workspace).await?;
        if !write.run(sql!("DELETE FROM templates WHERE workspace = $1 AND name = $2", workspace, name)).await? {
            return Err(FleetError::Missing("template", name.into()));
        }
        write.commit().await
    }
}

fn summary(row: &AnyRow) -> sqlx::Result<Template> {
    let (name, image) = (row.try_get("name")?, row.try_get("image")?);
    Ok(Template { name, created: unsigned(row, "created_at")?, image, workload: Vec::new() })
}
