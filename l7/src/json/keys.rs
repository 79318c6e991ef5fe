//! This module reads and compares the keys of JSON objects.

use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, Visitor};

/// Returns whether some JSON parser would take `key` for `name`.
///
/// Go's parser ignores case, and even folds `ſ` to `s`. Parsers written in C stop at a NUL.
pub(crate) fn is_lookalike(key: &str, name: &str) -> bool {
    if key.bytes().all(|byte| byte.is_ascii() && byte != 0) && name.is_ascii() {
        return key.eq_ignore_ascii_case(name);
    }
    fold_case(key)
        .take_while(|c| *c != '\0')
        .eq(fold_case(name))
}

fn fold_case(text: &str) -> impl Iterator<Item = char> {
    text.chars()
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
}

/// Deserializes a key by passing its unescaped text to a function, which avoids allocating a
/// `String` for it.
pub(super) struct KeyVisitor<F>(pub(super) F);

impl<'de, T, F: FnOnce(&str) -> T> DeserializeSeed<'de> for KeyVisitor<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl<T, F: FnOnce(&str) -> T> Visitor<'_> for KeyVisitor<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<T, E> {
        Ok(self.0(key))
    }
}
