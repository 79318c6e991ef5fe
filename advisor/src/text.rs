//! These functions format short pieces of text for the operator's terminal.

use weir_text::escape_to_ascii;

const ELLIPSIS: &str = "...";

/// Escapes untrusted text to printable ASCII, and cuts it to at most `width` columns, ending in
/// `...` if it was cut.
pub fn clipped(text: &str, width: usize) -> String {
    let mut escaped = escape_to_ascii(text);
    if escaped.len() > width {
        escaped.truncate(width.saturating_sub(ELLIPSIS.len()));
        escaped.push_str(&ELLIPSIS[..width.min(ELLIPSIS.len())]);
    }
    escaped
}

/// Formats a count with a noun in the singular or the plural, such as `1 rule` or `2 rules`.
pub fn counted(count: usize, noun: &str) -> String {
    let suffix = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{suffix}")
}
