//! The frames of the channel: a kind, a stream and a length, then that many bytes.

use weir_limits::vm::FRAME_BYTES;
use weir_limits::{Exceeded, Limits};

pub(super) const HEADER: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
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

const KINDS: [Kind; 6] = [Kind::Open, Kind::Data, Kind::Credit, Kind::Finish, Kind::Close, Kind::Leave];

#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    pub(super) kind: Kind,
    pub(super) stream: u32,
    pub(super) bytes: &'a [u8],
}

/// What the other end did that no weir does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// It went past a bound.
    #[error(transparent)]
    Limit(#[from] Exceeded),
    /// It sent something that is not a frame.
    #[error("a frame was malformed")]
    Malformed,
    /// It sent a frame that its stream's state does not allow.
    #[error("a frame came out of turn")]
    OutOfTurn,
}

impl<'a> Frame<'a> {
    /// The frame at the start of `input`, once all of it is there.
    pub(super) fn parse(input: &'a [u8], limits: &Limits) -> Result<Option<Frame<'a>>, Violation> {
        let Some((&[kind, a, b, c, d, low, high], rest)) = input.split_first_chunk::<HEADER>() else { return Ok(None) };
        let kind = KINDS.into_iter().find(|known| *known as u8 == kind).ok_or(Violation::Malformed)?;
        let length = usize::from(u16::from_le_bytes([low, high]));
        limits.check(FRAME_BYTES, length)?;
        Ok(rest.get(..length).map(|bytes| Frame { kind, stream: u32::from_le_bytes([a, b, c, d]), bytes }))
    }

    pub(super) fn write(self, to: &mut Vec<u8>) {
        to.push(self.kind as u8);
        to.extend_from_slice(&self.stream.to_le_bytes());
        to.extend_from_slice(&self.bytes.len().to_le_bytes()[..2]);
        to.extend_from_slice(self.bytes);
    }
}
