//! Frame headers and masks, the close frames that a relay sends itself, and the server's side of a session.

use std::io::Cursor;

use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, OpCode};

use super::FrameError;

pub(super) struct ParsedHeader {
    pub(super) bits: FrameHeader,
    /// Of the header itself.
    pub(super) header_len: usize,
    /// Of the payload.
    pub(super) payload_len: u64,
}

/// Why a relay closes a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseCode {
    /// The framing is broken, or too slow.
    Protocol = 1002,
    /// Text is not UTF-8.
    InvalidText = 1007,
    /// A message is not allowed.
    PolicyViolation = 1008,
    /// A text message is too large.
    MessageTooBig = 1009,
    /// A reload has ended it, and it may be asked for again.
    ServiceRestart = 1012,
    /// There is no room for a message now.
    TryAgainLater = 1013,
}

/// Follows a server's frames without looking into them, so that a close frame can be put between two.
#[derive(Debug, Default)]
pub struct FrameTracker {
    /// What is left of the current frame's payload.
    payload_remaining: u64,
    closed: bool,
}

impl ParsedHeader {
    /// `None` until all of it has arrived.
    pub(super) fn parse(input: &[u8]) -> Result<Option<Self>, FrameError> {
        let mut cursor = Cursor::new(input);
        let parsed = FrameHeader::parse(&mut cursor).map_err(|_| FrameError::Opcode)?;
        Ok(parsed.map(|(bits, length)| Self {
            bits,
            header_len: clamp_to_input(cursor.position(), input),
            payload_len: length,
        }))
    }
}

impl CloseCode {
    /// Writes a close frame with the code alone. One for a server has to be masked.
    pub fn encode(self, to_server: bool, out: &mut Vec<u8>) {
        // A mask keeps a sender from choosing the bytes on the wire, and nobody chooses these two.
        encode_header(OpCode::Control(Control::Close), to_server.then_some([0; 4]), 2, out);
        out.extend_from_slice(&(self as u16).to_be_bytes());
    }
}

impl FrameTracker {
    /// How much of `input` can be relayed: everything but a header that is incomplete.
    pub fn advance(&mut self, input: &[u8]) -> Result<usize, FrameError> {
        let mut consumed = self.finish_frame(input);
        while self.is_between_frames() {
            let header = match ParsedHeader::parse(&input[consumed..]) {
                Ok(Some(header)) => header,
                Err(error) if consumed == 0 => return Err(error),
                // The frames before a bad one still go on.
                Ok(None) | Err(_) => break,
            };
            self.closed |= header.bits.opcode == OpCode::Control(Control::Close);
            self.payload_remaining = header.payload_len;
            consumed += header.header_len;
            consumed += self.finish_frame(&input[consumed..]);
        }
        Ok(consumed)
    }

    /// How much of `input` belongs to the frame that is under way.
    pub fn finish_frame(&mut self, input: &[u8]) -> usize {
        let consumed = clamp_to_input(self.payload_remaining, input);
        self.payload_remaining -= consumed as u64;
        consumed
    }

    /// Whether every frame that has begun has also ended.
    pub fn is_between_frames(&self) -> bool {
        self.payload_remaining == 0
    }

    /// Whether the server has sent a close frame.
    pub fn is_closed(&self) -> bool {
        self.closed
    }
}

/// `length`, or all of `input` if that is less.
pub(super) fn clamp_to_input(length: u64, input: &[u8]) -> usize {
    usize::try_from(length).map_or(input.len(), |length| length.min(input.len()))
}

/// The header of a final frame.
pub(super) fn encode_header(opcode: OpCode, mask: Option<[u8; 4]>, length: usize, out: &mut Vec<u8>) {
    let header = FrameHeader { is_final: true, opcode, mask, ..FrameHeader::default() };
    // Writing to a vector can't fail.
    let _ = header.format(length as u64, out);
}

/// Masks or unmasks `bytes`, and gives the key for the bytes that follow them.
pub(super) fn apply_mask(bytes: &mut [u8], mask: [u8; 4]) -> [u8; 4] {
    let (words, rest) = bytes.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    rest.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
    advance_mask(rest.len(), mask)
}

pub(super) fn advance_mask(length: usize, mut mask: [u8; 4]) -> [u8; 4] {
    mask.rotate_left(length % 4);
    mask
}
