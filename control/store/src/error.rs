//! This module defines the error that the store's operations return.

use std::io;
use std::path::PathBuf;

use weir_limits::Exceeded;

/// An error from opening or querying the store.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum StoreError {
    #[error("the store's URL must start with sqlite: or postgres://")]
    Scheme,
    #[error("cannot use {}: {cause}", path.display())]
    File {
        path: PathBuf,
        #[source]
        cause: io::Error,
    },
    /// The database has a migration that this build does not know.
    #[error("the store has version {0}, which a newer weir wrote")]
    Newer(i64),
    #[error("the store could not be migrated: {0}")]
    Migration(#[source] sqlx::migrate::MigrateError),
    #[error("the store failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("the store refused: {0}")]
    Limit(#[from] Exceeded),
    #[error("the name of a {0} must not be empty or hold control characters")]
    Name(&'static str),
    /// The conversation has been removed, or the reaper has claimed it for removal.
    #[error("this conversation has been retired")]
    Retired,
}
