//! Why a call gave no result.

use std::io;

use weir_limits::Limit;
use weir_limits::backend::OPERATION_TIMEOUT;

/// Only [`SandboxError::Unknown`] means that a sandbox is gone. After any other, its files are still there.
#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    /// No sandbox has this id, and none will.
    #[error("no sandbox has the id {0:?}")]
    Unknown(String),
    /// It exists, and a later try may work.
    #[error("sandbox {id} cannot be reached just now: {cause}")]
    Unreachable {
        /// The sandbox.
        id: String,
        /// In weir's words or the system's, never the sandbox's.
        cause: String,
    },
    /// It runs nothing until it is resumed.
    #[error("sandbox {0} is suspended; `weir sandbox resume {0}` resumes it")]
    Suspended(String),
    /// No sandbox was made, and nothing was left behind.
    #[error("cannot create a sandbox: {0}")]
    NotCreated(String),
    /// A bound refused the call.
    #[error("the limit {} ({}) was reached", .limit.id(), .limit.quantity(*.figure))]
    Exceeded {
        /// The row.
        limit: Limit,
        /// Its figure in that sandbox.
        figure: u64,
    },
    /// The call asked for more time than the sandbox allows, and did not run.
    #[error(
        "the time-out of {asked} is above this sandbox's {id} of {limit}. Ask for less, use `weir sandbox exec`, or \
         create a sandbox with `\"{id}\" = \"{asked}\"` under [limits] in the operator file and no lower figure in its policy",
        id = OPERATION_TIMEOUT.id(),
        asked = OPERATION_TIMEOUT.quantity(*.asked_ms),
        limit = OPERATION_TIMEOUT.quantity(*.limit_ms)
    )]
    TimeoutTooLong {
        /// What the call asked for.
        asked_ms: u64,
        /// `backend.operation_timeout` in that sandbox.
        limit_ms: u64,
    },
    /// The operation failed inside: the file is missing, the disk is full, the program is not installed.
    #[error(transparent)]
    Failed(io::Error),
    /// The sandbox's reply was not one that its agent would give.
    #[error("the sandbox sent a malformed reply")]
    Malformed,
    /// The state directory could not be read or changed.
    #[error("cannot use the state directory: {0}")]
    State(io::Error),
}
