//! The list of recent changes, from which each gateway learns what to tell its supervisors.

use sqlx::Row;
use weir_limits::gateway::{CHANGES, PAGE};

use super::{FleetStore, FleetTransaction, Result, get_u64};
use crate::sql_int;

/// Something about a sandbox, or about its workspace's policy, is no longer as it was.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// One more than the change before, so a gap shows that some have been forgotten.
    pub seq: u64,
    /// Where.
    pub workspace: String,
    /// Empty for the workspace's policy.
    pub sandbox: String,
}

impl FleetStore {
    /// The number of the newest change.
    pub async fn last_change(&self) -> Result<u64> {
        let found = self.fetch(sql!("SELECT last_change FROM fleet"), |row| get_u64(row, "last_change")).await?;
        Ok(found.first().copied().unwrap_or_default())
    }

    /// A page of the changes after `seq`.
    pub async fn changes_after(&self, seq: u64) -> Result<Vec<Change>> {
        let query =
            sql!("SELECT * FROM changes WHERE seq > $1 ORDER BY seq LIMIT $2", sql_int(seq), self.limit_value(PAGE));
        self.fetch(query, |row| {
            let (workspace, sandbox) = (row.try_get("workspace")?, row.try_get("sandbox")?);
            Ok(Change { seq: get_u64(row, "seq")?, workspace, sandbox })
        })
        .await
    }
}

impl FleetTransaction<'_> {
    pub(super) async fn record_change(&mut self, workspace: &str, sandbox: &str) -> Result<()> {
        let seq = self.fetch_int(sql!("UPDATE fleet SET last_change = last_change + 1 RETURNING last_change")).await?;
        self.execute(sql!("INSERT INTO changes VALUES ($1, $2, $3)", seq, workspace, sandbox)).await?;
        self.execute(sql!("DELETE FROM changes WHERE seq <= $1", seq - self.fleet.limit_value(CHANGES))).await.map(drop)
    }
}
