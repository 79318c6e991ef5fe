//! Redacts the frames that a WebSocket server sends, without buffering whole messages.
//!
//! Redaction can change a payload's length, so each chunk of a data frame is forwarded as a
//! fragment of its own.

use weir_l7::websocket::{Control, Data, OpCode, ParsedHeader, encode_header};

use super::pattern::RedactionPattern;
use super::stream::{ReplacementMode, StreamRedactor};

/// The longest header has two fixed bytes, a 64-bit length and a mask.
const MAX_HEADER_BYTES: usize = 14;
/// The longest payload that a control frame may have.
const MAX_CONTROL_BYTES: usize = 125;
/// The size of the status code at the start of a close frame's payload.
const CLOSE_CODE_BYTES: usize = 2;

/// The state of redacting the server's side of one WebSocket, which must not use compression.
#[derive(Default)]
pub struct FrameRedactor {
    /// The start of a header that has not arrived completely.
    partial_header: Vec<u8>,
    /// The frame whose payload is arriving.
    frame: Option<CurrentFrame>,
    /// The opcode for the next fragment to write, or `None` between messages.
    next_opcode: Option<Data>,
    /// The search of the message that is arriving.
    message: StreamRedactor,
    /// The payload so far of the control frame that is arriving.
    control_payload: Vec<u8>,
}

struct CurrentFrame {
    handling: FrameHandling,
    remaining_bytes: u64,
}

#[derive(Clone, Copy)]
enum FrameHandling {
    /// The frame is part of a message, and is redacted and fragmented anew.
    Message { ends_message: bool },
    /// The frame is a close, a ping or a pong, and is redacted whole.
    Control(Control),
    /// The frame breaks the protocol. It is forwarded unchanged, for the client to reject.
    Invalid,
}

impl FrameRedactor {
    /// Redacts `input` into `out`. The input may begin and end anywhere in a frame.
    pub(crate) fn push(
        &mut self,
        patterns: &[RedactionPattern],
        mut input: &[u8],
        out: &mut Vec<u8>,
    ) {
        while let Some(mut frame) = self
            .frame
            .take()
            .or_else(|| self.read_header(&mut input, out))
        {
            let chunk_length = usize::try_from(frame.remaining_bytes)
                .unwrap_or(usize::MAX)
                .min(input.len());
            let (chunk, rest) = input.split_at(chunk_length);
            input = rest;
            frame.remaining_bytes -= chunk_length as u64;
            let ends_frame = frame.remaining_bytes == 0;

            match frame.handling {
                FrameHandling::Message { ends_message } => {
                    self.push_message_chunk(patterns, chunk, ends_frame && ends_message, out);
                }
                FrameHandling::Control(opcode) => {
                    self.control_payload.extend(
                        chunk
                            .iter()
                            .take(MAX_CONTROL_BYTES - self.control_payload.len()),
                    );
                    if ends_frame {
                        self.finish_control_frame(patterns, opcode, out);
                    }
                }
                FrameHandling::Invalid => out.extend_from_slice(chunk),
            }
            if !ends_frame {
                self.frame = Some(frame);
                return;
            }
        }
    }

    /// Takes a header off the start of `input`. Returns `None` if the input ends before the header
    /// does.
    fn read_header(&mut self, input: &mut &[u8], out: &mut Vec<u8>) -> Option<CurrentFrame> {
        let already_buffered = self.partial_header.len();
        self.partial_header
            .extend_from_slice(&input[..input.len().min(MAX_HEADER_BYTES)]);
        let header = ParsedHeader::parse_any_opcode(&self.partial_header)?;
        *input = &input[header.header_len - already_buffered..];

        let message = FrameHandling::Message {
            ends_message: header.is_final(),
        };
        let handling = match header.opcode() {
            OpCode::Data(opcode @ (Data::Text | Data::Binary)) => {
                let mode = if opcode == Data::Text {
                    ReplacementMode::Text
                } else {
                    ReplacementMode::SameLength
                };
                self.message = StreamRedactor::new(mode);
                self.next_opcode = Some(opcode);
                message
            }
            OpCode::Data(Data::Continue) if self.next_opcode.is_some() => message,
            OpCode::Control(opcode @ (Control::Close | Control::Ping | Control::Pong)) => {
                FrameHandling::Control(opcode)
            }
            _ => {
                out.extend_from_slice(&self.partial_header[..header.header_len]);
                FrameHandling::Invalid
            }
        };
        self.partial_header.clear();
        Some(CurrentFrame {
            handling,
            remaining_bytes: header.payload_len,
        })
    }

    fn push_message_chunk(
        &mut self,
        patterns: &[RedactionPattern],
        chunk: &[u8],
        is_last: bool,
        out: &mut Vec<u8>,
    ) {
        let Some(opcode) = self.next_opcode else {
            return;
        };
        let mut redacted = Vec::new();
        if is_last {
            self.message.push_last(patterns, chunk, &mut redacted);
            self.next_opcode = None;
        } else {
            self.message.push(patterns, chunk, &mut redacted);
            if redacted.is_empty() {
                return;
            }
            self.next_opcode = Some(Data::Continue);
        }
        write_frame(OpCode::Data(opcode), is_last, &redacted, out);
    }

    /// Writes a control frame, which was buffered because it cannot be fragmented. A close frame
    /// whose reason contains a secret keeps only its status code.
    fn finish_control_frame(
        &mut self,
        patterns: &[RedactionPattern],
        opcode: Control,
        out: &mut Vec<u8>,
    ) {
        let original = std::mem::take(&mut self.control_payload);
        let redacted = StreamRedactor::redact_all(ReplacementMode::SameLength, patterns, &original);
        let payload = if opcode == Control::Close && redacted != original {
            &original[..CLOSE_CODE_BYTES]
        } else {
            &redacted
        };
        let is_final = true;
        write_frame(OpCode::Control(opcode), is_final, payload, out);
    }
}

fn write_frame(opcode: OpCode, is_final: bool, payload: &[u8], out: &mut Vec<u8>) {
    // A server's frames are not masked.
    let mask = None;
    encode_header(opcode, is_final, mask, payload.len(), out);
    out.extend_from_slice(payload);
}
