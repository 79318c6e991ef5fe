//! Tests of decoding an `HttpRequestResult` from bytes that no protobuf library would write.

use super::*;
use crate::remote::envelope::field_header;

// These encode field 1, `decision`, with each of its values.
const ALLOW: &[u8] = b"\x08\x01";
const DENY: &[u8] = b"\x08\x02";
const MUTATION_FIELD: u8 = 5;
const METADATA_FIELD: u8 = 7;
const MAP_KEY_FIELD: u8 = 1;
const UNKNOWN_FIELD: u8 = 15;

fn field(number: u8, value: &[u8]) -> Vec<u8> {
    [&field_header(number, value.len()), value].concat()
}

fn decode(parts: &[&[u8]]) -> Result<StageVerdict, StageError> {
    let decoder = ResultDecoder {
        service_name: "guard",
        limits: &Limits::default(),
    };
    Ok(decoder
        .decode_request_result(parts.concat().into())?
        .verdict)
}

fn exceeded_limit(parts: &[&[u8]]) -> Option<Limit> {
    decode(parts)
        .err()
        .map(|error| error.exceeded().unwrap().limit())
}

#[test]
fn padding_counts_towards_the_encoded_limits() {
    // The unknown field's key and length take four bytes.
    let padded_mutation =
        |length: usize| field(MUTATION_FIELD, &field(UNKNOWN_FIELD, &vec![0; length - 4]));
    // The mutations of a result may take 64 KiB as they are encoded, unknown fields included.
    assert_eq!(exceeded_limit(&[ALLOW, &padded_mutation(65_536)]), None);
    assert_eq!(
        exceeded_limit(&[ALLOW, &padded_mutation(65_537)]),
        Some(MUTATION_ENCODED_BYTES)
    );

    // The default limit is 64 entries, and a repeated key counts each time.
    let repeated_key = field(METADATA_FIELD, &field(MAP_KEY_FIELD, b"k")).repeat(65);
    assert_eq!(
        exceeded_limit(&[ALLOW, &repeated_key]),
        Some(METADATA_ENTRIES)
    );
}

#[test]
fn a_denial_applies_even_with_too_many_mutations() {
    // A result may have 64 mutations, but failing this one would let `fail_open` pass denied
    // traffic.
    let mutations = field(MUTATION_FIELD, b"").repeat(100_000);
    assert_eq!(
        decode(&[&mutations, DENY]),
        Ok(StageVerdict::Deny { reason_code: None })
    );
}

#[test]
fn malformed_protobuf_is_an_error() {
    for malformed in [
        &b"\x08"[..],                                    // A key without a value.
        b"\x12\x05abc",                                  // A value that is shorter than its length.
        b"\x0b\x0c",                                     // A group.
        b"\x12\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", // A length of 2^64 - 1.
        b"\0\0",                                         // The field number 0.
    ] {
        assert_eq!(decode(&[ALLOW, malformed]), Err(MALFORMED), "{malformed:?}");
    }
    assert_eq!(
        decode(&[b"\x08\x07"]),
        Err(StageError::MissingDecision),
        "an unknown decision"
    );
    // These are field 15 as a 64-bit value, as a 32-bit value and as a varint.
    let unknown_fields = b"\x79abcdefgh\x7dabcd\x78\x01";
    assert_eq!(
        decode(&[ALLOW, unknown_fields]),
        Ok(StageVerdict::Allow),
        "unknown fields are skipped"
    );
}
