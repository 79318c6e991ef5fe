//! This module defines the error that the fleet's queries return. The gateway maps each variant to
//! a gRPC status.

use weir_limits::Exceeded;

use crate::error::StoreError;

/// The result of a fleet query.
pub(super) type Result<T, E = FleetError> = std::result::Result<T, E>;

/// An error from a fleet query. A write that returns one has been rolled back.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum FleetError {
    #[error("there is no {kind} {name:?}")]
    NotFound { kind: &'static str, name: String },
    #[error("the {kind} {name:?} exists already")]
    AlreadyExists { kind: &'static str, name: String },
    /// The current state does not allow the change.
    #[error("{0}")]
    Conflict(&'static str),
    #[error(transparent)]
    LimitExceeded(Exceeded),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl FleetError {
    pub(super) fn not_found(kind: &'static str, name: impl Into<String>) -> Self {
        Self::NotFound {
            kind,
            name: name.into(),
        }
    }

    pub(super) fn already_exists(kind: &'static str, name: impl Into<String>) -> Self {
        Self::AlreadyExists {
            kind,
            name: name.into(),
        }
    }
}

impl From<sqlx::Error> for FleetError {
    fn from(error: sqlx::Error) -> Self {
        Self::Store(error.into())
    }
}
