//! This module identifies the ports on which the supervisor expects only HTTP.

/// Returns whether `port` is 80 or 443. On these ports only HTTP is expected, so the client speaks
/// first.
pub(crate) fn is_web_port(port: u16) -> bool {
    matches!(port, 80 | 443)
}
