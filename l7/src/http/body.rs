//! Bodies: where one ends, and the chunked coding.

use std::io::Write;
use std::ops::Range;

use weir_limits::Limits;
use weir_limits::http::{CHUNK_LINE_BYTES, TRAILER_BYTES, TRAILER_FIELDS};

use super::scan::{Scanner, complete};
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
    state: State,
    chunks: usize,
}

#[derive(Clone, Debug)]
enum State {
    Counted(u64),
    UntilClose,
    ChunkLine(ChunkLine),
    ChunkData(u64),
    ChunkEnd,
    /// After the CR that follows the data.
    ChunkLineFeed,
    Trailers(Scanner),
}

/// What the start of the input holds.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// So many bytes of framing, and nothing else yet.
    More(usize),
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
            Framing::None => State::Counted(0),
            Framing::Length(length) => State::Counted(length),
            Framing::Chunked => State::ChunkLine(ChunkLine::default()),
            Framing::UntilClose => State::UntilClose,
        };
        Self { state, chunks: 0 }
    }

    /// How many chunks with data have begun.
    pub fn chunks(&self) -> usize {
        self.chunks
    }

    /// Whether a line of framing or the trailers have begun, and not ended.
    pub fn is_within_framing(&self) -> bool {
        matches!(
            self.state,
            State::ChunkLine(ChunkLine { length: 1.., .. }) | State::ChunkLineFeed | State::Trailers(_)
        )
    }

    /// Whether the body's last byte has been given out.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Counted(0))
    }

    /// Reads on from the start of `input`, which must begin where the last step ended.
    pub fn step(&mut self, input: &[u8], limits: &Limits) -> Result<Step, HttpError> {
        let mut used = 0;
        loop {
            let rest = &input[used..];
            match &mut self.state {
                State::Counted(0) => return Ok(Step::End(used, None)),
                State::ChunkData(0) => self.state = State::ChunkEnd,
                _ if rest.is_empty() => return Ok(Step::More(used)),
                State::UntilClose => return Ok(Step::Data(0..input.len())),
                State::Counted(left) | State::ChunkData(left) => {
                    let length = rest.len().min(usize::try_from(*left).unwrap_or(usize::MAX));
                    *left -= length as u64;
                    return Ok(Step::Data(used..used + length));
                }
                State::ChunkEnd if rest[0] == b'\r' => (self.state, used) = (State::ChunkLineFeed, used + 1),
                State::ChunkLineFeed if rest[0] == b'\n' => {
                    (self.state, used) = (State::ChunkLine(ChunkLine::default()), used + 1)
                }
                State::ChunkEnd | State::ChunkLineFeed => return Err(HttpError::Chunk),
                State::ChunkLine(line) => {
                    used += 1;
                    match line.push(rest[0], limits)? {
                        Some(0) => self.state = State::Trailers(Scanner::default()),
                        Some(size) => {
                            (self.state, self.chunks) = (State::ChunkData(size), self.chunks.saturating_add(1))
                        }
                        None => {}
                    }
                }
                State::Trailers(scanner) => {
                    let Some(block) = scanner.block(rest, limits, TRAILER_BYTES)? else { return Ok(Step::More(used)) };
                    limits.check(TRAILER_FIELDS, block.lines)?;
                    let trailers = block.with_room(|room| {
                        complete(httparse::parse_headers(block.bytes, room)).map(|(_, all)| Fields::from_parsed(all))
                    })?;
                    self.state = State::Counted(0);
                    return Ok(Step::End(used + block.bytes.len(), trailers.into_trailers()));
                }
            }
        }
    }

    /// The connection has ended. That completes only a body that nothing else delimits.
    pub fn closed(&mut self) -> Result<(), HttpError> {
        match self.state {
            State::UntilClose | State::Counted(0) => self.state = State::Counted(0),
            _ => return Err(HttpError::Truncated),
        }
        Ok(())
    }
}

/// A chunk-size line, a byte at a time. Extensions are checked, counted and dropped.
#[derive(Clone, Debug, Default)]
struct ChunkLine {
    size: u64,
    length: usize,
    part: Part,
}

#[derive(Clone, Copy, Debug, Default)]
enum Part {
    #[default]
    Start,
    Digits,
    Space,
    Extension,
    LineFeed,
}

impl ChunkLine {
    fn push(&mut self, byte: u8, limits: &Limits) -> Result<Option<u64>, HttpError> {
        self.length += 1;
        limits.check(CHUNK_LINE_BYTES, self.length)?;
        self.part = match (self.part, byte, char::from(byte).to_digit(16)) {
            (Part::Start | Part::Digits, _, Some(digit)) => {
                self.size = self.size.checked_mul(16).ok_or(HttpError::Chunk)? | u64::from(digit);
                Part::Digits
            }
            (Part::Digits | Part::Space, b' ' | b'\t', _) => Part::Space,
            (Part::Digits | Part::Space, b';', _) => Part::Extension,
            (Part::Digits | Part::Space | Part::Extension, b'\r', _) => Part::LineFeed,
            (Part::Extension, ..) if byte == b'\t' || !byte.is_ascii_control() => Part::Extension,
            (Part::LineFeed, b'\n', _) => return Ok(Some(self.size)),
            _ => return Err(HttpError::Chunk),
        };
        Ok(None)
    }
}

/// Writes the line that announces a chunk of `size` bytes, which must not be zero. CRLF follows the data.
pub fn chunk_line(size: usize, out: &mut Vec<u8>) {
    let _ = write!(out, "{size:x}\r\n");
}

/// Writes the end of a chunked body.
pub fn last_chunk(trailers: Option<&Fields>, out: &mut Vec<u8>) {
    out.extend_from_slice(b"0\r\n");
    if let Some(trailers) = trailers {
        trailers.encode(Framing::None, out);
    }
    out.extend_from_slice(b"\r\n");
}
