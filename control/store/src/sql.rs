//! This module has helpers for building queries and converting values.
//!
//! sqlx's `Any` driver, which lets one query run on both databases, has no unsigned integers and no
//! time types. Both are stored as `i64`.

use std::time::{SystemTime, UNIX_EPOCH};

use sqlx::any::{AnyArguments, AnyRow};
use sqlx::{Any, Row};

/// A query that runs on either database.
pub(crate) type Query<'a> = sqlx::query::Query<'a, Any, AnyArguments>;

/// Builds a [`Query`] from a statement and the values for `$1`, `$2` and so on.
macro_rules! sql {
    ($statement:expr $(, $parameter:expr)* $(,)?) => {
        sqlx::query::<sqlx::Any>($statement)$(.bind($parameter))*
    };
}
pub(crate) use sql;

/// Converts an unsigned value to a SQL integer, saturating at `i64::MAX`.
pub(crate) fn sql_int(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

/// Converts a time to milliseconds since the Unix epoch, which is how times are stored.
pub(crate) fn unix_millis(time: SystemTime) -> i64 {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_millis().try_into().unwrap_or(i64::MAX)
}

/// Reads an integer column that is never negative.
pub(crate) fn get_u64(row: &AnyRow, column: &str) -> sqlx::Result<u64> {
    row.try_get(column).map(i64::unsigned_abs)
}
