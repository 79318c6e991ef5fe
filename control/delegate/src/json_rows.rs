//! Finding the rows in a tool's result, without building a tree of it.

use std::fmt;

use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// A list in a JSON text.
pub(crate) struct JsonRows<'a> {
    /// The key that it is under, unless it is the whole text.
    pub(crate) key: Option<&'static str>,
    /// The first of them, as they were written.
    pub(crate) kept: Vec<&'a RawValue>,
    pub(crate) count: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Envelope<'a> {
    results: Option<&'a RawValue>,
    rows: Option<&'a RawValue>,
    records: Option<&'a RawValue>,
    items: Option<&'a RawValue>,
    data: Option<&'a RawValue>,
    /// Where the MCP SDK for Python puts a list that a tool returns.
    result: Option<&'a RawValue>,
}

impl<'a> JsonRows<'a> {
    /// Counts them all, and keeps at most `keep`.
    pub(crate) fn find(text: &'a str, keep: usize) -> Option<Self> {
        if !text.trim_start().starts_with('{') {
            return Self::parse_array(None, text, keep);
        }
        let Envelope { results, rows, records, items, data, result } = serde_json::from_str(text).ok()?;
        let keys = ["results", "rows", "records", "items", "data", "result"];
        let mut places = keys.into_iter().zip([results, rows, records, items, data, result]);
        places.find_map(|(key, value)| Self::parse_array(Some(key), value?.get(), keep))
    }

    fn parse_array(at: Option<&'static str>, text: &'a str, keep: usize) -> Option<Self> {
        let mut reader = serde_json::Deserializer::from_str(text);
        let (first, count) = reader.deserialize_seq(RowVisitor(keep)).ok()?;
        reader.end().ok().map(|()| Self { key: at, kept: first, count })
    }

    /// A whole JSON text with as many of the kept rows as fit in `bytes`, under the same key.
    pub(crate) fn to_json_within(&self, bytes: usize) -> String {
        let (open, close) = self.key.map_or(("[".into(), "]"), |key| (format!("{{\"{key}\":["), "]}"));
        let mut remaining = (bytes + 1).saturating_sub(open.len() + close.len());
        let fitting = self.kept.iter().map(|row| row.get()).map_while(|row| {
            remaining = remaining.checked_sub(row.len() + 1)?;
            Some(row)
        });
        format!("{open}{}{close}", fitting.collect::<Vec<_>>().join(","))
    }
}

struct RowVisitor(usize);

impl<'de> Visitor<'de> for RowVisitor {
    type Value = (Vec<&'de RawValue>, usize);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let (mut first, mut count) = (Vec::new(), 0);
        while let Some(row) = list.next_element()? {
            first.extend((count < self.0).then_some::<&RawValue>(row));
            count += 1;
        }
        Ok((first, count))
    }
}
