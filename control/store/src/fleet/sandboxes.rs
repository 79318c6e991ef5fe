//! This module stores the sandboxes that have enrolled at a gateway.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::{SANDBOX_RETENTION, SANDBOXES};

use super::error::{FleetError, Result};
use super::revision_id::RevisionId;
use super::sandbox_state::STATE_ENDED;
use super::store::{FleetStore, FleetTransaction};
use super::tokens::TokenRecord;
use crate::sql::{get_u64, sql, sql_int};

/// Each enrolment deletes up to this many expired sandboxes, so they are removed faster than they
/// are added.
const EXPIRED_PER_ENROLLMENT: i64 = 4;

/// The description that a sandbox gives when it enrols.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Enrollment {
    /// The name of the machine that the sandbox runs on.
    pub host: String,
    /// The name of the sandbox's backend.
    pub backend: String,
    /// The template that the sandbox was created from, or empty.
    pub template: String,
    /// Whether the record may expire even if the sandbox never reports that it ended. It does not
    /// expire while the sandbox enforces a revision of its own.
    pub transient: bool,
}

/// A sandbox's record, as of its last report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxRecord {
    /// The name, which is unique within the workspace.
    pub name: String,
    /// The description from the latest enrolment.
    pub enrollment: Enrollment,
    /// The time of the first enrolment.
    pub created: u64,
    /// The time of the latest enrolment or report.
    pub seen: u64,
    /// The sandbox's state, as a `State` value of `gateway.proto`.
    pub state: i32,
    /// The revision that the sandbox enforces.
    pub in_force: Option<RevisionId>,
    /// The failure of the last revision that the sandbox tried, or `None` if that revision loaded.
    pub failure: Option<RevisionFailure>,
    /// The number of log records that the supervisor has dropped.
    pub dropped_logs: u64,
}

/// A revision that a sandbox failed to load.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RevisionFailure {
    /// The revision that the sandbox tried.
    pub revision: RevisionId,
    /// The error that the supervisor reported.
    pub error: String,
}

impl FleetStore {
    /// Enrols the sandbox that `token` names, and makes `token` its only token.
    ///
    /// If the name is in use, this fails unless `replace` is set. A replaced sandbox keeps its
    /// revisions and logs.
    pub async fn enroll(
        &self,
        token: &TokenRecord,
        hash: &str,
        enrollment: &Enrollment,
        replace: bool,
    ) -> Result<()> {
        let workspace = &token.workspace;
        let name = &token.sandbox;
        let now = sql_int(token.created);
        let mut transaction = self.begin_in(workspace).await?;
        transaction.delete_expired_sandboxes(workspace, now).await?;

        if transaction.has_sandbox(workspace, name).await? {
            if !replace {
                return Err(FleetError::already_exists("sandbox", name));
            }
            transaction.delete_sandbox_tokens(workspace, name).await?;
            transaction.record_change(workspace, name).await?;
        }

        // State 0 is `STATE_NEW`: the sandbox has not reported since it enrolled.
        let upsert = "INSERT INTO sandboxes
                (workspace, name, host, backend, template, transient, created_at, seen_at)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $7)
            ON CONFLICT (workspace, name) DO UPDATE
            SET host = $3, backend = $4, template = $5, transient = $6,
                seen_at = $7, state = 0";
        let Enrollment {
            host,
            backend,
            template,
            transient,
        } = enrollment;
        transaction
            .execute(sql!(
                upsert,
                workspace,
                name,
                host,
                backend,
                template,
                i64::from(*transient),
                now
            ))
            .await?;
        let count = sql!(
            "SELECT COUNT(*) FROM sandboxes WHERE workspace = $1",
            workspace
        );
        transaction.check_count(SANDBOXES, count).await?;

        transaction.insert_token(token, hash).await?;
        transaction.commit().await
    }

    /// Returns a page of a workspace's sandboxes, ordered by name.
    pub async fn sandboxes(
        &self,
        workspace: &str,
        after: &str,
        page_size: u32,
    ) -> Result<Vec<SandboxRecord>> {
        let statement = "SELECT * FROM sandboxes WHERE workspace = $1 AND name > $2
                         ORDER BY name LIMIT $3";
        let sandboxes = self
            .fetch(
                sql!(statement, workspace, after, i64::from(page_size)),
                sandbox_from_row,
            )
            .await?;
        self.require_workspace_if_empty(workspace, sandboxes).await
    }

    /// Deletes a sandbox's record, with its token, revisions and logs.
    pub async fn delete_sandbox(&self, workspace: &str, name: &str) -> Result<()> {
        let mut transaction = self.begin_in(workspace).await?;
        transaction.delete_sandbox(workspace, name).await?;
        transaction.commit().await
    }

    /// Returns `rows`, unless they are empty because the workspace or the sandbox does not exist.
    /// If `sandbox` is empty, only the workspace is checked.
    pub(super) async fn require_sandbox_if_empty<T>(
        &self,
        workspace: &str,
        sandbox: &str,
        rows: Vec<T>,
    ) -> Result<Vec<T>> {
        let rows = self.require_workspace_if_empty(workspace, rows).await?;
        if rows.is_empty()
            && !sandbox.is_empty()
            && !self
                .exists(sql!(SELECT_SANDBOX, workspace, sandbox))
                .await?
        {
            return Err(FleetError::not_found("sandbox", sandbox));
        }
        Ok(rows)
    }
}

const SELECT_SANDBOX: &str = "SELECT name FROM sandboxes WHERE workspace = $1 AND name = $2";

impl FleetTransaction<'_> {
    pub(super) async fn has_sandbox(&mut self, workspace: &str, name: &str) -> Result<bool> {
        Ok(self
            .fetch_optional(sql!(SELECT_SANDBOX, workspace, name))
            .await?
            .is_some())
    }

    /// Deletes a few of the ended or transient sandboxes that have not been seen within the
    /// retention period.
    async fn delete_expired_sandboxes(&mut self, workspace: &str, now: i64) -> Result<()> {
        // `own = 0` means that the sandbox enforces no revision of its own, which would be lost
        // with its record.
        let expired = sql!(
            "SELECT name FROM sandboxes
             WHERE workspace = $1 AND seen_at < $2
                 AND (state = $3 OR transient = 1 AND own = 0)
             LIMIT $4",
            workspace,
            now - self.fleet.limit_value(SANDBOX_RETENTION),
            STATE_ENDED,
            EXPIRED_PER_ENROLLMENT,
        );
        for row in self.fetch_all(expired).await? {
            let name: String = row.try_get("name")?;
            self.delete_sandbox(workspace, &name).await?;
        }
        Ok(())
    }

    async fn delete_sandbox(&mut self, workspace: &str, name: &str) -> Result<()> {
        // Foreign keys delete the sandbox's logs, outcomes and proposals with it.
        if !self
            .execute(sql!(
                "DELETE FROM sandboxes WHERE workspace = $1 AND name = $2",
                workspace,
                name
            ))
            .await?
        {
            return Err(FleetError::not_found("sandbox", name));
        }
        self.delete_sandbox_tokens(workspace, name).await?;
        self.execute(sql!(
            "DELETE FROM revisions WHERE workspace = $1 AND sandbox = $2",
            workspace,
            name
        ))
        .await?;
        self.record_change(workspace, name).await
    }

    async fn delete_sandbox_tokens(&mut self, workspace: &str, name: &str) -> Result<()> {
        self.execute(sql!(
            "DELETE FROM tokens WHERE workspace = $1 AND sandbox = $2",
            workspace,
            name
        ))
        .await?;
        Ok(())
    }
}

fn sandbox_from_row(row: &AnyRow) -> sqlx::Result<SandboxRecord> {
    let enrollment = Enrollment {
        host: row.try_get("host")?,
        backend: row.try_get("backend")?,
        template: row.try_get("template")?,
        transient: get_u64(row, "transient")? == 1,
    };
    let in_force = RevisionId::from_row(row, "own", "version")?;
    let last_tried = RevisionFailure {
        revision: RevisionId::from_row(row, "tried_own", "tried_version")?,
        error: row.try_get("error")?,
    };
    Ok(SandboxRecord {
        name: row.try_get("name")?,
        enrollment,
        created: get_u64(row, "created_at")?,
        seen: get_u64(row, "seen_at")?,
        state: get_u64(row, "state")?.try_into().unwrap_or_default(),
        in_force: if in_force.version == 0 {
            None
        } else {
            Some(in_force)
        },
        failure: if last_tried.error.is_empty() {
            None
        } else {
            Some(last_tried)
        },
        dropped_logs: get_u64(row, "dropped_logs")?,
    })
}
