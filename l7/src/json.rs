//! JSON, read in place and without a tree.
//!
//! [`Json::parse`] goes over the whole text once, and refuses what two parsers could read differently. After that, a
//! value is only a slice of the text, and each question about it is one more pass over that slice.

use std::borrow::Cow;
use std::fmt;
use std::hash::{DefaultHasher, Hasher};

use serde::Deserializer;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use weir_limits::Limits;
use weir_limits::rpc::{BATCH_ITEMS, JSON_DEPTH};

use crate::ContentError;

/// The text of `"":0,`.
const MIN_MEMBER_BYTES: usize = 5;

/// One well-formed value, as it was written, without the space around it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Json<'a>(&'a str);

/// The most memory that reading `length` bytes takes: a hash for each key, and strings with their escapes undone.
pub fn scratch_bytes(length: usize) -> usize {
    length.saturating_mul(5)
}

impl<'a> Json<'a> {
    /// Reads exactly one value, in UTF-8, in which no object repeats a key.
    pub fn parse(bytes: &'a [u8], limits: &Limits) -> Result<Self, ContentError> {
        let text = str::from_utf8(bytes).map_err(|_| ContentError::Json)?;
        let key_hashes = Vec::with_capacity(text.len() / MIN_MEMBER_BYTES + 1);
        let mut validator = Validator { limits, key_hashes, depth: 0, failure: ContentError::Json };
        let mut reader = serde_json::Deserializer::from_str(text);
        (&mut validator).deserialize(&mut reader).and_then(|()| reader.end()).map_err(|_| validator.failure)?;
        Ok(Self(text.trim_ascii()))
    }

    /// The value as it was written.
    pub fn text(self) -> &'a str {
        self.0
    }

    /// Whether it is an object.
    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub(crate) fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub(crate) fn is_null(self) -> bool {
        self.0 == "null"
    }

    /// The string that it stands for, if it is one.
    pub fn string(self) -> Option<Cow<'a, str>> {
        let inside = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if inside.contains('\\') { serde_json::from_str(self.0).ok().map(Cow::Owned) } else { Some(inside.into()) }
    }

    /// The members of an object that have these names. A key that a lenient server would take for one of them, as Go
    /// takes `Method` for `method`, is refused.
    pub fn members<const N: usize>(self, names: [&str; N]) -> Result<[Option<Self>; N], ContentError> {
        if !self.is_object() {
            return Err(ContentError::Expected("a JSON object"));
        }
        let mut reader = serde_json::Deserializer::from_str(self.0);
        reader.deserialize_map(MembersVisitor(names)).map_err(|_| ContentError::AmbiguousKey)
    }

    /// Shows each item of an array to `visit`, until that fails.
    pub(crate) fn for_each_item(
        self,
        mut visit: impl FnMut(Self) -> Result<(), ContentError>,
    ) -> Result<(), ContentError> {
        let mut failure = ContentError::Expected("a JSON array");
        let items = ItemsVisitor(|item| visit(item).map_err(|error| failure = error).is_ok());
        serde_json::Deserializer::from_str(self.0).deserialize_seq(items).map_err(|_| failure)
    }

    /// Reads each item of a batch, or the value itself if it is not an array.
    pub(crate) fn parse_batch<T>(
        self,
        limits: &Limits,
        mut read: impl FnMut(Self) -> Result<T, ContentError>,
    ) -> Result<Vec<T>, ContentError> {
        if !self.is_array() {
            return Ok(vec![read(self)?]);
        }
        let mut all = Vec::new();
        self.for_each_item(|item| {
            limits.check(BATCH_ITEMS, all.len() + 1)?;
            read(item).map(|item| all.push(item))
        })?;
        if all.is_empty() { Err(ContentError::Expected("a batch that is not empty")) } else { Ok(all) }
    }
}

/// Shows the length alone: the text may hold a secret.
impl fmt::Debug for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Json({} bytes)", self.0.len())
    }
}

/// Whether some parser takes `key` for `name`: Go's folds case, even `ſ` to `s`, and those in C stop at a NUL.
pub(crate) fn is_lookalike(key: &str, name: &str) -> bool {
    fn folded(text: &str) -> impl Iterator<Item = char> {
        text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase)
    }
    if key.bytes().all(|byte| matches!(byte, 1..0x80)) && name.is_ascii() {
        return key.eq_ignore_ascii_case(name);
    }
    folded(key).take_while(|c| *c != '\0').eq(folded(name))
}

/// The pass over the whole text.
struct Validator<'a> {
    limits: &'a Limits,
    /// The hashes of the keys of every open object. A collision can only refuse.
    key_hashes: Vec<u64>,
    depth: usize,
    failure: ContentError,
}

impl Validator<'_> {
    fn fail<E: de::Error>(&mut self, failure: ContentError) -> E {
        self.failure = failure;
        E::custom("refused")
    }

    fn descend<E: de::Error>(&mut self) -> Result<(), E> {
        self.depth += 1;
        self.limits.check(JSON_DEPTH, self.depth).map_err(|exceeded| self.fail(exceeded.into()))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Validator<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($visit:ident($($kind:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $kind)?) -> Result<(), E> { Ok(()) })*
    };
}

impl<'de> Visitor<'de> for &mut Validator<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.descend()?;
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.depth -= 1;
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        self.descend()?;
        let first = self.key_hashes.len();
        let hash = |key: &str| {
            let mut hasher = DefaultHasher::new();
            hasher.write(key.as_bytes());
            hasher.finish()
        };
        while let Some(hash) = members.next_key_seed(KeyVisitor(hash))? {
            self.key_hashes.push(hash);
            members.next_value_seed(&mut *self)?;
        }
        self.key_hashes[first..].sort_unstable();
        if self.key_hashes[first..].windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(self.fail(ContentError::AmbiguousKey));
        }
        self.key_hashes.truncate(first);
        self.depth -= 1;
        Ok(())
    }
}

/// Shows a key, with its escapes undone, to a function.
struct KeyVisitor<F>(F);

impl<'de, T, F: FnOnce(&str) -> T> DeserializeSeed<'de> for KeyVisitor<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<T, D::Error> {
        reader.deserialize_str(self)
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

struct MembersVisitor<'n, const N: usize>([&'n str; N]);

impl<'de, const N: usize> Visitor<'de> for MembersVisitor<'_, N> {
    type Value = [Option<Json<'de>>; N];

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut found = [None; N];
        let place = |key: &str| match self.0.iter().position(|name| key == *name) {
            None if self.0.iter().any(|name| is_lookalike(key, name)) => Err(de::Error::custom("ambiguous")),
            place => Ok(place),
        };
        while let Some(place) = members.next_key_seed(KeyVisitor(place))? {
            let value = members.next_value::<&RawValue>()?;
            if let Some(place) = place? {
                found[place] = Some(Json(value.get()));
            }
        }
        Ok(found)
    }
}

struct ItemsVisitor<F>(F);

impl<'de, F: FnMut(Json<'de>) -> bool> Visitor<'de> for ItemsVisitor<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<&RawValue>()? {
            if !self.0(Json(item.get())) {
                return Err(de::Error::custom("refused"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Json<'_>, ContentError> {
        Json::parse(text.as_bytes(), &Limits::default())
    }

    #[test]
    fn json_nesting_is_bounded() {
        let nested = |depth: usize| "[{\"a\":".repeat(depth / 2) + ["0", "[]"][depth % 2] + &"}]".repeat(depth / 2);
        assert!(parse(&nested(100)).is_ok());
        assert!(matches!(parse(&nested(101)), Err(ContentError::Limit(exceeded)) if exceeded.limit() == JSON_DEPTH));
    }

    #[test]
    fn a_batch_is_bounded() {
        let count = |items| parse(&format!("{:?}", vec![0; items]))?.parse_batch(&Limits::default(), |_| Ok(()));
        assert_eq!(count(1024).unwrap().len(), 1024);
        assert!(matches!(count(1025), Err(ContentError::Limit(exceeded)) if exceeded.limit() == BATCH_ITEMS));
        assert!(matches!(count(0), Err(ContentError::Expected(_))));
    }

    #[test]
    fn only_one_strict_json_value_is_accepted() {
        for text in ["", "{} {}", "\u{feff}{}", "{/**/}", "[1,]", "NaN", "{'a':1}", r#""\ud800""#, "[01]"] {
            assert_eq!(parse(text), Err(ContentError::Json), "{text}");
        }
        assert_eq!(Json::parse(b"\"\xff\"", &Limits::default()), Err(ContentError::Json));
    }

    #[test]
    fn duplicate_keys_are_rejected_at_any_depth_and_in_any_spelling() {
        for text in [r#"{"a":1,"b":2,"a":1}"#, r#"[{"x":{"a":1,"\u0061":2}}]"#] {
            assert_eq!(parse(text), Err(ContentError::AmbiguousKey), "{text}");
        }
        assert!(parse(r#"{"a":{"a":1,"b":1},"b":{"a":1},"A":0}"#).is_ok());
    }

    #[test]
    fn lookalikes_of_a_requested_key_are_rejected() {
        for key in ["Params", "param\u{17f}", "params\\u0000x"] {
            let text = format!(r#"{{"params":1,"{key}":2}}"#);
            assert_eq!(parse(&text).unwrap().members(["params"]), Err(ContentError::AmbiguousKey), "{key}");
        }
        let [found, missing] =
            parse(r#" {"p\u0061rams" : "a\nb" , "X":1,"x":2} "#).unwrap().members(["params", "y"]).unwrap();
        assert_eq!((found.unwrap().string().unwrap(), missing), ("a\nb".into(), None));
    }
}
