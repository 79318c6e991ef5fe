//! A secret value, and the encodings in which an upstream server might echo it back.

use std::sync::{Arc, OnceLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use memchr::memmem::Finder;
use secrecy::{ExposeSecret, SecretString};
use zeroize::Zeroizing;

use crate::escape;

/// The length of the shortest secret that is redacted. Shorter text occurs by chance, and replacing
/// it would damage responses.
pub(crate) const MIN_REDACTED_BYTES: usize = 8;

/// The number of leading bytes of a secret that a searcher is given. It is small because the
/// searcher's copy cannot be wiped.
const FINDER_PREFIX_BYTES: usize = 4;

/// A secret, which is text without control characters.
///
/// It implements neither `Debug` nor `Display`, so it cannot reach a log. Clones share one value,
/// which is wiped when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Secret(Arc<SecretInner>);

struct SecretInner {
    text: SecretString,
    /// The encodings, which are computed when they are first needed.
    encodings: OnceLock<Vec<EncodedSecret>>,
}

/// One encoding of a secret, such as its percent-encoding, prepared for searching.
pub(crate) struct EncodedSecret {
    text: SecretString,
    prefix_finder: Finder<'static>,
}

impl Secret {
    /// Takes ownership of `text` as a secret.
    pub(crate) fn new(text: String) -> Self {
        into_secret_string(text).into()
    }

    /// Returns the secret's text.
    pub(crate) fn expose(&self) -> &str {
        self.0.text.expose_secret()
    }

    /// Returns the distinct encodings to redact, including the plain text. There are none for a
    /// secret that is shorter than [`MIN_REDACTED_BYTES`].
    pub(crate) fn encodings(&self) -> &[EncodedSecret] {
        self.0.encodings.get_or_init(|| encodings(self.expose()))
    }

    /// Returns whether any encoding of the secret occurs in `text`.
    pub(crate) fn occurs_in(&self, text: &[u8]) -> bool {
        self.encodings()
            .iter()
            .any(|encoding| encoding.find(text).is_some())
    }
}

impl From<SecretString> for Secret {
    fn from(text: SecretString) -> Self {
        Self(Arc::new(SecretInner {
            text,
            encodings: OnceLock::new(),
        }))
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

impl EncodedSecret {
    fn new(text: SecretString) -> Self {
        let prefix_finder =
            Finder::new(&text.expose_secret().as_bytes()[..FINDER_PREFIX_BYTES]).into_owned();
        Self {
            text,
            prefix_finder,
        }
    }

    /// Returns the bytes to search for.
    pub(crate) fn needle(&self) -> &[u8] {
        self.text.expose_secret().as_bytes()
    }

    /// Returns the position of the first occurrence in `text`.
    pub(crate) fn find(&self, text: &[u8]) -> Option<usize> {
        let needle = self.needle();
        let mut position = 0;
        while text.len() - position >= needle.len() {
            position += self.prefix_finder.find(&text[position..])?;
            if text[position..].starts_with(needle) {
                return Some(position);
            }
            position += 1;
        }
        None
    }
}

/// Converts `text` without leaving a copy behind. The plain conversion would reallocate a string
/// that has spare capacity, and would not wipe the old allocation.
fn into_secret_string(text: String) -> SecretString {
    if text.len() == text.capacity() {
        text.into()
    } else {
        Zeroizing::new(text).as_str().into()
    }
}

fn encodings(text: &str) -> Vec<EncodedSecret> {
    if text.len() < MIN_REDACTED_BYTES {
        return Vec::new();
    }
    let as_path = escape::percent_encode(text.as_bytes(), escape::PATH);
    let mut encodings = Vec::from([as_path, escape_html(text)].map(into_secret_string));

    // Base64 encodes three bytes at a time, so a secret inside it has one of three alignments.
    let in_base64 = (0..3).map(|offset| base64_at_offset(text, offset));
    for plain in [text.to_owned()].into_iter().chain(in_base64) {
        let json = escape::json(&plain);
        let variants = [
            escape_unicode(&json, "", HexCase::Lower), // Python's JSON
            escape_unicode(&json, "<>&", HexCase::Lower), // Go's JSON
            escape_unicode(&json, "<>&'+`", HexCase::Upper), // .NET's JSON
            escape::replace_chars(&json, &[('/', "\\/")]),
            json,
            escape::percent_encode(plain.as_bytes(), escape::COMPONENT),
            plain,
        ];
        encodings.extend(variants.map(into_secret_string));
    }

    encodings.sort_unstable_by(|a, b| a.expose_secret().cmp(b.expose_secret()));
    encodings.dedup_by(|a, b| a.expose_secret() == b.expose_secret());
    encodings.into_iter().map(EncodedSecret::new).collect()
}

/// Returns the base64 characters that depend only on `text`, when it is encoded after `offset`
/// other bytes.
fn base64_at_offset(text: &str, offset: usize) -> String {
    let shifted = Zeroizing::new([&[0; 2][..offset], text.as_bytes()].concat());
    let encoded = Zeroizing::new(STANDARD_NO_PAD.encode(&*shifted));
    // Three bytes become four characters. Those at either end that share bits with a neighbouring
    // byte are left out.
    let start = (offset * 4).div_ceil(3);
    let end = (offset + text.len()) * 4 / 3;
    encoded[start..end].to_owned()
}

#[derive(Clone, Copy)]
enum HexCase {
    Lower,
    Upper,
}

/// Writes `\u` escapes for the characters that are not ASCII, and for those in `also_escaped`.
fn escape_unicode(text: &str, also_escaped: &str, case: HexCase) -> String {
    let mut escaped = String::with_capacity(text.len());
    for unit in text.encode_utf16() {
        match (u8::try_from(unit).map(char::from), case) {
            (Ok(plain), _) if plain.is_ascii() && !also_escaped.contains(plain) => {
                escaped.push(plain)
            }
            (_, HexCase::Upper) => escaped.push_str(&format!("\\u{unit:04X}")),
            (_, HexCase::Lower) => escaped.push_str(&format!("\\u{unit:04x}")),
        }
    }
    escaped
}

fn escape_html(text: &str) -> String {
    escape::replace_chars(
        text,
        &[
            ('&', "&amp;"),
            ('<', "&lt;"),
            ('>', "&gt;"),
            ('"', "&quot;"),
        ],
    )
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_secret_and_its_forms_are_wiped_when_dropped() {
        let memory = std::fs::File::open("/proc/self/mem").unwrap();
        let secret =
            Secret::new("0123456789abcdefghijklmnopqrstuvwxyz+/ABCDEFGHIJKLMNOPQRSTUVWXYZ".into());
        let copies = secret
            .encodings()
            .iter()
            .map(EncodedSecret::needle)
            .chain([secret.expose().as_bytes()]);
        // The allocator overwrites the start of a freed block, so only the end shows whether it was
        // wiped.
        let tails = copies.map(|text| text.last_chunk::<16>().unwrap());
        let tails: Vec<_> = tails.map(|tail| (tail.as_ptr() as u64, *tail)).collect();
        let is_in_memory = |(address, tail): &(u64, [u8; 16])| {
            let mut found = [0; 16];
            memory.read_exact_at(&mut found, *address).is_ok() && found == *tail
        };

        assert!(tails.len() > 4, "the secret should have several encodings");
        assert!(tails.iter().all(is_in_memory));
        drop(secret);
        assert!(!tails.iter().any(is_in_memory));
    }
}
