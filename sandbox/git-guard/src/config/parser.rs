//! This module parses the text of git's configuration file into sections, keeping the position of
//! every line.

use std::ops::Range;

use super::setting::{Key, Value};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const BACKSPACE: u8 = 8;

/// A section header, and the settings below it.
pub(super) struct Section {
    /// The section and subsection. Its `name` is empty.
    pub(super) key: Key,
    /// The header's position in the text.
    pub(super) header: Range<usize>,
    pub(super) lines: Vec<Line>,
}

/// One setting in a section.
pub(super) struct Line {
    pub(super) name: String,
    pub(super) value: Value,
    /// The setting's position in the text, including its line break.
    pub(super) span: Range<usize>,
}

/// Parses a whole file. Returns `None` if it is not valid.
pub(super) fn parse(text: &[u8]) -> Option<Vec<Section>> {
    let is_forbidden = |(at, byte): (usize, &u8)| {
        *byte == 0 || (*byte == b'\r' && text.get(at + 1) != Some(&b'\n'))
    };
    if text.iter().enumerate().any(is_forbidden) {
        return None;
    }

    let mut cursor = Cursor {
        text,
        at: if text.starts_with(BYTE_ORDER_MARK) {
            BYTE_ORDER_MARK.len()
        } else {
            0
        },
    };
    let mut sections: Vec<Section> = Vec::new();
    while cursor.at < text.len() {
        let start = cursor.at;
        cursor.skip(is_blank);
        match cursor.peek() {
            b'[' => {
                let key = cursor.header()?;
                sections.push(Section {
                    key,
                    header: start..cursor.at,
                    lines: Vec::new(),
                });
            }
            b'\n' | b'#' | b';' => while cursor.take() != b'\n' {},
            first if first.is_ascii_alphabetic() => {
                let name = cursor.word(b"-");
                let value = cursor.value()?;
                sections.last_mut()?.lines.push(Line {
                    name,
                    value,
                    span: start..cursor.at,
                });
            }
            _ => return None,
        }
    }
    Some(sections)
}

/// A position in the text.
struct Cursor<'a> {
    text: &'a [u8],
    at: usize,
}

impl Cursor<'_> {
    /// Returns the next byte without consuming it. CRLF and the end of the text both read as LF.
    fn peek(&self) -> u8 {
        self.text
            .get(self.at)
            .copied()
            .filter(|byte| *byte != b'\r')
            .unwrap_or(b'\n')
    }

    /// Consumes and returns what [`Cursor::peek`] returns.
    fn take(&mut self) -> u8 {
        let byte = self.peek();
        self.at += self
            .text
            .get(self.at)
            .map_or(0, |first| 1 + usize::from(*first == b'\r'));
        byte
    }

    fn skip(&mut self, wanted: impl Fn(u8) -> bool) {
        while wanted(self.peek()) {
            self.at += 1;
        }
    }

    /// Reads letters, digits and any of the bytes in `more`, and returns them in lower case.
    fn word(&mut self, more: &[u8]) -> String {
        let start = self.at;
        self.skip(|byte| byte.is_ascii_alphanumeric() || more.contains(&byte));
        String::from_utf8_lossy(&self.text[start..self.at]).to_ascii_lowercase()
    }

    /// Reads a section header, from its `[` to its `]`.
    fn header(&mut self) -> Option<Key> {
        self.take();
        let word = self.word(b"-.");
        // `[a.b]` is the old way to write `[a "b"]`.
        let (section, mut subsection) = match word.split_once('.') {
            Some((section, rest)) => (section, Some(rest.as_bytes().to_vec())),
            None => (word.as_str(), None),
        };
        if is_blank(self.peek()) && subsection.is_none() {
            self.skip(is_blank);
            subsection = Some(self.quoted_subsection()?);
        }
        let key = Key {
            section: section.into(),
            subsection,
            name: String::new(),
        };
        (self.take() == b']' && !section.is_empty()).then_some(key)
    }

    fn quoted_subsection(&mut self) -> Option<Vec<u8>> {
        if self.take() != b'"' {
            return None;
        }
        let mut name = Vec::new();
        loop {
            let byte = match self.take() {
                b'"' => return Some(name),
                b'\\' => self.take(),
                byte => byte,
            };
            if byte == b'\n' {
                return None;
            }
            name.push(byte);
        }
    }

    /// Reads what follows a setting's name, to the end of its line. Returns `None` if that is not
    /// valid.
    fn value(&mut self) -> Option<Value> {
        self.skip(is_blank);
        match self.take() {
            b'\n' => return Some(None),
            b'=' => {}
            _ => return None,
        }

        let mut value = Vec::new();
        // This is the value's length without its unquoted trailing blanks.
        let mut trimmed = 0;
        let mut quoted = false;
        loop {
            match self.take() {
                b'\n' if quoted => return None,
                b'\n' => break,
                b'#' | b';' if !quoted => self.skip(|byte| byte != b'\n'),
                byte if is_blank(byte) && !quoted => {
                    if !value.is_empty() {
                        value.push(byte);
                    }
                }
                byte => {
                    match byte {
                        b'"' => quoted = !quoted,
                        b'\\' => match self.take() {
                            // At the end of the text, a continuation would swallow whatever line is
                            // added later.
                            b'\n' if self.at == self.text.len() => return None,
                            b'\n' => {}
                            b'n' => value.push(b'\n'),
                            b't' => value.push(b'\t'),
                            b'b' => value.push(BACKSPACE),
                            same @ (b'\\' | b'"') => value.push(same),
                            _ => return None,
                        },
                        _ => value.push(byte),
                    }
                    trimmed = value.len();
                }
            }
        }
        value.truncate(trimmed);
        Some(Some(value))
    }
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}
