//! This module turns the bytes of a policy, a profile or an operator file into text.

use std::borrow::Cow;

use encoding_rs::UTF_8;

use super::diagnostic::Diagnostic;

/// Decodes `bytes` as UTF-8, or as UTF-16 if they start with its byte-order mark. The mark is
/// removed.
///
/// `file` is only the name that a diagnostic shows.
pub fn decode_text<'a>(file: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>, Diagnostic> {
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    if !is_malformed {
        return Ok(text);
    }

    let message = if encoding == UTF_8 {
        "the file is not UTF-8 from here on; it may be in Windows-1252 or Latin-1"
    } else {
        "the file looks like UTF-16, but is damaged here"
    };
    let offset = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(text.len());
    Err(
        Diagnostic::at(file, &text[..offset], offset..offset, message)
            .with_help("save the file as UTF-8"),
    )
}
