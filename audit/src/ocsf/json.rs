//! A JSON writer that builds no tree, since every request pays for its record.

use std::fmt::Display;
use std::path::Path;

/// Appends JSON to a buffer. Only `raw` writes structure, and it takes only constants, so no value can add a field.
pub(crate) struct Json<'a>(pub(crate) &'a mut Vec<u8>);

impl Json<'_> {
    pub(crate) fn raw(&mut self, structure: &'static str) -> &mut Self {
        self.0.extend_from_slice(structure.as_bytes());
        self
    }

    pub(crate) fn number(&mut self, number: u64) -> &mut Self {
        self.0.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        self
    }

    pub(crate) fn text(&mut self, text: &str) -> &mut Self {
        if text.bytes().fold(true, |plain, byte| plain & (byte >= b' ') & (byte != b'"') & (byte != b'\\')) {
            self.raw("\"").0.extend_from_slice(text.as_bytes());
            return self.raw("\"");
        }
        let _ = serde_json::to_writer(&mut *self.0, text);
        self
    }

    pub(crate) fn path(&mut self, path: &Path) -> &mut Self {
        match path.to_str() {
            Some(text) => self.text(text),
            None => self.text(&path.to_string_lossy()),
        }
    }

    pub(crate) fn shown(&mut self, value: &dyn Display) -> &mut Self {
        let _ = serde_json::to_writer(&mut *self.0, &format_args!("{value}"));
        self
    }
}
