//! Policy revisions. Wherever `sandbox` is empty, they are the workspace's.

use std::collections::HashMap;

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::REVISIONS;

use super::sandboxes::RUNNING;
use super::{Fleet, FleetError, Result, Write, unsigned};
use crate::count;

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
pub struct NewRevision {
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
pub struct Revision {
    /// Its number.
    pub id: RevisionId,
    /// The rest.
    pub content: NewRevision,
}

impl RevisionId {
    pub(super) fn read(row: &AnyRow, own: &str, version: &str) -> sqlx::Result<Self> {
        Ok(Self { own: unsigned(row, own)? == 1, version: unsigned(row, version)? })
    }
}

impl Fleet {
    /// Keeps a revision as the newest, and gives its version.
    pub async fn push(&self, workspace: &str, sandbox: &str, revision: &NewRevision) -> Result<u64> {
        let mut write = self.write(workspace).await?;
        let version = write.push(workspace, sandbox, revision).await?;
        write.commit().await.map(|()| version)
    }

    /// One revision, whole.
    pub async fn revision(&self, workspace: &str, sandbox: &str, version: u64) -> Result<Revision> {
        let text = "SELECT * FROM revisions WHERE workspace = $1 AND sandbox = $2 AND version = $3";
        let found = self.read(sql!(text, workspace, sandbox, count(version)), whole).await?;
        let found = self.listed_for(workspace, sandbox, found).await?.pop();
        found.ok_or_else(|| FleetError::Missing("revision", version.to_string()))
    }

    /// What the sandbox should enforce: its own newest revision, or else its workspace's.
    pub async fn effective(&self, workspace: &str, sandbox: &str) -> Result<Option<Revision>> {
        let text = "SELECT * FROM revisions WHERE workspace = $1 AND sandbox = $2 ORDER BY version DESC LIMIT 1";
        let own = self.read(sql!(text, workspace, sandbox), whole).await?;
        match self.listed_for(workspace, sandbox, own).await?.pop() {
            Some(own) if !own.content.sha256.is_empty() => Ok(Some(own)),
            _ if sandbox.is_empty() => Ok(None),
            _ => Ok(self.read(sql!(text, workspace, ""), whole).await?.pop()),
        }
    }

    /// Up to `most` revisions below `before`, newest first, without their text.
    pub async fn history(&self, workspace: &str, sandbox: &str, before: u64, most: u32) -> Result<Vec<Revision>> {
        let text = "SELECT sandbox, version, sha256, author, note, created_at FROM revisions
                    WHERE workspace = $1 AND sandbox = $2 AND version < $3 ORDER BY version DESC LIMIT $4";
        let found = self.read(sql!(text, workspace, sandbox, count(before), i64::from(most)), summary).await?;
        self.listed_for(workspace, sandbox, found).await
    }

    /// For each version, how many running sandboxes that have reported `since` enforce it, and how many refused it.
    pub async fn uptake(&self, workspace: &str, sandbox: &str, since: u64) -> Result<HashMap<u64, (u64, u64)>> {
        let loaded = "SELECT version, COUNT(*) AS number FROM sandboxes WHERE workspace = $1 AND $2 IN ('', name)
                      AND own = $3 AND state = $4 AND seen_at >= $5 GROUP BY version";
        let failed = "SELECT tried_version AS version, COUNT(*) AS number FROM sandboxes
                      WHERE workspace = $1 AND $2 IN ('', name) AND tried_own = $3 AND state = $4 AND seen_at >= $5
                      AND error <> '' GROUP BY tried_version";
        let counts = |text: &'static str| {
            let query = sql!(text, workspace, sandbox, i64::from(!sandbox.is_empty()), RUNNING, count(since));
            self.read(query, |row| Ok((unsigned(row, "version")?, unsigned(row, "number")?)))
        };
        let mut uptake: HashMap<_, _> = counts(loaded).await?.into_iter().map(|(at, n)| (at, (n, 0))).collect();
        for (version, number) in counts(failed).await? {
            uptake.entry(version).or_default().1 = number;
        }
        Ok(uptake)
    }
}

impl Write<'_> {
    pub(super) async fn push(&mut self, workspace: &str, sandbox: &str, revision: &NewRevision) -> Result<u64> {
        if !sandbox.is_empty() && !self.has_sandbox(workspace, sandbox).await? {
            return Err(FleetError::Missing("sandbox", sandbox.into()));
        }
        let newest = "SELECT COALESCE(MAX(version), 0) FROM revisions WHERE workspace = $1 AND sandbox = $2";
        let version = self.number(sql!(newest, workspace, sandbox)).await? + 1;
        let NewRevision { text, sha256, author, note, created } = revision;
        let insert = "INSERT INTO revisions VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";
        self.run(sql!(insert, workspace, sandbox, version, sha256, author, note, count(*created), text)).await?;
        let trim = "DELETE FROM revisions WHERE workspace = $1 AND sandbox = $2 AND version <= $3";
        self.run(sql!(trim, workspace, sandbox, version - self.fleet.figure(REVISIONS))).await?;
        self.announce(workspace, sandbox).await.map(|()| version.unsigned_abs())
    }
}

fn summary(row: &AnyRow) -> sqlx::Result<Revision> {
    let id = RevisionId { own: !row.try_get::<String, _>("sandbox")?.is_empty(), version: unsigned(row, "version")? };
    let content = NewRevision {
        text: Vec::new(),
        sha256: row.try_get("sha256")?,
        author: row.try_get("author")?,
        note: row.try_get("note")?,
        created: unsigned(row, "created_at")?,
    };
    Ok(Revision { id, content })
}

fn whole(row: &AnyRow) -> sqlx::Result<Revision> {
    let mut revision = summary(row)?;
    revision.content.text = row.try_get("text")?;
    Ok(revision)
}
