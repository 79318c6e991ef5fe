//! What a gateway keeps: workspaces, tokens, templates, sandboxes, policy revisions and logs.
//!
//! A write first locks its workspace's row. So a count and the insert that it admits are one step, on any number of
//! gateways, and writes take their locks in one order. Times are milliseconds since 1970.

/// A query with its parameters.
macro_rules! sql {
    ($text:expr $(, $parameter:expr)* $(,)?) => { sqlx::query::<sqlx::Any>($text)$(.bind($parameter))* };
}

mod changes;
mod logs;
mod proposals;
mod revisions;
mod sandboxes;
mod status;
mod templates;
#[cfg(test)]
mod tests;
mod tokens;
mod workspaces;

use std::sync::Arc;

use sqlx::any::{AnyArguments, AnyRow};
use sqlx::{Any, Row, Transaction};
use tokio::sync::{Mutex, MutexGuard};
use weir_limits::delegate::STORE_WAIT;
use weir_limits::{Deadline, Exceeded, Limit};

pub use changes::Change;
pub use logs::{EncodedLogBatch, LogPage};
pub use proposals::{ProposalVerdict, StoredProposal};
pub use revisions::{RevisionContent, RevisionId, StoredRevision};
pub use sandboxes::{Enrollment, SandboxRecord};
pub use status::{MessageBody, RevisionOutcome, StatusReport, SupervisorMessage};
pub use templates::StoredTemplate;
pub use tokens::TokenRecord;
pub use workspaces::ADMIN_WORKSPACE;

use crate::{Store, StoreError, sql_int};

/// The gateway's part of a store. Clones share it.
#[derive(Clone)]
pub struct FleetStore {
    store: Store,
    /// SQLite has one writer, and the others poll for their turn, so a busy one would starve them.
    write_lock: Option<Arc<Mutex<()>>>,
}

/// Why nothing was done.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum FleetError {
    #[error("there is no {0} {1:?}")]
    NotFound(&'static str, String),
    #[error("the {0} {1:?} exists already")]
    AlreadyExists(&'static str, String),
    #[error("{0}")]
    Conflict(&'static str),
    #[error("{0}")]
    LimitExceeded(Exceeded),
    #[error(transparent)]
    Store(#[from] StoreError),
}

type Result<T, E = FleetError> = std::result::Result<T, E>;
type Query<'a> = sqlx::query::Query<'a, Any, AnyArguments>;

/// A transaction, with one deadline for all of it. Dropping it undoes it.
struct FleetTransaction<'a> {
    fleet: &'a FleetStore,
    deadline: Deadline<'a>,
    transaction: Transaction<'static, Any>,
    _write_lock: Option<MutexGuard<'a, ()>>,
}

impl From<sqlx::Error> for FleetError {
    fn from(error: sqlx::Error) -> Self {
        Self::Store(error.into())
    }
}

impl FleetStore {
    /// Make one for each process, and clone it.
    pub fn new(store: &Store) -> Self {
        let sqlite = store.pool.connect_options().database_url.scheme() == "sqlite";
        Self { store: store.clone(), write_lock: sqlite.then(Arc::default) }
    }

    /// The certificate authority that all gateways share. The first to offer one decides it.
    pub async fn get_or_init_authority(&self, offered: &str) -> Result<String> {
        let mut transaction = self.begin().await?;
        transaction.execute(sql!("UPDATE fleet SET authority = $1 WHERE authority = ''", offered)).await?;
        let kept = transaction.fetch_one(sql!("SELECT authority FROM fleet")).await?.try_get(0)?;
        transaction.commit().await.map(|()| kept)
    }

    async fn begin(&self) -> Result<FleetTransaction<'_>> {
        let deadline = Deadline::total(&self.store.limits, STORE_WAIT);
        let write_lock = match &self.write_lock {
            Some(write_lock) => Some(deadline.run(write_lock.lock()).await.map_err(StoreError::from)?),
            None => None,
        };
        let transaction = run_until(deadline, self.store.pool.begin()).await?;
        Ok(FleetTransaction { fleet: self, deadline, transaction, _write_lock: write_lock })
    }

    /// Begins, with the workspace's lock.
    async fn begin_in(&self, workspace: &str) -> Result<FleetTransaction<'_>> {
        let mut transaction = self.begin().await?;
        let locked =
            transaction.execute(sql!("UPDATE workspaces SET last_log = last_log WHERE name = $1", workspace)).await?;
        if locked { Ok(transaction) } else { Err(FleetError::NotFound("workspace", workspace.into())) }
    }

    async fn fetch<T>(&self, query: Query<'_>, convert: fn(&AnyRow) -> sqlx::Result<T>) -> Result<Vec<T>> {
        let rows = self.store.with_deadline(query.fetch_all(&self.store.pool)).await?;
        Ok(rows.iter().map(convert).collect::<sqlx::Result<_>>()?)
    }

    fn limit_value(&self, limit: Limit) -> i64 {
        sql_int(self.store.limits.get(limit))
    }
}

impl FleetTransaction<'_> {
    /// Whether it changed any row.
    async fn execute(&mut self, query: Query<'_>) -> Result<bool> {
        Ok(run_until(self.deadline, query.execute(&mut *self.transaction)).await?.rows_affected() > 0)
    }

    async fn fetch_all(&mut self, query: Query<'_>) -> Result<Vec<AnyRow>> {
        run_until(self.deadline, query.fetch_all(&mut *self.transaction)).await
    }

    async fn fetch_one(&mut self, query: Query<'_>) -> Result<AnyRow> {
        Ok(self.fetch_all(query).await?.pop().ok_or(sqlx::Error::RowNotFound)?)
    }

    async fn fetch_int(&mut self, query: Query<'_>) -> Result<i64> {
        Ok(self.fetch_one(query).await?.try_get(0)?)
    }

    /// After an insert: refuses it if `counting` now passes the limit.
    async fn check_count(&mut self, limit: Limit, counting: Query<'_>) -> Result<()> {
        let number = usize::try_from(self.fetch_int(counting).await?).unwrap_or(usize::MAX);
        self.fleet.store.limits.check(limit, number).map_err(FleetError::LimitExceeded)
    }

    async fn commit(self) -> Result<()> {
        run_until(self.deadline, self.transaction.commit()).await
    }
}

async fn run_until<T>(deadline: Deadline<'_>, work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    Ok(deadline.run(work).await.map_err(StoreError::from)??)
}

fn get_u64(row: &AnyRow, column: &str) -> sqlx::Result<u64> {
    row.try_get(column).map(i64::unsigned_abs)
}
