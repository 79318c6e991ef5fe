//! This module validates the fields that many requests share: names, free text and pagination.

use weir_limits::gateway::{NAME_BYTES, PAGE, TEXT_BYTES};
use weir_limits::{Exceeded, Limits};

use super::error::{Result, invalid, too_large};
use super::state::GatewayState;

/// The page size for a request that does not give one.
const DEFAULT_PAGE_SIZE: u32 = 100;

/// The reason why a string cannot be used as a name.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum NameError {
    #[error("the {kind}'s name is too long: {source}")]
    TooLong { kind: String, source: Exceeded },
    #[error(
        "{name:?} cannot name a {kind}: \
         use a to z and digits, with single hyphens between them"
    )]
    InvalidCharacters { kind: String, name: String },
}

/// Checks that `name` is valid for a workspace, template or sandbox. `kind` says which, for the
/// error message.
pub fn check_name(limits: &Limits, kind: &str, name: &str) -> Result<(), NameError> {
    limits
        .check(NAME_BYTES, name.len())
        .map_err(|source| NameError::TooLong {
            kind: kind.into(),
            source,
        })?;
    let is_word = |word: &str| {
        !word.is_empty()
            && word
                .bytes()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
    };
    if !name.split('-').all(is_word) {
        return Err(NameError::InvalidCharacters {
            kind: kind.into(),
            name: name.into(),
        });
    }
    Ok(())
}

impl GatewayState {
    /// Applies [`check_name`] to a field of a request.
    pub(super) fn validate_name(&self, kind: &str, name: &str) -> Result<()> {
        check_name(&self.limits, kind, name).map_err(invalid)
    }

    /// Validates a field that holds a sandbox's name, or is empty to mean the whole workspace.
    pub(super) fn validate_scope(&self, sandbox: &str) -> Result<()> {
        if sandbox.is_empty() {
            Ok(())
        } else {
            self.validate_name("sandbox", sandbox)
        }
    }

    /// Checks that free text is within its limit and has no control characters. `field` names it in
    /// the error.
    pub(super) fn validate_text(&self, field: &str, text: &str) -> Result<()> {
        self.limits
            .check(TEXT_BYTES, text.len())
            .map_err(too_large(field))?;
        if text.contains(char::is_control) {
            return Err(invalid(format_args!(
                "{field} must not hold control characters"
            )));
        }
        Ok(())
    }

    /// Validates a listing's cursor, and returns the number of entries to put in the page.
    pub(super) fn page_size(&self, after: &str, requested: u32) -> Result<u32> {
        self.validate_text("`after`", after)?;
        Ok(self.clamp_page_size(requested))
    }

    /// Returns the number of entries to put in a page. A `requested` size of 0 selects the default.
    pub(super) fn clamp_page_size(&self, requested: u32) -> u32 {
        let max_size = self.limits.get(PAGE).try_into().unwrap_or(u32::MAX);
        if requested == 0 {
            DEFAULT_PAGE_SIZE
        } else {
            requested.min(max_size)
        }
    }
}

/// Returns the cursor for the next page: the key of the last entry if this page is full, and
/// otherwise the default value, which marks the end.
pub(super) fn next_cursor<T, K: Default>(page: &[T], page_size: u32, key: impl Fn(&T) -> K) -> K {
    match page.last() {
        Some(last) if page.len() >= page_size as usize => key(last),
        _ => K::default(),
    }
}
