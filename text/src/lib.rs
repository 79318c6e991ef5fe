//! Bytes and untrusted text, made fit to show.

use std::fmt::{self, Display, Write};

/// Text on one line, with an escape for each character that does not print as itself.
pub struct Escaped<'a>(pub &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '"' | '\'' | '\\' => f.write_char(character),
            _ => character.escape_debug().fmt(f),
        })
    }
}

/// Printable ASCII alone, so that nothing moves a cursor, reorders a line or passes for another letter.
/// Each character of the result is one column wide.
pub fn escape_to_ascii(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => shown.push(character),
            _ => shown.extend(character.escape_default()),
        }
    }
    shown
}

/// `text` without the characters that a terminal would obey, or that reorder a line. Line ends and tabs stay.
pub fn printable(text: &str) -> String {
    text.replace(is_terminal_control, "\u{fffd}")
}

/// Whether [`printable`] takes this out.
pub fn is_terminal_control(character: char) -> bool {
    let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    reorders || (character.is_control() && !matches!(character, '\n' | '\t'))
}

/// Two lower-case digits for each byte.
pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    })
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
