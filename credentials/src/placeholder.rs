//! Placeholders: the text that the sandbox is given instead of a secret, and how it is found in a
//! request.
//!
//! The grammar is that of OpenShell, the sandbox runtime whose formats weir supports. The
//! placeholder for the variable `KEY` is `openshell:resolve:env:v1_KEY`.

use std::ops::Range;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use memchr::memmem::Finder;
use weir_l7::http::Request;

use crate::escape;

/// The start of an ordinary placeholder.
const MARKER: &str = "openshell:resolve:env:";
/// The marker of an alias, which is a placeholder with any prefix, for clients that check a token's
/// shape: `xoxb-OPENSHELL-RESOLVE-ENV-v1_KEY`.
const ALIAS_MARKER: &str = "OPENSHELL-RESOLVE-ENV-";
/// The revision between the marker and the variable's name. weir issues only this one, so a
/// placeholder survives a change of its secret, and is the same in every run.
const REVISION: &str = "v1_";
/// The start of a header value that carries Basic authentication, in any case.
const BASIC_SCHEME: &[u8] = b"basic ";

/// The searchers for [`MARKER`] and [`ALIAS_MARKER`], in that order.
static FINDERS: LazyLock<[Finder<'static>; 2]> =
    LazyLock::new(|| [MARKER, ALIAS_MARKER].map(Finder::new));

/// A placeholder that was found in some text.
pub(crate) struct PlaceholderMatch<'a> {
    /// The bytes to replace, including the prefix of an alias.
    pub(crate) span: Range<usize>,
    /// The variable that the placeholder names, or `None` if weir never issues such a placeholder.
    pub(crate) variable: Option<&'a str>,
}

/// A Basic authentication header whose user or password contains a placeholder.
pub(crate) struct BasicAuth<'a> {
    /// The word `Basic` and the space after it, as the client wrote them.
    pub(crate) scheme: &'a [u8],
    /// The base64 text that the client sent.
    pub(crate) encoded: &'a [u8],
    /// The decoded `user:password`.
    pub(crate) decoded: Vec<u8>,
}

/// Returns the placeholder for the environment variable `variable`.
pub(crate) fn for_variable(variable: &str) -> String {
    format!("{MARKER}{REVISION}{variable}")
}

/// Returns whether `text` contains the start of a placeholder, either literally or percent-encoded.
pub fn contains_placeholder(text: &[u8]) -> bool {
    // Every request is searched, and most of a head is names and values that are too short to
    // match.
    if text.len() < MARKER.len().min(ALIAS_MARKER.len()) {
        return false;
    }
    let has_marker = |text: &[u8]| FINDERS.iter().any(|finder| finder.find(text).is_some());
    has_marker(text)
        || (memchr::memchr(b'%', text).is_some() && has_marker(&escape::percent_decode(text)))
}

/// Returns whether the target or any header of `request` contains something that looks like a
/// placeholder.
pub(crate) fn is_in_head(request: &Request) -> bool {
    contains_placeholder(request.target.as_str().as_bytes())
        || request.fields.iter().any(|(name, value)| {
            contains_placeholder(name.as_bytes())
                || contains_placeholder(value)
                || in_basic_auth(value).is_some()
        })
}

/// Decodes a header value if it is Basic authentication that contains a placeholder.
pub(crate) fn in_basic_auth(value: &[u8]) -> Option<BasicAuth<'_>> {
    let (scheme, rest) = value.split_at_checked(BASIC_SCHEME.len())?;
    if !scheme.eq_ignore_ascii_case(BASIC_SCHEME) {
        return None;
    }
    let encoded = rest.trim_ascii();
    let decoded = STANDARD_PAD_INDIFFERENT.decode(encoded).ok()?;
    if contains_placeholder(&decoded) {
        Some(BasicAuth {
            scheme,
            encoded,
            decoded,
        })
    } else {
        None
    }
}

/// Returns every literal placeholder in `text`, in order.
pub(crate) fn find_all(text: &[u8]) -> impl Iterator<Item = PlaceholderMatch<'_>> {
    // The next position of each marker is remembered, so that the text is searched only once for
    // each.
    let mut next_markers = FINDERS.each_ref().map(|finder| finder.find(text));
    let mut consumed = 0;
    std::iter::from_fn(move || {
        for (next, finder) in next_markers.iter_mut().zip(&*FINDERS) {
            if next.is_some_and(|position| position < consumed) {
                *next = finder
                    .find(&text[consumed..])
                    .map(|offset| consumed + offset);
            }
        }
        let marker_start = next_markers.into_iter().flatten().min()?;
        let [_, next_alias] = next_markers;

        let (start, key_start) = if next_alias == Some(marker_start) {
            let before = text[consumed..marker_start].iter().rev();
            let prefix_length = before
                .take_while(|byte| is_alias_prefix_byte(**byte))
                .count();
            (
                marker_start - prefix_length,
                marker_start + ALIAS_MARKER.len(),
            )
        } else {
            (marker_start, marker_start + MARKER.len())
        };
        let key_length = text[key_start..]
            .iter()
            .take_while(|byte| is_key_byte(**byte))
            .count();
        consumed = key_start + key_length;

        let key = str::from_utf8(&text[key_start..consumed]).ok();
        Some(PlaceholderMatch {
            span: start..consumed,
            variable: key.and_then(|key| key.strip_prefix(REVISION)),
        })
    })
}

/// An alias's prefix is made of the characters that are unreserved in a URL.
fn is_alias_prefix_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)
}

fn is_key_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}
