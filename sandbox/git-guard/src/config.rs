//! This module reads git's configuration file as git does, and changes settings while the rest
//! keeps its text.
//!
//! It does no I/O. A sandbox may have written the text, so the parser has a fuzz target,
//! `git_config`.

mod parser;
mod setting;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeMap;
use std::ops::Range;

use self::parser::{Line, Section};
pub use self::setting::{Entry, Key, Settings, Value};
pub use self::writer::write;
use self::writer::{end_line, write_header, write_line};

/// A parsed configuration file that git would accept.
pub struct Config<'a> {
    text: &'a [u8],
    sections: Vec<Section>,
}

impl<'a> Config<'a> {
    /// Parses a file. Returns `None` for text that git rejects.
    ///
    /// It also rejects three things that git accepts: a NUL, a lone CR, and a setting outside any
    /// section.
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        Some(Self {
            text,
            sections: parser::parse(text)?,
        })
    }

    /// Returns every setting with its values.
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::new();
        for Entry { key, value } in self.entries() {
            settings.entry(key).or_default().push(value);
        }
        settings
    }

    /// Returns the entries in the file's order, which decides what an included file overrides.
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for Section { key, lines, .. } in &self.sections {
            for Line { name, value, .. } in lines {
                entries.push(Entry {
                    key: Key {
                        name: name.clone(),
                        ..key.clone()
                    },
                    value: value.clone(),
                });
            }
        }
        entries
    }

    /// Returns the file's text with each setting in `changes` given those values. A setting with no
    /// values is removed.
    ///
    /// Every other line keeps its text, and new lines are written in a canonical form.
    pub fn with_changes(&self, changes: &Settings) -> Vec<u8> {
        // These are the new lines for each section.
        let mut additions: BTreeMap<Key, Vec<u8>> = BTreeMap::new();
        for (key, values) in changes.iter().filter(|(_, values)| !values.is_empty()) {
            let lines = additions
                .entry(Key {
                    name: String::new(),
                    ..key.clone()
                })
                .or_default();
            values
                .iter()
                .for_each(|value| write_line(lines, &key.name, value.as_deref()));
        }

        let mut out = Vec::new();
        let mut copied = 0;
        // This copies the text that comes before `span`, and skips `span` itself.
        let mut skip = |out: &mut Vec<u8>, span: Range<usize>| {
            out.extend(&self.text[copied..span.start]);
            copied = span.end;
        };
        for Section { key, header, lines } in &self.sections {
            let is_changed = |line: &Line| {
                changes.contains_key(&Key {
                    name: line.name.clone(),
                    ..key.clone()
                })
            };
            let added = additions.remove(key);
            let becomes_empty =
                added.is_none() && !lines.is_empty() && lines.iter().all(is_changed);
            if becomes_empty {
                let newline = usize::from(self.text.get(header.end) == Some(&b'\n'));
                skip(&mut out, header.start..header.end + newline);
            }
            for line in lines.iter().filter(|line| is_changed(line)) {
                skip(&mut out, line.span.clone());
            }
            if let Some(added) = added {
                let end = lines.last().map_or(header.end, |line| line.span.end);
                skip(&mut out, end..end);
                end_line(&mut out);
                out.extend(added);
            }
        }
        skip(&mut out, self.text.len()..self.text.len());

        // The remaining additions are for sections that the file does not have yet.
        for (key, lines) in additions {
            end_line(&mut out);
            write_header(&mut out, &key);
            out.extend(lines);
        }
        out
    }
}
