//! Conversations and their ledgers, on SQLite or PostgreSQL.
//!
//! Every query is written once, in the SQL that both speak, and has a deadline. Only the migrations differ. Whatever
//! must hold under a race is a condition of the write itself, never a read before it.

mod conversations;
pub mod fleet;
mod ledger;
mod migrations;
mod open;
#[cfg(test)]
mod tests;

use std::time::{SystemTime, UNIX_EPOCH};

use sqlx::AnyPool;
use weir_limits::delegate::STORE_WAIT;
use weir_limits::{Deadline, Exceeded, Limits};

pub use conversations::{ConversationKey, ConversationRecord, Placement};
pub use ledger::{LedgerEntry, LedgerKind};
pub use open::host_id;

/// A pool of connections to one database. Clones share it.
#[derive(Clone)]
pub struct Store {
    pool: AnyPool,
    limits: Limits,
}

/// Why the store did not do what was asked.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum StoreError {
    #[error("the store's URL must start with sqlite: or postgres://")]
    Scheme,
    #[error("cannot use {}: {cause}", path.display())]
    File { path: std::path::PathBuf, cause: std::io::Error },
    #[error("the store has version {0}, which a newer weir wrote")]
    Newer(i64),
    #[error("the store could not be migrated: {0}")]
    Migration(sqlx::migrate::MigrateError),
    #[error("the store failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("the store refused: {0}")]
    Limit(#[from] Exceeded),
    #[error("the name of a {0} must not be empty or hold control characters")]
    Name(&'static str),
    #[error("this conversation has been retired")]
    Retired,
}

impl Store {
    /// Waits for queries under way, and closes every connection.
    pub async fn close(&self) {
        self.pool.close().await;
    }

    async fn with_deadline<T>(&self, work: impl Future<Output = sqlx::Result<T>>) -> Result<T, StoreError> {
        Ok(Deadline::total(&self.limits, STORE_WAIT).run(work).await??)
    }
}

/// A time as the store keeps it. `Any` has no type for one.
fn unix_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis().try_into().unwrap_or(i64::MAX))
}

/// A figure from the limits table, for `LIMIT`.
fn sql_int(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}
