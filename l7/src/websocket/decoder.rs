//! This module decodes the client's direction of a WebSocket session.
//!
//! Every rule on frames and their order is checked from the header, before any of the payload is
//! passed on.

use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};
use weir_limits::Limits;
use weir_limits::websocket::{BINARY_FRAME_BYTES, FRAGMENTS, TEXT_BYTES};

use super::assembler::{MaskedChunk, TextPlan};
use super::error::FrameError;
use super::frame::{ParsedHeader, advance_mask, apply_mask, clamp_to_input};

const MAX_CONTROL_PAYLOAD_BYTES: usize = 125;
/// This close code was registered after RFC 6455, and tungstenite does not know it.
const BAD_GATEWAY_CLOSE_CODE: u16 = 1014;

/// Turns a client's bytes into [`ClientEvent`]s. It buffers nothing: the events borrow from the
/// input.
#[derive(Debug)]
pub struct ClientDecoder {
    /// Whether permessage-deflate was negotiated.
    deflate: bool,
    message: Option<PartialMessage>,
    /// The number of payload bytes of the current data frame that have not arrived yet.
    payload_remaining: u64,
    /// The current frame's mask, rotated for the next payload byte.
    mask: [u8; 4],
    closed: bool,
}

/// A data message that has started and not ended.
#[derive(Debug)]
struct PartialMessage {
    kind: MessageKind,
    /// The sum of the payload lengths of the frames so far.
    length: u64,
    fragments: usize,
    in_final_frame: bool,
}

#[derive(Clone, Copy, Debug)]
enum MessageKind {
    /// The limit on the length is fixed when the message starts, because the memory is reserved
    /// then, and a reload may change the limit.
    Text {
        max_bytes: u64,
    },
    Binary,
}

/// Something that a client has sent. The byte slices are raw frame data, which can be relayed
/// unchanged.
#[derive(Debug)]
pub enum ClientEvent<'a> {
    /// A whole ping or pong frame, which may come between the fragments of a message.
    Control(&'a [u8]),
    /// A whole close frame. A message that is in progress will never end.
    Close(&'a [u8]),
    /// The header of a binary message's first frame.
    BinaryStart(&'a [u8]),
    /// More of a binary message, which is either payload or the header of a continuation frame.
    Binary(&'a [u8]),
    /// A text message starts. Its first header has been consumed, but none of its payload.
    TextStart(TextPlan),
    /// More of the text message's payload, for its [`TextAssembler`](super::TextAssembler).
    Text(MaskedChunk<'a>),
    /// The text message is complete.
    TextEnd,
}

impl ClientDecoder {
    /// Creates a decoder. `deflate` says whether permessage-deflate was negotiated.
    pub fn new(deflate: bool) -> Self {
        Self {
            deflate,
            message: None,
            payload_remaining: 0,
            mask: [0; 4],
            closed: false,
        }
    }

    /// Returns the next event and the number of bytes of `input` that it consumed, or `None` if
    /// more input is needed.
    ///
    /// The caller never has to accumulate more than one header or one control frame.
    pub fn decode<'a>(
        &mut self,
        input: &'a [u8],
        limits: &Limits,
    ) -> Result<Option<(ClientEvent<'a>, usize)>, FrameError> {
        if self.payload_remaining > 0 {
            return Ok(self.decode_payload(input));
        }
        if let Some(ended) = self.message.take_if(|message| message.in_final_frame)
            && ended.is_text()
        {
            return Ok(Some((ClientEvent::TextEnd, 0)));
        }

        let Some(header) = ParsedHeader::parse(input)? else {
            return Ok(None);
        };
        let mask = self.validate_header(&header)?;
        match header.opcode() {
            OpCode::Control(opcode) => self.decode_control(opcode, &header, mask, input),
            OpCode::Data(opcode) => {
                let raw_header = &input[..header.header_len];
                let event = self.decode_data_header(opcode, &header, mask, raw_header, limits)?;
                Ok(Some((event, header.header_len)))
            }
        }
    }

    /// Returns whether every frame that has started has also ended.
    pub fn is_between_frames(&self) -> bool {
        self.payload_remaining == 0
    }

    /// Returns whether the client has sent a close frame.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    fn decode_payload<'a>(&mut self, input: &'a [u8]) -> Option<(ClientEvent<'a>, usize)> {
        if input.is_empty() {
            return None;
        }
        let masked = &input[..clamp_to_input(self.payload_remaining, input)];
        let event = if self.message.as_ref().is_some_and(PartialMessage::is_text) {
            ClientEvent::Text(MaskedChunk {
                masked,
                mask: self.mask,
            })
        } else {
            ClientEvent::Binary(masked)
        };
        self.payload_remaining -= masked.len() as u64;
        self.mask = advance_mask(masked.len(), self.mask);
        Some((event, masked.len()))
    }

    /// Checks the rules that apply to every frame, and returns the frame's mask.
    fn validate_header(&self, header: &ParsedHeader) -> Result<[u8; 4], FrameError> {
        let bits = &header.bits;
        if self.closed {
            return Err(FrameError::AfterClose);
        }
        let mask = bits.mask.ok_or(FrameError::Unmasked)?;

        let may_be_compressed =
            self.deflate && matches!(bits.opcode, OpCode::Data(Data::Text | Data::Binary));
        if bits.rsv2 || bits.rsv3 || (bits.rsv1 && !may_be_compressed) {
            return Err(FrameError::ReservedBit);
        }

        let is_shortest_form = header.header_len == bits.len(header.payload_len);
        let has_top_bit = i64::try_from(header.payload_len).is_err();
        if !is_shortest_form || has_top_bit {
            return Err(FrameError::Length);
        }
        Ok(mask)
    }

    /// Decodes a whole control frame, or returns `None` while its payload is incomplete.
    fn decode_control<'a>(
        &mut self,
        opcode: Control,
        header: &ParsedHeader,
        mask: [u8; 4],
        input: &'a [u8],
    ) -> Result<Option<(ClientEvent<'a>, usize)>, FrameError> {
        let payload_len = usize::try_from(header.payload_len).unwrap_or(usize::MAX);
        if payload_len > MAX_CONTROL_PAYLOAD_BYTES || !header.is_final() {
            return Err(FrameError::Control);
        }
        let Some(frame) = input.get(..header.header_len + payload_len) else {
            return Ok(None);
        };

        let event = match opcode {
            Control::Ping | Control::Pong => ClientEvent::Control(frame),
            Control::Close => {
                validate_close_payload(&frame[header.header_len..], mask)?;
                self.closed = true;
                self.message = None;
                ClientEvent::Close(frame)
            }
            Control::Reserved(_) => return Err(FrameError::Opcode),
        };
        Ok(Some((event, frame.len())))
    }

    /// Starts a data frame, which either starts a message or continues the current one.
    fn decode_data_header<'a>(
        &mut self,
        opcode: Data,
        header: &ParsedHeader,
        mask: [u8; 4],
        raw_header: &'a [u8],
        limits: &Limits,
    ) -> Result<ClientEvent<'a>, FrameError> {
        let message = match (opcode, &mut self.message) {
            (Data::Continue, Some(message)) => message,
            (Data::Text, vacant @ None) => vacant.insert(PartialMessage::new(MessageKind::Text {
                max_bytes: limits.get(TEXT_BYTES),
            })),
            (Data::Binary, vacant @ None) => {
                vacant.insert(PartialMessage::new(MessageKind::Binary))
            }
            (Data::Reserved(_), _) => return Err(FrameError::Opcode),
            _ => return Err(FrameError::Sequence),
        };

        message.fragments += 1;
        limits.check(FRAGMENTS, message.fragments)?;
        message.length = message.length.saturating_add(header.payload_len);
        // Text is buffered, so the whole message is limited. Binary data is streamed, so only each
        // frame is.
        match message.kind {
            MessageKind::Text { max_bytes } => {
                limits.check_within(TEXT_BYTES, message.length, max_bytes)?
            }
            MessageKind::Binary => limits.check_within(
                BINARY_FRAME_BYTES,
                header.payload_len,
                limits.get(BINARY_FRAME_BYTES),
            )?,
        }

        message.in_final_frame = header.is_final();
        self.payload_remaining = header.payload_len;
        self.mask = mask;
        Ok(match (message.kind, opcode) {
            (MessageKind::Text { max_bytes }, Data::Text) => {
                ClientEvent::TextStart(TextPlan::new(header, mask, max_bytes))
            }
            // Text is forwarded as one new frame, so the header of a continuation is not passed on.
            (MessageKind::Text { .. }, _) => ClientEvent::Text(MaskedChunk { masked: &[], mask }),
            (MessageKind::Binary, Data::Binary) => ClientEvent::BinaryStart(raw_header),
            (MessageKind::Binary, _) => ClientEvent::Binary(raw_header),
        })
    }
}

impl PartialMessage {
    fn new(kind: MessageKind) -> Self {
        Self {
            kind,
            length: 0,
            fragments: 0,
            in_final_frame: false,
        }
    }

    fn is_text(&self) -> bool {
        matches!(self.kind, MessageKind::Text { .. })
    }
}

/// Checks that a close frame's payload is empty, or is a valid code followed by a reason in UTF-8.
fn validate_close_payload(masked: &[u8], mask: [u8; 4]) -> Result<(), FrameError> {
    if masked.is_empty() {
        return Ok(());
    }
    let mut payload = masked.to_vec();
    apply_mask(&mut payload, mask);

    let (code, reason) = payload.split_first_chunk().ok_or(FrameError::CloseCode)?;
    let code = u16::from_be_bytes(*code);
    if !CloseCode::from(code).is_allowed() && code != BAD_GATEWAY_CLOSE_CODE {
        return Err(FrameError::CloseCode);
    }
    str::from_utf8(reason).map_err(|_| FrameError::Utf8)?;
    Ok(())
}
