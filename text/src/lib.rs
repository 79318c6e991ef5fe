//! Escapes untrusted text and bytes for display.
//!
//! Text from a sandbox or a remote peer may contain terminal escape sequences, or Unicode controls
//! that reorder a line. There are three ways to neutralize them:
//!
//! | | Output | Non-ASCII letters |
//! |---|---|---|
//! | [`Escaped`] | One line, with Rust's escapes | Kept |
//! | [`escape_to_ascii`] | One line, with Rust's escapes | Escaped |
//! | [`printable`] | Any number of lines, with U+FFFD for each control | Kept |

use std::fmt::{self, Display, Write};

/// Displays text on one line, with an escape for each character that does not print as itself.
pub struct Escaped<'a>(pub &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '"' | '\'' | '\\' => f.write_char(character),
            _ => character.escape_debug().fmt(f),
        })
    }
}

/// Escapes everything except printable ASCII, so that the text cannot move the cursor, reorder a
/// line or imitate another letter. Each character of the result is one column wide.
pub fn escape_to_ascii(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => escaped.push(character),
            _ => escaped.extend(character.escape_default()),
        }
    }
    escaped
}

/// Replaces terminal controls and bidirectional overrides in `text` with U+FFFD. Newlines and tabs
/// are kept.
pub fn printable(text: &str) -> String {
    text.replace(is_terminal_control, "\u{fffd}")
}

/// Returns whether [`printable`] replaces `character`.
pub fn is_terminal_control(character: char) -> bool {
    let is_bidi_control = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    is_bidi_control || (character.is_control() && !matches!(character, '\n' | '\t'))
}

/// Encodes `bytes` as lower-case hexadecimal.
pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    let bytes = bytes.as_ref();
    let mut hex = String::with_capacity(2 * bytes.len());
    for byte in bytes {
        // Writing to a string cannot fail.
        let _ = write!(hex, "{byte:02x}");
    }
    hex
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_escapes_and_bidi_overrides_are_neutralized() {
        let text = "é\"\x1b[2J\u{202e}\n";
        assert_eq!(Escaped(text).to_string(), r#"é"\u{1b}[2J\u{202e}\n"#);
        assert_eq!(escape_to_ascii(text), r#"\u{e9}"\u{1b}[2J\u{202e}\n"#);
        assert_eq!(printable(text), "é\"\u{fffd}[2J\u{fffd}\n");
        assert_eq!(hex([0, 10, 255]), "000aff");
    }
}
