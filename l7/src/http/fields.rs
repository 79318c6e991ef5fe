//! Header and trailer fields, in wire order and with the letter case that was sent.

use std::fmt;
use std::ops::Range;

use super::HttpError;
use super::body::Framing;

/// Fields that describe one connection, and so never go on to the next.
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

/// An ordered list of fields. Names are tokens and values hold no control character but tab.
#[derive(Clone, Default)]
pub struct Fields {
    bytes: Vec<u8>,
    spans: Vec<FieldSpan>,
}

#[derive(Clone)]
struct FieldSpan {
    name: Range<usize>,
    value: Range<usize>,
}

/// What a message's hop-by-hop fields said.
#[derive(Default)]
pub(super) struct HopByHop {
    pub(super) close: bool,
    pub(super) websocket: bool,
    /// Upgrade, if it names only protocols that are neither WebSocket nor another form of HTTP.
    pub(super) upgrade: Option<Box<[u8]>>,
    pub(super) trailers: bool,
    pub(super) chunked: bool,
}

impl Fields {
    pub(super) fn from_parsed(parsed: &[httparse::Header<'_>]) -> Self {
        let size = parsed.iter().map(|field| field.name.len() + field.value.len()).sum();
        let mut fields = Self { bytes: Vec::with_capacity(size), spans: Vec::with_capacity(parsed.len()) };
        for field in parsed {
            let span = fields.store(field.name, field.value);
            fields.spans.push(span);
        }
        fields
    }

    /// The memory that they take.
    pub fn heap_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.spans[..])
    }

    /// Names and values, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let name = |span: &FieldSpan| str::from_utf8(&self.bytes[span.name.clone()]).unwrap_or_default();
        self.spans.iter().map(move |span| (name(span), &self.bytes[span.value.clone()]))
    }

    /// Every value of the field `name`, whatever its case.
    pub fn get_all(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let named = move |span: &&FieldSpan| self.bytes[span.name.clone()].eq_ignore_ascii_case(name.as_bytes());
        self.spans.iter().filter(named).map(|span| &self.bytes[span.value.clone()])
    }

    /// The first value of the field `name`.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.get_all(name).next()
    }

    /// The items of a field whose values are comma-separated lists.
    pub fn list(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let items = self.get_all(name).flat_map(|value| value.split(|byte| *byte == b','));
        items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
    }

    /// Content-Type without its parameters.
    pub fn media_type(&self) -> &[u8] {
        let value = self.get("content-type").unwrap_or_default();
        value.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii()
    }

    /// Adds a field at the end. Text that would not stay one field on the wire is refused.
    pub fn append(&mut self, name: &str, value: &[u8]) -> Result<(), HttpError> {
        let span = self.store_checked(name, value)?;
        self.spans.push(span);
        Ok(())
    }

    /// Leaves `name` with this one value, where it first stood.
    pub fn set(&mut self, name: &str, value: &[u8]) -> Result<(), HttpError> {
        let span = self.store_checked(name, value)?;
        let position = self.iter().position(|(other, _)| other.eq_ignore_ascii_case(name));
        self.remove(name);
        self.spans.insert(position.unwrap_or(self.spans.len()), span);
        Ok(())
    }

    /// Removes every value of `name`.
    pub fn remove(&mut self, name: &str) {
        self.remove_if(|other| other.eq_ignore_ascii_case(name.as_bytes()));
    }

    /// Removes the fields that mean nothing beyond one connection.
    pub fn remove_hop_by_hop(&mut self) {
        self.remove_if(|name| HOP_BY_HOP.iter().any(|hop| name.eq_ignore_ascii_case(hop.as_bytes())));
    }

    /// Removes from trailers what only a head may say.
    pub fn into_trailers(mut self) -> Option<Self> {
        self.remove_hop_by_hop();
        self.remove("content-length");
        self.remove("host");
        (!self.spans.is_empty()).then_some(self)
    }

    /// The one Content-Length. Repeats are accepted only if they agree.
    pub fn content_length(&self) -> Result<Option<u64>, HttpError> {
        let mut length = None;
        for value in self.get_all("content-length") {
            let digits = str::from_utf8(value).ok().filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
            let parsed: u64 = digits.and_then(|digits| digits.parse().ok()).ok_or(HttpError::ContentLength)?;
            if *length.get_or_insert(parsed) != parsed {
                return Err(HttpError::ContentLength);
            }
        }
        Ok(length)
    }

    /// Reads the hop-by-hop fields and removes them, with any that Connection names.
    pub(super) fn take_hop_by_hop(&mut self) -> Result<HopByHop, HttpError> {
        let mut hop = HopByHop::default();
        for coding in self.get_all("transfer-encoding") {
            if std::mem::replace(&mut hop.chunked, true) || !coding.eq_ignore_ascii_case(b"chunked") {
                return Err(HttpError::TransferEncoding);
            }
        }
        let has = |field, item: &str| self.list(field).any(|other| other.eq_ignore_ascii_case(item.as_bytes()));
        hop.trailers = has("te", "trailers");
        if self.get("connection").is_some() {
            if ["host", "content-length", "transfer-encoding"].iter().any(|name| has("connection", name)) {
                return Err(HttpError::ConnectionOption);
            }
            hop.close = has("connection", "close");
            hop.websocket = has("connection", "upgrade") && has("upgrade", "websocket");
            if has("connection", "upgrade") && !self.list("upgrade").any(carries_http) {
                let protocols = self.list("upgrade").collect::<Vec<_>>().join(&b", "[..]);
                hop.upgrade = (!protocols.is_empty()).then(|| protocols.into());
            }
            let named = |span: &FieldSpan| {
                self.list("connection").any(|item| item.eq_ignore_ascii_case(&self.bytes[span.name.clone()]))
            };
            self.spans = self.spans.iter().filter(|span| !named(span)).cloned().collect();
        }
        self.remove_hop_by_hop();
        Ok(hop)
    }

    /// Writes the fields, with the ones that announce `framing` in place of any that were sent.
    pub(super) fn encode(&self, framing: Framing, out: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        let mut length = match framing {
            Framing::Length(length) => Some(digits.format(length).as_bytes()),
            _ => None,
        };
        out.reserve(self.bytes.len() + 4 * self.spans.len() + 64);
        for span in &self.spans {
            let (name, value) = (&self.bytes[span.name.clone()], &self.bytes[span.value.clone()]);
            if framing == Framing::None || !name.eq_ignore_ascii_case(b"content-length") {
                encode_field(name, value, out);
            } else if let Some(length) = length.take() {
                encode_field(name, length, out);
            }
        }
        if let Some(length) = length {
            encode_field(b"Content-Length", length, out);
        } else if framing == Framing::Chunked {
            encode_field(b"Transfer-Encoding", b"chunked", out);
        }
    }

    fn remove_if(&mut self, unwanted: impl Fn(&[u8]) -> bool) {
        self.spans.retain(|span| !unwanted(&self.bytes[span.name.clone()]));
    }

    fn store_checked(&mut self, name: &str, value: &[u8]) -> Result<FieldSpan, HttpError> {
        if !is_token(name.as_bytes()) || value.iter().any(|byte| byte.is_ascii_control() && *byte != b'\t') {
            return Err(HttpError::Field);
        }
        Ok(self.store(name, value.trim_ascii()))
    }

    fn store(&mut self, name: &str, value: &[u8]) -> FieldSpan {
        let (start, middle) = (self.bytes.len(), self.bytes.len() + name.len());
        self.bytes.extend_from_slice(name.as_bytes());
        self.bytes.extend_from_slice(value);
        FieldSpan { name: start..middle, value: middle..self.bytes.len() }
    }
}

impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

/// Shows the names alone: a value may be a secret.
impl fmt::Debug for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|(name, _)| name)).finish()
    }
}

/// Whether a switch to this protocol would carry HTTP or WebSocket past the parser. SPDY is left out: it is long gone
/// from web servers, and lives on as the transport of `kubectl exec`.
fn carries_http(protocol: &[u8]) -> bool {
    let starts = |start: &str| protocol.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start.as_bytes()));
    ["h2", "h3", "http", "tls", "websocket"].into_iter().any(starts)
}

/// Writes the fields that ask for, or agree to, a switch of protocol.
pub(super) fn encode_upgrade(protocol: &[u8], out: &mut Vec<u8>) {
    encode_field(b"Connection", b"Upgrade", out);
    encode_field(b"Upgrade", protocol, out);
}

pub(super) fn is_token(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte))
}

fn encode_field(name: &[u8], value: &[u8], out: &mut Vec<u8>) {
    for part in [name, b": ", value, b"\r\n"] {
        out.extend_from_slice(part);
    }
}
