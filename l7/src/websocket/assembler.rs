//! This module buffers one WebSocket text message, and inflates it if it is compressed.
//!
//! The first frame header yields a [`TextPlan`], which says how much memory the message can need.
//! The relay reserves that memory before it reads any payload, and the [`TextAssembler`] then stays
//! within the plan.

use weir_limits::Limits;
use weir_limits::websocket::TEXT_BYTES;

use super::error::FrameError;
use super::frame::{ParsedHeader, apply_mask};
use super::message::TextMessage;
use crate::inflate::{DeflateFormat, InflateStatus, Inflater};

/// A sender removes these bytes from the end of every compressed message (RFC 7692, section 7.2.1).
const DEFLATE_TAIL: [u8; 4] = [0, 0, 0xff, 0xff];
/// One byte of DEFLATE yields at most this many bytes: four matches of 258 bytes, at two bits each.
const MAX_INFLATION_RATIO: u64 = 1032;
/// An inflater needs this much memory for its 32 KiB window and its tables.
const INFLATER_BYTES: usize = 64 * 1024;
/// One step unmasks or inflates at most this many bytes, in a buffer on the stack.
const STEP_BYTES: usize = 4096;

/// The memory that a text message can need, which is known before any of its payload is read.
#[derive(Clone, Copy, Debug)]
pub struct TextPlan {
    max_len: u64,
    compressed: bool,
    /// The length of the payload as sent, if the message is not fragmented.
    unfragmented_len: Option<u64>,
    mask: [u8; 4],
}

/// A part of a text message's payload, still masked as the client sent it.
#[derive(Debug)]
pub struct MaskedChunk<'a> {
    pub(super) masked: &'a [u8],
    /// The mask, rotated for the first byte of `masked`.
    pub(super) mask: [u8; 4],
}

/// Collects the chunks of one text message. Compressed chunks are inflated as they arrive, or soon
/// after.
pub struct TextAssembler {
    plan: TextPlan,
    text: TextBuffer,
    inflater: Option<MessageInflater>,
    /// Unmasked, compressed bytes that [`TextAssembler::push_deferring`] left for
    /// [`TextAssembler::inflate_backlog`].
    backlog: Vec<u8>,
}

/// The text so far, which may not grow beyond the planned length.
struct TextBuffer {
    bytes: Vec<u8>,
    max_len: u64,
}

/// Inflates one message, and checks that nothing is hidden after its final block.
struct MessageInflater {
    inflater: Inflater,
    /// The number of bytes that have followed the final block, once that block has ended.
    trailing_bytes: Option<usize>,
}

/// The progress that one call of [`MessageInflater::step`] made.
struct StepProgress {
    consumed: usize,
    /// The step filled its buffer, so more output may follow without more input.
    output_full: bool,
}

impl TextPlan {
    /// Plans a message from the header of its first frame. `text_limit` is the limit on any
    /// message's length.
    pub(super) fn new(first: &ParsedHeader, mask: [u8; 4], text_limit: u64) -> Self {
        let compressed = first.bits.rsv1;
        let unfragmented_len = first.is_final().then_some(first.payload_len);
        let max_len = match unfragmented_len {
            Some(length) if compressed => {
                text_limit.min((length + DEFLATE_TAIL.len() as u64) * MAX_INFLATION_RATIO)
            }
            Some(length) => length,
            None => text_limit,
        };
        Self {
            max_len,
            compressed,
            unfragmented_len,
            mask,
        }
    }

    /// Returns the largest length that the text can reach.
    pub fn max_len(&self) -> usize {
        usize::try_from(self.max_len).unwrap_or(usize::MAX)
    }

    /// Returns the memory that inflating needs in addition to the text, or `None` if the message is
    /// not compressed.
    pub fn scratch_bytes(&self) -> Option<usize> {
        self.compressed.then_some(INFLATER_BYTES)
    }

    /// Returns whether `input`, which follows the first header, holds the whole message.
    pub fn is_complete_in(&self, input: &[u8]) -> bool {
        self.unfragmented_len
            .is_some_and(|length| length <= input.len() as u64)
    }
}

impl TextAssembler {
    /// Creates an assembler, and allocates the planned length at once.
    pub fn new(plan: TextPlan) -> Self {
        // Pages that are never written cost nothing, whereas growing the buffer would need two
        // copies at once.
        let text = TextBuffer {
            bytes: Vec::with_capacity(plan.max_len()),
            max_len: plan.max_len,
        };
        Self {
            plan,
            text,
            inflater: plan.compressed.then(MessageInflater::new),
            backlog: Vec::new(),
        }
    }

    /// Adds the next chunk. Inflation fails as soon as the text would exceed the planned length.
    pub fn push(&mut self, chunk: &MaskedChunk<'_>, limits: &Limits) -> Result<(), FrameError> {
        let Some(inflater) = &mut self.inflater else {
            let start = self.text.bytes.len();
            self.text.append(chunk.masked, limits)?;
            apply_mask(&mut self.text.bytes[start..], chunk.mask);
            return Ok(());
        };

        let mut buffer = [0; STEP_BYTES];
        let mut mask = chunk.mask;
        for masked in chunk.masked.chunks(STEP_BYTES) {
            let unmasked = &mut buffer[..masked.len()];
            unmasked.copy_from_slice(masked);
            mask = apply_mask(unmasked, mask);
            inflater.inflate_all(unmasked, &mut self.text, limits)?;
            inflater.check_trailing_bytes()?;
        }
        Ok(())
    }

    /// Adds a chunk like [`TextAssembler::push`], but inflates only as much as may be done on the
    /// reactor thread.
    ///
    /// The rest stays in a backlog, which the caller inflates on a worker with
    /// [`TextAssembler::inflate_backlog`].
    pub fn push_deferring(
        &mut self,
        chunk: &MaskedChunk<'_>,
        limits: &Limits,
    ) -> Result<(), FrameError> {
        let Some(inflater) = &mut self.inflater else {
            return self.push(chunk, limits);
        };
        let start = self.backlog.len();
        self.backlog.extend_from_slice(chunk.masked);
        apply_mask(&mut self.backlog[start..], chunk.mask);

        let mut consumed = 0;
        while consumed < self.backlog.len() && limits.is_small_work(inflater.work_done()) {
            let end = self.backlog.len().min(consumed + STEP_BYTES);
            consumed += inflater
                .step(&self.backlog[consumed..end], &mut self.text, limits)?
                .consumed;
        }
        self.backlog.drain(..consumed);
        inflater.check_trailing_bytes()
    }

    /// Returns whether compressed bytes are waiting for [`TextAssembler::inflate_backlog`].
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Inflates the bytes that [`TextAssembler::push_deferring`] left over.
    pub fn inflate_backlog(&mut self, limits: &Limits) -> Result<(), FrameError> {
        let Some(inflater) = &mut self.inflater else {
            return Ok(());
        };
        let backlog = std::mem::take(&mut self.backlog);
        inflater.inflate_all(&backlog, &mut self.text, limits)?;
        inflater.check_trailing_bytes()
    }

    /// Returns the length of the text so far.
    pub fn length(&self) -> usize {
        self.text.bytes.len()
    }

    /// Returns the complete message. Call it after the last chunk.
    pub fn finish(mut self, limits: &Limits) -> Result<TextMessage, FrameError> {
        self.inflate_backlog(limits)?;
        if let Some(inflater) = &mut self.inflater {
            inflater.inflate_all(&DEFLATE_TAIL, &mut self.text, limits)?;
        }

        self.text.bytes.shrink_to_fit();
        let mut message = TextMessage::new(self.text.bytes, limits)?;
        message.mask = self.plan.mask;
        Ok(message)
    }
}

impl TextBuffer {
    fn append(&mut self, bytes: &[u8], limits: &Limits) -> Result<(), FrameError> {
        limits.check_within(
            TEXT_BYTES,
            (self.bytes.len() + bytes.len()) as u64,
            self.max_len,
        )?;
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }
}

impl MessageInflater {
    fn new() -> Self {
        Self {
            inflater: Inflater::preallocated(DeflateFormat::Raw),
            trailing_bytes: None,
        }
    }

    fn inflate_all(
        &mut self,
        mut input: &[u8],
        text: &mut TextBuffer,
        limits: &Limits,
    ) -> Result<(), FrameError> {
        loop {
            let progress = self.step(input, text, limits)?;
            input = &input[progress.consumed..];
            if input.is_empty() && !progress.output_full {
                return Ok(());
            }
        }
    }

    /// Appends at most [`STEP_BYTES`] inflated bytes to `text`.
    fn step(
        &mut self,
        input: &[u8],
        text: &mut TextBuffer,
        limits: &Limits,
    ) -> Result<StepProgress, FrameError> {
        if let Some(trailing_bytes) = &mut self.trailing_bytes {
            *trailing_bytes += input.len();
            return Ok(StepProgress {
                consumed: input.len(),
                output_full: false,
            });
        }

        let mut output = [0; STEP_BYTES];
        let step = self.inflater.step(input, &mut output);
        // Output before any corruption is counted first, so that the error does not depend on how
        // the input is split.
        text.append(&output[..step.produced], limits)?;
        match step.status {
            InflateStatus::InProgress => {}
            InflateStatus::StreamEnd => self.trailing_bytes = Some(0),
            InflateStatus::Corrupt => return Err(FrameError::Deflate),
        }
        Ok(StepProgress {
            consumed: step.consumed,
            output_full: step.produced == STEP_BYTES,
        })
    }

    /// Rejects data after the final block.
    ///
    /// One byte is allowed, because a sender that ends on a final block adds the start of the empty
    /// block that [`DEFLATE_TAIL`] completes.
    fn check_trailing_bytes(&self) -> Result<(), FrameError> {
        match self.trailing_bytes {
            Some(2..) => Err(FrameError::Deflate),
            _ => Ok(()),
        }
    }

    /// Returns the number of bytes processed. Input counts too, because blocks without text still
    /// take time to read.
    fn work_done(&self) -> usize {
        self.inflater
            .total_in()
            .saturating_add(self.inflater.total_out())
    }
}
