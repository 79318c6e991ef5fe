//! This module stores HTTP header and trailer fields, in the order and the letter case in which
//! they were sent.

use std::fmt;
use std::ops::Range;

use super::error::HttpError;
use super::framing::Framing;
use crate::ascii::starts_with_ignore_case;

/// These fields describe a single connection, so they are never forwarded.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// An encoded field has `: ` and CRLF in addition to its name and value.
const FIELD_OVERHEAD_BYTES: usize = 4;
/// This much is reserved for the framing and connection fields that encoding adds.
const ADDED_FIELDS_BYTES: usize = 64;

/// An ordered list of header or trailer fields.
///
/// Names are tokens, and values have no control character except tab. Lookups ignore the case of
/// the name.
#[derive(Clone, Default)]
pub struct Fields {
    /// All names and values, one after another. Removing a field leaves its bytes here.
    bytes: Vec<u8>,
    spans: Vec<FieldSpan>,
}

/// The position of one field in [`Fields::bytes`].
#[derive(Clone)]
struct FieldSpan {
    name: Range<usize>,
    value: Range<usize>,
}

/// The meaning of a message's hop-by-hop fields, which is kept after the fields themselves are
/// removed.
#[derive(Default)]
pub(super) struct HopByHop {
    /// The message has `Connection: close`.
    pub(super) close: bool,
    /// The message has `Connection: upgrade` and `Upgrade: websocket`.
    pub(super) websocket: bool,
    /// The value of Upgrade, if it names only protocols that are neither WebSocket nor another form
    /// of HTTP.
    pub(super) upgrade: Option<Box<[u8]>>,
    /// The message has `TE: trailers`.
    pub(super) trailers: bool,
    /// The message has `Transfer-Encoding: chunked`.
    pub(super) chunked: bool,
}

impl Fields {
    /// Copies the fields that httparse has parsed and validated.
    pub(super) fn from_parsed(parsed: &[httparse::Header<'_>]) -> Self {
        let size = parsed
            .iter()
            .map(|field| field.name.len() + field.value.len())
            .sum();
        let mut fields = Self {
            bytes: Vec::with_capacity(size),
            spans: Vec::with_capacity(parsed.len()),
        };
        for field in parsed {
            let span = fields.store(field.name, field.value);
            fields.spans.push(span);
        }
        fields
    }

    /// Returns the memory that the fields take on the heap.
    pub fn heap_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.spans[..])
    }

    /// Returns the names and values, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let name =
            |span: &FieldSpan| str::from_utf8(&self.bytes[span.name.clone()]).unwrap_or_default();
        self.spans
            .iter()
            .map(move |span| (name(span), &self.bytes[span.value.clone()]))
    }

    /// Returns every value of the field `name`.
    pub fn get_all(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let has_name = move |span: &&FieldSpan| {
            self.bytes[span.name.clone()].eq_ignore_ascii_case(name.as_bytes())
        };
        self.spans
            .iter()
            .filter(has_name)
            .map(|span| &self.bytes[span.value.clone()])
    }

    /// Returns the first value of the field `name`.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.get_all(name).next()
    }

    /// Returns the non-empty items of a field whose values are comma-separated lists.
    pub fn list(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let items = self
            .get_all(name)
            .flat_map(|value| value.split(|byte| *byte == b','));
        items
            .map(<[u8]>::trim_ascii)
            .filter(|item| !item.is_empty())
    }

    /// Returns Content-Type without its parameters, or an empty slice if there is none.
    pub fn media_type(&self) -> &[u8] {
        let value = self.get("content-type").unwrap_or_default();
        value
            .split(|byte| *byte == b';')
            .next()
            .unwrap_or_default()
            .trim_ascii()
    }

    /// Returns whether Content-Encoding names any coding other than `identity`.
    pub(crate) fn has_content_encoding(&self) -> bool {
        self.list("content-encoding")
            .any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
    }

    /// Adds a field at the end. Rejects a name or value that would not stay a single field when it
    /// is encoded.
    pub fn append(&mut self, name: &str, value: &[u8]) -> Result<(), HttpError> {
        let span = self.store_checked(name, value)?;
        self.spans.push(span);
        Ok(())
    }

    /// Replaces every value of the field `name` with `value`, at the position of the first, or else
    /// at the end.
    pub fn set(&mut self, name: &str, value: &[u8]) -> Result<(), HttpError> {
        let span = self.store_checked(name, value)?;
        let position = self
            .iter()
            .position(|(other, _)| other.eq_ignore_ascii_case(name));
        self.remove(name);
        self.spans
            .insert(position.unwrap_or(self.spans.len()), span);
        Ok(())
    }

    /// Removes every value of the field `name`.
    pub fn remove(&mut self, name: &str) {
        self.remove_if(|other| other.eq_ignore_ascii_case(name.as_bytes()));
    }

    /// Removes the standard hop-by-hop fields.
    pub fn remove_hop_by_hop(&mut self) {
        self.remove_if(|name| {
            HOP_BY_HOP
                .iter()
                .any(|hop| name.eq_ignore_ascii_case(hop.as_bytes()))
        });
    }

    /// Removes the fields that are allowed only in a head, and returns the rest, or `None` if none
    /// remain.
    pub fn into_trailers(mut self) -> Option<Self> {
        self.remove_hop_by_hop();
        self.remove("content-length");
        self.remove("host");
        if self.spans.is_empty() {
            None
        } else {
            Some(self)
        }
    }

    /// Returns the value of Content-Length. The field may be repeated only with the same value.
    pub fn content_length(&self) -> Result<Option<u64>, HttpError> {
        let mut length = None;
        for value in self.get_all("content-length") {
            let parsed = parse_decimal(value).ok_or(HttpError::ContentLength)?;
            if length.is_some_and(|earlier| earlier != parsed) {
                return Err(HttpError::ContentLength);
            }
            length = Some(parsed);
        }
        Ok(length)
    }

    /// Interprets the hop-by-hop fields, and removes them together with any field that Connection
    /// names.
    pub(super) fn take_hop_by_hop(&mut self) -> Result<HopByHop, HttpError> {
        let mut hop = HopByHop {
            trailers: self.list_contains("te", b"trailers"),
            ..HopByHop::default()
        };
        for coding in self.get_all("transfer-encoding") {
            if hop.chunked || !coding.eq_ignore_ascii_case(b"chunked") {
                return Err(HttpError::TransferEncoding);
            }
            hop.chunked = true;
        }

        if self.get("connection").is_some() {
            let in_connection = |option: &[u8]| self.list_contains("connection", option);
            // Removing one of these fields would change where the request goes, or where its body
            // ends.
            if in_connection(b"host")
                || in_connection(b"content-length")
                || in_connection(b"transfer-encoding")
            {
                return Err(HttpError::ConnectionOption);
            }

            hop.close = in_connection(b"close");
            if in_connection(b"upgrade") {
                hop.websocket = self.list_contains("upgrade", b"websocket");
                hop.upgrade = self.non_http_upgrade();
            }
            let kept = self
                .spans
                .iter()
                .filter(|span| !in_connection(&self.bytes[span.name.clone()]));
            self.spans = kept.cloned().collect();
        }

        self.remove_hop_by_hop();
        Ok(hop)
    }

    /// Appends the fields to `out`, with the fields that announce `framing` in place of any that
    /// were received.
    pub(super) fn encode(&self, framing: Framing, out: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        let mut unwritten_length = match framing {
            Framing::Length(length) => Some(digits.format(length).as_bytes()),
            _ => None,
        };

        out.reserve(
            self.bytes.len() + FIELD_OVERHEAD_BYTES * self.spans.len() + ADDED_FIELDS_BYTES,
        );
        for span in &self.spans {
            let name = &self.bytes[span.name.clone()];
            // A message without a body, such as the response to HEAD, keeps the Content-Length that
            // it came with.
            if framing == Framing::None || !name.eq_ignore_ascii_case(b"content-length") {
                encode_field(name, &self.bytes[span.value.clone()], out);
            } else if let Some(length) = unwritten_length.take() {
                encode_field(name, length, out);
            }
        }

        if let Some(length) = unwritten_length {
            encode_field(b"Content-Length", length, out);
        } else if framing == Framing::Chunked {
            encode_field(b"Transfer-Encoding", b"chunked", out);
        }
    }

    fn list_contains(&self, name: &str, item: &[u8]) -> bool {
        self.list(name)
            .any(|other| other.eq_ignore_ascii_case(item))
    }

    /// Returns the protocols that Upgrade names, unless there are none, or one of them could carry
    /// HTTP.
    fn non_http_upgrade(&self) -> Option<Box<[u8]>> {
        if self.list("upgrade").any(carries_http) {
            return None;
        }
        let protocols = self.list("upgrade").collect::<Vec<_>>().join(&b", "[..]);
        if protocols.is_empty() {
            None
        } else {
            Some(protocols.into())
        }
    }

    fn remove_if(&mut self, unwanted: impl Fn(&[u8]) -> bool) {
        self.spans
            .retain(|span| !unwanted(&self.bytes[span.name.clone()]));
    }

    fn store_checked(&mut self, name: &str, value: &[u8]) -> Result<FieldSpan, HttpError> {
        if !is_token(name.as_bytes())
            || value
                .iter()
                .any(|byte| byte.is_ascii_control() && *byte != b'\t')
        {
            return Err(HttpError::Field);
        }
        Ok(self.store(name, value.trim_ascii()))
    }

    fn store(&mut self, name: &str, value: &[u8]) -> FieldSpan {
        let name_start = self.bytes.len();
        self.bytes.extend_from_slice(name.as_bytes());
        let value_start = self.bytes.len();
        self.bytes.extend_from_slice(value);
        FieldSpan {
            name: name_start..value_start,
            value: value_start..self.bytes.len(),
        }
    }
}

impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

/// Shows only the names, because a value may be a secret.
impl fmt::Debug for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.iter().map(|(name, _)| name))
            .finish()
    }
}

/// Returns whether an upgrade to this protocol would carry HTTP or WebSocket past the parser.
///
/// SPDY is left out, because web servers no longer speak it, while `kubectl exec` still uses it as
/// a transport.
fn carries_http(protocol: &[u8]) -> bool {
    ["h2", "h3", "http", "tls", "websocket"]
        .into_iter()
        .any(|prefix| starts_with_ignore_case(protocol, prefix))
}

/// Parses a number made only of digits. `str::parse` alone would also accept a leading `+`.
fn parse_decimal(digits: &[u8]) -> Option<u64> {
    if !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Appends the fields that request or accept an upgrade to `protocol`.
pub(super) fn encode_upgrade(protocol: &[u8], out: &mut Vec<u8>) {
    encode_field(b"Connection", b"Upgrade", out);
    encode_field(b"Upgrade", protocol, out);
}

/// Returns whether `text` is a token (RFC 9110, section 5.6.2), as a method or a field name must
/// be.
pub(super) fn is_token(text: &[u8]) -> bool {
    !text.is_empty()
        && text
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte))
}

fn encode_field(name: &[u8], value: &[u8], out: &mut Vec<u8>) {
    for part in [name, b": ", value, b"\r\n"] {
        out.extend_from_slice(part);
    }
}
