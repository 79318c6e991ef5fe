//! This module defines the error that ends a WebSocket session.

use weir_limits::Exceeded;

/// A violation of the WebSocket protocol or of a limit, after which the session cannot continue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum FrameError {
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("a WebSocket frame has a reserved opcode")]
    Opcode,
    #[error("a WebSocket frame is not masked")]
    Unmasked,
    #[error(
        "a WebSocket frame sets a reserved bit that no agreed extension gives a \
         meaning"
    )]
    ReservedBit,
    #[error(
        "a WebSocket frame's length is not in its shortest form, or has its top \
         bit set"
    )]
    Length,
    #[error("a WebSocket control frame is fragmented, or longer than 125 bytes")]
    Control,
    #[error("a WebSocket frame continues no message, or starts one inside another")]
    Sequence,
    #[error("a WebSocket close frame has an invalid code")]
    CloseCode,
    #[error("a WebSocket frame follows the close frame")]
    AfterClose,
    #[error("a compressed WebSocket message does not inflate")]
    Deflate,
    #[error("WebSocket text is not UTF-8")]
    Utf8,
    #[error("the connection ended in the middle of a WebSocket frame or text message")]
    Truncated,
}
