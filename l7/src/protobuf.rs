//! Splitting a protobuf message into fields, so that each can be counted and measured before it is decoded.

use bytes::Bytes;

/// One field, not yet decoded.
pub struct RawField {
    /// Its number.
    pub number: usize,
    /// All of it, which is a message too.
    pub encoded: Bytes,
    /// What follows its key and length. Empty for a varint.
    pub value: Bytes,
}

/// The bytes are not proto3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MalformedProtobufError;

impl RawField {
    /// Takes the first field off `message`, without copying. `None` at its end.
    pub fn split_first(message: &mut Bytes) -> Result<Option<Self>, MalformedProtobufError> {
        if message.is_empty() {
            return Ok(None);
        }
        let mut rest = &message[..];
        let mut varint = || prost::decode_length_delimiter(&mut rest).map_err(|_| MalformedProtobufError);
        let key = varint()?;
        let length = match key & 7 {
            0 => varint().map(|_| 0)?,
            1 => 8,
            2 => varint()?,
            5 => 4,
            _ => return Err(MalformedProtobufError),
        };
        if length > rest.len() || !(1..1 << 29).contains(&(key >> 3)) {
            return Err(MalformedProtobufError);
        }
        let start = message.len() - rest.len();
        let encoded = message.split_to(start + length);
        Ok(Some(Self { number: key >> 3, value: encoded.slice(start..), encoded }))
    }
}
