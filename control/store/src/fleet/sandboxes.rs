//! The sandboxes that a gateway knows.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::{SANDBOX_RETENTION, SANDBOXES};

use super::{FleetError, FleetStore, FleetTransaction, Result, RevisionId, TokenRecord, get_u64};
use crate::sql_int;

/// The states that the store acts on, as the gateway's contract numbers them.
pub(super) const STATE_RUNNING: i64 = 1;
pub(super) const STATE_ENDED: i64 = 4;

/// Each enrolment forgets up to this many expired sandboxes, so they go faster than they come.
const EXPIRED_PER_ENROLLMENT: i64 = 4;

/// What is said of a sandbox before it starts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Enrollment {
    /// The machine that it runs on.
    pub host: String,
    /// What confines it.
    pub backend: String,
    /// What it was made from.
    pub template: String,
    /// Whether it may be forgotten without having ended, if it enforces no revision of its own.
    pub transient: bool,
}

/// A sandbox, as it last reported.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxRecord {
    /// Its name in its workspace.
    pub name: String,
    /// What it is.
    pub enrollment: Enrollment,
    /// When it first enrolled.
    pub created: u64,
    /// When it last enrolled or reported.
    pub seen: u64,
    /// As the gateway's contract numbers it.
    pub state: i32,
    /// The revision that it enforces.
    pub in_force: Option<RevisionId>,
    /// The newest revision that it tried, and the error, if that failed.
    pub failure: Option<(RevisionId, String)>,
    /// Records that it could not send.
    pub dropped_logs: u64,
}

impl FleetStore {
    /// Records the sandbox that `token` names, with that as its only token. A name in use is taken over only with
    /// `replace`, and keeps its revisions and logs.
    pub async fn enroll(
        &self,
        (token, hash): (&TokenRecord, &str),
        enrollment: &Enrollment,
        replace: bool,
    ) -> Result<()> {
        let (workspace, name, now) = (&token.workspace, &token.sandbox, sql_int(token.created));
        let mut transaction = self.begin_in(workspace).await?;
        let expired = "SELECT name FROM sandboxes
                       WHERE workspace = $1 AND seen_at < $2 AND (state = $3 OR transient = 1 AND own = 0) LIMIT $4";
        let cutoff = now - self.limit_value(SANDBOX_RETENTION);
        for row in transaction.fetch_all(sql!(expired, workspace, cutoff, STATE_ENDED, EXPIRED_PER_ENROLLMENT)).await? {
            transaction.delete_sandbox(workspace, &row.try_get::<String, _>(0)?).await?;
        }

        if transaction.has_sandbox(workspace, name).await? {
            if !replace {
                return Err(FleetError::AlreadyExists("sandbox", name.clone()));
            }
            transaction
                .execute(sql!("DELETE FROM tokens WHERE workspace = $1 AND sandbox = $2", workspace, name))
                .await?;
            transaction.record_change(workspace, name).await?;
        }
        let statement =
            "INSERT INTO sandboxes (workspace, name, host, backend, template, transient, created_at, seen_at)
                    VALUES ($1, $2, $3, $4, $5, $6, $7, $7) ON CONFLICT (workspace, name) DO UPDATE
                    SET host = $3, backend = $4, template = $5, transient = $6, seen_at = $7, state = 0";
        let Enrollment { host, backend, template, transient } = enrollment;
        transaction
            .execute(sql!(statement, workspace, name, host, backend, template, i64::from(*transient), now))
            .await?;
        transaction
            .check_count(SANDBOXES, sql!("SELECT COUNT(*) FROM sandboxes WHERE workspace = $1", workspace))
            .await?;
        transaction.insert_token(token, hash).await?;
        transaction.commit().await
    }

    /// Up to `most` sandboxes, by name.
    pub async fn sandboxes(&self, workspace: &str, after: &str, page_size: u32) -> Result<Vec<SandboxRecord>> {
        let statement = "SELECT * FROM sandboxes WHERE workspace = $1 AND name > $2 ORDER BY name LIMIT $3";
        self.require_workspace_if_empty(
            workspace,
            self.fetch(sql!(statement, workspace, after, i64::from(page_size)), sandbox_from_row).await?,
        )
        .await
    }

    /// Forgets a sandbox, with its token, revisions and logs.
    pub async fn delete_sandbox(&self, workspace: &str, name: &str) -> Result<()> {
        let mut transaction = self.begin_in(workspace).await?;
        transaction.delete_sandbox(workspace, name).await?;
        transaction.commit().await
    }

    /// As [`FleetStore::listed`], for what may belong to one sandbox.
    pub(super) async fn require_sandbox_if_empty<T>(
        &self,
        workspace: &str,
        sandbox: &str,
        found: Vec<T>,
    ) -> Result<Vec<T>> {
        let found = self.require_workspace_if_empty(workspace, found).await?;
        let exists = sql!("SELECT name FROM sandboxes WHERE workspace = $1 AND name = $2", workspace, sandbox);
        if found.is_empty() && !sandbox.is_empty() && self.fetch(exists, |_| Ok(())).await?.is_empty() {
            return Err(FleetError::NotFound("sandbox", sandbox.into()));
        }
        Ok(found)
    }
}

impl FleetTransaction<'_> {
    pub(super) async fn has_sandbox(&mut self, workspace: &str, name: &str) -> Result<bool> {
        let query = sql!("SELECT name FROM sandboxes WHERE workspace = $1 AND name = $2", workspace, name);
        Ok(!self.fetch_all(query).await?.is_empty())
    }

    async fn delete_sandbox(&mut self, workspace: &str, name: &str) -> Result<()> {
        if !self.execute(sql!("DELETE FROM sandboxes WHERE workspace = $1 AND name = $2", workspace, name)).await? {
            return Err(FleetError::NotFound("sandbox", name.into()));
        }
        self.execute(sql!("DELETE FROM tokens WHERE workspace = $1 AND sandbox = $2", workspace, name)).await?;
        self.execute(sql!("DELETE FROM revisions WHERE workspace = $1 AND sandbox = $2", workspace, name)).await?;
        self.record_change(workspace, name).await
    }
}

fn sandbox_from_row(row: &AnyRow) -> sqlx::Result<SandboxRecord> {
    let error: String = row.try_get("error")?;
    let tried = RevisionId::from_row(row, "tried_own", "tried_version")?;
    Ok(SandboxRecord {
        name: row.try_get("name")?,
        enrollment: Enrollment {
            host: row.try_get("host")?,
            backend: row.try_get("backend")?,
            template: row.try_get("template")?,
            transient: get_u64(row, "transient")? == 1,
        },
        created: get_u64(row, "created_at")?,
        seen: get_u64(row, "seen_at")?,
        state: get_u64(row, "state")?.try_into().unwrap_or_default(),
        in_force: Some(RevisionId::from_row(row, "own", "version")?).filter(|id| id.version > 0),
        failure: (!error.is_empty()).then_some((tried, error)),
        dropped_logs: get_u64(row, "dropped_logs")?,
    })
}
