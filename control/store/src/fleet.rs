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
pub use logs::{Batch, LogPage};
pub use proposals::{Proposal, Verdict};
pub use revisions::{NewRevision, Revision, RevisionId};
pub use sandboxes::{Enrollment, Sandbox};
pub use status::{Arrival, News, Outcome, Report};
pub use templates::Template;
pub use tokens::Token;
pub use workspaces::ADMINS;

use crate::{Store, StoreError, count};

/// The gateway's part of a store. Clones share it.
#[derive(Clone)]
pub struct Fleet {
    store: Store,
    /// SQLite has one writer, and the others poll for their turn, so a busy one would starve them.
    turn: Option<Arc<Mutex<()>>>,
}

/// Why nothing was done.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum FleetError {
    #[error("there is no {0} {1:?}")]
    Missing(&'static str, String),
    #[error("the {0} {1:?} exists already")]
    Exists(&'static str, String),
    #[error("{0}")]
    Conflict(&'static str),
    #[error("{0}")]
    Full(Exceeded),
    #[error(transparent)]
    Store(#[from] StoreError),
}

type Result<T, E = FleetError> = std::result::Result<T, E>;
type Query<'a> = sqlx::query::Query<'a, Any, AnyArguments>;

/// A transaction, with one deadline for all of it. Dropping it undoes it.
struct Write<'a> {
    fleet: &'a Fleet,
    deadline: Deadline<'a>,
    transaction: Transaction<'static, Any>,
    _turn: Option<MutexGuard<'a, ()>>,
}

impl From<sqlx::Error> for FleetError {
    fn from(error: sqlx::Error) -> Self {
        Self::Store(error.into())
    }
}

impl Fleet {
    /// Make one for each process, and clone it.
    pub fn new(store: &Store) -> Self {
        let sqlite = store.pool.connect_options().database_url.scheme() == "sqlite";
        Self { store: store.clone(), turn: sqlite.then(Arc::default) }
    }

    /// The certificate authority that all gateways share. The first to offer one decides it.
    pub async fn authority(&self, offered: &str) -> Result<String> {
        let mut write = self.begin().await?;
        write.run(sql!("UPDATE fleet SET authority = $1 WHERE authority = ''", offered)).await?;
        let kept = write.one(sql!("SELECT authority FROM fleet")).await?.try_get(0)?;
        write.commit().await.map(|()| kept)
    }

    async fn begin(&self) -> Result<Write<'_>> {
        let deadline = Deadline::total(&self.store.limits, STORE_WAIT);
        let turn = match &self.turn {
            Some(turn) => Some(deadline.run(turn.lock()).await.map_err(StoreError::from)?),
            None => None,
        };
        let transaction = within(deadline, self.store.pool.begin()).await?;
        Ok(Write { fleet: self, deadline, transaction, _turn: turn })
    }

    /// Begins, with the workspace's lock.
    async fn write(&self, workspace: &str) -> Result<Write<'_>> {
        let mut write = self.begin().await?;
        let locked = write.run(sql!("UPDATE workspaces SET last_log = last_log WHERE name = $1", workspace)).await?;
        if locked { Ok(write) } else { Err(FleetError::Missing("workspace", workspace.into())) }
    }

    async fn read<T>(&self, query: Query<'_>, convert: fn(&AnyRow) -> sqlx::Result<T>) -> Result<Vec<T>> {
        let rows = self.store.timed(query.fetch_all(&self.store.pool)).await?;
        Ok(rows.iter().map(convert).collect::<sqlx::Result<_>>()?)
    }

    fn figure(&self, limit: Limit) -> i64 {
        count(self.store.limits.get(limit))
    }
}

impl Write<'_> {
    /// Whether it changed any row.
    async fn run(&mut self, query: Query<'_>) -> Result<bool> {
        Ok(within(self.deadline, query.execute(&mut *self.transaction)).await?.rows_affected() > 0)
    }

    async fn rows(&mut self, query: Query<'_>) -> Result<Vec<AnyRow>> {
        within(self.deadline, query.fetch_all(&mut *self.transaction)).await
    }

    async fn one(&mut self, query: Query<'_>) -> Result<AnyRow> {
        Ok(self.rows(query).await?.pop().ok_or(sqlx::Error::RowNotFound)?)
    }

    async fn number(&mut self, query: Query<'_>) -> Result<i64> {
        Ok(self.one(query).await?.try_get(0)?)
    }

    /// After an insert: refuses it if `counting` now passes the limit.
    async fn admit(&mut self, limit: Limit, counting: Query<'_>) -> Result<()> {
        let number = usize::try_from(self.number(counting).await?).unwrap_or(usize::MAX);
        self.fleet.store.limits.check(limit, number).map_err(FleetError::Full)
    }

    async fn commit(self) -> Result<()> {
        within(self.deadline, self.transaction.commit()).await
    }
}

async fn within<T>(deadline: Deadline<'_>, work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    Ok(deadline.run(work).await.map_err(StoreError::from)??)
}

fn unsigned(row: &AnyRow, column: &str) -> sqlx::Result<u64> {
    row.try_get(column).map(i64::unsigned_abs)
}
