//! One text message: planned from its first header, assembled and inflated within that plan, and written out again.

use flate2::{Decompress, FlushDecompress, Status};
use tungstenite::protocol::frame::coding::{Data, OpCode};
use weir_limits::Limits;
use weir_limits::websocket::TEXT_BYTES;

use super::FrameError;
use super::frame::{ParsedHeader, apply_mask, encode_header};

/// What a sender takes off the end of every compressed message.
const DEFLATE_TAIL: [u8; 4] = [0, 0, 0xff, 0xff];
/// No byte of deflate yields more: four matches of 258 bytes, at two bits each.
const MAX_INFLATION_RATIO: u64 = 1032;
/// An inflater's 32 KiB window and its tables.
const INFLATER_BYTES: usize = 64 * 1024;
const STEP_BYTES: usize = 4096;

/// What a text message will need, known before any of its payload is read.
#[derive(Clone, Copy, Debug)]
pub struct TextPlan {
    max_len: u64,
    compressed: bool,
    /// The payload's length on the wire, if it is all in the first frame.
    length: Option<u64>,
    mask: [u8; 4],
}

/// Some of a text message's payload, as it was sent.
#[derive(Debug)]
pub struct MaskedChunk<'a> {
    pub(super) masked: &'a [u8],
    pub(super) mask: [u8; 4],
}

/// A text message that is being read. Compressed bytes are inflated as they come, or soon after.
pub struct TextAssembler {
    plan: TextPlan,
    bytes: Vec<u8>,
    inflater: Option<Inflater>,
    /// Compressed bytes, unmasked, that [`TextAssembler::push_briefly`] has left for [`TextAssembler::catch_up`].
    backlog: Vec<u8>,
}

struct Inflater {
    state: Decompress,
    /// Once a final block has ended, how many bytes have followed it.
    trailing: Option<usize>,
}

/// What one call of an inflater did.
struct Step {
    used: usize,
    /// Whether more output may follow without more input.
    is_full: bool,
}

/// A whole text message. It has no `Debug`, so that it can't get into a log.
pub struct TextMessage {
    text: String,
    mask: [u8; 4],
}

/// The payload of a text message that is being sent.
pub struct OutgoingPayload {
    bytes: Vec<u8>,
    taken: usize,
    /// For the next byte.
    mask: [u8; 4],
}

impl TextPlan {
    pub(super) fn new(first: &ParsedHeader, mask: [u8; 4], max_len: u64) -> Self {
        let (compressed, length) = (first.bits.rsv1, first.bits.is_final.then_some(first.payload_len));
        let max_len = match length {
            Some(length) if compressed => max_len.min((length + DEFLATE_TAIL.len() as u64) * MAX_INFLATION_RATIO),
            Some(length) => length,
            None => max_len,
        };
        Self { max_len, compressed, length, mask }
    }

    /// The most bytes that the message can come to.
    pub fn max_len(&self) -> usize {
        usize::try_from(self.max_len).unwrap_or(usize::MAX)
    }

    /// The bytes of inflation state that its assembly holds beside those, if it is compressed.
    pub fn scratch_bytes(&self) -> Option<usize> {
        self.compressed.then_some(INFLATER_BYTES)
    }

    /// Whether the whole message is in `input`, which follows its first header.
    pub fn is_complete_in(&self, input: &[u8]) -> bool {
        self.length.is_some_and(|length| length <= input.len() as u64)
    }
}

impl TextAssembler {
    /// Allocates what `plan` says, and never more.
    pub fn new(plan: TextPlan) -> Self {
        let inflater = plan.compressed.then(|| Inflater { state: Decompress::new(false), trailing: None });
        // Pages that are never written cost nothing, and growing would hold two copies at once.
        Self { plan, bytes: Vec::with_capacity(plan.max_len()), inflater, backlog: Vec::new() }
    }

    /// Takes the next piece. Inflation stops at the bound.
    pub fn push(&mut self, chunk: &MaskedChunk<'_>, limits: &Limits) -> Result<(), FrameError> {
        let Some(inflater) = &mut self.inflater else {
            let start = self.bytes.len();
            append(&mut self.bytes, chunk.masked, self.plan.max_len, limits)?;
            apply_mask(&mut self.bytes[start..], chunk.mask);
            return Ok(());
        };
        let (mut plain, mut mask) = ([0; STEP_BYTES], chunk.mask);
        for masked in chunk.masked.chunks(STEP_BYTES) {
            let plain = &mut plain[..masked.len()];
            plain.copy_from_slice(masked);
            mask = apply_mask(plain, mask);
            inflater.inflate(plain, &mut self.bytes, self.plan.max_len, limits)?;
            inflater.check_end()?;
        }
        Ok(())
    }

    /// As [`TextAssembler::push`], but inflates only while the message is small work, and keeps the rest as a backlog.
    pub fn push_deferring(&mut self, chunk: &MaskedChunk<'_>, limits: &Limits) -> Result<(), FrameError> {
        let Some(inflater) = &mut self.inflater else { return self.push(chunk, limits) };
        let start = self.backlog.len();
        self.backlog.extend_from_slice(chunk.masked);
        apply_mask(&mut self.backlog[start..], chunk.mask);
        let mut used = 0;
        while used < self.backlog.len() && limits.is_small_work(inflater.work_done()) {
            let input = &self.backlog[used..self.backlog.len().min(used + STEP_BYTES)];
            used += inflater.step(input, &mut self.bytes, self.plan.max_len, limits)?.used;
        }
        self.backlog.drain(..used);
        inflater.check_end()
    }

    /// Whether there is a backlog.
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Inflates the backlog.
    pub fn inflate_backlog(&mut self, limits: &Limits) -> Result<(), FrameError> {
        let Some(inflater) = &mut self.inflater else { return Ok(()) };
        inflater.inflate(&std::mem::take(&mut self.backlog), &mut self.bytes, self.plan.max_len, limits)?;
        inflater.check_end()
    }

    /// How much text there is so far.
    pub fn length(&self) -> usize {
        self.bytes.len()
    }

    /// The message, after its last piece.
    pub fn finish(mut self, limits: &Limits) -> Result<TextMessage, FrameError> {
        self.inflate_backlog(limits)?;
        if let Some(inflater) = &mut self.inflater {
            inflater.inflate(&DEFLATE_TAIL, &mut self.bytes, self.plan.max_len, limits)?;
        }
        self.bytes.shrink_to_fit();
        Ok(TextMessage { mask: self.plan.mask, ..TextMessage::new(self.bytes, limits)? })
    }
}

impl Inflater {
    fn inflate(
        &mut self,
        mut input: &[u8],
        out: &mut Vec<u8>,
        max_len: u64,
        limits: &Limits,
    ) -> Result<(), FrameError> {
        loop {
            let step = self.step(input, out, max_len, limits)?;
            input = &input[step.used..];
            if input.is_empty() && !step.is_full {
                return Ok(());
            }
        }
    }

    /// Adds at most [`STEP_BYTES`] bytes to `out`.
    fn step(&mut self, input: &[u8], out: &mut Vec<u8>, max_len: u64, limits: &Limits) -> Result<Step, FrameError> {
        if let Some(trailing) = &mut self.trailing {
            *trailing += input.len();
            return Ok(Step { used: input.len(), is_full: false });
        }
        let mut text = [0; STEP_BYTES];
        let before = (self.state.total_in(), self.state.total_out());
        let status = self.state.decompress(input, &mut text, FlushDecompress::None);
        let since = |now: u64, before| usize::try_from(now - before).map_err(|_| FrameError::Deflate);
        let (used, produced) = (since(self.state.total_in(), before.0)?, since(self.state.total_out(), before.1)?);
        // What came before a fault counts first, so that the error is the same however the input is split.
        append(out, &text[..produced], max_len, limits)?;
        if status.map_err(|_| FrameError::Deflate)? == Status::StreamEnd {
            self.trailing = Some(0);
        } else if used == 0 && produced == 0 && !input.is_empty() {
            return Err(FrameError::Deflate);
        }
        Ok(Step { used, is_full: produced == STEP_BYTES })
    }

    /// A sender that ends on a final block adds one byte, the start of the empty block that [`DEFLATE_TAIL`] completes.
    fn check_end(&self) -> Result<(), FrameError> {
        if self.trailing.is_some_and(|trailing| trailing > 1) { Err(FrameError::Deflate) } else { Ok(()) }
    }

    /// Input counts too, since blocks that hold no text still take time to read.
    fn work_done(&self) -> usize {
        usize::try_from(self.state.total_in() + self.state.total_out()).unwrap_or(usize::MAX)
    }
}

fn append(out: &mut Vec<u8>, bytes: &[u8], max_len: u64, limits: &Limits) -> Result<(), FrameError> {
    limits.check_within(TEXT_BYTES, (out.len() + bytes.len()) as u64, max_len)?;
    out.extend_from_slice(bytes);
    Ok(())
}

impl TextMessage {
    /// Checks the size and the encoding of a message.
    pub fn new(bytes: Vec<u8>, limits: &Limits) -> Result<Self, FrameError> {
        limits.check(TEXT_BYTES, bytes.len())?;
        Ok(Self { text: String::from_utf8(bytes).map_err(|_| FrameError::Utf8)?, mask: [0; 4] })
    }

    /// Another text in its place, which goes on under the same key.
    pub fn with_text(self, bytes: Vec<u8>, limits: &Limits) -> Result<Self, FrameError> {
        Ok(Self { mask: self.mask, ..Self::new(bytes, limits)? })
    }

    /// What the server will read.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Writes the header of one uncompressed frame, and gives its payload, under the key that the client chose.
    ///
    /// The server so reads exactly what was judged, whatever its inflater would have made of the client's bytes.
    pub fn encode(self, header: &mut Vec<u8>) -> Vec<u8> {
        let mut payload = self.encode_incrementally(header);
        payload.next_chunk(usize::MAX);
        payload.bytes
    }

    /// As [`TextMessage::encode`], but the payload is masked only as it is taken.
    pub fn encode_incrementally(self, header: &mut Vec<u8>) -> OutgoingPayload {
        encode_header(OpCode::Data(Data::Text), Some(self.mask), self.text.len(), header);
        OutgoingPayload { bytes: self.text.into_bytes(), taken: 0, mask: self.mask }
    }
}

impl OutgoingPayload {
    /// The next bytes, masked, up to `most` of them.
    pub fn next_chunk(&mut self, max_len: usize) -> &[u8] {
        let rest = &mut self.bytes[self.taken..];
        let (chunk, _) = rest.split_at_mut(rest.len().min(max_len));
        self.mask = apply_mask(chunk, self.mask);
        self.taken += chunk.len();
        chunk
    }

    /// Whether all of it has been taken.
    pub fn is_finished(&self) -> bool {
        self.taken == self.bytes.len()
    }
}
