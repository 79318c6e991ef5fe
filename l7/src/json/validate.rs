//! This module validates a whole JSON text in one pass: its syntax, its depth, and that no object
//! repeats a key.
//!
//! Parsers disagree on whether the first or the last of two equal keys wins, so a repeated key
//! could show weir one request and the server another.

use std::fmt;
use std::hash::{DefaultHasher, Hasher};

use serde::Deserializer;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use weir_limits::Limits;
use weir_limits::rpc::JSON_DEPTH;

use super::keys::KeyVisitor;
use crate::content::ContentError;

/// No member of an object is shorter than this one.
const SHORTEST_MEMBER: &str = r#""":0,"#;

/// Checks that `text` is exactly one JSON value, within the depth limit and without repeated keys.
pub(super) fn validate(text: &str, limits: &Limits) -> Result<(), ContentError> {
    let key_hashes = Vec::with_capacity(text.len() / SHORTEST_MEMBER.len() + 1);
    let mut validator = Validator {
        limits,
        key_hashes,
        depth: 0,
        failure: ContentError::Json,
    };
    let mut deserializer = serde_json::Deserializer::from_str(text);
    validator
        .deserialize(&mut deserializer)
        .map_err(|_| validator.failure)?;
    deserializer.end().map_err(|_| ContentError::Json)
}

/// A serde visitor that walks any value and keeps nothing of it.
struct Validator<'a> {
    limits: &'a Limits,
    /// The hashes of the keys of every open object. A collision can reject a valid text, but never
    /// accept a bad one.
    key_hashes: Vec<u64>,
    depth: usize,
    /// The error to report if deserializing fails, since serde's error type cannot carry a
    /// `ContentError`.
    failure: ContentError,
}

impl Validator<'_> {
    fn fail<E: de::Error>(&mut self, failure: ContentError) -> E {
        self.failure = failure;
        E::custom("rejected")
    }

    fn descend<E: de::Error>(&mut self) -> Result<(), E> {
        self.depth += 1;
        self.limits
            .check(JSON_DEPTH, self.depth)
            .map_err(|exceeded| self.fail(exceeded.into()))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Validator<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Validator<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.descend()?;
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.depth -= 1;
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        self.descend()?;
        let outer_keys = self.key_hashes.len();
        while let Some(hash) = members.next_key_seed(KeyVisitor(hash_key))? {
            self.key_hashes.push(hash);
            members.next_value_seed(&mut *self)?;
        }

        let object_hashes = &mut self.key_hashes[outer_keys..];
        object_hashes.sort_unstable();
        if object_hashes.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(self.fail(ContentError::AmbiguousKey));
        }

        self.key_hashes.truncate(outer_keys);
        self.depth -= 1;
        Ok(())
    }
}

fn hash_key(key: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(key.as_bytes());
    hasher.finish()
}
