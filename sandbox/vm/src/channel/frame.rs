//! The wire format of the channel, which multiplexes the streams between host and guest over one
//! serial port.
//!
//! A frame is a one-byte kind, a four-byte stream id and a two-byte payload length, followed by the
//! payload. Numbers are little-endian.

use weir_limits::vm::FRAME_BYTES;
use weir_limits::{Exceeded, Limits};

pub(super) const HEADER_BYTES: usize = 7;

/// The type of a frame. The discriminant is its first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FrameKind {
    /// Opens a stream. The payload is the stream's header, which says what it is for and counts
    /// against its window.
    Open = 1,
    /// Carries bytes of a stream.
    Data,
    /// Extends the stream's flow-control window. The payload is the number of bytes, as a `u32`.
    Credit,
    /// Marks the end of the sender's data, like a TCP FIN.
    Finish,
    /// Tells that the sender has dropped the stream. Without an earlier `Finish`, this is a reset.
    Close,
    /// Shuts the whole channel down. It is the sender's last frame.
    Goodbye,
}

impl FrameKind {
    fn from_byte(byte: u8) -> Option<FrameKind> {
        [
            Self::Open,
            Self::Data,
            Self::Credit,
            Self::Finish,
            Self::Close,
            Self::Goodbye,
        ]
        .into_iter()
        .find(|kind| *kind as u8 == byte)
    }
}

/// One frame, which borrows its payload.
#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    pub(super) kind: FrameKind,
    pub(super) stream_id: u32,
    pub(super) payload: &'a [u8],
}

/// A violation of the channel's protocol by the peer. Any of these closes the channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    /// The peer exceeded a limit.
    #[error(transparent)]
    Limit(#[from] Exceeded),
    /// The peer sent bytes that are not a valid frame.
    #[error("a frame was malformed")]
    Malformed,
    /// The peer sent a frame that its stream's state does not allow.
    #[error("a frame was not allowed in its stream's state")]
    UnexpectedFrame,
}

impl<'a> Frame<'a> {
    /// Parses the frame at the start of `input`, or returns `None` if it is incomplete. An
    /// oversized frame is rejected as soon as its header is there.
    pub(super) fn parse(
        input: &'a [u8],
        limits: &Limits,
    ) -> Result<Option<Frame<'a>>, ProtocolError> {
        let Some((header, rest)) = input.split_first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let [kind, stream_id @ .., length_low, length_high] = *header;
        let kind = FrameKind::from_byte(kind).ok_or(ProtocolError::Malformed)?;
        let length = usize::from(u16::from_le_bytes([length_low, length_high]));
        limits.check(FRAME_BYTES, length)?;

        let Some(payload) = rest.get(..length) else {
            return Ok(None);
        };
        Ok(Some(Frame {
            kind,
            stream_id: u32::from_le_bytes(stream_id),
            payload,
        }))
    }

    /// Appends the frame to `output`. The payload must be within `vm.frame_bytes`, so that its
    /// length fits in two bytes.
    pub(super) fn encode(self, output: &mut Vec<u8>) {
        output.push(self.kind as u8);
        output.extend_from_slice(&self.stream_id.to_le_bytes());
        output.extend_from_slice(&self.payload.len().to_le_bytes()[..size_of::<u16>()]);
        output.extend_from_slice(self.payload);
    }
}
