//! This module has the two string operations that both the server and the link use.

use aws_lc_rs::digest::{SHA256, digest};

/// Returns the SHA-256 digest of `bytes` in lower-case hexadecimal.
pub(crate) fn sha256_hex(bytes: &[u8]) -> String {
    weir_text::hex(digest(&SHA256, bytes))
}

/// Returns the longest prefix of `text` that fits in `max_bytes` without splitting a character.
pub(crate) fn truncate(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}
