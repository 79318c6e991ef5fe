//! The sandboxes that a gateway knows.

use sqlx::Row;
use sqlx::any::AnyRow;
use weir_limits::gateway::{SANDBOX_RETENTION, SANDBOXES};

use super::{Fleet, FleetError, Result, RevisionId, Token, Write, unsigned};
use crate::count;

/// The states that the store acts on, as the gateway's contract numbers them.
pub(super) const RUNNING: i64 = 1;
pub(super) const ENDED: i64 = 4;

/// Each enrolment forgets up to this many expired sandboxes, so they go faster than they come.
const FORGOTTEN_AT_ONCE: i64 = 4;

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
pub struct Sandbox {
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

impl Fleet {
    /// Records the sandbox that `token` names, with that as its only token. A name in use is taken over only with
    /// `replace`, and keeps its revisions and logs.
    pub async fn enroll(&self, (token, hash): (&Token, &str), what: &Enrollment, replace: bool) -> Result<()> {
        let (workspace, name, now) = (&token.workspace, &token.sandbox, count(token.created));
        let mut write = self.write(workspace).await?;
        let expired = "SELECT name FROM sandboxes
                       WHERE workspace = $1 AND seen_at < $2 AND (state = $3 OR transient = 1 AND own = 0) LIMIT $4";
        let cutoff = now - self.figure(SANDBOX_RETENTION);
        for row in write.rows(sql!(expired, workspace, cutoff, ENDED, FORGOTTEN_AT_ONCE)).await? {
            write.forget(workspace, &row.try_get::<String, _>(0)?).await?;
        }

        if write.has_sandbox(workspace, name).await? {
            if !replace {
                return Err(FleetError::Exists("sandbox", name.clone()));
            }
            write.run(sql!("DELETE FROM tokens WHERE workspace = $1 AND sandbox = $2", workspace, name)).await?;
            write.announce(workspace, name).await?;
        }
        let text = "INSERT INTO sandboxes (workspace, name, host, backend, template, transient, created_at, seen_at)
                    VALUES ($1, $2, $3, $4, $5, $6, $7, $7) ON CONFLICT (workspace, name) DO UPDATE
                    SET host = $3, backend = $4, template = $5, transient = $6, seen_at = $7, state = 0";
        let Enrollment { host, backend, template, transient } = what;
        write.run(sql!(text, workspace, name, host, backend, template, i64::from(*transient), now)).await?;
        write.admit(SANDBOXES, sql!("SELECT COUNT(*) FROM sandboxes WHERE workspace = $1", workspace)).await?;
        write.insert_token(token, hash).await?;
        write.commit().await
    }

    /// Up to `most` sandboxes, by name.
    pub async fn sandboxes(&self, workspace: &str, after: &str, most: u32) -> Result<Vec<Sandbox>> {
        let text = "SELECT * FROM sandboxes WHERE workspace = $1 AND name > $2 ORDER BY name LIMIT $3";
        self.listed(workspace, self.read(sql!(text, workspace, after, i64::from(most)), sandbox).await?).await
    }

    /// Forgets a sandbox, with its token, revisions and logs.
    pub async fn delete_sandbox(&self, workspace: &str, name: &str) -> Result<()> {
        let mut write = self.write(workspace).await?;
        write.forget(workspace, name).await?;
        write.commit().await
    }

    /// As [`Fleet::listed`], for what may belong to one sandbox.
    pub(super) async fn listed_for<T>(&self, workspace: &str, sandbox: &str, found: Vec<T>) -> Result<Vec<T>> {
        let found = self.listed(workspace, found).await?;
        let exists = sql!("SELECT name FROM sandboxes WHERE workspace = $1 AND name = $2", workspace, sandbox);
        if found.is_empty() && !sandbox.is_empty() && self.read(exists, |_| Ok(())).await?.is_empty() {
            return Err(FleetError::Missing("sandbox", sandbox.into()));
        }
        Ok(found)
    }
}

impl Write<'_> {
    pub(super) async fn has_sandbox(&mut self, workspace: &str, name: &str) -> Result<bool> {
        let query = sql!("SELECT name FROM sandboxes WHERE workspace = $1 AND name = $2", workspace, name);
        Ok(!self.rows(query).await?.is_empty())
    }

    async fn forget(&mut self, workspace: &str, name: &str) -> Result<()> {
        if !self.run(sql!("DELETE FROM sandboxes WHERE workspace = $1 AND name = $2", workspace, name)).await? {
            return Err(FleetError::Missing("sandbox", name.into()));
        }
        self.run(sql!("DELETE FROM tokens WHERE workspace = $1 AND sandbox = $2", workspace, name)).await?;
        self.run(sql!("DELETE FROM revisions WHERE workspace = $1 AND sandbox = $2", workspace, name)).await?;
        self.announce(workspace, name).await
    }
}

fn sandbox(row: &AnyRow) -> sqlx::Result<Sandbox> {
    let error: String = row.try_get("error")?;
    let tried = RevisionId::read(row, "tried_own", "tried_version")?;
    Ok(Sandbox {
        name: row.try_get("name")?,
        enrollment: Enrollment {
            host: row.try_get("host")?,
            backend: row.try_get("backend")?,
            template: row.try_get("template")?,
            transient: unsigned(row, "transient")? == 1,
        },
        created: unsigned(row, "created_at")?,
        seen: unsigned(row, "seen_at")?,
        state: unsigned(row, "state")?.try_into().unwrap_or_default(),
        in_force: Some(RevisionId::read(row, "own", "version")?).filter(|id| id.version > 0),
        failure: (!error.is_empty()).then_some((tried, error)),
        dropped_logs: unsigned(row, "dropped_logs")?,
    })
}
