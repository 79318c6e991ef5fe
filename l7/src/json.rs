//! This module reads JSON in place, without building a tree.
//!
//! [`Json::parse`] validates the whole text once, and rejects anything that two parsers could read
//! differently. After that, a value is only a slice of the text, and each lookup in it is one more
//! pass over that slice.

mod keys;
#[cfg(test)]
mod tests;
mod validate;
mod visitors;

use std::borrow::Cow;
use std::fmt;

use serde::Deserializer;
use serde_json::value::RawValue;
use weir_limits::Limits;
use weir_limits::rpc::BATCH_ITEMS;

pub(crate) use self::keys::is_lookalike;
use self::visitors::{ItemsVisitor, MembersVisitor};
use crate::content::ContentError;

/// Parsing needs at most this much memory for each byte of input: a hash for each key, and
/// unescaped strings.
const SCRATCH_PER_BYTE: usize = 5;

/// The text of one valid JSON value, as it was written, without surrounding whitespace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Json<'a>(&'a str);

/// Returns an upper bound on the memory that parsing `length` bytes of JSON needs.
pub fn scratch_bytes(length: usize) -> usize {
    length.saturating_mul(SCRATCH_PER_BYTE)
}

impl<'a> Json<'a> {
    /// Parses exactly one value, in UTF-8, in which no object repeats a key.
    pub fn parse(bytes: &'a [u8], limits: &Limits) -> Result<Self, ContentError> {
        let text = str::from_utf8(bytes).map_err(|_| ContentError::Json)?;
        validate::validate(text, limits)?;
        Ok(Self(text.trim_ascii()))
    }

    /// Returns the value as it was written.
    pub fn text(self) -> &'a str {
        self.0
    }

    /// Returns whether the value is an object.
    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    /// Returns whether the value is an array.
    pub(crate) fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    /// Returns the value, or `None` if it is `null`.
    pub(crate) fn non_null(self) -> Option<Self> {
        if self.0 == "null" { None } else { Some(self) }
    }

    /// Returns the unescaped string, or `None` if the value is not a string.
    pub fn string(self) -> Option<Cow<'a, str>> {
        let contents = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if !contents.contains('\\') {
            return Some(Cow::Borrowed(contents));
        }
        serde_json::from_str(self.0).ok().map(Cow::Owned)
    }

    /// Returns the members of an object that have these names, in the order of `names`.
    ///
    /// Rejects an object with a key that a lenient server would mistake for one of the names, as Go
    /// mistakes `Method` for `method`.
    pub fn members<const N: usize>(
        self,
        names: [&str; N],
    ) -> Result<[Option<Self>; N], ContentError> {
        if !self.is_object() {
            return Err(ContentError::Expected("a JSON object"));
        }
        // The text is known to be valid, so the visitor can only fail on a lookalike key.
        let mut deserializer = serde_json::Deserializer::from_str(self.0);
        let values = deserializer
            .deserialize_map(MembersVisitor(names))
            .map_err(|_| ContentError::AmbiguousKey)?;
        Ok(values.map(|value| value.map(Self::from_raw)))
    }

    /// Returns one member of an object, with the checks of [`Json::members`].
    pub(crate) fn member(self, name: &str) -> Result<Option<Self>, ContentError> {
        let [value] = self.members([name])?;
        Ok(value)
    }

    /// Calls `visit` for each item of an array, and stops at its first error.
    pub(crate) fn for_each_item(
        self,
        mut visit: impl FnMut(Self) -> Result<(), ContentError>,
    ) -> Result<(), ContentError> {
        // serde's error type cannot carry a `ContentError`, so the cause is kept here.
        let mut failure = ContentError::Expected("a JSON array");
        let visitor = ItemsVisitor(|item| match visit(Self::from_raw(item)) {
            Ok(()) => true,
            Err(error) => {
                failure = error;
                false
            }
        });
        serde_json::Deserializer::from_str(self.0)
            .deserialize_seq(visitor)
            .map_err(|_| failure)
    }

    /// Applies `parse` to each item of a batch, or to the value itself if it is not an array.
    pub(crate) fn parse_batch<T>(
        self,
        limits: &Limits,
        mut parse: impl FnMut(Self) -> Result<T, ContentError>,
    ) -> Result<Vec<T>, ContentError> {
        if !self.is_array() {
            return Ok(vec![parse(self)?]);
        }

        let mut parsed = Vec::new();
        self.for_each_item(|item| {
            limits.check(BATCH_ITEMS, parsed.len() + 1)?;
            parsed.push(parse(item)?);
            Ok(())
        })?;
        if parsed.is_empty() {
            return Err(ContentError::Expected("a batch that is not empty"));
        }
        Ok(parsed)
    }

    fn from_raw(value: &'a RawValue) -> Self {
        Self(value.get())
    }
}

/// Shows only the length, because the text may hold a secret.
impl fmt::Debug for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Json({} bytes)", self.0.len())
    }
}
