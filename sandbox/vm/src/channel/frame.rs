//! The frames of the channel: a kind, a stream and a length, then that many bytes.

use weir_limits::vm::FRAME_BYTES;
use weir_limits::{Exceeded, Limits};

pub(super) const HEADER_BYTES: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FrameKind {
    /// A new stream. The bytes say what it is for, and count against its window.
    Open = 1,
    Data,
    /// Four bytes: how much more the other end may send.
    Credit,
    /// No more data will follow.
    Finish,
    /// The sender has let go of the stream. Without a `Finish` before it, the stream was cut.
    Close,
    /// The sender's last frame.
    Leave,
}

const KINDS: [FrameKind; 6] =
    [FrameKind::Open, FrameKind::Data, FrameKind::Credit, FrameKind::Finish, FrameKind::Close, FrameKind::Leave];

#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    pub(super) kind: FrameKind,
    pub(super) stream_id: u32,
    pub(super) payload: &'a [u8],
}

/// What the other end did that no weir does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    /// It went past a bound.
    #[error(transparent)]
    Limit(#[from] Exceeded),
    /// It sent something that is not a frame.
    #[error("a frame was malformed")]
    Malformed,
    /// It sent a frame that its stream's state does not allow.
    #[error("a frame came out of turn")]
    UnexpectedFrame,
}

impl<'a> Frame<'a> {
    /// The frame at the start of `input`, once all of it is there.
    pub(super) fn parse(input: &'a [u8], limits: &Limits) -> Result<Option<Frame<'a>>, ProtocolError> {
        let Some((&[kind, a, b, c, d, low, high], rest)) = input.split_first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let kind = KINDS.into_iter().find(|known| *known as u8 == kind).ok_or(ProtocolError::Malformed)?;
        let length = usize::from(u16::from_le_bytes([low, high]));
        limits.check(FRAME_BYTES, length)?;
        Ok(rest.get(..length).map(|bytes| Frame { kind, stream_id: u32::from_le_bytes([a, b, c, d]), payload: bytes }))
    }

    pub(super) fn encode(self, to: &mut Vec<u8>) {
        to.push(self.kind as u8);
        to.extend_from_slice(&self.stream_id.to_le_bytes());
        to.extend_from_slice(&self.payload.len().to_le_bytes()[..2]);
        to.extend_from_slice(self.payload);
    }
}
