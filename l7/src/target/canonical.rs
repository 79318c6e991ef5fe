//! This module reduces a request path to a canonical form.

use std::borrow::Cow;

use super::error::TargetError;
use super::escape::{is_unescaped, push_escape, unescape};
use super::request_target::Target;

/// A path without `;` parameters, empty segments or dot segments, in which each byte has only one
/// spelling.
///
/// It serves consumers that can take only one path, such as a middleware service. Policy rules use
/// every one of a path's [readings](crate::PathReadings) instead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CanonicalPath<'a>(Cow<'a, str>);

impl CanonicalPath<'_> {
    /// Returns the path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Target {
    /// Returns the canonical form of the path. Escapes are decoded once, and then written again
    /// only where needed.
    pub fn canonical(&self) -> Result<CanonicalPath<'_>, TargetError> {
        let path = self.path();
        if is_canonical(path.as_bytes()) {
            return Ok(CanonicalPath(Cow::Borrowed(path)));
        }

        let mut canonical = String::with_capacity(path.len());
        let mut needs_trailing_slash = false;
        for raw_segment in path.split('/').skip(1) {
            // The segment is written first, because only its decoded form shows whether it must be
            // removed.
            let segment_start = canonical.len();
            canonical.push('/');
            push_segment(&mut canonical, raw_segment)?;

            let segment = &canonical[segment_start + 1..];
            needs_trailing_slash = matches!(segment, "" | "." | "..");
            match segment {
                "" | "." => canonical.truncate(segment_start),
                ".." => {
                    let parent_start = canonical[..segment_start]
                        .rfind('/')
                        .ok_or(TargetError::AboveRoot)?;
                    canonical.truncate(parent_start);
                }
                _ if segment.split("%2F").any(|part| part == "." || part == "..") => {
                    return Err(TargetError::DotBesideEncodedSlash);
                }
                _ => {}
            }
        }
        if needs_trailing_slash {
            canonical.push('/');
        }

        Ok(CanonicalPath(if canonical == path {
            Cow::Borrowed(path)
        } else {
            Cow::Owned(canonical)
        }))
    }
}

/// Returns whether `path` is already canonical and has no `%2F`. This fast path covers almost every
/// request.
pub(super) fn is_canonical(mut path: &[u8]) -> bool {
    loop {
        path = match path {
            [] => return true,
            [b'/', b'/', ..] | [b'/', b'.'] | [b'/', b'.', b'/', ..] => return false,
            [b'/', b'.', b'.'] | [b'/', b'.', b'.', b'/', ..] => return false,
            [byte, rest @ ..] if *byte == b'/' || is_unescaped(*byte) => rest,
            [b'%', high, low, rest @ ..] if is_canonical_escape(*high, *low) => rest,
            _ => return false,
        };
    }
}

/// Returns whether an escape is in upper case, and stands for a byte that needs it and has no
/// special meaning.
fn is_canonical_escape(high: u8, low: u8) -> bool {
    if high.is_ascii_lowercase() || low.is_ascii_lowercase() {
        return false;
    }
    match unescape(Some(high), Some(low)) {
        Some(b'/' | b';') | None => false,
        Some(byte) => !byte.is_ascii_control() && !is_unescaped(byte),
    }
}

/// Appends the canonical form of one segment. Its `;` parameters are checked for invalid escapes,
/// and then dropped.
fn push_segment(out: &mut String, segment: &str) -> Result<(), TargetError> {
    let mut bytes = segment.bytes();
    let mut in_parameters = false;
    while let Some(mut byte) = bytes.next() {
        if byte == b'%' {
            byte = unescape(bytes.next(), bytes.next()).ok_or(TargetError::Escape)?;
        }
        match byte {
            _ if byte.is_ascii_control() => return Err(TargetError::EncodedControl),
            b';' => in_parameters = true,
            _ if in_parameters => {}
            _ if is_unescaped(byte) => out.push(byte.into()),
            _ => push_escape(out, byte),
        }
    }
    Ok(())
}
