//! This module parses and encodes the head of an HTTP/1 request, which is its request line and its
//! header fields.

use bytes::Bytes;
use weir_limits::Limits;
use weir_limits::http::{CONNECT_HEAD_BYTES, HEAD_FIELDS, REQUEST_HEAD_BYTES};

use super::error::HttpError;
use super::fields::{Fields, encode_upgrade, is_token};
use super::framing::Framing;
use super::method::Method;
use super::scan::{HeadScanner, require_complete};
use crate::ascii::starts_with_ignore_case;
use crate::host::Authority;
use crate::target::{Target, Url, UrlError};

/// The head of any HTTP/1 request that a client may send to a proxy.
#[derive(Clone, Debug, PartialEq)]
pub enum RequestHead {
    /// The request is `CONNECT host:port`.
    Connect(Authority),
    /// The request has any other method.
    Request(Request),
}

/// A request without its body. HTTP/1 and HTTP/2 requests share this type.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The method, which is never CONNECT.
    pub method: Method,
    /// The path and query.
    pub target: Target,
    /// The scheme and authority of the target, if it was an absolute URL.
    pub absolute: Option<UrlOrigin>,
    /// The end-to-end header fields, with at most one Host.
    pub fields: Fields,
    /// How the body that follows is delimited.
    pub framing: Framing,
    /// The client waits for `100 Continue` before it sends the body.
    pub expects_continue: bool,
    /// The client asks to upgrade to WebSocket.
    pub websocket: bool,
    /// The other protocols that the client offers to upgrade to. An offer of any form of HTTP is
    /// dropped.
    pub upgrade: Option<Box<[u8]>>,
    /// The client sent `TE: trailers`.
    pub accepts_trailers: bool,
    /// The request arrived over HTTP/2.
    pub http2: bool,
    /// The request arrived over HTTP/1.0, so the client cannot read a chunked response.
    pub http10: bool,
    /// The client will send no further request on this connection.
    pub connection_close: bool,
}

/// The part of an absolute URL that comes before its path.
#[derive(Clone, Debug, PartialEq)]
pub struct UrlOrigin {
    /// The host and port.
    pub authority: Authority,
    /// Whether the scheme uses TLS.
    pub tls: bool,
}

impl RequestHead {
    /// Parses the head at the start of `input`, and returns it with its length, or `None` while it
    /// is incomplete.
    pub fn parse(
        scanner: &mut HeadScanner,
        input: &[u8],
        limits: &Limits,
    ) -> Result<Option<(Self, usize)>, HttpError> {
        // Another protocol is rejected at its first byte, since it may never send a blank line.
        if input.first().is_some_and(|first| !is_token(&[*first])) {
            return Err(HttpError::StartLine);
        }

        let is_connect = starts_with_ignore_case(input, "CONNECT ");
        let limit = if is_connect {
            CONNECT_HEAD_BYTES
        } else {
            REQUEST_HEAD_BYTES
        };
        let Some(block) = scanner.find_block(input, limits, limit)? else {
            return Ok(None);
        };
        // Every line but the request line is a field.
        limits.check(HEAD_FIELDS, block.lines.saturating_sub(1))?;

        let head = block.with_header_storage(|storage| {
            let mut parsed = httparse::Request::new(storage);
            require_complete(parsed.parse(block.bytes))?;
            let target = parsed.path.unwrap_or_default();
            if is_connect {
                return Authority::parse(target, None)
                    .map(Self::Connect)
                    .map_err(HttpError::Connect);
            }
            let method = Method::parse(parsed.method.unwrap_or_default())?;
            let fields = Fields::from_parsed(parsed.headers);
            // httparse reports the minor version.
            let http10 = parsed.version == Some(0);
            Request::from_http1(method, target, fields, http10, limits).map(Self::Request)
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

        let mut absolute = None;
        let target = if target.starts_with(['/', '*']) {
            Target::parse(Bytes::copy_from_slice(target.as_bytes()), limits)
                .map_err(UrlError::from)?
        } else {
            let url = Url::parse(target.as_bytes(), limits)?;
            absolute = Some(UrlOrigin {
                authority: url.authority,
                tls: url.tls,
            });
            url.target
        };

        // HTTP/1.0 has neither upgrades nor `100 Continue`, and its connections are not kept alive.
        let request = Self::new(method, target, fields, framing);
        Ok(Self {
            absolute,
            expects_continue: request.expects_continue && !http10,
            websocket: hop.websocket
                && request.method.as_str() == "GET"
                && !http10
                && framing.is_empty(),
            upgrade: if http10 { None } else { hop.upgrade },
            accepts_trailers: hop.trailers,
            http10,
            connection_close: hop.close || http10,
            ..request
        })
    }

    /// Creates a request from end-to-end `fields`. `Expect: 100-continue` is removed, because the
    /// proxy answers it.
    pub fn new(method: Method, target: Target, mut fields: Fields, framing: Framing) -> Self {
        let expects_continue = fields
            .get_all("expect")
            .any(|value| value.eq_ignore_ascii_case(b"100-continue"));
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

    /// Appends the head to `out` as HTTP/1.1, with the target in origin form.
    pub fn encode(&self, out: &mut Vec<u8>) {
        for part in [
            self.method.as_str(),
            " ",
            self.target.as_str(),
            " HTTP/1.1\r\n",
        ] {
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
