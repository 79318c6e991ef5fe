//! This module keeps the change feed: a short, numbered list of recent writes.
//!
//! Each gateway polls the feed to learn which of its supervisors need an update, whichever gateway
//! made the write.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::{CHANGES, PAGE};

use super::error::Result;
use super::store::{FleetStore, FleetTransaction};
use crate::sql::{get_u64, sql, sql_int};

/// A notice that a sandbox's token or policy, or a workspace's policy, has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The change's sequence number. Numbers are consecutive, so a gap shows that older changes
    /// have been deleted.
    pub seq: u64,
    /// The workspace in which the change was made.
    pub workspace: String,
    /// The affected sandbox, or empty if the change affects the whole workspace.
    pub sandbox: String,
}

impl FleetStore {
    /// Returns the sequence number of the newest change.
    pub async fn last_change(&self) -> Result<u64> {
        let rows = self
            .fetch(sql!("SELECT last_change FROM fleet"), |row| {
                get_u64(row, "last_change")
            })
            .await?;
        Ok(rows.first().copied().unwrap_or_default())
    }

    /// Returns one page of the changes after `seq`, oldest first.
    pub async fn changes_after(&self, seq: u64) -> Result<Vec<Change>> {
        let statement = "SELECT * FROM changes WHERE seq > $1 ORDER BY seq LIMIT $2";
        self.fetch(
            sql!(statement, sql_int(seq), self.limit_value(PAGE)),
            change_from_row,
        )
        .await
    }
}

impl FleetTransaction<'_> {
    /// Appends a change to the feed, and deletes the changes that no longer fit.
    pub(super) async fn record_change(&mut self, workspace: &str, sandbox: &str) -> Result<()> {
        let next_seq = sql!("UPDATE fleet SET last_change = last_change + 1 RETURNING last_change");
        let seq = self.fetch_int(next_seq).await?;
        self.execute(sql!(
            "INSERT INTO changes VALUES ($1, $2, $3)",
            seq,
            workspace,
            sandbox
        ))
        .await?;

        let last_expired = seq - self.fleet.limit_value(CHANGES);
        self.execute(sql!("DELETE FROM changes WHERE seq <= $1", last_expired))
            .await?;
        Ok(())
    }
}

fn change_from_row(row: &AnyRow) -> sqlx::Result<Change> {
    Ok(Change {
        seq: get_u64(row, "seq")?,
        workspace: row.try_get("workspace")?,
        sandbox: row.try_get("sandbox")?,
    })
}
