//! Scrubbing a WebSocket server's frames, without holding a message: each piece goes on as a fragment of its own.

use super::stream::{Mode, Stream};
use crate::secret::Echo;

const FINAL: u8 = 0x80;
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;
const CONTROL_BYTES: usize = 125;

/// Follows the frames of a session in which nothing is compressed.
#[derive(Default)]
pub struct FrameRedactor {
    /// The header that has begun to arrive.
    header: Vec<u8>,
    /// The first byte of the frame that is under way, and how much of its payload is left.
    frame: Option<(u8, u64)>,
    /// For a message that is under way, the opcode of its next fragment.
    message: Option<u8>,
    stream: Stream,
    /// The payload of the control frame that is under way.
    control: Vec<u8>,
}

impl FrameRedactor {
    pub(crate) fn push(&mut self, echoes: &[Echo], mut input: &[u8], out: &mut Vec<u8>) {
        while let Some((first, left)) = self.frame.take().or_else(|| self.begin(&mut input, out)) {
            let piece;
            (piece, input) = input.split_at(usize::try_from(left).unwrap_or(usize::MAX).min(input.len()));
            let left = left - piece.len() as u64;
            match (first & 15, self.message) {
                (TEXT | BINARY | CONTINUATION, Some(opcode)) => {
                    self.fragment(echoes, opcode, piece, left == 0 && first >= FINAL, out)
                }
                (opcode @ (CLOSE | PING | PONG), _) => self.control(echoes, opcode, piece, left == 0, out),
                _ => out.extend_from_slice(piece),
            }
            if left > 0 {
                self.frame = Some((first, left));
                return;
            }
        }
    }

    /// Reads a header, and passes it on unless its frame is written anew.
    fn begin(&mut self, input: &mut &[u8], out: &mut Vec<u8>) -> Option<(u8, u64)> {
        let size = |header: &[u8]| match header.get(1) {
            Some(second) => {
                2 + [0, 2, 8][usize::from((second & 127).saturating_sub(125))] + usize::from(second >> 7) * 4
            }
            None => 2,
        };
        while self.header.len() < size(&self.header) {
            self.header.push(*input.split_off_first()?);
        }
        let header = std::mem::take(&mut self.header);
        let number = |bytes: &[u8]| bytes.iter().fold(0, |all, byte| all << 8 | u64::from(*byte));
        let length = match header[1] & 127 {
            126 => number(&header[2..4]),
            127 => number(&header[2..10]),
            short => short.into(),
        };
        match (header[0] & 15, self.message) {
            (TEXT, _) => (self.message, self.stream) = (Some(TEXT), Stream::new(Mode::Text)),
            (BINARY, _) => (self.message, self.stream) = (Some(BINARY), Stream::new(Mode::SameLength)),
            (CONTINUATION, Some(_)) | (CLOSE | PING | PONG, _) => {}
            _ => out.extend_from_slice(&header),
        }
        Some((header[0], length))
    }

    fn fragment(&mut self, echoes: &[Echo], opcode: u8, piece: &[u8], last: bool, out: &mut Vec<u8>) {
        let mut text = Vec::new();
        self.stream.push(echoes, piece, last, &mut text);
        if last || !text.is_empty() {
            write(if last { FINAL | opcode } else { opcode }, &text, out);
            self.message = (!last).then_some(CONTINUATION);
        }
    }

    /// A control frame cannot be fragmented, so it is held whole. A close reason that holds a secret is left out.
    fn control(&mut self, echoes: &[Echo], opcode: u8, piece: &[u8], last: bool, out: &mut Vec<u8>) {
        self.control.extend(piece.iter().take(CONTROL_BYTES - self.control.len()));
        if !last {
            return;
        }
        let (payload, mut scrubbed) = (std::mem::take(&mut self.control), Vec::new());
        Stream::new(Mode::SameLength).push(echoes, &payload, true, &mut scrubbed);
        let kept = if opcode == CLOSE && scrubbed != payload { &payload[..2] } else { &scrubbed };
        write(FINAL | opcode, kept, out);
    }
}

fn write(first: u8, payload: &[u8], out: &mut Vec<u8>) {
    out.push(first);
    match (u8::try_from(payload.len()), u16::try_from(payload.len())) {
        (Ok(short @ ..126), _) => out.push(short),
        (_, Ok(length)) => out.extend([126].into_iter().chain(length.to_be_bytes())),
        _ => out.extend([127].into_iter().chain((payload.len() as u64).to_be_bytes())),
    }
    out.extend_from_slice(payload);
}
