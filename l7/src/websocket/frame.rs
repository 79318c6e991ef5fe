//! Frame headers and masks, the close frames that a relay sends itself, and the server's side of a session.

use std::io::Cursor;

use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, OpCode};

use super::FrameError;

pub(super) struct Header {
    pub(super) bits: FrameHeader,
    /// Of the header itself.
    pub(super) size: usize,
    /// Of the payload.
    pub(super) length: u64,
}

/// Why a relay closes a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseCode {
    /// The framing is broken, or too slow.
    Protocol = 1002,
    /// Text is not UTF-8.
    InvalidText = 1007,
    /// A message is not allowed.
    Policy = 1008,
    /// A text message is too large.
    TooLarge = 1009,
    /// A reload has ended it, and it may be asked for again.
    Restart = 1012,
    /// There is no room for a message now.
    TryLater = 1013,
}

/// Follows a server's frames without looking into them, so that a close frame can be put between two.
#[derive(Debug, Default)]
pub struct Boundaries {
    /// What is left of the current frame's payload.
    left: u64,
    closed: bool,
}

impl Header {
    /// `None` until all of it has arrived.
    pub(super) fn parse(input: &[u8]) -> Result<Option<Self>, FrameError> {
        let mut cursor = Cursor::new(input);
        let parsed = FrameHeader::parse(&mut cursor).map_err(|_| FrameError::Opcode)?;
        Ok(parsed.map(|(bits, length)| Self { bits, size: within(cursor.position(), input), length }))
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

impl Boundaries {
    /// How much of `input` can be relayed: everything but a header that is incomplete.
    pub fn advance(&mut self, input: &[u8]) -> Result<usize, FrameError> {
        let mut passed = self.finish_frame(input);
        while self.is_between_frames() {
            let header = match Header::parse(&input[passed..]) {
                Ok(Some(header)) => header,
                Err(error) if passed == 0 => return Err(error),
                // The frames before a bad one still go on.
                Ok(None) | Err(_) => break,
            };
            self.closed |= header.bits.opcode == OpCode::Control(Control::Close);
            self.left = header.length;
            passed += header.size;
            passed += self.finish_frame(&input[passed..]);
        }
        Ok(passed)
    }

    /// How much of `input` belongs to the frame that is under way.
    pub fn finish_frame(&mut self, input: &[u8]) -> usize {
        let passed = within(self.left, input);
        self.left -= passed as u64;
        passed
    }

    /// Whether every frame that has begun has also ended.
    pub fn is_between_frames(&self) -> bool {
        self.left == 0
    }

    /// Whether the server has sent a close frame.
    pub fn is_closed(&self) -> bool {
        self.closed
    }
}

/// `length`, or all of `input` if that is less.
pub(super) fn within(length: u64, input: &[u8]) -> usize {
    usize::try_from(length).map_or(input.len(), |length| length.min(input.len()))
}

/// The header of a final frame.
pub(super) fn encode_header(opcode: OpCode, mask: Option<[u8; 4]>, length: usize, out: &mut Vec<u8>) {
    let header = FrameHeader { is_final: true, opcode, mask, ..FrameHeader::default() };
    // Writing to a vector can't fail.
    let _ = header.format(length as u64, out);
}

/// Masks or unmasks `bytes`, and gives the key for the bytes that follow them.
pub(super) fn apply_mask(bytes: &mut [u8], key: [u8; 4]) -> [u8; 4] {
    let (words, rest) = bytes.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(key)).to_ne_bytes();
    }
    rest.iter_mut().zip(key).for_each(|(byte, key)| *byte ^= key);
    key_after(rest.len(), key)
}

pub(super) fn key_after(length: usize, mut key: [u8; 4]) -> [u8; 4] {
    key.rotate_left(length % 4);
    key
}
