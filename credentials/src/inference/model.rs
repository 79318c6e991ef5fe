//! Replaces the `model` of a JSON request body, and copies the other members exactly as the client
//! wrote them.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The length of a `\uXXXX` escape, which is the longest form of one byte in a JSON string.
const MAX_ESCAPE_BYTES: usize = 6;
/// The length of the key `"model"` with its quotes, when every letter is escaped.
const MAX_MODEL_KEY_BYTES: usize = "model".len() * MAX_ESCAPE_BYTES + 2;

/// Returns an upper bound on the length of the output of [`set_model`].
pub(super) fn max_rewritten_length(body_length: usize, model: &str) -> usize {
    body_length + r#""model":"","#.len() + MAX_ESCAPE_BYTES * model.len()
}

/// Returns the JSON object in `body` with `model` as its first member, and without any model of the
/// client's.
pub(super) fn set_model(body: &[u8], model: &str) -> serde_json::Result<Vec<u8>> {
    let mut out = Vec::with_capacity(max_rewritten_length(body.len(), model));
    out.extend_from_slice(br#"{"model":"#);
    serde_json::to_writer(&mut out, model)?;

    let mut deserializer = serde_json::Deserializer::from_slice(body);
    deserializer.deserialize_map(CopyOtherMembers { out: &mut out })?;
    deserializer.end()?;
    out.push(b'}');
    Ok(out)
}

/// A visitor that appends each member of an object except `model` to `out`, with a comma before it.
struct CopyOtherMembers<'a> {
    out: &'a mut Vec<u8>,
}

impl<'de> Visitor<'de> for CopyOtherMembers<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            if !is_model_key(key.get()) {
                for part in [",", key.get(), ":", value.get()] {
                    self.out.extend_from_slice(part.as_bytes());
                }
            }
        }
        Ok(())
    }
}

/// Returns whether a quoted JSON key is `model`. The comparison ignores case, because some servers
/// do.
fn is_model_key(raw_key: &str) -> bool {
    // The length is checked first, so that a long key is not copied.
    raw_key.len() <= MAX_MODEL_KEY_BYTES
        && serde_json::from_str::<String>(raw_key)
            .is_ok_and(|key| key.eq_ignore_ascii_case("model"))
}
