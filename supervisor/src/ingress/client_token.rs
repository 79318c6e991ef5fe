//! The token that a client of the proxy must show, where others than the workload can reach it.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;

use crate::{Shared, Supervisor};

const FIELD: &[u8] = b"proxy-authorization:";

impl Supervisor {
    /// Refuses CONNECT and absolute-form requests that lack `token`, as a Bearer token or as the password of Basic.
    /// Only the first call counts.
    pub fn require_client_token(&self, token: String) {
        let _ = self.0.client_token.set(token);
    }
}

impl Shared {
    /// Whether the client that sent `head`, which has been parsed, may use the proxy.
    pub(crate) fn admits(&self, head: &[u8]) -> bool {
        let Some(token) = self.client_token.get() else { return true };
        shown(head).is_some_and(|shown| verify_slices_are_equal(&shown, token.as_bytes()).is_ok())
    }
}

/// Parsing takes this field off a request, so that no later stage can pass it on.
fn shown(head: &[u8]) -> Option<Vec<u8>> {
    let value = head.split(|byte| *byte == b'\n').find_map(|line| after(line, FIELD))?;
    if let Some(token) = after(value, b"bearer ") {
        return Some(token.into());
    }
    let login = STANDARD_PAD_INDIFFERENT.decode(after(value, b"basic ")?).ok()?;
    login.splitn(2, |byte| *byte == b':').nth(1).map(Vec::from)
}

fn after<'a>(text: &'a [u8], start: &[u8]) -> Option<&'a [u8]> {
    let (first, rest) = text.split_at_checked(start.len())?;
    first.eq_ignore_ascii_case(start).then(|| rest.trim_ascii())
}
