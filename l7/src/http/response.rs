//! This module parses and encodes the head of an HTTP/1 response, which is its status line and its
//! header fields.

use std::borrow::Cow;

use weir_limits::Limits;
use weir_limits::http::{HEAD_FIELDS, RESPONSE_HEAD_BYTES};

use super::error::HttpError;
use super::fields::{Fields, encode_upgrade};
use super::framing::Framing;
use super::method::Method;
use super::scan::{HeadScanner, require_complete};

const SWITCHING_PROTOCOLS: u16 = 101;

/// Clients read bodies of these types as they arrive, and such bodies may be idle for a long time.
const STREAMING_MEDIA_TYPES: [&str; 5] = [
    "text/event-stream",
    "application/x-ndjson",
    "application/ndjson",
    "application/jsonl",
    "application/json-seq",
];

/// A response without its body. HTTP/1 and HTTP/2 responses share this type.
#[derive(Clone, Debug, PartialEq)]
pub struct Response {
    /// The status code, from 100 to 999.
    pub status: u16,
    reason: Cow<'static, str>,
    /// The end-to-end header fields.
    pub fields: Fields,
    /// How the body that follows is delimited.
    pub framing: Framing,
    /// The upstream accepts an upgrade to WebSocket.
    pub websocket: bool,
    /// The other protocol that the upstream accepts an upgrade to. It is never a form of HTTP.
    pub upgrade: Option<Box<[u8]>>,
    /// The connection can carry no further request.
    pub connection_close: bool,
}

impl Response {
    /// Creates a response with the canonical reason phrase for its status.
    pub fn new(status: u16, fields: Fields, framing: Framing) -> Self {
        Self {
            status,
            reason: canonical_reason(status).into(),
            fields,
            framing,
            websocket: false,
            upgrade: None,
            connection_close: false,
        }
    }

    /// Parses the head of the response to `method`, and returns it with its length, or `None` while
    /// it is incomplete.
    pub fn parse(
        scanner: &mut HeadScanner,
        input: &[u8],
        method: &Method,
        limits: &Limits,
    ) -> Result<Option<(Self, usize)>, HttpError> {
        // Another protocol is rejected at its first byte, since it may never send a blank line.
        if input.first().is_some_and(|first| *first != b'H') {
            return Err(HttpError::StartLine);
        }

        let Some(block) = scanner.find_block(input, limits, RESPONSE_HEAD_BYTES)? else {
            return Ok(None);
        };
        // Every line but the status line is a field.
        limits.check(HEAD_FIELDS, block.lines.saturating_sub(1))?;

        let response = block.with_header_storage(|storage| {
            let mut parsed = httparse::Response::new(storage);
            require_complete(parsed.parse(block.bytes))?;
            Self::from_http1(&parsed, method)
        })?;
        Ok(Some((response, block.bytes.len())))
    }

    fn from_http1(parsed: &httparse::Response<'_, '_>, method: &Method) -> Result<Self, HttpError> {
        let Some(status @ 100..) = parsed.code else {
            return Err(HttpError::StartLine);
        };
        let mut fields = Fields::from_parsed(parsed.headers);
        let hop = fields.take_hop_by_hop()?;
        let framing = match (fields.content_length()?, hop.chunked) {
            _ if Self::is_bodiless(status, method) => Framing::None,
            (Some(_), true) => return Err(HttpError::LengthAndTransferEncoding),
            (None, true) => Framing::Chunked,
            (Some(length), false) => Framing::Length(length),
            (None, false) => Framing::UntilClose,
        };

        // The canonical phrase is by far the most common, and needs no allocation.
        let received = parsed.reason.unwrap_or_default();
        let canonical = canonical_reason(status);
        let reason = if received == canonical {
            Cow::Borrowed(canonical)
        } else {
            Cow::Owned(received.to_owned())
        };

        let is_upgrade = status == SWITCHING_PROTOCOLS;
        // httparse reports the minor version.
        let http10 = parsed.version == Some(0);
        Ok(Self {
            status,
            reason,
            fields,
            framing,
            websocket: is_upgrade && hop.websocket,
            upgrade: if is_upgrade { hop.upgrade } else { None },
            connection_close: hop.close || http10 || framing == Framing::UntilClose,
        })
    }

    /// Returns the reason phrase.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Replaces the upstream's reason phrase with the canonical one for the status.
    pub fn reset_reason(&mut self) {
        self.reason = canonical_reason(self.status).into();
    }

    /// Returns whether a response with this status, to this method, has no body whatever its fields
    /// say.
    pub fn is_bodiless(status: u16, method: &Method) -> bool {
        matches!(status, ..200 | 204 | 304) || method.as_str() == "HEAD"
    }

    /// Returns whether the body is a stream of events or lines, such as server-sent events.
    pub fn is_streaming(&self) -> bool {
        let media_type = self.fields.media_type();
        STREAMING_MEDIA_TYPES
            .iter()
            .any(|stream| media_type.eq_ignore_ascii_case(stream.as_bytes()))
    }

    /// Appends the head to `out` as HTTP/1.1, for a body sent with `framing`. `close` adds
    /// `Connection: close`.
    pub fn encode(&self, framing: Framing, close: bool, out: &mut Vec<u8>) {
        for part in [
            "HTTP/1.1 ",
            itoa::Buffer::new().format(self.status),
            " ",
            &self.reason,
            "\r\n",
        ] {
            out.extend_from_slice(part.as_bytes());
        }
        self.fields.encode(framing, out);
        if self.websocket {
            encode_upgrade(b"websocket", out);
        } else if let Some(protocol) = &self.upgrade {
            encode_upgrade(protocol, out);
        } else if close {
            out.extend_from_slice(b"Connection: close\r\n");
        }
        out.extend_from_slice(b"\r\n");
    }
}

/// Returns the standard phrase for the statuses that weir generates itself, and an empty one for
/// the rest.
fn canonical_reason(status: u16) -> &'static str {
    match status {
        100 => "Continue",
        200 => "OK",
        400 => "Bad Request",
        403 => "Forbidden",
        404 => "Not Found",
        407 => "Proxy Authentication Required",
        408 => "Request Timeout",
        413 => "Content Too Large",
        414 => "URI Too Long",
        431 => "Request Header Fields Too Large",
        500 => "Internal Server Error",
        502 => "Bad Gateway",
        503 => "Service Unavailable",
        504 => "Gateway Timeout",
        _ => "",
    }
}
