//! This module decodes an HTTP/1 body: it finds where the body ends, and removes the chunked
//! encoding.

use std::ops::Range;

use weir_limits::Limits;
use weir_limits::http::{TRAILER_BYTES, TRAILER_FIELDS};

use super::chunked::ChunkSizeParser;
use super::error::HttpError;
use super::fields::Fields;
use super::framing::Framing;
use super::scan::{HeadScanner, HeaderBlock, require_complete};

/// Separates a body's data from its framing. It buffers nothing, so a chunk of any size can be
/// streamed.
#[derive(Clone, Debug)]
pub struct BodyDecoder {
    state: DecoderState,
    chunk_count: usize,
}

#[derive(Clone, Debug)]
enum DecoderState {
    /// This many bytes of a body with a known length remain. Every finished body ends in
    /// `Remaining(0)`.
    Remaining(u64),
    UntilClose,
    ChunkLine(ChunkSizeParser),
    /// This many bytes of the current chunk remain.
    ChunkData(u64),
    /// The CR after a chunk's data comes next.
    ChunkCarriageReturn,
    /// The LF after a chunk's data comes next.
    ChunkLineFeed,
    Trailers(HeadScanner),
}

/// What [`BodyDecoder::decode`] found at the start of its input.
#[derive(Clone, Debug, PartialEq)]
pub enum BodyEvent {
    /// This many bytes of framing were consumed, and more input is needed.
    NeedMore(usize),
    /// This range of the input is body data. Everything up to the end of the range was consumed.
    Data(Range<usize>),
    /// The body is complete. The event has the number of bytes consumed, and the trailers, if there
    /// were any.
    End(usize, Option<Fields>),
}

impl BodyDecoder {
    /// Creates a decoder for the body that follows a head with this `framing`.
    pub fn new(framing: Framing) -> Self {
        let state = match framing {
            Framing::None => DecoderState::Remaining(0),
            Framing::Length(length) => DecoderState::Remaining(length),
            Framing::Chunked => DecoderState::ChunkLine(ChunkSizeParser::default()),
            Framing::UntilClose => DecoderState::UntilClose,
        };
        Self {
            state,
            chunk_count: 0,
        }
    }

    /// Returns the number of non-empty chunks that have started.
    pub fn chunk_count(&self) -> usize {
        self.chunk_count
    }

    /// Returns whether the decoder is partway through a line of chunk framing, or through the
    /// trailers.
    pub fn is_mid_framing(&self) -> bool {
        match &self.state {
            DecoderState::ChunkLine(parser) => parser.has_started(),
            DecoderState::ChunkLineFeed | DecoderState::Trailers(_) => true,
            _ => false,
        }
    }

    /// Returns whether the whole body has been decoded.
    pub fn is_done(&self) -> bool {
        matches!(self.state, DecoderState::Remaining(0))
    }

    /// Decodes the next event. `input` must start at the first byte that earlier calls did not
    /// consume.
    pub fn decode(&mut self, input: &[u8], limits: &Limits) -> Result<BodyEvent, HttpError> {
        let mut consumed = 0;
        loop {
            let rest = &input[consumed..];
            match &mut self.state {
                DecoderState::Remaining(0) => return Ok(BodyEvent::End(consumed, None)),
                DecoderState::ChunkData(0) => self.state = DecoderState::ChunkCarriageReturn,
                _ if rest.is_empty() => return Ok(BodyEvent::NeedMore(consumed)),
                DecoderState::UntilClose => return Ok(BodyEvent::Data(0..input.len())),
                DecoderState::Remaining(remaining) | DecoderState::ChunkData(remaining) => {
                    let length = rest
                        .len()
                        .min(usize::try_from(*remaining).unwrap_or(usize::MAX));
                    *remaining -= length as u64;
                    return Ok(BodyEvent::Data(consumed..consumed + length));
                }
                DecoderState::ChunkCarriageReturn if rest[0] == b'\r' => {
                    consumed += 1;
                    self.state = DecoderState::ChunkLineFeed;
                }
                DecoderState::ChunkLineFeed if rest[0] == b'\n' => {
                    consumed += 1;
                    self.state = DecoderState::ChunkLine(ChunkSizeParser::default());
                }
                DecoderState::ChunkCarriageReturn | DecoderState::ChunkLineFeed => {
                    return Err(HttpError::Chunk);
                }
                DecoderState::ChunkLine(parser) => {
                    consumed += 1;
                    match parser.push(rest[0], limits)? {
                        Some(0) => self.state = DecoderState::Trailers(HeadScanner::default()),
                        Some(size) => {
                            self.state = DecoderState::ChunkData(size);
                            self.chunk_count = self.chunk_count.saturating_add(1);
                        }
                        None => {}
                    }
                }
                DecoderState::Trailers(scanner) => {
                    let Some(block) = scanner.find_block(rest, limits, TRAILER_BYTES)? else {
                        return Ok(BodyEvent::NeedMore(consumed));
                    };
                    let trailers = parse_trailers(&block, limits)?;
                    self.state = DecoderState::Remaining(0);
                    return Ok(BodyEvent::End(consumed + block.bytes.len(), trailers));
                }
            }
        }
    }

    /// Handles the end of the connection. This completes a close-delimited body, and is an error
    /// for any other that is unfinished.
    pub fn on_eof(&mut self) -> Result<(), HttpError> {
        if !matches!(
            self.state,
            DecoderState::UntilClose | DecoderState::Remaining(0)
        ) {
            return Err(HttpError::Truncated);
        }
        self.state = DecoderState::Remaining(0);
        Ok(())
    }
}

fn parse_trailers(block: &HeaderBlock<'_>, limits: &Limits) -> Result<Option<Fields>, HttpError> {
    limits.check(TRAILER_FIELDS, block.lines)?;
    block.with_header_storage(|storage| {
        let (_length, parsed) = require_complete(httparse::parse_headers(block.bytes, storage))?;
        Ok(Fields::from_parsed(parsed).into_trailers())
    })
}
