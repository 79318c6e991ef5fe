//! This module defines the target of an HTTP request, which is its path and query.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use weir_limits::Limits;
use weir_limits::policy::PATH_BYTES;

use super::error::TargetError;
use super::escape::{decode_form, push_escape};

/// A request target in origin form (`/path?query`), or `*`, exactly as the client sent it.
///
/// It is printable ASCII, except that the query may hold UTF-8, which curl sends unescaped.
#[derive(Clone, PartialEq, Eq)]
pub struct Target {
    raw: Bytes,
    path_len: usize,
}

impl Target {
    /// Parses a target, and rejects what is never acceptable.
    ///
    /// Checks that matter only to rules on the path are left to [`Target::readings`].
    pub fn parse(raw: Bytes, limits: &Limits) -> Result<Self, TargetError> {
        let path_len = memchr::memchr(b'?', &raw).unwrap_or(raw.len());
        let (path, query) = raw.split_at(path_len);
        if !is_printable_ascii(path) || !(is_printable_ascii(query) || is_printable_utf8(query)) {
            return Err(TargetError::Character);
        }
        if memchr::memchr(b'#', &raw).is_some() {
            return Err(TargetError::Fragment);
        }
        if !raw.starts_with(b"/") && raw != "*" {
            return Err(TargetError::Relative);
        }
        limits
            .check(PATH_BYTES, path_len)
            .map_err(TargetError::TooLong)?;
        Ok(Self { raw, path_len })
    }

    /// Returns the path and query, as they were sent.
    pub fn as_str(&self) -> &str {
        as_text(&self.raw)
    }

    /// Returns the path, as it was sent.
    pub fn path(&self) -> &str {
        as_text(&self.raw[..self.path_len])
    }

    /// Returns the text after the first `?`, or `None` if there is no `?`.
    pub fn query(&self) -> Option<&str> {
        self.raw.get(self.path_len + 1..).map(as_text)
    }

    /// Returns the query's names and values, decoded as form data. Text without escapes is
    /// borrowed.
    pub fn query_pairs(
        &self,
    ) -> impl Iterator<Item = Result<(Cow<'_, str>, Cow<'_, str>), TargetError>> {
        let pairs = self
            .query()
            .unwrap_or_default()
            .split('&')
            .filter(|pair| !pair.is_empty());
        pairs.map(|pair| {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            Ok((decode_form(name)?, decode_form(value)?))
        })
    }

    /// Returns a target with the same query and another `path`, escaping any byte that a path
    /// cannot hold.
    pub fn with_path(&self, path: &str) -> Self {
        let query = as_text(&self.raw[self.path_len..]);
        let mut raw = String::with_capacity(path.len() + query.len());
        if !path.starts_with('/') && path != "*" {
            raw.push('/');
        }
        for byte in path.bytes() {
            if byte.is_ascii_graphic() && byte != b'?' && byte != b'#' {
                raw.push(byte.into());
            } else {
                push_escape(&mut raw, byte);
            }
        }

        let path_len = raw.len();
        raw.push_str(query);
        Self {
            raw: raw.into(),
            path_len,
        }
    }
}

/// Shows only the length, because a path or query may hold a secret.
impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Target({} bytes)", self.raw.len())
    }
}

fn is_printable_ascii(bytes: &[u8]) -> bool {
    // Unlike `all`, a fold does not stop early, which lets the compiler vectorize it.
    bytes
        .iter()
        .fold(true, |printable, byte| printable & byte.is_ascii_graphic())
}

/// Returns whether `bytes` are UTF-8 without controls or whitespace. Some parsers split a request
/// line at any Unicode space, so all of those are rejected like the ASCII one.
fn is_printable_utf8(bytes: &[u8]) -> bool {
    str::from_utf8(bytes)
        .is_ok_and(|text| !text.contains(|c: char| c.is_control() || c.is_whitespace()))
}

/// Converts a part of a [`Target`] to text. This cannot fail, because a target is checked when it
/// is created.
fn as_text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_default()
}
