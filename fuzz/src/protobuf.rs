//! A fuzz target for splitting a protobuf message into fields, which is how a middleware service's
//! results are measured.

use bytes::Bytes;
use prost::encoding::{DecodeContext, WireType, decode_key, skip_field};
use weir_l7::protobuf::RawField;

/// Checks that each field has the number and the extent that prost gives it, and that both reject
/// the same input.
pub(crate) fn fields(input: &[u8]) {
    let mut message = Bytes::copy_from_slice(input);
    let mut rest = input;
    while !rest.is_empty() {
        let before = rest;
        let Some(number) = skip_with_prost(&mut rest) else {
            assert!(RawField::split_first(&mut message).is_err());
            return;
        };
        let field = RawField::split_first(&mut message).unwrap().unwrap();
        assert_eq!(field.number, number as usize);
        assert_eq!(field.encoded, before[..before.len() - rest.len()]);
        assert!(field.encoded.ends_with(&field.value));
    }
    assert!(RawField::split_first(&mut message).unwrap().is_none());
}

/// Skips one field and returns its number. Returns `None` if it is malformed or is a group, which
/// only prost accepts.
fn skip_with_prost(rest: &mut &[u8]) -> Option<u32> {
    let (number, wire_type) = decode_key(rest).ok()?;
    if wire_type == WireType::StartGroup {
        return None;
    }
    skip_field(wire_type, number, rest, DecodeContext::default()).ok()?;
    Some(number)
}
