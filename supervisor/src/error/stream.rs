//! This module defines the error for a failed read from, or write to, one peer.

use weir_l7::http::HttpError;
use weir_l7::websocket::{FrameError, HandshakeError};
use weir_l7::{TargetError, UrlError};
use weir_limits::Exceeded;
use weir_net::TransportError;

/// An I/O or protocol error on one peer's stream. It does not say whether the peer is the client or
/// the upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum StreamError {
    #[error(transparent)]
    Transport(#[from] TransportError),
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error(transparent)]
    WebSocketHandshake(#[from] HandshakeError),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("the connection ended without a response")]
    NoResponse,
    #[error("the stream was reset")]
    Reset,
    #[error("the rules of HTTP/2 were broken")]
    Http2,
}

impl StreamError {
    /// Returns the limit that was exceeded, if that is what caused the error.
    pub(crate) fn exceeded(self) -> Option<Exceeded> {
        match self {
            Self::Transport(TransportError::Limit(exceeded))
            | Self::Frame(FrameError::Limit(exceeded))
            | Self::Http(HttpError::Limit(exceeded))
            | Self::Http(HttpError::Target(UrlError::Target(TargetError::TooLong(exceeded)))) => {
                Some(exceeded)
            }
            _ => None,
        }
    }
}

impl From<Exceeded> for StreamError {
    fn from(exceeded: Exceeded) -> Self {
        Self::Transport(exceeded.into())
    }
}

/// Keeps only the kind of the error, because h2's error may contain text that the peer wrote.
impl From<h2::Error> for StreamError {
    fn from(error: h2::Error) -> Self {
        match error.get_io() {
            Some(io_error) => Self::Transport(TransportError::Io(io_error.kind())),
            None if error.is_library() => Self::Http2,
            None => Self::Reset,
        }
    }
}
