//! This module recognizes an HTTP request line, with any method, in a stream that may carry another
//! protocol.
//!
//! The supervisor relays other protocols without rules, so it must make sure that no HTTP request
//! passes that way.

use super::fields::is_token;

/// This text follows the target in a request line of any HTTP version.
const VERSION_START: &[u8] = b" HTTP/";

/// A state machine that reads the first line of a stream incrementally, without buffering it.
///
/// It errs on the side of HTTP, as lenient servers do: it accepts leading line breaks, any letter
/// case, tabs, and spaces in the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RequestLineMatcher {
    /// Only line breaks have arrived so far.
    #[default]
    Start,
    /// The bytes so far could be a method.
    Method,
    /// The method has ended, and the latest bytes match this many bytes of ` HTTP/`.
    Target(usize),
    /// The line is a request line.
    Http,
    /// The line is something else.
    NotHttp,
}

impl RequestLineMatcher {
    /// Returns the state after `bytes`. Bytes that follow a decision are ignored.
    #[must_use]
    pub fn advance(mut self, bytes: &[u8]) -> Self {
        for &byte in bytes {
            self = match (self, byte) {
                (Self::Http | Self::NotHttp, _) => break,
                (Self::Start, b'\r' | b'\n') => Self::Start,
                (Self::Start | Self::Method, _) if is_token(&[byte]) => Self::Method,
                (Self::Method, b' ' | b'\t') => Self::Target(0),
                (Self::Start | Self::Method, _) => Self::NotHttp,
                (Self::Target(_), b' ' | b'\t') => Self::Target(1),
                (Self::Target(_), _) if byte.is_ascii_control() => Self::NotHttp,
                (Self::Target(matched), _)
                    if VERSION_START[matched] != byte.to_ascii_uppercase() =>
                {
                    Self::Target(0)
                }
                (Self::Target(matched), _) if matched + 1 == VERSION_START.len() => Self::Http,
                (Self::Target(matched), _) => Self::Target(matched + 1),
            };
        }
        self
    }

    /// Returns whether the state is final, so that no further bytes could change it.
    pub fn is_decided(self) -> bool {
        matches!(self, Self::Http | Self::NotHttp)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_line_is_recognized_in_any_spelling_or_split() {
        for (input, expected) in [
            (&b"PROPFIND /a HTTP/1.1\r\n"[..], RequestLineMatcher::Http),
            (b"\r\nget\t/a b\thttp/1.0\r\n", RequestLineMatcher::Http),
            (b"PRI * HTTP/2.0", RequestLineMatcher::Http),
            (b"*1\r\n$4\r\nPING\r\n", RequestLineMatcher::NotHttp),
            (
                b"SET a b\r\nSET c HTTP/1.1\r\n",
                RequestLineMatcher::NotHttp,
            ),
            (b"a1 LOGIN me secret\r\n", RequestLineMatcher::NotHttp),
            (b"\x10\x0c\x00\x04MQTT", RequestLineMatcher::NotHttp),
            (b"hello", RequestLineMatcher::Method),
        ] {
            assert_eq!(
                RequestLineMatcher::Start.advance(input),
                expected,
                "{}",
                input.escape_ascii()
            );
            assert_eq!(
                input
                    .chunks(1)
                    .fold(RequestLineMatcher::Start, RequestLineMatcher::advance),
                expected
            );
        }
    }
}
