//! Redaction of secrets from responses, in case an upstream server echoes one back to the sandbox.
//!
//! [`Redactor`] handles an HTTP response, and [`frames`] handles a WebSocket. Both search with
//! [`stream`], which replaces each [`pattern`] in text that arrives in chunks.

mod decode;
pub(crate) mod frames;
pub(crate) mod pattern;
mod stream;

use weir_l7::http::{Fields, Framing, Response};
use weir_limits::Limits;

use self::decode::ContentDecoder;
use self::pattern::RedactionPattern;
use self::stream::{ReplacementMode, StreamRedactor};
use crate::error::CredentialError;

/// The endings of the media types that count as text, apart from `text/*`.
const TEXT_TYPE_SUFFIXES: [&str; 9] = [
    "json",
    "jsonl",
    "json-seq",
    "xml",
    "yaml",
    "javascript",
    "graphql",
    "urlencoded",
    "message/http",
];

const PARTIAL_CONTENT: u16 = 206;

/// Redacts one HTTP response: first its head, then its body as it streams, and then its trailers.
pub struct Redactor {
    patterns: Vec<RedactionPattern>,
    /// Whether a successful response is a stored object, which must keep its length and encoding.
    is_object_store: bool,
    /// The search of the body. It is set once a head has announced a body that can be redacted.
    body: Option<StreamRedactor>,
    /// The decoder of a compressed body.
    decoder: Option<ContentDecoder>,
}

impl Redactor {
    /// The memory that decoding a compressed response takes: a 32 KiB window, and the inflater's
    /// tables.
    pub const INFLATER_BYTES: usize = 64 * 1024;

    /// Creates a redactor for a response whose head has not arrived yet.
    pub(crate) fn new(patterns: Vec<RedactionPattern>, is_object_store: bool) -> Self {
        Self {
            patterns,
            is_object_store,
            body: None,
            decoder: None,
        }
    }

    /// Returns the most bytes of a body that are buffered while they could be the start of a
    /// secret.
    pub fn max_buffered_bytes(&self) -> usize {
        let encodings = self
            .patterns
            .iter()
            .flat_map(|pattern| pattern.secret.encodings());
        encodings
            .map(|encoding| encoding.needle().len())
            .max()
            .unwrap_or(0)
    }

    /// Returns a redacted copy of headers or trailers. A field whose name contains a secret is left
    /// out.
    pub fn redact_fields(&self, fields: &Fields) -> Fields {
        let mut redacted = Fields::default();
        for (name, value) in fields.iter() {
            if self.contains_secret(name.as_bytes()) {
                continue;
            }
            let value = StreamRedactor::redact_all(ReplacementMode::Text, &self.patterns, value);
            // This cannot fail: the field was valid before, and the replacements are printable.
            let _ = redacted.append(name, &value);
        }
        redacted
    }

    /// Returns a redacted copy of the head. If a body follows, this also decides how it is
    /// redacted, and adjusts the head's length and encoding to match.
    pub fn redact_head(&mut self, response: &Response) -> Result<Response, CredentialError> {
        let mut head = response.clone();
        if head.fields.iter().any(|(name, value)| {
            self.contains_secret(name.as_bytes()) || self.contains_secret(value)
        }) {
            head.fields = self.redact_fields(&response.fields);
        }
        if self.contains_secret(head.reason().as_bytes()) {
            head.reset_reason();
        }
        if !head.framing.is_empty() {
            self.prepare_body(response, &mut head)?;
        }
        Ok(head)
    }

    /// Chooses how the body is redacted, and adjusts `head` to match. It may leave the body to pass
    /// unchanged.
    fn prepare_body(
        &mut self,
        original: &Response,
        head: &mut Response,
    ) -> Result<(), CredentialError> {
        let is_success = (200..300).contains(&head.status);
        let is_object = self.is_object_store && is_success;
        let must_keep_length = is_object || head.status == PARTIAL_CONTENT;
        let is_text = is_text(&head.fields);

        let mut codings = original
            .fields
            .list("content-encoding")
            .filter(|coding| !coding.eq_ignore_ascii_case(b"identity"));
        if let Some(coding) = codings.next() {
            // A file that is stored compressed must arrive unchanged, or its checksum and its
            // ranges would be wrong.
            if is_object || (is_success && !is_text) {
                return Ok(());
            }
            // Decoding changes the length, and only a single coding is supported.
            if must_keep_length || codings.next().is_some() {
                return Err(CredentialError::UnsupportedEncoding);
            }
            self.decoder = Some(ContentDecoder::new(coding)?);
            head.fields.remove("content-encoding");
        }

        let has_length = matches!(head.framing, Framing::Length(_));
        let mode = if is_text && !must_keep_length {
            ReplacementMode::Text
        } else if !is_text && !has_length {
            ReplacementMode::BinaryStream
        } else {
            ReplacementMode::SameLength
        };
        let length_may_change = mode == ReplacementMode::Text || self.decoder.is_some();
        if has_length && length_may_change {
            head.fields.remove("content-length");
            head.framing = Framing::Chunked;
        }
        self.body = Some(StreamRedactor::new(mode));
        Ok(())
    }

    /// Returns whether the body must be passed through [`Redactor::redact_body`].
    pub fn redacts_body(&self) -> bool {
        self.body.is_some()
    }

    /// Returns whether the body is decompressed too, which takes [`Redactor::INFLATER_BYTES`] of
    /// memory.
    pub fn inflates(&self) -> bool {
        self.decoder.is_some()
    }

    /// Redacts up to `max_bytes` of decoded body into `out`, and advances `data` past the input
    /// that was used. Returns whether another call may produce more output.
    pub fn redact_body(
        &mut self,
        data: &mut &[u8],
        max_bytes: usize,
        out: &mut Vec<u8>,
        limits: &Limits,
    ) -> Result<bool, CredentialError> {
        let Some(body) = &mut self.body else {
            return Ok(false);
        };
        match &mut self.decoder {
            Some(decoder) => {
                let decoded = decoder.decode(data, max_bytes, limits)?;
                body.push(&self.patterns, &decoded, out);
                Ok(!data.is_empty() || decoded.len() == max_bytes)
            }
            None => {
                let (chunk, rest) = data.split_at(max_bytes.min(data.len()));
                body.push(&self.patterns, chunk, out);
                *data = rest;
                Ok(!rest.is_empty())
            }
        }
    }

    /// Writes the bytes that are still buffered to `out`, at the end of the body. Fails if a
    /// compressed body was cut off.
    pub fn finish(&mut self, out: &mut Vec<u8>) -> Result<(), CredentialError> {
        if self
            .decoder
            .as_ref()
            .is_some_and(|decoder| !decoder.is_complete())
        {
            return Err(CredentialError::UnsupportedEncoding);
        }
        if let Some(body) = &mut self.body {
            body.push_last(&self.patterns, &[], out);
        }
        Ok(())
    }

    fn contains_secret(&self, text: &[u8]) -> bool {
        self.patterns
            .iter()
            .any(|pattern| pattern.secret.occurs_in(text))
    }
}

/// Returns whether the body is text, whose length may safely change. A body without a type counts
/// as text.
fn is_text(fields: &Fields) -> bool {
    let media_type = fields.media_type().to_ascii_lowercase();
    if media_type.is_empty() || media_type.starts_with(b"text/") {
        return true;
    }
    // gRPC and Connect put each message's length in front of it, even when the message is JSON.
    if media_type.starts_with(b"application/grpc")
        || media_type.starts_with(b"application/connect+")
    {
        return false;
    }
    media_type.starts_with(b"application/x-amz-json")
        || TEXT_TYPE_SUFFIXES
            .iter()
            .any(|suffix| media_type.ends_with(suffix.as_bytes()))
}
