//! This module stores policy revisions.
//!
//! A workspace has a numbered history of revisions, and each sandbox may have a history of its own
//! that overrides it. In every function here, a `sandbox` of [`WHOLE_WORKSPACE`], which is empty,
//! selects the workspace's history.

use std::collections::HashMap;

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::REVISIONS;

use super::error::{FleetError, Result};
use super::revision_id::RevisionId;
use super::sandbox_state::STATE_RUNNING;
use super::store::{FleetStore, FleetTransaction};
use super::workspaces::WHOLE_WORKSPACE;
use crate::sql::{get_u64, sql, sql_int};

/// A policy and the metadata of its push.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RevisionContent {
    /// The policy's YAML. [`FleetStore::revision_history`] leaves it empty.
    pub text: Vec<u8>,
    /// The digest of the text. An empty digest marks a revision that returns a sandbox to its
    /// workspace's policy.
    pub sha256: String,
    /// The id of the token that pushed the revision.
    pub author: String,
    /// The author's description of the change.
    pub note: String,
    /// The time of the push.
    pub created: u64,
}

/// A revision that has been stored and given a number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredRevision {
    /// The history that the revision is in, and its number there.
    pub id: RevisionId,
    /// The policy and its metadata.
    pub content: RevisionContent,
}

/// The progress of one revision across the running sandboxes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rollout {
    /// The number of sandboxes that enforce the revision.
    pub loaded: u64,
    /// The number of sandboxes that last tried this revision and failed to load it.
    pub failed: u64,
}

impl RevisionContent {
    /// Returns whether this revision has no policy, and makes its sandbox follow the workspace's
    /// policy again.
    pub fn inherits(&self) -> bool {
        self.sha256.is_empty()
    }
}

impl FleetStore {
    /// Appends a revision to a history, and returns its version.
    pub async fn push_revision(
        &self,
        workspace: &str,
        sandbox: &str,
        revision: &RevisionContent,
    ) -> Result<u64> {
        let mut transaction = self.begin_in(workspace).await?;
        let version = transaction
            .push_revision(workspace, sandbox, revision)
            .await?;
        transaction.commit().await?;
        Ok(version)
    }

    /// Returns one revision, with its text.
    pub async fn revision(
        &self,
        workspace: &str,
        sandbox: &str,
        version: u64,
    ) -> Result<StoredRevision> {
        let statement =
            "SELECT * FROM revisions WHERE workspace = $1 AND sandbox = $2 AND version = $3";
        let revisions = self
            .fetch(
                sql!(statement, workspace, sandbox, sql_int(version)),
                revision_from_row,
            )
            .await?;
        let mut revisions = self
            .require_sandbox_if_empty(workspace, sandbox, revisions)
            .await?;
        revisions
            .pop()
            .ok_or_else(|| FleetError::not_found("revision", version.to_string()))
    }

    /// Returns the revision that the sandbox should enforce: its own newest one, or else its
    /// workspace's.
    pub async fn effective_revision(
        &self,
        workspace: &str,
        sandbox: &str,
    ) -> Result<Option<StoredRevision>> {
        let newest = "SELECT * FROM revisions WHERE workspace = $1 AND sandbox = $2
                      ORDER BY version DESC LIMIT 1";
        let revisions = self
            .fetch(sql!(newest, workspace, sandbox), revision_from_row)
            .await?;
        match self
            .require_sandbox_if_empty(workspace, sandbox, revisions)
            .await?
            .pop()
        {
            Some(revision) if !revision.content.inherits() => Ok(Some(revision)),
            _ if sandbox.is_empty() => Ok(None),
            _ => Ok(self
                .fetch(sql!(newest, workspace, WHOLE_WORKSPACE), revision_from_row)
                .await?
                .pop()),
        }
    }

    /// Returns a page of the revisions older than version `before`, newest first and without their
    /// text.
    pub async fn revision_history(
        &self,
        workspace: &str,
        sandbox: &str,
        before: u64,
        page_size: u32,
    ) -> Result<Vec<StoredRevision>> {
        let query = sql!(
            "SELECT sandbox, version, sha256, author, note, created_at FROM revisions
             WHERE workspace = $1 AND sandbox = $2 AND version < $3
             ORDER BY version DESC LIMIT $4",
            workspace,
            sandbox,
            sql_int(before),
            i64::from(page_size),
        );
        let revisions = self.fetch(query, summary_from_row).await?;
        self.require_sandbox_if_empty(workspace, sandbox, revisions)
            .await
    }

    /// Returns the rollout of each version in a history. It counts only running sandboxes that have
    /// reported at or after `since`.
    pub async fn rollout(
        &self,
        workspace: &str,
        sandbox: &str,
        since: u64,
    ) -> Result<HashMap<u64, Rollout>> {
        let count_loaded = "SELECT version, COUNT(*) AS number FROM sandboxes
            WHERE workspace = $1 AND $2 IN ('', name) AND own = $3
                AND state = $4 AND seen_at >= $5
            GROUP BY version";
        let count_failed = "SELECT tried_version AS version, COUNT(*) AS number FROM sandboxes
            WHERE workspace = $1 AND $2 IN ('', name) AND tried_own = $3
                AND state = $4 AND seen_at >= $5 AND error <> ''
            GROUP BY tried_version";
        let own = i64::from(!sandbox.is_empty());
        let count_by_version = |statement: &'static str| {
            let query = sql!(
                statement,
                workspace,
                sandbox,
                own,
                STATE_RUNNING,
                sql_int(since)
            );
            self.fetch(query, |row| {
                Ok((get_u64(row, "version")?, get_u64(row, "number")?))
            })
        };

        let mut rollouts = HashMap::<u64, Rollout>::new();
        for (version, count) in count_by_version(count_loaded).await? {
            rollouts.entry(version).or_default().loaded = count;
        }
        for (version, count) in count_by_version(count_failed).await? {
            rollouts.entry(version).or_default().failed = count;
        }
        Ok(rollouts)
    }
}

impl FleetTransaction<'_> {
    /// Appends a revision, deletes those beyond the history's limit, and records the change.
    /// Returns the new version.
    pub(super) async fn push_revision(
        &mut self,
        workspace: &str,
        sandbox: &str,
        revision: &RevisionContent,
    ) -> Result<u64> {
        if !sandbox.is_empty() && !self.has_sandbox(workspace, sandbox).await? {
            return Err(FleetError::not_found("sandbox", sandbox));
        }

        let newest_version = "SELECT COALESCE(MAX(version), 0) FROM revisions
                              WHERE workspace = $1 AND sandbox = $2";
        let version = self
            .fetch_int(sql!(newest_version, workspace, sandbox))
            .await?
            + 1;
        let RevisionContent {
            text,
            sha256,
            author,
            note,
            created,
        } = revision;
        let insert = "INSERT INTO revisions VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";
        self.execute(sql!(
            insert,
            workspace,
            sandbox,
            version,
            sha256,
            author,
            note,
            sql_int(*created),
            text
        ))
        .await?;

        let last_expired = version - self.fleet.limit_value(REVISIONS);
        let delete =
            "DELETE FROM revisions WHERE workspace = $1 AND sandbox = $2 AND version <= $3";
        self.execute(sql!(delete, workspace, sandbox, last_expired))
            .await?;

        self.record_change(workspace, sandbox).await?;
        Ok(version.unsigned_abs())
    }

    /// Returns the id of the revision that the sandbox should enforce, as this transaction sees it.
    pub(super) async fn effective_revision_id(
        &mut self,
        workspace: &str,
        sandbox: &str,
    ) -> Result<Option<RevisionId>> {
        let newest = "SELECT sandbox, version, sha256, author, note, created_at FROM revisions
                      WHERE workspace = $1 AND sandbox = $2
                      ORDER BY version DESC LIMIT 1";
        for scope in [sandbox, WHOLE_WORKSPACE] {
            if let Some(row) = self.fetch_optional(sql!(newest, workspace, scope)).await? {
                let revision = summary_from_row(&row)?;
                if !revision.content.inherits() {
                    return Ok(Some(revision.id));
                }
            }
        }
        Ok(None)
    }
}

/// Reads every field of a revision except its text.
fn summary_from_row(row: &AnyRow) -> sqlx::Result<StoredRevision> {
    let sandbox: String = row.try_get("sandbox")?;
    let id = RevisionId {
        own: !sandbox.is_empty(),
        version: get_u64(row, "version")?,
    };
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
