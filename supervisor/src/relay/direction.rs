//! This module names the two directions of a relay, so that one function can serve both and blame
//! the right peer.

use crate::error::{ErrorKind, StreamError};

/// One direction of a relayed connection.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    ClientToUpstream,
    UpstreamToClient,
}

impl Direction {
    /// Attributes an error to the peer that this direction reads from.
    pub(super) fn read_error(self, error: impl Into<StreamError>) -> ErrorKind {
        match self {
            Self::ClientToUpstream => ErrorKind::client(error),
            Self::UpstreamToClient => ErrorKind::upstream(error),
        }
    }

    /// Attributes an error to the peer that this direction writes to.
    pub(super) fn write_error(self, error: impl Into<StreamError>) -> ErrorKind {
        match self {
            Self::ClientToUpstream => ErrorKind::upstream(error),
            Self::UpstreamToClient => ErrorKind::client(error),
        }
    }
}
