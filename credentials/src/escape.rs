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
    let is_kept = |byte: u8| is_unreserved(byte) || kept.contains(&byte);
    let mut out = String::with_capacity(bytes.iter().map(|&byte| if is_kept(byte) { 1 } else { 3 }).sum());
    for &byte in bytes {
        match is_kept(byte) {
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
    replace(text, &[('\\', "\\\\"), ('"', "\\\"")])
}

/// Replaces characters in one allocation, so that no partial copy of a secret is left in freed memory.
pub(crate) fn replace(text: &str, escapes: &[(char, &str)]) -> String {
    let escape = |c: char| escapes.iter().find(|(plain, _)| *plain == c).map(|(_, escaped)| *escaped);
    let mut out = String::with_capacity(text.chars().map(|c| escape(c).map_or(c.len_utf8(), str::len)).sum());
    for c in text.chars() {
        match escape(c) {
            Some(escaped) => out.push_str(escaped),
            None => out.push(c),
        }
    }
    out
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    weir_text::hex(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref())
}
