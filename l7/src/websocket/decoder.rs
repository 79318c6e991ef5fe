//! The client's side of a session: every rule on frames and their order, checked before a payload is touched.

use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};
use weir_limits::Limits;
use weir_limits::websocket::{BINARY_FRAME_BYTES, FRAGMENTS, TEXT_BYTES};

use super::FrameError;
use super::frame::{Header, apply_mask, key_after, within};
use super::text::{Piece, Plan};

const CONTROL_PAYLOAD: usize = 125;

/// Reads a client's frames. It holds none of their bytes.
#[derive(Debug)]
pub struct Decoder {
    deflate: bool,
    message: Option<Message>,
    /// What is left of the current data frame's payload, and the key for its next byte.
    left: u64,
    key: [u8; 4],
    closed: bool,
}

#[derive(Debug)]
struct Message {
    /// For text, the most that its frames may add up to. That is fixed when it begins, as its memory is.
    text: Option<u64>,
    length: u64,
    fragments: usize,
    /// The current frame is its last.
    ending: bool,
}

/// What a client has sent. The slices of frames that are not text can be relayed as they are.
#[derive(Debug)]
pub enum Event<'a> {
    /// A whole ping or pong, which may come between the fragments of a message.
    Control(&'a [u8]),
    /// A whole close frame. A message that is under way will never end.
    Close(&'a [u8]),
    /// The header of a binary message's first frame.
    BinaryBegins(&'a [u8]),
    /// More of a binary message: payload, or the header of a further frame.
    Binary(&'a [u8]),
    /// The header of a text message's first frame, and nothing of its payload.
    TextBegins(Plan),
    /// More of that message, for its [`Assembly`](super::Assembly).
    Text(Piece<'a>),
    /// That message is complete.
    TextEnds,
}

impl Decoder {
    /// `deflate` says whether permessage-deflate was agreed.
    pub fn new(deflate: bool) -> Self {
        Self { deflate, message: None, left: 0, key: [0; 4], closed: false }
    }

    /// The next event and how much of `input` it used, or `None` until more has arrived. It never waits for more
    /// than a header or a control frame.
    pub fn step<'a>(&mut self, input: &'a [u8], limits: &Limits) -> Result<Option<(Event<'a>, usize)>, FrameError> {
        if self.left > 0 {
            return Ok((!input.is_empty()).then(|| self.payload(input)));
        }
        if self.message.take_if(|message| message.ending).is_some_and(|message| message.text.is_some()) {
            return Ok(Some((Event::TextEnds, 0)));
        }
        let Some(header) = Header::parse(input)? else { return Ok(None) };
        let key = self.check(&header)?;
        match header.bits.opcode {
            OpCode::Control(kind) => self.control(kind, &header, key, input),
            OpCode::Data(kind) => {
                let event = self.data(kind, &header, key, &input[..header.size], limits)?;
                Ok(Some((event, header.size)))
            }
        }
    }

    /// Whether every frame that has begun has also ended.
    pub fn is_between_frames(&self) -> bool {
        self.left == 0
    }

    /// Whether the client has sent a close frame.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    fn payload<'a>(&mut self, input: &'a [u8]) -> (Event<'a>, usize) {
        let (masked, key) = (&input[..within(self.left, input)], self.key);
        self.left -= masked.len() as u64;
        self.key = key_after(masked.len(), key);
        let is_text = self.message.as_ref().is_some_and(|message| message.text.is_some());
        (if is_text { Event::Text(Piece { masked, key }) } else { Event::Binary(masked) }, masked.len())
    }

    /// The rules for every frame. Gives its key.
    fn check(&self, header: &Header) -> Result<[u8; 4], FrameError> {
        let bits = &header.bits;
        if self.closed {
            return Err(FrameError::AfterClose);
        }
        let key = bits.mask.ok_or(FrameError::Unmasked)?;
        let may_be_compressed = self.deflate && matches!(bits.opcode, OpCode::Data(Data::Text | Data::Binary));
        if bits.rsv2 || bits.rsv3 || (bits.rsv1 && !may_be_compressed) {
            return Err(FrameError::ReservedBit);
        }
        if header.size != bits.len(header.length) || i64::try_from(header.length).is_err() {
            return Err(FrameError::Length);
        }
        Ok(key)
    }

    fn control<'a>(
        &mut self,
        kind: Control,
        header: &Header,
        key: [u8; 4],
        input: &'a [u8],
    ) -> Result<Option<(Event<'a>, usize)>, FrameError> {
        let length = usize::try_from(header.length).ok().filter(|length| *length <= CONTROL_PAYLOAD);
        let length = length.filter(|_| header.bits.is_final).ok_or(FrameError::Control)?;
        let Some(frame) = input.get(..header.size + length) else { return Ok(None) };
        match kind {
            Control::Ping | Control::Pong => return Ok(Some((Event::Control(frame), frame.len()))),
            Control::Reserved(_) => return Err(FrameError::Opcode),
            Control::Close => {}
        }
        let mut payload = frame[header.size..].to_vec();
        apply_mask(&mut payload, key);
        match payload.split_first_chunk() {
            None if payload.is_empty() => {}
            Some((code, reason)) if is_close_code(u16::from_be_bytes(*code)) => {
                str::from_utf8(reason).map_err(|_| FrameError::Utf8)?;
            }
            _ => return Err(FrameError::CloseCode),
        }
        (self.closed, self.message) = (true, None);
        Ok(Some((Event::Close(frame), frame.len())))
    }

    fn data<'a>(
        &mut self,
        kind: Data,
        header: &Header,
        key: [u8; 4],
        raw: &'a [u8],
        limits: &Limits,
    ) -> Result<Event<'a>, FrameError> {
        let message = match (kind, &mut self.message) {
            (Data::Continue, Some(message)) => message,
            (Data::Text | Data::Binary, none @ None) => {
                let text = (kind == Data::Text).then(|| limits.get(TEXT_BYTES));
                none.insert(Message { text, length: 0, fragments: 0, ending: false })
            }
            (Data::Reserved(_), _) => return Err(FrameError::Opcode),
            _ => return Err(FrameError::Sequence),
        };
        message.fragments += 1;
        limits.check(FRAGMENTS, message.fragments)?;
        message.length = message.length.saturating_add(header.length);
        match message.text {
            Some(most) => limits.check_within(TEXT_BYTES, message.length, most)?,
            None => limits.check_within(BINARY_FRAME_BYTES, header.length, limits.get(BINARY_FRAME_BYTES))?,
        }
        message.ending = header.bits.is_final;
        (self.left, self.key) = (header.length, key);
        Ok(match (message.text, kind) {
            (Some(most), Data::Text) => Event::TextBegins(Plan::new(header, key, most)),
            (Some(_), _) => Event::Text(Piece { masked: &[], key }),
            (None, Data::Binary) => Event::BinaryBegins(raw),
            (None, _) => Event::Binary(raw),
        })
    }
}

/// 1014 was registered after RFC 6455, and tungstenite does not know it.
fn is_close_code(code: u16) -> bool {
    CloseCode::from(code).is_allowed() || code == 1014
}
