//! This module holds a client's complete text message, and encodes it again for the server.

use tungstenite::protocol::frame::coding::{Data, OpCode};
use weir_limits::Limits;
use weir_limits::websocket::TEXT_BYTES;

use super::error::FrameError;
use super::frame::{apply_mask, encode_header};

/// A complete text message, unmasked and inflated. It does not implement `Debug`, so that it cannot
/// end up in a log.
pub struct TextMessage {
    text: String,
    /// The mask that the client chose for the first frame. The message is forwarded with the same
    /// mask.
    pub(super) mask: [u8; 4],
}

/// The payload of a text message that is being sent. It is masked one chunk at a time.
pub struct OutgoingPayload {
    bytes: Vec<u8>,
    /// The number of bytes that have been masked and returned.
    position: usize,
    /// The mask, rotated for the byte at `position`.
    mask: [u8; 4],
}

impl TextMessage {
    /// Creates a message from `bytes`, which must be UTF-8 and within the size limit.
    pub fn new(bytes: Vec<u8>, limits: &Limits) -> Result<Self, FrameError> {
        limits.check(TEXT_BYTES, bytes.len())?;
        let text = String::from_utf8(bytes).map_err(|_| FrameError::Utf8)?;
        Ok(Self { text, mask: [0; 4] })
    }

    /// Replaces the text and keeps the mask. The new text is checked as in [`TextMessage::new`].
    pub fn with_text(self, bytes: Vec<u8>, limits: &Limits) -> Result<Self, FrameError> {
        Ok(Self {
            mask: self.mask,
            ..Self::new(bytes, limits)?
        })
    }

    /// Returns the text, as the server will read it.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Encodes the message as one uncompressed frame. Appends the header to `header`, and returns
    /// the masked payload.
    ///
    /// The server therefore reads exactly the text that was evaluated, even if its own inflater
    /// would have decoded the client's bytes differently.
    pub fn encode(self, header: &mut Vec<u8>) -> Vec<u8> {
        let mut payload = self.encode_incrementally(header);
        apply_mask(&mut payload.bytes, payload.mask);
        payload.bytes
    }

    /// Encodes the message like [`TextMessage::encode`], but masks the payload only as its chunks
    /// are taken.
    pub fn encode_incrementally(self, header: &mut Vec<u8>) -> OutgoingPayload {
        let is_final = true;
        encode_header(
            OpCode::Data(Data::Text),
            is_final,
            Some(self.mask),
            self.text.len(),
            header,
        );
        OutgoingPayload {
            bytes: self.text.into_bytes(),
            position: 0,
            mask: self.mask,
        }
    }
}

impl OutgoingPayload {
    /// Masks and returns the next bytes, at most `max_len` of them.
    pub fn next_chunk(&mut self, max_len: usize) -> &[u8] {
        let rest = &mut self.bytes[self.position..];
        let length = rest.len().min(max_len);
        let chunk = &mut rest[..length];
        self.mask = apply_mask(chunk, self.mask);
        self.position += length;
        chunk
    }

    /// Returns whether the whole payload has been taken.
    pub fn is_finished(&self) -> bool {
        self.position == self.bytes.len()
    }
}
