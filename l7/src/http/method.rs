//! This module defines the method of an HTTP request.

use std::borrow::Cow;

use super::error::HttpError;
use super::fields::is_token;

/// These are the standard methods. Parsing one of them does not allocate.
pub(super) const KNOWN_METHODS: [&str; 9] = [
    "GET", "POST", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT",
];

/// A request method, in upper case.
///
/// Rules ignore the case of a method, so the upstream must be sent the spelling that the rules
/// evaluated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Method(Cow<'static, str>);

impl Method {
    /// Parses a method, which may be any token.
    pub fn parse(text: &str) -> Result<Self, HttpError> {
        match KNOWN_METHODS
            .iter()
            .find(|known| known.eq_ignore_ascii_case(text))
        {
            Some(known) => Ok(Self(Cow::Borrowed(known))),
            None if is_token(text.as_bytes()) => Ok(Self(text.to_ascii_uppercase().into())),
            None => Err(HttpError::StartLine),
        }
    }

    /// Returns the method's name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns whether a request with this method may be retried when it got no response.
    pub fn is_idempotent(&self) -> bool {
        matches!(
            self.as_str(),
            "GET" | "HEAD" | "OPTIONS" | "TRACE" | "PUT" | "DELETE"
        )
    }
}
