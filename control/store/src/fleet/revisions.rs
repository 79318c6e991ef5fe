//! Policy revisions. Wherever `sandbox` is empty, they are the workspace's.

use std::collections::HashMap;

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::REVISIONS;

use super::sandboxes::STATE_RUNNING;
use super::{FleetError, FleetStore, FleetTransaction, Result, get_u64};
use crate::sql_int;

/// Names a revision, to one sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RevisionId {
    /// Whether it is the sandbox's own, and not its workspace's.
    pub own: bool,
    /// From 1.
    pub version: u64,
}

/// A revision before it has a number.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RevisionContent {
    /// The policy. Empty in a list.
    pub text: Vec<u8>,
    /// Its digest. Empty where a sandbox goes back to its workspace's policy.
    pub sha256: String,
    /// The id of the token that pushed it.
    pub author: String,
    /// Its author's words.
    pub note: String,
    /// When it was pushed.
    pub created: u64,
}

/// One version of a policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredRevision {
    /// Its number.
    pub id: RevisionId,
    /// The rest.
    pub content: RevisionContent,
}

impl RevisionId {
    pub(super) fn from_row(row: &AnyRow, own: &str, version: &str) -> sqlx::Result<Self> {
        Ok(Self { own: get_u64(row, own)? == 1, version: get_u64(row, version)? })
    }
}

impl FleetStore {
    /// Keeps a revision as the newest, and gives its version.
    pub async fn push_revision(&self, workspace: &str, sandbox: &str, revision: &RevisionContent) -> Result<u64> {
        let mut transaction = self.begin_in(workspace).await?;
        let version = transaction.push_revision(workspace, sandbox, revision).await?;
        transaction.commit().await.map(|()| version)
    }

    /// One revision, whole.
    pub async fn revision(&self, workspace: &str, sandbox: &str, version: u64) -> Result<StoredRevision> {
        let statement = "SELECT * FROM revisions WHERE workspace = $1 AND sandbox = $2 AND version = $3";
        let found = self.fetch(sql!(statement, workspace, sandbox, sql_int(version)), revision_from_row).await?;
        let found = self.require_sandbox_if_empty(workspace, sandbox, found).await?.pop();
        found.ok_or_else(|| FleetError::NotFound("revision", version.to_string()))
    }

    /// What the sandbox should enforce: its own newest revision, or else its workspace's.
    pub async fn effective_revision(&self, workspace: &str, sandbox: &str) -> Result<Option<StoredRevision>> {
        let statement = "SELECT * FROM revisions WHERE workspace = $1 AND sandbox = $2 ORDER BY version DESC LIMIT 1";
        let own = self.fetch(sql!(statement, workspace, sandbox), revision_from_row).await?;
        match self.require_sandbox_if_empty(workspace, sandbox, own).await?.pop() {
            Some(own) if !own.content.sha256.is_empty() => Ok(Some(own)),
            _ if sandbox.is_empty() => Ok(None),
            _ => Ok(self.fetch(sql!(statement, workspace, ""), revision_from_row).await?.pop()),
        }
    }

    /// Up to `most` revisions below `before`, newest first, without their text.
    pub async fn revision_history(
        &self,
        workspace: &str,
        sandbox: &str,
        before: u64,
        page_size: u32,
    ) -> Result<Vec<StoredRevision>> {
        let statement = "SELECT sandbox, version, sha256, author, note, created_at FROM revisions
                    WHERE workspace = $1 AND sandbox = $2 AND version < $3 ORDER BY version DESC LIMIT $4";
        let found = self
            .fetch(sql!(statement, workspace, sandbox, sql_int(before), i64::from(page_size)), summary_from_row)
            .await?;
        self.require_sandbox_if_empty(workspace, sandbox, found).await
    }

    /// For each version, how many running sandboxes that have reported `since` enforce it, and how many refused it.
    pub async fn rollout(&self, workspace: &str, sandbox: &str, since: u64) -> Result<HashMap<u64, (u64, u64)>> {
        let loaded = "SELECT version, COUNT(*) AS number FROM sandboxes WHERE workspace = $1 AND $2 IN ('', name)
                      AND own = $3 AND state = $4 AND seen_at >= $5 GROUP BY version";
        let failed = "SELECT tried_version AS version, COUNT(*) AS number FROM sandboxes
                      WHERE workspace = $1 AND $2 IN ('', name) AND tried_own = $3 AND state = $4 AND seen_at >= $5
                      AND error <> '' GROUP BY tried_version";
        let counts = |statement: &'static str| {
            let query =
                sql!(statement, workspace, sandbox, i64::from(!sandbox.is_empty()), STATE_RUNNING, sql_int(since));
            self.fetch(query, |row| Ok((get_u64(row, "version")?, get_u64(row, "number")?)))
        };
        let mut uptake: HashMap<_, _> = counts(loaded).await?.into_iter().map(|(at, n)| (at, (n, 0))).collect();
        for (version, number) in counts(failed).await? {
            uptake.entry(version).or_default().1 = number;
        }
        Ok(uptake)
    }
}

impl FleetTransaction<'_> {
    pub(super) async fn push_revision(
        &mut self,
        workspace: &str,
        sandbox: &str,
        revision: &RevisionContent,
    ) -> Result<u64> {
        if !sandbox.is_empty() && !self.has_sandbox(workspace, sandbox).await? {
            return Err(FleetError::NotFound("sandbox", sandbox.into()));
        }
        let newest = "SELECT COALESCE(MAX(version), 0) FROM revisions WHERE workspace = $1 AND sandbox = $2";
        let version = self.fetch_int(sql!(newest, workspace, sandbox)).await? + 1;
        let RevisionContent { text: statement, sha256, author, note, created } = revision;
        let insert = "INSERT INTO revisions VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";
        self.execute(sql!(insert, workspace, sandbox, version, sha256, author, note, sql_int(*created), statement))
            .await?;
        let trim = "DELETE FROM revisions WHERE workspace = $1 AND sandbox = $2 AND version <= $3";
        self.execute(sql!(trim, workspace, sandbox, version - self.fleet.limit_value(REVISIONS))).await?;
        self.record_change(workspace, sandbox).await.map(|()| version.unsigned_abs())
    }
}

fn summary_from_row(row: &AnyRow) -> sqlx::Result<StoredRevision> {
    let id = RevisionId { own: !row.try_get::<String, _>("sandbox")?.is_empty(), version: get_u64(row, "version")? };
    let content = RevisionContent {
        text: Vec::new(),
        sha256: row.try_get("sha256")?,
        author: row.try_get("author")?,
        note: row.try_get("note")?,
        created: get_u64(row, "created_at")?,
    };
    Ok(StoredRevision { id, content })
}

fn revision_from_row(row: &AnyRow) -> sqlx::Result<StoredRevision> {
    let mut revision = summary_from_row(row)?;
    revision.content.text = row.try_get("text")?;
    Ok(revision)
}
