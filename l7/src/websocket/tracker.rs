//! This module follows frame boundaries in the server's direction of a WebSocket session, which is
//! not inspected.

use tungstenite::protocol::frame::coding::{Control, OpCode};

use super::error::FrameError;
use super::frame::{ParsedHeader, clamp_to_input};

/// Tracks where a server's frames end, so that the relay can insert a close frame between two of
/// them.
#[derive(Debug, Default)]
pub struct FrameTracker {
    /// The number of payload bytes of the current frame that have not arrived yet.
    payload_remaining: u64,
    closed: bool,
}

impl FrameTracker {
    /// Consumes `input`, except for an incomplete header at its end, and returns how many bytes can
    /// be relayed.
    pub fn advance(&mut self, input: &[u8]) -> Result<usize, FrameError> {
        let mut consumed = self.finish_frame(input);
        while self.is_between_frames() {
            let header = match ParsedHeader::parse(&input[consumed..]) {
                Ok(Some(header)) => header,
                Err(error) if consumed == 0 => return Err(error),
                // The frames before an invalid one are still relayed, and the next call reports the
                // error.
                Ok(None) | Err(_) => break,
            };
            self.closed |= header.opcode() == OpCode::Control(Control::Close);
            self.payload_remaining = header.payload_len;
            consumed += header.header_len;
            consumed += self.finish_frame(&input[consumed..]);
        }
        Ok(consumed)
    }

    /// Consumes only the bytes of `input` that belong to the current frame, and returns their
    /// number.
    pub fn finish_frame(&mut self, input: &[u8]) -> usize {
        let consumed = clamp_to_input(self.payload_remaining, input);
        self.payload_remaining -= consumed as u64;
        consumed
    }

    /// Returns whether every frame that has started has also ended.
    pub fn is_between_frames(&self) -> bool {
        self.payload_remaining == 0
    }

    /// Returns whether the server has sent a close frame.
    pub fn is_closed(&self) -> bool {
        self.closed
    }
}
