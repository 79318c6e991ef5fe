//! This module defines the error that a call to a gateway returns.

use std::fmt;

use tonic::{Code, Status};

/// The gRPC status of a failed call.
///
/// The message may come from the gateway, so `Display` replaces every control character in it
/// except a line break.
#[derive(Clone, Debug)]
pub struct CallError(Status);

impl CallError {
    /// Returns the gRPC status code.
    pub fn code(&self) -> Code {
        self.0.code()
    }

    /// Returns whether the same call may succeed if it is retried.
    pub fn is_transient(&self) -> bool {
        use Code::{
            Aborted, Cancelled, DeadlineExceeded, Internal, ResourceExhausted, Unavailable, Unknown,
        };
        matches!(
            self.code(),
            Aborted
                | Cancelled
                | DeadlineExceeded
                | Internal
                | ResourceExhausted
                | Unavailable
                | Unknown
        )
    }

    /// Returns whether the gateway no longer accepts the token.
    pub(crate) fn is_revoked(&self) -> bool {
        self.code() == Code::Unauthenticated
    }
}

impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &self
                .0
                .message()
                .replace(|c: char| c.is_control() && c != '\n', "\u{fffd}"),
        )
    }
}

impl std::error::Error for CallError {}
