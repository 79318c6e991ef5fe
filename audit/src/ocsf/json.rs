//! This is a JSON writer that appends directly to a buffer. It builds no tree, because every
//! request pays for its audit record.

use std::fmt::Display;
use std::path::Path;

/// Appends JSON to a buffer. Only `raw` writes structure, and it takes only constants, so no value
/// can add a field.
pub(crate) struct JsonWriter<'a>(pub(crate) &'a mut Vec<u8>);

impl JsonWriter<'_> {
    /// Writes punctuation and keys as they are.
    pub(crate) fn raw(&mut self, structure: &'static str) -> &mut Self {
        self.0.extend_from_slice(structure.as_bytes());
        self
    }

    /// Writes a number.
    pub(crate) fn number(&mut self, number: u64) -> &mut Self {
        self.0
            .extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        self
    }

    /// Writes a quoted and escaped string.
    pub(crate) fn text(&mut self, text: &str) -> &mut Self {
        // The fold has no early exit, so that the compiler can vectorize it.
        let needs_no_escapes = text.bytes().fold(true, |plain, byte| {
            plain & (byte >= b' ') & (byte != b'"') & (byte != b'\\')
        });
        if needs_no_escapes {
            self.raw("\"");
            self.0.extend_from_slice(text.as_bytes());
            return self.raw("\"");
        }
        // Writing to a `Vec` cannot fail.
        let _ = serde_json::to_writer(&mut *self.0, text);
        self
    }

    /// Writes a path as a string, replacing bytes that are not UTF-8.
    pub(crate) fn path(&mut self, path: &Path) -> &mut Self {
        match path.to_str() {
            Some(text) => self.text(text),
            None => self.text(&path.to_string_lossy()),
        }
    }

    /// Writes the `Display` form of a value as a string, without allocating.
    pub(crate) fn display(&mut self, value: &dyn Display) -> &mut Self {
        let _ = serde_json::to_writer(&mut *self.0, &format_args!("{value}"));
        self
    }
}
