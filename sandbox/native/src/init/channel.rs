//! This module is the channel from init, the sandbox's first process, to the supervisor, weir's
//! process on the host.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use weir_sys::message;

use crate::error::{Error, StepContext};
use crate::protocol::{FdKind, FromInit, ToInit};
use crate::setup_step::SetupStep;

/// The channel to the supervisor. When the supervisor dies, however it dies, reading fails and init
/// exits.
pub(super) struct SupervisorChannel(UnixStream);

impl SupervisorChannel {
    /// Wraps the socket that init inherited.
    pub(super) fn new(socket: UnixStream) -> SupervisorChannel {
        SupervisorChannel(socket)
    }

    /// Waits for the next message, and returns it with its descriptors.
    pub(super) fn receive(&self) -> Result<(ToInit, Vec<OwnedFd>), Error> {
        // The size is unlimited, because the supervisor is trusted and a command line may be as
        // long as the kernel allows.
        message::receive(&self.0, u64::MAX).during(SetupStep::Channel)
    }

    /// Sends a message that has no descriptors.
    pub(super) fn send(&self, report: &FromInit) -> Result<(), Error> {
        message::send(&self.0, report, &[]).during(SetupStep::Channel)
    }

    /// Sends a descriptor out of the sandbox.
    pub(super) fn send_fd(&self, kind: FdKind, fd: impl AsFd) -> Result<(), Error> {
        message::send(&self.0, &FromInit::Fd(kind), &[fd.as_fd()]).during(SetupStep::Channel)
    }
}

impl AsFd for SupervisorChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Returns the error for a message that arrives out of order, or without its descriptor.
pub(super) fn unexpected_message() -> Error {
    Error::SetupStep {
        step: SetupStep::Channel,
        path: None,
        source: message::protocol_error(),
    }
}
