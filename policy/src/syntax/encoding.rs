//! The text of a file, however an editor or a shell saved it.

use std::borrow::Cow;

use crate::syntax::diagnostic::Diagnostic;

/// Reads UTF-8 or UTF-16, with or without a byte-order mark. Any other encoding would be a guess, and is refused.
pub fn decode_text<'a>(file: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>, Diagnostic> {
    let refuse = |read: &str, cause: &str| {
        Diagnostic::at(file, read, read.len()..read.len(), cause).with_help("save the file as UTF-8")
    };
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let mut text = String::with_capacity(pairs.len());
        for c in char::decode_utf16(pairs.iter().copied().map(unit)) {
            text.push(c.map_err(|_| refuse(&text, "the file looks like UTF-16, but is damaged here"))?);
        }
        match odd {
            [] => Ok(Cow::Owned(text)),
            _ => Err(refuse(&text, "the file looks like UTF-16, but ends in half a character")),
        }
    };
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return Err(refuse("", "the file is in UTF-32")),
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => {
            let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
            Cow::Borrowed(str::from_utf8(bytes).map_err(|error| {
                let read = String::from_utf8_lossy(&bytes[..error.valid_up_to()]);
                refuse(&read, "the file is not UTF-8 from here on; it may be in Windows-1252 or Latin-1")
            })?)
        }
    };
    // A YAML parser may take a NUL for the end of the file, and drop the deny rules that follow it.
    match text.find('\0') {
        Some(at) => Err(refuse(&text[..at], "the file holds a NUL byte, so it is not plain text")),
        None => Ok(text),
    }
}
