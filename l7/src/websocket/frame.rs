//! This module parses and writes WebSocket frame headers, and masks payloads (RFC 6455, sections
//! 5.2 and 5.3).

use std::io::Cursor;

use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::OpCode;

use super::error::FrameError;

/// The longest header has two fixed bytes, a 64-bit length and a mask.
const MAX_HEADER_BYTES: usize = 14;
/// These bits of a header's first byte hold the opcode.
const OPCODE_BITS: u8 = 0x0f;

/// A frame header that has been parsed, but not yet checked against the rules of the protocol.
pub struct ParsedHeader {
    /// The flags, the opcode and the mask.
    pub(super) bits: FrameHeader,
    /// The length of the header itself, in bytes.
    pub header_len: usize,
    /// The length of the payload that follows the header, in bytes.
    pub payload_len: u64,
}

impl ParsedHeader {
    /// Parses the header at the start of `input`, or returns `None` while it is incomplete.
    ///
    /// The only error is a reserved opcode.
    pub fn parse(input: &[u8]) -> Result<Option<Self>, FrameError> {
        let mut cursor = Cursor::new(input);
        let parsed = FrameHeader::parse(&mut cursor).map_err(|_| FrameError::Opcode)?;
        let Some((bits, payload_len)) = parsed else {
            return Ok(None);
        };
        let header_len = clamp_to_input(cursor.position(), input);
        Ok(Some(Self {
            bits,
            header_len,
            payload_len,
        }))
    }

    /// Parses a header like [`ParsedHeader::parse`], but accepts a reserved opcode, so that the
    /// frame can be skipped.
    pub fn parse_any_opcode(input: &[u8]) -> Option<Self> {
        let opcode = input.first()? & OPCODE_BITS;

        // tungstenite rejects reserved opcodes, so it is given a copy with the opcode cleared.
        let length = input.len().min(MAX_HEADER_BYTES);
        let mut copy = [0; MAX_HEADER_BYTES];
        copy[..length].copy_from_slice(&input[..length]);
        copy[0] &= !OPCODE_BITS;

        let mut header = Self::parse(&copy[..length]).ok()??;
        header.bits.opcode = opcode.into();
        Some(header)
    }

    /// Returns the frame's opcode.
    pub fn opcode(&self) -> OpCode {
        self.bits.opcode
    }

    /// Returns whether the FIN bit is set, which marks the last frame of a message.
    pub fn is_final(&self) -> bool {
        self.bits.is_final
    }
}

/// Appends a frame header to `out`.
pub fn encode_header(
    opcode: OpCode,
    is_final: bool,
    mask: Option<[u8; 4]>,
    payload_len: usize,
    out: &mut Vec<u8>,
) {
    let header = FrameHeader {
        is_final,
        opcode,
        mask,
        ..FrameHeader::default()
    };
    // Writing to a vector cannot fail.
    let _ = header.format(payload_len as u64, out);
}

/// Returns `length`, or the length of `input` if that is smaller.
pub(super) fn clamp_to_input(length: u64, input: &[u8]) -> usize {
    usize::try_from(length).map_or(input.len(), |length| length.min(input.len()))
}

/// Masks or unmasks `bytes` in place, and returns the mask for the bytes that follow them.
pub(super) fn apply_mask(bytes: &mut [u8], mask: [u8; 4]) -> [u8; 4] {
    let (words, rest) = bytes.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    for (byte, mask_byte) in rest.iter_mut().zip(mask) {
        *byte ^= mask_byte;
    }
    advance_mask(rest.len(), mask)
}

/// Rotates `mask` so that it applies to the bytes that come `length` bytes later.
pub(super) fn advance_mask(length: usize, mut mask: [u8; 4]) -> [u8; 4] {
    mask.rotate_left(length % 4);
    mask
}

#[cfg(test)]
mod tests {
    use tungstenite::protocol::frame::coding::Data;

    use super::*;

    #[test]
    fn only_the_lenient_parser_accepts_a_reserved_opcode() {
        // This header has the FIN bit, the reserved opcode 3, and a length of 256 in the 16-bit
        // form.
        let input = b"\x83\x7e\x01\x00";
        assert_eq!(ParsedHeader::parse(input).err(), Some(FrameError::Opcode));
        assert!(ParsedHeader::parse_any_opcode(&input[..3]).is_none());

        let header = ParsedHeader::parse_any_opcode(input).unwrap();
        assert_eq!(header.opcode(), OpCode::Data(Data::Reserved(3)));
        assert_eq!(
            (header.is_final(), header.header_len, header.payload_len),
            (true, 4, 256)
        );
    }
}
