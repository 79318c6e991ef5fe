//! The error type of every sandbox operation and lifecycle call.

use std::io;

use weir_limits::Limit;
use weir_limits::backend::OPERATION_TIMEOUT;

/// The reason that a call on a sandbox returned no result.
///
/// Only [`SandboxError::Unknown`] means that the sandbox is gone. After any other error, its files
/// still exist.
#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    /// No sandbox has this id. Ids are not reused, so retrying cannot help.
    #[error("no sandbox has the id {0:?}")]
    Unknown(String),
    /// The sandbox exists but could not be reached. A retry may succeed.
    #[error("sandbox {id} cannot be reached just now: {cause}")]
    Unreachable {
        /// The sandbox's id.
        id: String,
        /// The cause, in text that comes from weir or the operating system, and never from the
        /// sandbox.
        cause: String,
    },
    /// The sandbox with this id is suspended, and the call did not run.
    #[error("sandbox {0} is suspended; `weir sandbox resume {0}` resumes it")]
    Suspended(String),
    /// Creating a sandbox failed, and nothing was left behind.
    #[error("cannot create a sandbox: {0}")]
    NotCreated(String),
    /// The call was rejected because it would exceed a limit.
    #[error("the limit {} ({}) was reached", .limit.id(), .limit.quantity(*.figure))]
    Exceeded {
        /// The limit that was reached.
        limit: Limit,
        /// The limit's value in that sandbox.
        figure: u64,
    },
    /// The call asked for a longer timeout than the sandbox allows, and did not run.
    #[error(
        "the time-out of {asked} is above this sandbox's {id} of {limit}. Ask for \
         less, use `weir sandbox exec`, or create a sandbox with \
         `\"{id}\" = \"{asked}\"` under [limits] in the operator file and no lower \
         value in its policy",
        id = OPERATION_TIMEOUT.id(),
        asked = OPERATION_TIMEOUT.quantity(*.asked_ms),
        limit = OPERATION_TIMEOUT.quantity(*.limit_ms)
    )]
    TimeoutTooLong {
        /// The timeout that the call asked for.
        asked_ms: u64,
        /// The value of `backend.operation_timeout` in that sandbox.
        limit_ms: u64,
    },
    /// The operation failed inside the sandbox, for example because a file is missing or the disk
    /// is full.
    #[error(transparent)]
    Failed(io::Error),
    /// The sandbox sent a reply that the agent, weir's own process inside it, would never send.
    #[error("the sandbox sent a malformed reply")]
    Malformed,
    /// The state directory could not be read or changed.
    #[error("cannot use the state directory: {0}")]
    State(io::Error),
}
