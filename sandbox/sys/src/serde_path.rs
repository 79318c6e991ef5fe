//! This module is a serde adapter for paths, which need not be UTF-8 although JSON's strings must
//! be. Use it with `#[serde(with = "weir_sys::serde_path")]`.
//!
//! A path is written as a string if it is UTF-8, exactly as serde itself writes it, and as an array
//! of bytes otherwise. Both forms are read.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Writes a field in its encoded form.
pub fn serialize<T: Encode, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    value.encode().serialize(serializer)
}

/// Reads a field from its encoded form.
pub fn deserialize<'de, T: Encode, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::Encoded::deserialize(deserializer).map(T::decode)
}

/// A type that this adapter accepts: a path, a file's content, or a container of them.
pub trait Encode {
    /// The form that is serialized.
    type Encoded: Serialize + DeserializeOwned;

    /// Converts the value to the form that is serialized.
    fn encode(&self) -> Self::Encoded;

    /// Reverses [`Encode::encode`].
    fn decode(encoded: Self::Encoded) -> Self;
}

/// The serialized form of a sequence of bytes that is usually text.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum TextOrBytes {
    /// The bytes are UTF-8.
    Text(String),
    /// The bytes are not UTF-8.
    Bytes(Vec<u8>),
}

impl Encode for Vec<u8> {
    type Encoded = TextOrBytes;

    fn encode(&self) -> TextOrBytes {
        TextOrBytes::new(self)
    }

    fn decode(encoded: TextOrBytes) -> Self {
        encoded.into_bytes()
    }
}

impl TextOrBytes {
    fn new(bytes: &[u8]) -> TextOrBytes {
        match str::from_utf8(bytes) {
            Ok(text) => TextOrBytes::Text(text.to_owned()),
            Err(_) => TextOrBytes::Bytes(bytes.to_owned()),
        }
    }

    fn into_bytes(self) -> Vec<u8> {
        match self {
            TextOrBytes::Text(text) => text.into_bytes(),
            TextOrBytes::Bytes(bytes) => bytes,
        }
    }
}

impl Encode for PathBuf {
    type Encoded = TextOrBytes;

    fn encode(&self) -> TextOrBytes {
        TextOrBytes::new(self.as_os_str().as_bytes())
    }

    fn decode(encoded: TextOrBytes) -> Self {
        OsString::from_vec(encoded.into_bytes()).into()
    }
}

impl<T: Encode> Encode for Option<T> {
    type Encoded = Option<T::Encoded>;

    fn encode(&self) -> Self::Encoded {
        self.as_ref().map(T::encode)
    }

    fn decode(encoded: Self::Encoded) -> Self {
        encoded.map(T::decode)
    }
}

impl<T: Encode> Encode for Vec<T> {
    type Encoded = Vec<T::Encoded>;

    fn encode(&self) -> Self::Encoded {
        self.iter().map(T::encode).collect()
    }

    fn decode(encoded: Self::Encoded) -> Self {
        encoded.into_iter().map(T::decode).collect()
    }
}

/// This pair is a file's path and its text.
impl Encode for (PathBuf, String) {
    type Encoded = (TextOrBytes, String);

    fn encode(&self) -> Self::Encoded {
        let (path, text) = self;
        (path.encode(), text.clone())
    }

    fn decode((path, text): Self::Encoded) -> Self {
        (PathBuf::decode(path), text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Paths(#[serde(with = "crate::serde_path")] Vec<PathBuf>);

    #[test]
    fn only_a_path_that_is_not_utf8_is_written_as_bytes() {
        let paths = Paths(vec![
            "/café".into(),
            OsString::from_vec(b"/\xe9".into()).into(),
        ]);
        let json = r#"["/café",[47,233]]"#;
        assert_eq!(serde_json::to_string(&paths).unwrap(), json);
        assert_eq!(serde_json::from_str::<Paths>(json).unwrap(), paths);
    }
}
