//! The client's side of a session: every rule on frames and their order, checked before a payload is touched.

use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};
use weir_limits::Limits;
use weir_limits::websocket::{BINARY_FRAME_BYTES, FRAGMENTS, TEXT_BYTES};

use super::FrameError;
use super::frame::{ParsedHeader, advance_mask, apply_mask, clamp_to_input};
use super::assembler::{MaskedChunk, TextPlan};

const MAX_CONTROL_PAYLOAD_BYTES: usize = 125;

/// Reads a client's frames. It holds none of their bytes.
#[derive(Debug)]
pub struct ClientDecoder {
    deflate: bool,
    message: Option<PartialMessage>,
    /// What is left of the current data frame's payload, and the key for its next byte.
    payload_remaining: u64,
    mask: [u8; 4],
    closed: bool,
}

#[derive(Debug)]
struct PartialMessage {
    /// For text, the most that its frames may add up to. That is fixed when it begins, as its memory is.
    text_limit: Option<u64>,
    length: u64,
    fragments: usize,
    /// The current frame is its last.
    in_final_frame: bool,
}

/// What a client has sent. The slices of frames that are not text can be relayed as they are.
#[derive(Debug)]
pub enum ClientEvent<'a> {
    /// A whole ping or pong, which may come between the fragments of a message.
    Control(&'a [u8]),
    /// A whole close frame. A message that is under way will never end.
    Close(&'a [u8]),
    /// The header of a binary message's first frame.
    BinaryStart(&'a [u8]),
    /// More of a binary message: payload, or the header of a further frame.
    Binary(&'a [u8]),
    /// The header of a text message's first frame, and nothing of its payload.
    TextStart(TextPlan),
    /// More of that message, for its [`Assembly`](super::Assembly).
    Text(MaskedChunk<'a>),
    /// That message is complete.
    TextEnd,
}

impl ClientDecoder {
    /// `deflate` says whether permessage-deflate was agreed.
    pub fn new(deflate: bool) -> Self {
        Self { deflate, message: None, payload_remaining: 0, mask: [0; 4], closed: false }
    }

    /// The next event and how much of `input` it used, or `None` until more has arrived. It never waits for more
    /// than a header or a control frame.
    pub fn decode<'a>(
        &mut self,
        input: &'a [u8],
        limits: &Limits,
    ) -> Result<Option<(ClientEvent<'a>, usize)>, FrameError> {
        if self.payload_remaining > 0 {
            return Ok((!input.is_empty()).then(|| self.decode_payload(input)));
        }
        if self.message.take_if(|message| message.in_final_frame).is_some_and(|message| message.text_limit.is_some()) {
            return Ok(Some((ClientEvent::TextEnd, 0)));
        }
        let Some(header) = ParsedHeader::parse(input)? else { return Ok(None) };
        let mask = self.validate_header(&header)?;
        match header.bits.opcode {
            OpCode::Control(kind) => self.decode_control(kind, &header, mask, input),
            OpCode::Data(kind) => {
                let event = self.decode_data_header(kind, &header, mask, &input[..header.header_len], limits)?;
                Ok(Some((event, header.header_len)))
            }
        }
    }

    /// Whether every frame that has begun has also ended.
    pub fn is_between_frames(&self) -> bool {
        self.payload_remaining == 0
    }

    /// Whether the client has sent a close frame.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    fn decode_payload<'a>(&mut self, input: &'a [u8]) -> (ClientEvent<'a>, usize) {
        let (masked, mask) = (&input[..clamp_to_input(self.payload_remaining, input)], self.mask);
        self.payload_remaining -= masked.len() as u64;
        self.mask = advance_mask(masked.len(), mask);
        let is_text = self.message.as_ref().is_some_and(|message| message.text_limit.is_some());
        (
            if is_text { ClientEvent::Text(MaskedChunk { masked, mask }) } else { ClientEvent::Binary(masked) },
            masked.len(),
        )
    }

    /// The rules for every frame. Gives its key.
    fn validate_header(&self, header: &ParsedHeader) -> Result<[u8; 4], FrameError> {
        let bits = &header.bits;
        if self.closed {
            return Err(FrameError::AfterClose);
        }
        let mask = bits.mask.ok_or(FrameError::Unmasked)?;
        let may_be_compressed = self.deflate && matches!(bits.opcode, OpCode::Data(Data::Text | Data::Binary));
        if bits.rsv2 || bits.rsv3 || (bits.rsv1 && !may_be_compressed) {
            return Err(FrameError::ReservedBit);
        }
        if header.header_len != bits.len(header.payload_len) || i64::try_from(header.payload_len).is_err() {
            return Err(FrameError::Length);
        }
        Ok(mask)
    }

    fn decode_control<'a>(
        &mut self,
        kind: Control,
        header: &ParsedHeader,
        mask: [u8; 4],
        input: &'a [u8],
    ) -> Result<Option<(ClientEvent<'a>, usize)>, FrameError> {
        let length = usize::try_from(header.payload_len).ok().filter(|length| *length <= MAX_CONTROL_PAYLOAD_BYTES);
        let length = length.filter(|_| header.bits.is_final).ok_or(FrameError::Control)?;
        let Some(frame) = input.get(..header.header_len + length) else { return Ok(None) };
        match kind {
            Control::Ping | Control::Pong => return Ok(Some((ClientEvent::Control(frame), frame.len()))),
            Control::Reserved(_) => return Err(FrameError::Opcode),
            Control::Close => {}
        }
        let mut payload = frame[header.header_len..].to_vec();
        apply_mask(&mut payload, mask);
        match payload.split_first_chunk() {
            None if payload.is_empty() => {}
            Some((code, reason)) if is_valid_close_code(u16::from_be_bytes(*code)) => {
                str::from_utf8(reason).map_err(|_| FrameError::Utf8)?;
            }
            _ => return Err(FrameError::CloseCode),
        }
        (self.closed, self.message) = (true, None);
        Ok(Some((ClientEvent::Close(frame), frame.len())))
    }

    fn decode_data_header<'a>(
        &mut self,
        kind: Data,
        header: &ParsedHeader,
        mask: [u8; 4],
        raw: &'a [u8],
        limits: &Limits,
    ) -> Result<ClientEvent<'a>, FrameError> {
        let message = match (kind, &mut self.message) {
            (Data::Continue, Some(message)) => message,
            (Data::Text | Data::Binary, none @ None) => {
                let text_limit = (kind == Data::Text).then(|| limits.get(TEXT_BYTES));
                none.insert(PartialMessage { text_limit, length: 0, fragments: 0, in_final_frame: false })
            }
            (Data::Reserved(_), _) => return Err(FrameError::Opcode),
            _ => return Err(FrameError::Sequence),
        };
        message.fragments += 1;
        limits.check(FRAGMENTS, message.fragments)?;
        message.length = message.length.saturating_add(header.payload_len);
        match message.text_limit {
            Some(text_limit) => limits.check_within(TEXT_BYTES, message.length, text_limit)?,
            None => limits.check_within(BINARY_FRAME_BYTES, header.payload_len, limits.get(BINARY_FRAME_BYTES))?,
        }
        message.in_final_frame = header.bits.is_final;
        (self.payload_remaining, self.mask) = (header.payload_len, mask);
        Ok(match (message.text_limit, kind) {
            (Some(text_limit), Data::Text) => ClientEvent::TextStart(TextPlan::new(header, mask, text_limit)),
            (Some(_), _) => ClientEvent::Text(MaskedChunk { masked: &[], mask }),
            (None, Data::Binary) => ClientEvent::BinaryStart(raw),
            (None, _) => ClientEvent::Binary(raw),
        })
    }
}

/// 1014 was registered after RFC 6455, and tungstenite does not know it.
fn is_valid_close_code(code: u16) -> bool {
    CloseCode::from(code).is_allowed() || code == 1014
}
