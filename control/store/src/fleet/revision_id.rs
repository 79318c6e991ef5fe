//! This module identifies a policy revision. Sandboxes, proposals and status reports all refer to
//! one.

use sqlx::any::AnyRow;

use crate::sql::get_u64;

/// The identity of a revision, from the point of view of one sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RevisionId {
    /// Whether the revision is in the sandbox's own history, and not its workspace's.
    pub own: bool,
    /// The revision's number in that history, counted from 1.
    pub version: u64,
}

impl RevisionId {
    /// Reads an id from two columns of a row.
    pub(super) fn from_row(
        row: &AnyRow,
        own_column: &str,
        version_column: &str,
    ) -> sqlx::Result<Self> {
        Ok(Self {
            own: get_u64(row, own_column)? == 1,
            version: get_u64(row, version_column)?,
        })
    }
}
