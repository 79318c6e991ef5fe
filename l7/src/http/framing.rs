//! This module defines how the end of an HTTP body is marked.

/// The way in which a message's body is delimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// The message has no body.
    None,
    /// The body has this many bytes.
    Length(u64),
    /// The body marks its own end, as chunked encoding and HTTP/2 streams do, and may have
    /// trailers.
    Chunked,
    /// The body ends when the connection closes.
    UntilClose,
}

impl Framing {
    /// Returns whether the body is known to be empty, so that the head is the whole message.
    pub fn is_empty(self) -> bool {
        matches!(self, Self::None | Self::Length(0))
    }
}
