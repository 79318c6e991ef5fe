//! Percent-encoding, JSON strings and hex.

use std::fmt::Write;

/// A `%` that starts no escape stands for itself. In a `form`, `+` is a space.
pub(crate) fn decode(text: &[u8], form: bool) -> Vec<u8> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let escaped = |high, low| u8::try_from(digit(high)? << 4 | digit(low)?).ok();
    let (mut out, mut rest) = (Vec::with_capacity(text.len()), text);
    loop {
        let (byte, after) = match rest {
            [] => return out,
            [b'%', high, low, after @ ..] => escaped(*high, *low).map_or((b'%', &rest[1..]), |byte| (byte, after)),
            [b'+', after @ ..] if form => (b' ', after),
            [byte, after @ ..] => (*byte, after),
        };
        out.push(byte);
        rest = after;
    }
}

/// Escapes all but the unreserved characters and those in `kept`.
pub(crate) fn encode(bytes: &[u8], kept: &[u8]) -> String {
    let mut out = String::with_capacity(bytes.len());
    for &byte in bytes {
        match is_unreserved(byte) || kept.contains(&byte) {
            true => out.push(byte.into()),
            false => drop(write!(out, "%{byte:02X}")),
        }
    }
    out
}

pub(crate) fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)
}

/// The inside of a JSON string, for text without control characters.
pub(crate) fn json(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"")
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    weir_text::hex(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref())
}
