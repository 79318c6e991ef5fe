//! This module has the serde visitors that pick members out of a JSON object, and items out of an
//! array, as slices of the original text.

use std::fmt;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::keys::{KeyVisitor, is_lookalike};

/// Collects the members that have the given names, and fails on a key that merely looks like one of
/// them.
pub(super) struct MembersVisitor<'n, const N: usize>(pub(super) [&'n str; N]);

/// How a key compares with the names that a [`MembersVisitor`] collects.
enum KeyMatch {
    /// The key equals the name at this index.
    Exact(usize),
    Lookalike,
    Unrelated,
}

impl<const N: usize> MembersVisitor<'_, N> {
    fn match_key(&self, key: &str) -> KeyMatch {
        match self.0.iter().position(|name| key == *name) {
            Some(index) => KeyMatch::Exact(index),
            None if self.0.iter().any(|name| is_lookalike(key, name)) => KeyMatch::Lookalike,
            None => KeyMatch::Unrelated,
        }
    }
}

impl<'de, const N: usize> Visitor<'de> for MembersVisitor<'_, N> {
    type Value = [Option<&'de RawValue>; N];

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut values = [None; N];
        while let Some(key_match) =
            members.next_key_seed(KeyVisitor(|key: &str| self.match_key(key)))?
        {
            let value = members.next_value()?;
            match key_match {
                KeyMatch::Exact(index) => values[index] = Some(value),
                KeyMatch::Lookalike => return Err(de::Error::custom("ambiguous key")),
                KeyMatch::Unrelated => {}
            }
        }
        Ok(values)
    }
}

/// Passes each item of an array to a function, and fails as soon as the function returns `false`.
pub(super) struct ItemsVisitor<F>(pub(super) F);

impl<'de, F: FnMut(&'de RawValue) -> bool> Visitor<'de> for ItemsVisitor<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            if !self.0(item) {
                return Err(de::Error::custom("rejected"));
            }
        }
        Ok(())
    }
}
