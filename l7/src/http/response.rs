//! Response heads.

use std::borrow::Cow;

use weir_limits::Limits;
use weir_limits::http::{HEAD_FIELDS, RESPONSE_HEAD_BYTES};

use super::fields::encode_upgrade;
use super::scan::{HeadScanner, require_complete};
use super::{Fields, Framing, HttpError, Method};

/// Bodies of these types are read as they come, and may be silent for long.
const STREAMING_MEDIA_TYPES: [&str; 5] =
    ["text/event-stream", "application/x-ndjson", "application/ndjson", "application/jsonl", "application/json-seq"];

/// A response without its body, whichever version of HTTP it came in.
#[derive(Clone, Debug, PartialEq)]
pub struct Response {
    /// From 100 to 999.
    pub status: u16,
    reason: Cow<'static, str>,
    /// End-to-end fields.
    pub fields: Fields,
    /// How the body that follows is delimited.
    pub framing: Framing,
    /// The origin agrees to switch to WebSocket.
    pub websocket: bool,
    /// The other protocol that the origin agrees to switch to, which is no form of HTTP.
    pub upgrade: Option<Box<[u8]>>,
    /// The connection can carry no further request.
    pub connection_close: bool,
}

impl Response {
    /// A response of the proxy's own, or one that came without a reason phrase.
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

    /// Parses the head of the answer to `method` and gives its length, or `None` while it is incomplete.
    pub fn parse(
        scanner: &mut HeadScanner,
        input: &[u8],
        method: &Method,
        limits: &Limits,
    ) -> Result<Option<(Self, usize)>, HttpError> {
        if input.first().is_some_and(|first| *first != b'H') {
            return Err(HttpError::StartLine);
        }
        let Some(block) = scanner.find_block(input, limits, RESPONSE_HEAD_BYTES)? else { return Ok(None) };
        limits.check(HEAD_FIELDS, block.lines.saturating_sub(1))?;
        block.with_header_storage(|headers| {
            let mut parsed = httparse::Response::new(headers);
            require_complete(parsed.parse(block.bytes))?;
            let status = parsed.code.filter(|status| *status >= 100).ok_or(HttpError::StartLine)?;
            let mut fields = Fields::from_parsed(parsed.headers);
            let (hop, length) = (fields.take_hop_by_hop()?, fields.content_length()?);
            let framing = match (length, hop.chunked) {
                _ if Self::is_bodiless(status, method) => Framing::None,
                (Some(_), true) => return Err(HttpError::LengthAndTransferEncoding),
                (None, true) => Framing::Chunked,
                (Some(length), false) => Framing::Length(length),
                (None, false) => Framing::UntilClose,
            };
            let reason = match parsed.reason.unwrap_or_default() {
                canonical if canonical == canonical_reason(status) => Cow::Borrowed(canonical_reason(status)),
                other => Cow::Owned(other.to_owned()),
            };
            let connection_close = hop.close || parsed.version == Some(0) || framing == Framing::UntilClose;
            let websocket = hop.websocket && status == 101;
            let upgrade = if status == 101 { hop.upgrade } else { None };
            Ok(Some((
                Self { status, reason, fields, framing, websocket, upgrade, connection_close },
                block.bytes.len(),
            )))
        })
    }

    /// The reason phrase.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Puts the usual phrase for its status in place of the origin's.
    pub fn reset_reason(&mut self) {
        self.reason = canonical_reason(self.status).into();
    }

    /// Whether no body follows such a response, whatever its fields say.
    pub fn is_bodiless(status: u16, method: &Method) -> bool {
        matches!(status, ..200 | 204 | 304) || method.as_str() == "HEAD"
    }

    /// Whether the body is a stream of events or lines.
    pub fn is_streaming(&self) -> bool {
        let media_type = self.fields.media_type();
        STREAMING_MEDIA_TYPES.iter().any(|stream| media_type.eq_ignore_ascii_case(stream.as_bytes()))
    }

    /// Writes the head as HTTP/1.1, for a body that will be sent with `framing`.
    pub fn encode(&self, framing: Framing, close: bool, out: &mut Vec<u8>) {
        for part in ["HTTP/1.1 ", itoa::Buffer::new().format(self.status), " ", &self.reason, "\r\n"] {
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
