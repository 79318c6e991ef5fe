//! This module handles the percent-escapes in a request target.
//!
//! The `percent-encoding` and `form_urlencoded` crates pass malformed escapes through. Servers
//! disagree on what such escapes mean, so the functions here report them instead.

use std::borrow::Cow;

use super::error::TargetError;

/// RFC 3986 allows these bytes in a path segment. It also allows `;`, which some servers treat
/// specially.
const UNESCAPED_BYTES: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ\
                                 abcdefghijklmnopqrstuvwxyz\
                                 0123456789-._~!$&'()*+,=:@";

/// This is [`UNESCAPED_BYTES`] as a lookup table, because every byte of every path is checked
/// against it.
const IS_UNESCAPED: [bool; 256] = {
    let mut table = [false; 256];
    let mut index = 0;
    while index < UNESCAPED_BYTES.len() {
        table[UNESCAPED_BYTES[index] as usize] = true;
        index += 1;
    }
    table
};

/// Returns whether `byte` stands unescaped in a segment of a canonical path.
pub(super) fn is_unescaped(byte: u8) -> bool {
    IS_UNESCAPED[usize::from(byte)]
}

/// Appends `byte` to `out` as `%XX`, in upper case.
pub(super) fn push_escape(out: &mut String, byte: u8) {
    out.push_str(percent_encoding::percent_encode_byte(byte));
}

/// Decodes the two hex digits after a `%`, or returns `None` if either is missing or invalid.
pub(super) fn unescape(high: Option<u8>, low: Option<u8>) -> Option<u8> {
    let high = char::from(high?).to_digit(16)?;
    let low = char::from(low?).to_digit(16)?;
    u8::try_from(high << 4 | low).ok()
}

/// Decodes a name or a value of a query string, in which `+` stands for a space.
pub(super) fn decode_form(text: &str) -> Result<Cow<'_, str>, TargetError> {
    if memchr::memchr2(b'%', b'+', text.as_bytes()).is_none() {
        return Ok(Cow::Borrowed(text));
    }

    let mut decoded = Vec::with_capacity(text.len());
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        decoded.push(match byte {
            b'%' => unescape(bytes.next(), bytes.next()).ok_or(TargetError::Query)?,
            b'+' => b' ',
            byte => byte,
        });
    }
    String::from_utf8(decoded)
        .map(Cow::Owned)
        .map_err(|_| TargetError::Query)
}
