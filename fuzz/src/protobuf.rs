//! The splitting of a middleware service's answers.

use bytes::Bytes;
use prost::encoding::{DecodeContext, WireType, decode_key, skip_field};
use weir_l7::protobuf::RawField;

/// Each field has the number and the end that the decoder will give it. Only groups are refused here and not there.
pub(crate) fn fields(input: &[u8]) {
    let (mut message, mut rest) = (Bytes::copy_from_slice(input), input);
    while !rest.is_empty() {
        let before = rest;
        let key = decode_key(&mut rest).ok().filter(|(_, kind)| *kind != WireType::StartGroup);
        let number =
            key.filter(|(number, kind)| skip_field(*kind, *number, &mut rest, DecodeContext::default()).is_ok());
        let Some((number, _)) = number else { return assert!(RawField::split_first(&mut message).is_err()) };
        let field = RawField::split_first(&mut message).unwrap().unwrap();
        assert_eq!((field.number, &field.encoded[..]), (number as usize, &before[..before.len() - rest.len()]));
        assert!(field.encoded.ends_with(&field.value));
    }
    assert!(RawField::split_first(&mut message).unwrap().is_none());
}
