//! One text message: planned from its first header, assembled and inflated within that plan, and written out again.

use flate2::{Decompress, FlushDecompress, Status};
use tungstenite::protocol::frame::coding::{Data, OpCode};
use weir_limits::Limits;
use weir_limits::websocket::TEXT_BYTES;

use super::FrameError;
use super::frame::{Header, apply_mask, encode_header};

/// What a sender takes off the end of every compressed message.
const TAIL: [u8; 4] = [0, 0, 0xff, 0xff];
/// No byte of deflate yields more: four matches of 258 bytes, at two bits each.
const GREATEST_RATIO: u64 = 1032;
/// An inflater's 32 KiB window and its tables.
const INFLATER_BYTES: usize = 64 * 1024;
const STEP: usize = 4096;

/// What a text message will need, known before any of its payload is read.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    room: u64,
    compressed: bool,
    /// The payload's length on the wire, if it is all in the first frame.
    length: Option<u64>,
    key: [u8; 4],
}

/// Some of a text message's payload, as it was sent.
#[derive(Debug)]
pub struct Piece<'a> {
    pub(super) masked: &'a [u8],
    pub(super) key: [u8; 4],
}

/// A text message that is being read. Compressed bytes are inflated as they come, and are never held.
pub struct Assembly {
    plan: Plan,
    bytes: Vec<u8>,
    inflater: Option<Inflater>,
}

struct Inflater {
    state: Decompress,
    /// Once a final block has ended, how many bytes have followed it.
    trailing: Option<usize>,
}

/// A whole text message. It has no `Debug`, so that it can't get into a log.
pub struct Text {
    text: String,
    key: [u8; 4],
}

impl Plan {
    pub(super) fn new(first: &Header, key: [u8; 4], most: u64) -> Self {
        let (compressed, length) = (first.bits.rsv1, first.bits.is_final.then_some(first.length));
        let room = match length {
            Some(length) if compressed => most.min((length + TAIL.len() as u64) * GREATEST_RATIO),
            Some(length) => length,
            None => most,
        };
        Self { room, compressed, length, key }
    }

    /// The most bytes that the message can come to.
    pub fn room(&self) -> usize {
        usize::try_from(self.room).unwrap_or(usize::MAX)
    }

    /// The bytes of inflation state that its assembly holds beside those, if it is compressed.
    pub fn scratch(&self) -> Option<usize> {
        self.compressed.then_some(INFLATER_BYTES)
    }

    /// Whether the whole message is in `input`, which follows its first header.
    pub fn is_within(&self, input: &[u8]) -> bool {
        self.length.is_some_and(|length| length <= input.len() as u64)
    }
}

impl Assembly {
    /// Allocates what `plan` says, and never more.
    pub fn new(plan: Plan) -> Self {
        let inflater = plan.compressed.then(|| Inflater { state: Decompress::new(false), trailing: None });
        // Pages that are never written cost nothing, and growing would hold two copies at once.
        Self { plan, bytes: Vec::with_capacity(plan.room()), inflater }
    }

    /// Takes the next piece. Inflation stops at the bound.
    pub fn push(&mut self, piece: &Piece<'_>, limits: &Limits) -> Result<(), FrameError> {
        let Some(inflater) = &mut self.inflater else {
            let start = self.bytes.len();
            append(&mut self.bytes, piece.masked, self.plan.room, limits)?;
            apply_mask(&mut self.bytes[start..], piece.key);
            return Ok(());
        };
        let (mut plain, mut key) = ([0; STEP], piece.key);
        for masked in piece.masked.chunks(STEP) {
            let plain = &mut plain[..masked.len()];
            plain.copy_from_slice(masked);
            key = apply_mask(plain, key);
            inflater.inflate(plain, &mut self.bytes, self.plan.room, limits)?;
            // A sender that ends on a final block adds one byte, the start of the empty block that `TAIL` completes.
            if inflater.trailing.is_some_and(|trailing| trailing > 1) {
                return Err(FrameError::Deflate);
            }
        }
        Ok(())
    }

    /// The message, after its last piece.
    pub fn finish(mut self, limits: &Limits) -> Result<Text, FrameError> {
        if let Some(inflater) = &mut self.inflater {
            inflater.inflate(&TAIL, &mut self.bytes, self.plan.room, limits)?;
        }
        self.bytes.shrink_to_fit();
        Ok(Text { key: self.plan.key, ..Text::new(self.bytes, limits)? })
    }
}

impl Inflater {
    fn inflate(&mut self, mut input: &[u8], out: &mut Vec<u8>, room: u64, limits: &Limits) -> Result<(), FrameError> {
        let mut step = [0; STEP];
        loop {
            if let Some(trailing) = &mut self.trailing {
                *trailing += input.len();
                return Ok(());
            }
            let before = (self.state.total_in(), self.state.total_out());
            let status = self.state.decompress(input, &mut step, FlushDecompress::None);
            let since = |now: u64, before| usize::try_from(now - before).map_err(|_| FrameError::Deflate);
            let (used, made) = (since(self.state.total_in(), before.0)?, since(self.state.total_out(), before.1)?);
            // What came before a fault counts first, so that the error is the same however the input is split.
            append(out, &step[..made], room, limits)?;
            input = &input[used..];
            match status.map_err(|_| FrameError::Deflate)? {
                Status::StreamEnd => self.trailing = Some(0),
                _ if input.is_empty() && made < STEP => return Ok(()),
                _ if used == 0 && made == 0 => return Err(FrameError::Deflate),
                _ => {}
            }
        }
    }
}

fn append(out: &mut Vec<u8>, bytes: &[u8], room: u64, limits: &Limits) -> Result<(), FrameError> {
    limits.check_within(TEXT_BYTES, (out.len() + bytes.len()) as u64, room)?;
    out.extend_from_slice(bytes);
    Ok(())
}

impl Text {
    /// Checks the size and the encoding of a message.
    pub fn new(bytes: Vec<u8>, limits: &Limits) -> Result<Self, FrameError> {
        limits.check(TEXT_BYTES, bytes.len())?;
        Ok(Self { text: String::from_utf8(bytes).map_err(|_| FrameError::Utf8)?, key: [0; 4] })
    }

    /// Another text in its place, which goes on under the same key.
    pub fn replaced(self, bytes: Vec<u8>, limits: &Limits) -> Result<Self, FrameError> {
        Ok(Self { key: self.key, ..Self::new(bytes, limits)? })
    }

    /// What the server will read.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Writes the header of one uncompressed frame, and gives its payload, under the key that the client chose.
    ///
    /// The server so reads exactly what was judged, whatever its inflater would have made of the client's bytes.
    pub fn encode(self, header: &mut Vec<u8>) -> Vec<u8> {
        let mut payload = self.text.into_bytes();
        encode_header(OpCode::Data(Data::Text), Some(self.key), payload.len(), header);
        apply_mask(&mut payload, self.key);
        payload
    }
}
