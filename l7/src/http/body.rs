//! Bodies: where one ends, and the chunked coding.

use std::io::Write;
use std::ops::Range;

use weir_limits::Limits;
use weir_limits::http::{CHUNK_LINE_BYTES, TRAILER_BYTES, TRAILER_FIELDS};

use super::scan::{HeadScanner, require_complete};
use super::{Fields, HttpError};

/// How a body is delimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// There is no body.
    None,
    /// So many bytes.
    Length(u64),
    /// Chunks, or whatever else marks its own end, and perhaps trailers.
    Chunked,
    /// Everything up to the end of the connection.
    UntilClose,
}

/// Takes the framing off a body. It keeps no bytes, so a chunk of any size streams.
#[derive(Clone, Debug)]
pub struct BodyDecoder {
    state: DecoderState,
    chunk_count: usize,
}

#[derive(Clone, Debug)]
enum DecoderState {
    Remaining(u64),
    UntilClose,
    ChunkLine(ChunkSizeParser),
    ChunkData(u64),
    ChunkEnd,
    /// After the CR that follows the data.
    ChunkLineFeed,
    Trailers(HeadScanner),
}

/// What the start of the input holds.
#[derive(Clone, Debug, PartialEq)]
pub enum BodyEvent {
    /// So many bytes of framing, and nothing else yet.
    NeedMore(usize),
    /// Body bytes at this range. All before its end has been used.
    Data(Range<usize>),
    /// So many last bytes of framing, and the trailers that they held.
    End(usize, Option<Fields>),
}

impl Framing {
    /// Whether the head is known to be the whole message.
    pub fn is_empty(self) -> bool {
        matches!(self, Self::None | Self::Length(0))
    }
}

impl BodyDecoder {
    /// For the body after a head that announced `framing`.
    pub fn new(framing: Framing) -> Self {
        let state = match framing {
            Framing::None => DecoderState::Remaining(0),
            Framing::Length(length) => DecoderState::Remaining(length),
            Framing::Chunked => DecoderState::ChunkLine(ChunkSizeParser::default()),
            Framing::UntilClose => DecoderState::UntilClose,
        };
        Self { state, chunk_count: 0 }
    }

    /// How many chunks with data have begun.
    pub fn chunk_count(&self) -> usize {
        self.chunk_count
    }

    /// Whether a line of framing or the trailers have begun, and not ended.
    pub fn is_mid_framing(&self) -> bool {
        matches!(
            self.state,
            DecoderState::ChunkLine(ChunkSizeParser { length: 1.., .. })
                | DecoderState::ChunkLineFeed
                | DecoderState::Trailers(_)
        )
    }

    /// Whether the body's last byte has been given out.
    pub fn is_done(&self) -> bool {
        matches!(self.state, DecoderState::Remaining(0))
    }

    /// Reads on from the start of `input`, which must begin where the last step ended.
    pub fn decode(&mut self, input: &[u8], limits: &Limits) -> Result<BodyEvent, HttpError> {
        let mut consumed = 0;
        loop {
            let rest = &input[consumed..];
            match &mut self.state {
                DecoderState::Remaining(0) => return Ok(BodyEvent::End(consumed, None)),
                DecoderState::ChunkData(0) => self.state = DecoderState::ChunkEnd,
                _ if rest.is_empty() => return Ok(BodyEvent::NeedMore(consumed)),
                DecoderState::UntilClose => return Ok(BodyEvent::Data(0..input.len())),
                DecoderState::Remaining(remaining) | DecoderState::ChunkData(remaining) => {
                    let length = rest.len().min(usize::try_from(*remaining).unwrap_or(usize::MAX));
                    *remaining -= length as u64;
                    return Ok(BodyEvent::Data(consumed..consumed + length));
                }
                DecoderState::ChunkEnd if rest[0] == b'\r' => {
                    (self.state, consumed) = (DecoderState::ChunkLineFeed, consumed + 1)
                }
                DecoderState::ChunkLineFeed if rest[0] == b'\n' => {
                    (self.state, consumed) = (DecoderState::ChunkLine(ChunkSizeParser::default()), consumed + 1)
                }
                DecoderState::ChunkEnd | DecoderState::ChunkLineFeed => return Err(HttpError::Chunk),
                DecoderState::ChunkLine(line) => {
                    consumed += 1;
                    match line.push(rest[0], limits)? {
                        Some(0) => self.state = DecoderState::Trailers(HeadScanner::default()),
                        Some(size) => {
                            (self.state, self.chunk_count) =
                                (DecoderState::ChunkData(size), self.chunk_count.saturating_add(1))
                        }
                        None => {}
                    }
                }
                DecoderState::Trailers(scanner) => {
                    let Some(block) = scanner.find_block(rest, limits, TRAILER_BYTES)? else {
                        return Ok(BodyEvent::NeedMore(consumed));
                    };
                    limits.check(TRAILER_FIELDS, block.lines)?;
                    let trailers = block.with_header_storage(|room| {
                        require_complete(httparse::parse_headers(block.bytes, room))
                            .map(|(_, all)| Fields::from_parsed(all))
                    })?;
                    self.state = DecoderState::Remaining(0);
                    return Ok(BodyEvent::End(consumed + block.bytes.len(), trailers.into_trailers()));
                }
            }
        }
    }

    /// The connection has ended. That completes only a body that nothing else delimits.
    pub fn on_eof(&mut self) -> Result<(), HttpError> {
        match self.state {
            DecoderState::UntilClose | DecoderState::Remaining(0) => self.state = DecoderState::Remaining(0),
            _ => return Err(HttpError::Truncated),
        }
        Ok(())
    }
}

/// A chunk-size line, a byte at a time. Extensions are checked, counted and dropped.
#[derive(Clone, Debug, Default)]
struct ChunkSizeParser {
    size: u64,
    length: usize,
    part: ChunkLinePart,
}

#[derive(Clone, Copy, Debug, Default)]
enum ChunkLinePart {
    #[default]
    Start,
    Digits,
    Space,
    Extension,
    LineFeed,
}

impl ChunkSizeParser {
    fn push(&mut self, byte: u8, limits: &Limits) -> Result<Option<u64>, HttpError> {
        self.length += 1;
        limits.check(CHUNK_LINE_BYTES, self.length)?;
        self.part = match (self.part, byte, char::from(byte).to_digit(16)) {
            (ChunkLinePart::Start | ChunkLinePart::Digits, _, Some(digit)) => {
                self.size = self.size.checked_mul(16).ok_or(HttpError::Chunk)? | u64::from(digit);
                ChunkLinePart::Digits
            }
            (ChunkLinePart::Digits | ChunkLinePart::Space, b' ' | b'\t', _) => ChunkLinePart::Space,
            (ChunkLinePart::Digits | ChunkLinePart::Space, b';', _) => ChunkLinePart::Extension,
            (ChunkLinePart::Digits | ChunkLinePart::Space | ChunkLinePart::Extension, b'\r', _) => {
                ChunkLinePart::LineFeed
            }
            (ChunkLinePart::Extension, ..) if byte == b'\t' || !byte.is_ascii_control() => ChunkLinePart::Extension,
            (ChunkLinePart::LineFeed, b'\n', _) => return Ok(Some(self.size)),
            _ => return Err(HttpError::Chunk),
        };
        Ok(None)
    }
}

/// Writes the line that announces a chunk of `size` bytes, which must not be zero. CRLF follows the data.
pub fn encode_chunk_size(size: usize, out: &mut Vec<u8>) {
    let _ = write!(out, "{size:x}\r\n");
}

/// Writes the end of a chunked body.
pub fn encode_last_chunk(trailers: Option<&Fields>, out: &mut Vec<u8>) {
    out.extend_from_slice(b"0\r\n");
    if let Some(trailers) = trailers {
        trailers.encode(Framing::None, out);
    }
    out.extend_from_slice(b"\r\n");
}
