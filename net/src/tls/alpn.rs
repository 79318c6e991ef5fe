//! This module names the versions of HTTP for ALPN, the TLS extension that negotiates the
//! application protocol.

/// This is the ALPN id of HTTP/1.1.
pub(super) const ALPN_HTTP1: &[u8] = b"http/1.1";
/// This is the ALPN id of HTTP/2.
pub(crate) const ALPN_HTTP2: &[u8] = b"h2";

/// The versions of HTTP that an upstream is offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AlpnOffer {
    /// Only HTTP/1.1 is offered.
    Http1,
    /// HTTP/2 is offered first, and then HTTP/1.1.
    Http1AndHttp2,
}

impl AlpnOffer {
    /// Returns the offer as a list of ALPN ids.
    pub(crate) fn protocols(self) -> Vec<Vec<u8>> {
        match self {
            Self::Http1 => vec![ALPN_HTTP1.to_vec()],
            Self::Http1AndHttp2 => vec![ALPN_HTTP2.to_vec(), ALPN_HTTP1.to_vec()],
        }
    }
}
