//! Text that a sandbox chose, made fit for a person to read.

use weir_text::escape_to_ascii;

/// As [`plain`], in at most `width` columns.
pub(crate) fn clipped(text: &str, width: usize) -> String {
    let mut shown = escape_to_ascii(text);
    if shown.len() > width {
        shown.truncate(width.saturating_sub(3));
        shown.push_str(&"..."[..width.min(3)]);
    }
    shown
}

/// Such as `1 rule` or `2 rules`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
