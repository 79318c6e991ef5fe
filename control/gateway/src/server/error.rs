//! This module defines the error that handlers return, and converts it to the gRPC status that the
//! client sees.

use std::fmt::Display;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;
use tonic::Status;
use weir_limits::{Exceeded, lock};
use weir_store::StoreError;
use weir_store::fleet::FleetError;

/// The operator is warned about store failures at most once in this interval.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// The result of a handler.
pub(super) type Result<T, E = HandlerError> = std::result::Result<T, E>;

/// An error from a handler.
#[derive(Debug, thiserror::Error)]
pub(super) enum HandlerError {
    /// The handler has chosen the status to return.
    #[error(transparent)]
    Status(#[from] Status),
    /// A query failed, and [`ErrorReporter`] chooses the status.
    #[error(transparent)]
    Store(#[from] FleetError),
}

/// Returns an INVALID_ARGUMENT error with `message`.
pub(super) fn invalid(message: impl Display) -> HandlerError {
    Status::invalid_argument(message.to_string()).into()
}

/// Returns a function for `map_err` that reports the request's `field` as exceeding a limit.
pub(super) fn too_large(field: &str) -> impl FnOnce(Exceeded) -> HandlerError {
    move |exceeded| invalid(format_args!("{field} is too large: {exceeded}"))
}

/// Converts errors to statuses. The database's own messages go to the operator, and never to a
/// client.
pub(super) struct ErrorReporter {
    warn: fn(&str),
    last_warning: Mutex<Option<Instant>>,
}

impl ErrorReporter {
    pub(super) fn new(warn: fn(&str)) -> Self {
        Self {
            warn,
            last_warning: Mutex::default(),
        }
    }

    /// Returns the status for `error`, and warns the operator if the store has failed.
    pub(super) fn report(&self, error: impl Into<HandlerError>) -> Status {
        let error = match error.into() {
            HandlerError::Status(status) => return status,
            HandlerError::Store(error) => error,
        };
        match &error {
            FleetError::NotFound { .. } => Status::not_found(error.to_string()),
            FleetError::AlreadyExists { .. } => Status::already_exists(error.to_string()),
            FleetError::Conflict(_) => Status::failed_precondition(error.to_string()),
            FleetError::LimitExceeded(_) => Status::resource_exhausted(error.to_string()),
            FleetError::Store(cause) => {
                self.warn_operator(cause);
                Status::unavailable("the gateway cannot use its store just now")
            }
        }
    }

    fn warn_operator(&self, error: &StoreError) {
        let mut last_warning = lock(&self.last_warning);
        if last_warning.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            *last_warning = Some(Instant::now());
            (self.warn)(&error.to_string());
        }
    }
}
