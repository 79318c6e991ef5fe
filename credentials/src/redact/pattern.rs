//! The unit of redaction: a secret to search for, and its replacement.

use std::sync::Arc;

use crate::placeholder;
use crate::secret::Secret;

/// A secret to redact, and the text that the sandbox sees instead.
#[derive(Clone)]
pub(crate) struct RedactionPattern {
    pub(crate) secret: Secret,
    pub(crate) replacement: Arc<str>,
}

impl RedactionPattern {
    /// Creates a pattern that replaces `secret` with the placeholder for `variable`.
    pub(crate) fn for_variable(secret: Secret, variable: &str) -> Self {
        Self {
            secret,
            replacement: placeholder::for_variable(variable).into(),
        }
    }
}
