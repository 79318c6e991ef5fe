//! Percent-encoding and JSON escaping for text that may be a secret.
//!
//! Each function allocates its output once. A buffer that grew would leave a partial copy of the
//! secret in freed memory.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

/// The characters to escape in a URL component: all except the unreserved ones of RFC 3986.
pub(crate) const COMPONENT: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// The characters to escape in a whole path, whose slashes stay.
pub(crate) const PATH: &AsciiSet = &COMPONENT.remove(b'/');

/// Percent-encodes the bytes that are in `escaped` or are not ASCII.
pub(crate) fn percent_encode(bytes: &[u8], escaped: &'static AsciiSet) -> String {
    let pieces = percent_encoding::percent_encode(bytes, escaped);
    let mut encoded = String::with_capacity(pieces.clone().map(str::len).sum());
    encoded.extend(pieces);
    encoded
}

/// Decodes percent escapes. A `%` that starts no valid escape is kept.
pub(crate) fn percent_decode(text: &[u8]) -> Vec<u8> {
    let mut decoded = Vec::with_capacity(text.len());
    decoded.extend(percent_encoding::percent_decode(text));
    decoded
}

/// Decodes a name or a value of a form or a query, where `+` is a space. The result need not be
/// UTF-8.
pub(crate) fn form_decode(text: &[u8]) -> Vec<u8> {
    let mut decoded = Vec::with_capacity(text.len());
    for (index, word) in text.split(|byte| *byte == b'+').enumerate() {
        if index > 0 {
            decoded.push(b' ');
        }
        decoded.extend(percent_encoding::percent_decode(word));
    }
    decoded
}

/// Escapes `text`, which has no control characters, for the inside of a JSON string.
pub(crate) fn json(text: &str) -> String {
    replace_chars(text, &[('\\', "\\\\"), ('"', "\\\"")])
}

/// Replaces each character that is listed in `escapes` with the text beside it.
pub(crate) fn replace_chars(text: &str, escapes: &[(char, &str)]) -> String {
    let escape_for = |wanted: char| {
        escapes
            .iter()
            .find(|(plain, _)| *plain == wanted)
            .map(|(_, escaped)| *escaped)
    };
    let length = text
        .chars()
        .map(|character| escape_for(character).map_or(character.len_utf8(), str::len))
        .sum();

    let mut replaced = String::with_capacity(length);
    for character in text.chars() {
        match escape_for(character) {
            Some(escaped) => replaced.push_str(escaped),
            None => replaced.push(character),
        }
    }
    replaced
}
