//! This module authenticates clients of the explicit proxy, for deployments where others than the
//! workload can reach it.

use std::sync::OnceLock;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;

/// The token that clients must present in `Proxy-Authorization`. Until one is set, every client is
/// accepted.
#[derive(Default)]
pub(crate) struct ClientToken(OnceLock<String>);

impl ClientToken {
    /// Sets the token. Only the first call has an effect.
    pub(crate) fn require(&self, token: String) {
        self.0.get_or_init(|| token);
    }

    /// Returns whether the client that sent `raw_head` may use the proxy. The head must already
    /// have been validated.
    ///
    /// This reads the raw bytes because the parser removes the header, so that no later stage can
    /// forward it.
    pub(super) fn accepts(&self, raw_head: &[u8]) -> bool {
        let Some(token) = self.0.get() else {
            return true;
        };
        presented_token(raw_head)
            .is_some_and(|presented| verify_slices_are_equal(&presented, token.as_bytes()).is_ok())
    }
}

/// Returns the Bearer token, or the password of Basic credentials, from the `Proxy-Authorization`
/// header.
fn presented_token(raw_head: &[u8]) -> Option<Vec<u8>> {
    let mut lines = raw_head.split(|byte| *byte == b'\n');
    let value = lines.find_map(|line| value_after(line, b"proxy-authorization:"))?;
    if let Some(token) = value_after(value, b"bearer ") {
        return Some(token.into());
    }
    let user_and_password = STANDARD_PAD_INDIFFERENT
        .decode(value_after(value, b"basic ")?)
        .ok()?;
    user_and_password
        .splitn(2, |byte| *byte == b':')
        .nth(1)
        .map(Vec::from)
}

/// Strips a case-insensitive `prefix` from `text`, and returns the rest without surrounding
/// whitespace.
fn value_after<'a>(text: &'a [u8], prefix: &[u8]) -> Option<&'a [u8]> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    if start.eq_ignore_ascii_case(prefix) {
        Some(rest.trim_ascii())
    } else {
        None
    }
}
