//! This module measures, shortens and sanitises text that comes from models, tools and sandboxes.

use aws_lc_rs::digest::{Context, SHA256};
use weir_limits::Limits;
use weir_limits::delegate::EXCERPT_CHARS;

/// Tokens are estimated at this size. Most models' tokenizers are not available here, and a
/// threshold does not need an exact count.
pub(crate) const BYTES_PER_TOKEN: usize = 4;

/// Returns the approximate number of tokens in a text of `bytes` bytes.
pub(crate) fn estimate_tokens(bytes: usize) -> usize {
    bytes.div_ceil(BYTES_PER_TOKEN)
}

/// Returns the longest prefix of `text` that fits in `max_bytes` without splitting a character.
pub(crate) fn prefix(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// Truncates `text` to `max_bytes`. If any bytes are removed, it appends a note of how many.
pub(crate) fn truncate(text: &str, max_bytes: usize) -> String {
    truncate_after_cut(text, max_bytes, 0)
}

/// Works like [`truncate`] on a text from whose end `already_lost` bytes were cut earlier. The note
/// counts those too.
pub(crate) fn truncate_after_cut(text: &str, max_bytes: usize, already_lost: u64) -> String {
    let kept = prefix(text, max_bytes);
    match already_lost.saturating_add((text.len() - kept.len()) as u64) {
        0 => kept.into(),
        missing => format!("{kept}\n[cut: {missing} more bytes]"),
    }
}

/// Truncates `text` to `max_chars` characters, and appends an ellipsis if any were removed.
pub(crate) fn ellipsize(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// Shortens a peer's text to one line without control characters, for use in a message.
pub(crate) fn excerpt(text: &str, limits: &Limits) -> String {
    ellipsize(text.trim(), limits.size(EXCERPT_CHARS)).replace(char::is_control, " ")
}

/// Replaces everything except ASCII letters, digits and `-` with `_`. The result is safe in a path
/// and in a tool's name.
pub(crate) fn sanitize_name(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

/// Returns the SHA-256 digest of a list of byte strings, in hexadecimal. Each part is prefixed with
/// its length, so that different lists never give the same input.
pub(crate) fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    weir_text::hex(context.finish())
}
