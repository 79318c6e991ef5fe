//! This module defines [`Store`], the database handle. `open` creates one, and `conversations` and
//! `ledger` add its queries.

use sqlx::AnyPool;
use weir_limits::delegate::STORE_WAIT;
use weir_limits::{Deadline, Limits};

use crate::error::StoreError;

/// A pool of connections to one database. Clones share the pool.
#[derive(Clone)]
pub struct Store {
    pub(crate) pool: AnyPool,
    pub(crate) limits: Limits,
}

impl Store {
    /// Waits for running queries to finish, and closes every connection.
    pub async fn close(&self) {
        self.pool.close().await;
    }

    /// Runs database work under the store's timeout, which includes the wait for a connection.
    pub(crate) async fn with_deadline<T>(
        &self,
        work: impl Future<Output = sqlx::Result<T>>,
    ) -> Result<T, StoreError> {
        Ok(Deadline::total(&self.limits, STORE_WAIT)
            .run(work)
            .await??)
    }
}
