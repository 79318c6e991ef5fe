//! What kind of protocol a stream opens with.

use super::request::KNOWN_METHODS;

/// What a client's first bytes show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// A TLS handshake.
    Tls,
    /// An HTTP/1 request with a well-known method.
    Http1,
    /// HTTP/2's connection preface.
    Http2,
    /// Anything else.
    Other,
}

impl Opening {
    /// `None` while more bytes could change the answer.
    pub fn of(input: &[u8]) -> Option<Self> {
        let fixed: [(&[u8], _); 2] = [(b"\x16\x03", Self::Tls), (b"PRI * HTTP/2.0", Self::Http2)];
        let mut undecided = false;
        for (start, opening) in fixed {
            if input.starts_with(start) {
                return Some(opening);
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
        (!undecided).then_some(Self::Other)
    }
}
