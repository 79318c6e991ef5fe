//! This module splits a protobuf message into its fields without decoding them.
//!
//! A caller can therefore count and measure the fields of an untrusted message before it allocates
//! anything for them.

use bytes::Bytes;

/// The low bits of a field's key are its wire type, and the rest are its number.
const WIRE_TYPE_BITS: usize = 3;
const MAX_FIELD_NUMBER: usize = (1 << 29) - 1;

// These are the wire types of proto3.
const VARINT: usize = 0;
const FIXED_64: usize = 1;
const LENGTH_DELIMITED: usize = 2;
const FIXED_32: usize = 5;

/// One field that has not been decoded yet.
pub struct RawField {
    /// The field number.
    pub number: usize,
    /// The whole field including its key, which can be decoded as a message with only this field.
    pub encoded: Bytes,
    /// The bytes after the key and the length. They are empty for a varint.
    pub value: Bytes,
}

/// The bytes are not a valid proto3 message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the protobuf message is malformed")]
pub struct MalformedProtobufError;

impl RawField {
    /// Removes the first field from `message` without copying it. Returns `None` if `message` is
    /// empty.
    pub fn split_first(message: &mut Bytes) -> Result<Option<Self>, MalformedProtobufError> {
        if message.is_empty() {
            return Ok(None);
        }

        let mut rest = &message[..];
        let key = read_varint(&mut rest)?;
        let number = key >> WIRE_TYPE_BITS;
        let wire_type = key & ((1 << WIRE_TYPE_BITS) - 1);
        let value_len = match wire_type {
            VARINT => {
                read_varint(&mut rest)?;
                0
            }
            FIXED_64 => size_of::<u64>(),
            LENGTH_DELIMITED => read_varint(&mut rest)?,
            FIXED_32 => size_of::<u32>(),
            _ => return Err(MalformedProtobufError),
        };
        if value_len > rest.len() || !(1..=MAX_FIELD_NUMBER).contains(&number) {
            return Err(MalformedProtobufError);
        }

        let value_start = message.len() - rest.len();
        let encoded = message.split_to(value_start + value_len);
        Ok(Some(Self {
            number,
            value: encoded.slice(value_start..),
            encoded,
        }))
    }
}

fn read_varint(input: &mut &[u8]) -> Result<usize, MalformedProtobufError> {
    prost::decode_length_delimiter(input).map_err(|_| MalformedProtobufError)
}
