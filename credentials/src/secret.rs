//! A secret, and the forms in which an origin may send it back.

use std::sync::{Arc, OnceLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use memchr::memmem::Finder;
use zeroize::Zeroizing;

use crate::escape;

/// Text that is shorter turns up by chance, and replacing it would damage replies.
pub(crate) const SHORTEST_SCRUBBED: usize = 8;

/// How many bytes at the start of a form its searcher is given. The searcher's copy cannot be wiped.
const SEARCHED_BYTES: usize = 4;

/// Text without control characters. It has neither `Debug` nor `Display`, so that it can't get into a log, and it is
/// wiped when its last clone is dropped.
#[derive(Clone)]
pub(crate) struct Secret(Arc<Shared>);

struct Shared {
    text: Zeroizing<String>,
    forms: OnceLock<Vec<Form>>,
}

/// One encoding of a secret.
pub(crate) struct Form {
    text: Zeroizing<String>,
    start: Finder<'static>,
}

/// A secret, and what the sandbox is shown in its place.
#[derive(Clone)]
pub(crate) struct Echo {
    pub(crate) secret: Secret,
    pub(crate) shown_as: Arc<str>,
}

impl Secret {
    pub(crate) fn new(text: String) -> Self {
        Zeroizing::new(text).into()
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0.text
    }

    pub(crate) fn forms(&self) -> &[Form] {
        self.0.forms.get_or_init(|| forms(self.expose()))
    }
}

impl From<Zeroizing<String>> for Secret {
    fn from(text: Zeroizing<String>) -> Self {
        Self(Arc::new(Shared { text, forms: OnceLock::new() }))
    }
}

impl From<secrecy::SecretString> for Secret {
    fn from(text: secrecy::SecretString) -> Self {
        Self::new(secrecy::ExposeSecret::expose_secret(&text).to_owned())
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

impl Form {
    pub(crate) fn needle(&self) -> &[u8] {
        self.text.as_bytes()
    }

    /// Where the form first stands in `text`.
    pub(crate) fn find(&self, text: &[u8]) -> Option<usize> {
        let mut from = 0;
        while text.len() - from >= self.text.len() {
            from += self.start.find(&text[from..])?;
            if text[from..].starts_with(self.needle()) {
                return Some(from);
            }
            from += 1;
        }
        None
    }
}

fn forms(text: &str) -> Vec<Form> {
    if text.len() < SHORTEST_SCRUBBED {
        return Vec::new();
    }
    let mut forms = Vec::from([escape::encode(text.as_bytes(), b"/"), html(text)].map(Zeroizing::new));
    for plain in [text.to_owned()].into_iter().chain((0..3).map(|offset| base64(text, offset))) {
        let json = escape::json(&plain);
        // As Python, Go and .NET write JSON.
        let escaped = [("", false), ("<>&", false), ("<>&'+`", true)].map(|(also, upper)| unicode(&json, also, upper));
        let others = [escape::replace(&json, &[('/', "\\/")]), json, escape::encode(plain.as_bytes(), b""), plain];
        forms.extend(escaped.into_iter().chain(others).map(Zeroizing::new));
    }
    forms.sort_unstable_by(|a, b| a.as_str().cmp(b));
    forms.dedup();
    let form = |text: Zeroizing<String>| {
        let start = Finder::new(&text.as_bytes()[..SEARCHED_BYTES]).into_owned();
        Form { text, start }
    };
    forms.into_iter().map(form).collect()
}

/// The characters that depend on `text` alone, when it is encoded behind `offset` other bytes.
fn base64(text: &str, offset: usize) -> String {
    let shifted = Zeroizing::new([&[0; 2][..offset], text.as_bytes()].concat());
    let encoded = Zeroizing::new(STANDARD_NO_PAD.encode(&*shifted));
    encoded[(offset * 4).div_ceil(3)..(offset + text.len()) * 4 / 3].to_owned()
}

/// With `\u` escapes for all that is not ASCII, and for the characters in `also`.
fn unicode(text: &str, also: &str, upper: bool) -> String {
    let mut out = String::with_capacity(text.len());
    for unit in text.encode_utf16() {
        match u8::try_from(unit).map(char::from) {
            Ok(plain) if plain.is_ascii() && !also.contains(plain) => out.push(plain),
            _ if upper => out.push_str(&format!("\\u{unit:04X}")),
            _ => out.push_str(&format!("\\u{unit:04x}")),
        }
    }
    out
}

fn html(text: &str) -> String {
    escape::replace(text, &[('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")])
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_secret_and_its_forms_are_wiped_when_dropped() {
        let memory = std::fs::File::open("/proc/self/mem").unwrap();
        let secret = Secret::new("0123456789abcdefghijklmnopqrstuvwxyz+/ABCDEFGHIJKLMNOPQRSTUVWXYZ".into());
        let places = secret.forms().iter().map(Form::needle).chain([secret.expose().as_bytes()]);
        // The allocator writes over the start of what is freed, so the end is what tells.
        let ends = places.map(|text| text.last_chunk::<16>().unwrap());
        let ends: Vec<_> = ends.map(|end| (end.as_ptr() as u64, *end)).collect();
        let is_there = |(address, end): &(u64, [u8; 16])| {
            let mut found = [0; 16];
            memory.read_exact_at(&mut found, *address).is_ok() && found == *end
        };
        assert!(ends.len() > 4 && ends.iter().all(is_there));
        drop(secret);
        assert!(!ends.iter().any(is_there));
    }
}
