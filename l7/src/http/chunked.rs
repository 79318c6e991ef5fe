//! This module parses and writes the lines that frame the chunked transfer encoding (RFC 9112,
//! section 7.1).

use std::io::Write;

use weir_limits::Limits;
use weir_limits::http::CHUNK_LINE_BYTES;

use super::error::HttpError;
use super::fields::Fields;
use super::framing::Framing;

/// Parses a chunk-size line one byte at a time. Chunk extensions count towards the line's limit,
/// and are dropped.
///
/// httparse has such a parser too, but it reads an empty line as zero, and allows an LF inside an
/// extension.
#[derive(Clone, Debug, Default)]
pub(super) struct ChunkSizeParser {
    chunk_size: u64,
    /// The number of bytes of the line so far.
    line_len: usize,
    part: LinePart,
}

/// The part of a chunk-size line that the latest byte belongs to.
#[derive(Clone, Copy, Debug, Default)]
enum LinePart {
    #[default]
    Start,
    Digits,
    Whitespace,
    Extension,
    CarriageReturn,
}

impl ChunkSizeParser {
    /// Consumes one byte, and returns the chunk's size if that byte ends the line.
    pub(super) fn push(&mut self, byte: u8, limits: &Limits) -> Result<Option<u64>, HttpError> {
        use LinePart::{CarriageReturn, Digits, Extension, Start, Whitespace};

        self.line_len += 1;
        limits.check(CHUNK_LINE_BYTES, self.line_len)?;

        if let Start | Digits = self.part
            && let Some(digit) = char::from(byte).to_digit(16)
        {
            self.chunk_size =
                self.chunk_size.checked_mul(16).ok_or(HttpError::Chunk)? | u64::from(digit);
            self.part = Digits;
            return Ok(None);
        }

        self.part = match (self.part, byte) {
            (Digits | Whitespace, b' ' | b'\t') => Whitespace,
            (Digits | Whitespace, b';') => Extension,
            (Digits | Whitespace | Extension, b'\r') => CarriageReturn,
            (Extension, _) if byte == b'\t' || !byte.is_ascii_control() => Extension,
            (CarriageReturn, b'\n') => return Ok(Some(self.chunk_size)),
            _ => return Err(HttpError::Chunk),
        };
        Ok(None)
    }

    /// Returns whether any byte of the line has been consumed.
    pub(super) fn has_started(&self) -> bool {
        self.line_len > 0
    }
}

/// Appends the line that announces a chunk of `size` bytes. `size` must not be zero, and CRLF must
/// follow the data.
pub fn encode_chunk_size(size: usize, out: &mut Vec<u8>) {
    // Writing to a vector cannot fail.
    let _ = write!(out, "{size:x}\r\n");
}

/// Appends the end of a chunked body: the empty chunk, any trailers, and a blank line.
pub fn encode_last_chunk(trailers: Option<&Fields>, out: &mut Vec<u8>) {
    out.extend_from_slice(b"0\r\n");
    if let Some(trailers) = trailers {
        trailers.encode(Framing::None, out);
    }
    out.extend_from_slice(b"\r\n");
}
