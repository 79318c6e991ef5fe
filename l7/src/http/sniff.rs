//! What kind of protocol a stream opens with.

use super::RequestLineMatcher;
use super::request::KNOWN_METHODS;

/// What a client's first bytes show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SniffedProtocol {
    /// A TLS handshake.
    Tls,
    /// An HTTP/1 request: a well-known method and the start of a target, or any whole request line.
    Http1,
    /// HTTP/2's connection preface.
    Http2,
    /// Anything else.
    Other,
}

impl SniffedProtocol {
    /// `None` while the input is the start of a well-known opening.
    ///
    /// The start of any other word is [`SniffedProtocol::Other`], since its protocol may be waiting for an answer. Whoever
    /// relays it must follow the rest of the line with [`RequestLineMatcher`].
    pub fn sniff(input: &[u8]) -> Option<Self> {
        let signatures: [(&[u8], _); 2] = [(b"\x16\x03", Self::Tls), (b"PRI * HTTP/2.0", Self::Http2)];
        let mut undecided = false;
        for (start, protocol) in signatures {
            if input.starts_with(start) {
                return Some(protocol);
            }
            undecided |= start.starts_with(input);
        }
        for method in KNOWN_METHODS {
            undecided |= method.as_bytes().starts_with(input);
            // Redis and memcached have a GET too, but what follows it is no path.
            match input.strip_prefix(method.as_bytes()) {
                Some([b' ', b'/' | b'*', ..]) => return Some(Self::Http1),
                Some([b' ', rest @ ..]) if rest.starts_with(b"http://") => return Some(Self::Http1),
                Some([b' ', rest @ ..]) => undecided |= b"http://".starts_with(rest),
                _ => {}
            }
        }
        if RequestLineMatcher::Start.advance(input) == RequestLineMatcher::Http {
            return Some(Self::Http1);
        }
        (!undecided).then_some(Self::Other)
    }
}

/// Whether these first bytes of a server's, sent before its client has spoken, are an HTTP server's: the SETTINGS
/// frame of HTTP/2, or the response or TLS alert with which some close an idle connection.
pub fn is_http_server_greeting(input: &[u8]) -> bool {
    matches!(input, [0, _, _, 4, 0, 0, 0, 0, 0, ..] | [0x15, 3, ..]) || input.starts_with(b"HTTP/")
}
