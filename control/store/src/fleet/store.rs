//! This module defines [`FleetStore`] and the transaction type that all of its writes use.

use std::sync::Arc;

use sqlx::any::AnyRow;
use sqlx::{Any, Row, Transaction};
use tokio::sync::{Mutex, MutexGuard};
use weir_limits::delegate::STORE_WAIT;
use weir_limits::{Deadline, Limit, Limits};

use super::error::{FleetError, Result};
use crate::error::StoreError;
use crate::sql::{Query, sql, sql_int};
use crate::store::Store;

/// A handle to the gateway's tables in a [`Store`]. Clones share the connections.
#[derive(Clone)]
pub struct FleetStore {
    store: Store,
    /// Queues this process's writers fairly, on SQLite only. SQLite allows one writer and makes the
    /// others poll, so a busy writer would starve the rest.
    write_lock: Option<Arc<Mutex<()>>>,
}

/// A write transaction, with one deadline for all of its statements. Dropping it rolls it back.
pub(super) struct FleetTransaction<'a> {
    pub(super) fleet: &'a FleetStore,
    deadline: Deadline<'a>,
    inner: Transaction<'static, Any>,
    _write_lock: Option<MutexGuard<'a, ()>>,
}

impl FleetStore {
    /// Creates the handle. Create one for each process and clone it, so that all writers share one
    /// queue.
    pub fn new(store: &Store) -> Self {
        let is_sqlite = store.pool.connect_options().database_url.scheme() == "sqlite";
        let write_lock = if is_sqlite {
            Some(Arc::default())
        } else {
            None
        };
        Self {
            store: store.clone(),
            write_lock,
        }
    }

    /// Returns the certificate authority that all gateways share. If none is stored yet,
    /// `candidate` is stored and returned.
    pub async fn get_or_init_authority(&self, candidate: &str) -> Result<String> {
        let mut transaction = self.begin().await?;
        transaction
            .execute(sql!(
                "UPDATE fleet SET authority = $1 WHERE authority = ''",
                candidate
            ))
            .await?;
        let row = transaction
            .fetch_one(sql!("SELECT authority FROM fleet"))
            .await?;
        let authority = row.try_get("authority")?;
        transaction.commit().await?;
        Ok(authority)
    }

    async fn begin(&self) -> Result<FleetTransaction<'_>> {
        let deadline = Deadline::total(self.limits(), STORE_WAIT);
        let write_lock = match &self.write_lock {
            Some(lock) => Some(deadline.run(lock.lock()).await.map_err(StoreError::from)?),
            None => None,
        };
        let inner = run_until(deadline, self.store.pool.begin()).await?;
        Ok(FleetTransaction {
            fleet: self,
            deadline,
            inner,
            _write_lock: write_lock,
        })
    }

    /// Begins a transaction that holds the lock on `workspace`'s row. Fails if there is no such
    /// workspace.
    pub(super) async fn begin_in(&self, workspace: &str) -> Result<FleetTransaction<'_>> {
        let mut transaction = self.begin().await?;
        // SQLite has no `SELECT ... FOR UPDATE`, so an update that changes nothing takes the lock.
        let lock = sql!(
            "UPDATE workspaces SET last_log = last_log WHERE name = $1",
            workspace
        );
        if !transaction.execute(lock).await? {
            return Err(FleetError::not_found("workspace", workspace));
        }
        Ok(transaction)
    }

    /// Runs a query outside any transaction, and converts each row.
    pub(super) async fn fetch<T>(
        &self,
        query: Query<'_>,
        convert: fn(&AnyRow) -> sqlx::Result<T>,
    ) -> Result<Vec<T>> {
        let rows = self
            .store
            .with_deadline(query.fetch_all(&self.store.pool))
            .await?;
        Ok(rows.iter().map(convert).collect::<sqlx::Result<_>>()?)
    }

    /// Returns whether a query finds any row.
    pub(super) async fn exists(&self, query: Query<'_>) -> Result<bool> {
        let rows = self.fetch(query, |_| Ok(())).await?;
        Ok(!rows.is_empty())
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.store.limits
    }

    /// Returns a limit's value as a SQL integer.
    pub(super) fn limit_value(&self, limit: Limit) -> i64 {
        sql_int(self.limits().get(limit))
    }
}

impl FleetTransaction<'_> {
    /// Runs a statement, and returns whether it changed any row.
    pub(super) async fn execute(&mut self, query: Query<'_>) -> Result<bool> {
        let result = run_until(self.deadline, query.execute(&mut *self.inner)).await?;
        Ok(result.rows_affected() > 0)
    }

    pub(super) async fn fetch_all(&mut self, query: Query<'_>) -> Result<Vec<AnyRow>> {
        run_until(self.deadline, query.fetch_all(&mut *self.inner)).await
    }

    /// Runs a query that returns at most one row.
    pub(super) async fn fetch_optional(&mut self, query: Query<'_>) -> Result<Option<AnyRow>> {
        Ok(self.fetch_all(query).await?.pop())
    }

    async fn fetch_one(&mut self, query: Query<'_>) -> Result<AnyRow> {
        Ok(self
            .fetch_optional(query)
            .await?
            .ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Runs a query that returns a single integer.
    pub(super) async fn fetch_int(&mut self, query: Query<'_>) -> Result<i64> {
        Ok(self.fetch_one(query).await?.try_get(0)?)
    }

    /// Fails if the number that `count_query` returns exceeds `limit`. Call it after an insert,
    /// which the failure then rolls back.
    pub(super) async fn check_count(&mut self, limit: Limit, count_query: Query<'_>) -> Result<()> {
        let count = usize::try_from(self.fetch_int(count_query).await?).unwrap_or(usize::MAX);
        self.fleet
            .limits()
            .check(limit, count)
            .map_err(FleetError::LimitExceeded)
    }

    pub(super) async fn commit(self) -> Result<()> {
        run_until(self.deadline, self.inner.commit()).await
    }
}

/// Runs database work until `deadline`. A timeout is a store failure, and not a
/// [`FleetError::LimitExceeded`] that the client caused.
async fn run_until<T>(
    deadline: Deadline<'_>,
    work: impl Future<Output = sqlx::Result<T>>,
) -> Result<T> {
    Ok(deadline.run(work).await.map_err(StoreError::from)??)
}
