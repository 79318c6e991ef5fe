//! A secret, and the forms in which an origin may send it back.

use std::sync::{Arc, OnceLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use memchr::memmem::Finder;

use crate::escape;

/// Text that is shorter turns up by chance, and replacing it would damage replies.
pub(crate) const SHORTEST_SCRUBBED: usize = 8;

/// Text without control characters. It has neither `Debug` nor `Display`, so that it can't get into a log.
#[derive(Clone)]
pub(crate) struct Secret(Arc<(String, OnceLock<Vec<Finder<'static>>>)>);

/// A secret, and what the sandbox is shown in its place.
#[derive(Clone)]
pub(crate) struct Echo {
    pub(crate) secret: Secret,
    pub(crate) shown_as: Arc<str>,
}

impl Secret {
    pub(crate) fn new(text: String) -> Self {
        Self(Arc::new((text, OnceLock::new())))
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0.0
    }

    pub(crate) fn forms(&self) -> &[Finder<'static>] {
        self.0.1.get_or_init(|| forms(self.expose()).iter().map(|form| Finder::new(form).into_owned()).collect())
    }
}

fn forms(text: &str) -> Vec<String> {
    if text.len() < SHORTEST_SCRUBBED {
        return Vec::new();
    }
    let mut forms = vec![escape::encode(text.as_bytes(), b"/"), html(text)];
    for plain in [text.to_owned()].into_iter().chain((0..3).map(|offset| base64(text, offset))) {
        let json = escape::json(&plain);
        // As Python, Go and .NET write JSON.
        forms.extend([("", false), ("<>&", false), ("<>&'+`", true)].map(|(also, upper)| unicode(&json, also, upper)));
        forms.extend([json.replace('/', "\\/"), json, escape::encode(plain.as_bytes(), b""), plain]);
    }
    forms.sort_unstable();
    forms.dedup();
    forms
}

/// The characters that depend on `text` alone, when it is encoded behind `offset` other bytes.
fn base64(text: &str, offset: usize) -> String {
    let encoded = STANDARD_NO_PAD.encode([&[0; 2][..offset], text.as_bytes()].concat());
    encoded[(offset * 4).div_ceil(3)..(offset + text.len()) * 4 / 3].to_owned()
}

/// With `\u` escapes for all that is not ASCII, and for the characters in `also`.
fn unicode(text: &str, also: &str, upper: bool) -> String {
    let unit = |unit: u16| match u8::try_from(unit).map(char::from) {
        Ok(plain) if plain.is_ascii() && !also.contains(plain) => plain.to_string(),
        _ if upper => format!("\\u{unit:04X}"),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(unit).collect()
}

fn html(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
