//! Request heads.

use std::borrow::Cow;

use bytes::Bytes;
use weir_limits::Limits;
use weir_limits::http::{CONNECT_HEAD_BYTES, HEAD_FIELDS, REQUEST_HEAD_BYTES};

use super::fields::{encode_upgrade, is_token};
use super::scan::{HeadScanner, require_complete};
use super::{Fields, Framing, HttpError};
use crate::{Authority, Target, Url, UrlError};

pub(super) const KNOWN_METHODS: [&str; 9] =
    ["GET", "POST", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT"];

/// A request method in upper case. Rules ignore case, so the origin is sent the spelling that was judged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Method(Cow<'static, str>);

/// What a client may send as a head.
#[derive(Clone, Debug, PartialEq)]
pub enum RequestHead {
    /// `CONNECT host:port`.
    Connect(Authority),
    /// Any other request.
    Request(Request),
}

/// A request without its body, whichever version of HTTP it came in.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// Never CONNECT.
    pub method: Method,
    /// Path and query.
    pub target: Target,
    /// For a target in absolute form: its authority, and whether its scheme has TLS.
    pub absolute: Option<(Authority, bool)>,
    /// End-to-end fields, with at most one Host.
    pub fields: Fields,
    /// How the body that follows is delimited.
    pub framing: Framing,
    /// The client waits for `100 Continue`.
    pub expects_continue: bool,
    /// The client asks to switch to WebSocket.
    pub websocket: bool,
    /// The other protocols that the client offers to switch to. An offer of any form of HTTP is dropped.
    pub upgrade: Option<Box<[u8]>>,
    /// The client said `TE: trailers`.
    pub accepts_trailers: bool,
    /// The client speaks HTTP/2.
    pub http2: bool,
    /// The client speaks HTTP/1.0, and can't read chunks.
    pub http10: bool,
    /// The client will send no further request.
    pub connection_close: bool,
}

impl Method {
    /// Reads a token.
    pub fn parse(text: &str) -> Result<Self, HttpError> {
        match KNOWN_METHODS.iter().find(|known| known.eq_ignore_ascii_case(text)) {
            Some(known) => Ok(Self(Cow::Borrowed(known))),
            None if is_token(text.as_bytes()) => Ok(Self(text.to_ascii_uppercase().into())),
            None => Err(HttpError::StartLine),
        }
    }

    /// The method.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether a request may be sent a second time when the first got no answer.
    pub fn is_idempotent(&self) -> bool {
        matches!(self.as_str(), "GET" | "HEAD" | "OPTIONS" | "TRACE" | "PUT" | "DELETE")
    }
}

impl RequestHead {
    /// Parses the head at the start of `input` and gives its length, or `None` while it is incomplete.
    pub fn parse(scanner: &mut HeadScanner, input: &[u8], limits: &Limits) -> Result<Option<(Self, usize)>, HttpError> {
        if input.first().is_some_and(|first| !is_token(&[*first])) {
            return Err(HttpError::StartLine);
        }
        let is_connect = input.get(..8).is_some_and(|start| start.eq_ignore_ascii_case(b"CONNECT "));
        let limit = if is_connect { CONNECT_HEAD_BYTES } else { REQUEST_HEAD_BYTES };
        let Some(block) = scanner.find_block(input, limits, limit)? else { return Ok(None) };
        limits.check(HEAD_FIELDS, block.lines.saturating_sub(1))?;
        let head = block.with_header_storage(|headers| {
            let mut parsed = httparse::Request::new(headers);
            require_complete(parsed.parse(block.bytes))?;
            let target = parsed.path.unwrap_or_default();
            if is_connect {
                return Authority::parse(target, None).map(Self::Connect).map_err(HttpError::Connect);
            }
            let method = Method::parse(parsed.method.unwrap_or_default())?;
            let fields = Fields::from_parsed(parsed.headers);
            Request::from_http1(method, target, fields, parsed.version == Some(0), limits).map(Self::Request)
        })?;
        Ok(Some((head, block.bytes.len())))
    }
}

impl Request {
    fn from_http1(
        method: Method,
        target: &str,
        mut fields: Fields,
        http10: bool,
        limits: &Limits,
    ) -> Result<Self, HttpError> {
        let hop = fields.take_hop_by_hop()?;
        let framing = match (fields.content_length()?, hop.chunked) {
            (Some(_), true) => return Err(HttpError::LengthAndTransferEncoding),
            (None, true) if http10 => return Err(HttpError::TransferEncoding),
            (None, true) => Framing::Chunked,
            (Some(length), false) => Framing::Length(length),
            (None, false) => Framing::None,
        };
        match fields.get_all("host").count() {
            1 => {}
            0 if http10 => {}
            _ => return Err(HttpError::HostCount),
        }
        let (target, absolute) = if target.starts_with(['/', '*']) {
            (Target::parse(Bytes::copy_from_slice(target.as_bytes()), limits).map_err(UrlError::from)?, None)
        } else {
            let url = Url::parse(target.as_bytes(), limits)?;
            (url.target, Some((url.authority, url.tls)))
        };
        let websocket = hop.websocket && method.as_str() == "GET" && !http10 && framing.is_empty();
        let mut request = Self::new(method, target, fields, framing);
        request.expects_continue &= !http10;
        let upgrade = if http10 { None } else { hop.upgrade };
        Ok(Self {
            absolute,
            websocket,
            upgrade,
            accepts_trailers: hop.trailers,
            http10,
            connection_close: hop.close || http10,
            ..request
        })
    }

    /// A request from fields that hold nothing hop-by-hop. Expect is taken out of them: the proxy answers it.
    pub fn new(method: Method, target: Target, mut fields: Fields, framing: Framing) -> Self {
        let expects_continue = fields.get_all("expect").any(|value| value.eq_ignore_ascii_case(b"100-continue"));
        if expects_continue {
            fields.remove("expect");
        }
        Self {
            method,
            target,
            absolute: None,
            fields,
            framing,
            expects_continue,
            websocket: false,
            upgrade: None,
            accepts_trailers: false,
            http2: false,
            http10: false,
            connection_close: false,
        }
    }

    /// Writes the head as HTTP/1.1, in origin form.
    pub fn encode(&self, out: &mut Vec<u8>) {
        for part in [self.method.as_str(), " ", self.target.as_str(), " HTTP/1.1\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        self.fields.encode(self.framing, out);
        if self.websocket {
            encode_upgrade(b"websocket", out);
        } else if let Some(protocols) = &self.upgrade {
            encode_upgrade(protocols, out);
        } else if self.accepts_trailers {
            out.extend_from_slice(b"Connection: TE\r\nTE: trailers\r\n");
        }
        out.extend_from_slice(b"\r\n");
    }
}
