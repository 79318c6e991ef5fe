//! This module detects the protocol of a connection from its first bytes.

use super::method::KNOWN_METHODS;
use super::request_line::RequestLineMatcher;

/// A TLS handshake record starts with its content type and its major version.
const TLS_HANDSHAKE_START: &[u8] = b"\x16\x03";
/// A TLS alert record starts with its content type and its major version.
const TLS_ALERT_START: &[u8] = b"\x15\x03";
const HTTP2_PREFACE_START: &[u8] = b"PRI * HTTP/2.0";
const HTTP2_SETTINGS_TYPE: u8 = 4;

/// The protocol that a client's first bytes indicate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SniffedProtocol {
    /// The bytes start a TLS handshake.
    Tls,
    /// The bytes are a well-known method and the start of a target, or a whole request line with
    /// any method.
    Http1,
    /// The bytes start HTTP/2's connection preface.
    Http2,
    /// The bytes are anything else.
    Other,
}

impl SniffedProtocol {
    /// Detects the protocol, or returns `None` while `input` could still become the start of a
    /// known one.
    ///
    /// An unknown word is reported as [`SniffedProtocol::Other`] at once, even though it might be
    /// an HTTP method, because its sender may be waiting for a reply. A caller that relays such a
    /// stream must check the rest of the line with a [`RequestLineMatcher`].
    pub fn sniff(input: &[u8]) -> Option<Self> {
        let mut undecided = false;
        for (signature, protocol) in [
            (TLS_HANDSHAKE_START, Self::Tls),
            (HTTP2_PREFACE_START, Self::Http2),
        ] {
            if input.starts_with(signature) {
                return Some(protocol);
            }
            undecided |= signature.starts_with(input);
        }

        for method in KNOWN_METHODS {
            undecided |= method.as_bytes().starts_with(input);
            // Redis and memcached also have a GET command, but no path follows it.
            match input.strip_prefix(method.as_bytes()) {
                Some([b' ', b'/' | b'*', ..]) => return Some(Self::Http1),
                Some([b' ', rest @ ..]) if rest.starts_with(b"http://") => {
                    return Some(Self::Http1);
                }
                Some([b' ', rest @ ..]) => undecided |= b"http://".starts_with(rest),
                _ => {}
            }
        }

        if RequestLineMatcher::Start.advance(input) == RequestLineMatcher::Http {
            return Some(Self::Http1);
        }
        if undecided { None } else { Some(Self::Other) }
    }
}

/// Returns whether the bytes that a server sent before its client sent anything show it to be an
/// HTTP server.
///
/// Such bytes are HTTP/2's SETTINGS frame, or the response or TLS alert with which some servers
/// close an idle connection.
pub fn is_http_server_greeting(input: &[u8]) -> bool {
    // A frame header has a length of three bytes, the type, the flags, and a stream id of four
    // bytes.
    let is_settings_frame = matches!(input, [0, _, _, HTTP2_SETTINGS_TYPE, 0, 0, 0, 0, 0, ..]);
    is_settings_frame || input.starts_with(TLS_ALERT_START) || input.starts_with(b"HTTP/")
}
