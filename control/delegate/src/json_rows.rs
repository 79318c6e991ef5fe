//! This module finds the rows in a tool's result, without parsing the whole result into a tree.
//!
//! Rows are the elements of a JSON array that is either the whole text, or the value of a
//! well-known top-level key. The fuzz crate compiles this file too, so it must not import from this
//! crate.

use std::fmt;

use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// The rows that were found in a JSON text.
pub(crate) struct JsonRows<'a> {
    /// The top-level key whose value is the array, or `None` if the array is the whole text.
    pub(crate) key: Option<&'static str>,
    /// The first rows, exactly as they were written.
    pub(crate) kept: Vec<&'a RawValue>,
    /// The total number of rows, including those that were not kept.
    pub(crate) count: usize,
}

/// The keys under which tools commonly return rows.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Envelope<'a> {
    results: Option<&'a RawValue>,
    rows: Option<&'a RawValue>,
    records: Option<&'a RawValue>,
    items: Option<&'a RawValue>,
    data: Option<&'a RawValue>,
    /// The MCP SDK for Python puts a tool's list here.
    result: Option<&'a RawValue>,
}

impl<'a> JsonRows<'a> {
    /// Finds and counts the rows in `text`, and keeps the first `max_kept`. Returns `None` if
    /// `text` is not JSON with rows.
    pub(crate) fn find(text: &'a str, max_kept: usize) -> Option<Self> {
        if !text.trim_start().starts_with('{') {
            return Self::parse_array(None, text, max_kept);
        }
        let envelope: Envelope<'_> = serde_json::from_str(text).ok()?;
        let candidates = [
            ("results", envelope.results),
            ("rows", envelope.rows),
            ("records", envelope.records),
            ("items", envelope.items),
            ("data", envelope.data),
            ("result", envelope.result),
        ];
        candidates
            .into_iter()
            .find_map(|(key, value)| Self::parse_array(Some(key), value?.get(), max_kept))
    }

    /// Returns the number of rows in `text`, or `None` if it is not JSON with rows.
    pub(crate) fn count_in(text: &'a str) -> Option<usize> {
        Self::find(text, 0).map(|rows| rows.count)
    }

    fn parse_array(key: Option<&'static str>, text: &'a str, max_kept: usize) -> Option<Self> {
        let mut deserializer = serde_json::Deserializer::from_str(text);
        let rows = deserializer
            .deserialize_seq(RowVisitor { key, max_kept })
            .ok()?;
        deserializer.end().ok()?;
        Some(rows)
    }

    /// Returns valid JSON with as many of the kept rows as fit in `max_bytes`, under the original
    /// key.
    pub(crate) fn to_json_within(&self, max_bytes: usize) -> String {
        let mut json = match self.key {
            Some(key) => format!("{{\"{key}\":["),
            None => "[".into(),
        };
        let closing = if self.key.is_some() { "]}" } else { "]" };

        let mut separator = "";
        for row in &self.kept {
            if json.len() + separator.len() + row.get().len() + closing.len() > max_bytes {
                break;
            }
            json += separator;
            json += row.get();
            separator = ",";
        }
        json + closing
    }
}

/// A serde visitor that counts an array's elements, and keeps the first `max_kept` of them.
struct RowVisitor {
    key: Option<&'static str>,
    max_kept: usize,
}

impl<'de> Visitor<'de> for RowVisitor {
    type Value = JsonRows<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let mut rows = JsonRows {
            key: self.key,
            kept: Vec::new(),
            count: 0,
        };
        while let Some(row) = array.next_element()? {
            if rows.count < self.max_kept {
                rows.kept.push(row);
            }
            rows.count += 1;
        }
        Ok(rows)
    }
}
