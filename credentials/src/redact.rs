//! Taking secrets out of a reply: its fields and its body.

mod decode;
mod frames;
mod stream;

use weir_l7::http::{Fields, Framing, Response};
use weir_limits::Limits;

use self::decode::Inflater;
pub use self::frames::FrameRedactor;
use self::stream::{Mode, Stream};
use crate::error::CredentialError;
use crate::secret::Echo;

/// A type is text if it is `text/*`, or its name ends in one of these.
const TEXT_ENDINGS: [&str; 9] =
    ["json", "jsonl", "json-seq", "xml", "yaml", "javascript", "graphql", "urlencoded", "message/http"];

/// The scrubbing of one reply.
pub struct Redactor {
    echoes: Vec<Echo>,
    stored: bool,
    /// Set once a head has announced a body.
    stream: Option<Stream>,
    inflater: Option<Inflater>,
}

impl Redactor {
    /// What decoding a compressed reply holds: a 32 KiB window, and tables.
    pub const INFLATER_BYTES: usize = 64 * 1024;

    pub(crate) fn new(echoes: Vec<Echo>, stored: bool) -> Self {
        Self { echoes, stored, stream: None, inflater: None }
    }

    /// The most that it holds back of a body.
    pub fn max_buffered_bytes(&self) -> usize {
        self.echoes.iter().flat_map(|echo| echo.secret.forms()).map(|form| form.needle().len()).max().unwrap_or(0)
    }

    /// Header or trailer fields as the sandbox may see them. One whose name gives a secret away is left out.
    pub fn redact_fields(&self, redact_fields: &Fields) -> Fields {
        let mut clean = Fields::default();
        for (name, value) in redact_fields.iter().filter(|(name, _)| !self.is_in(name.as_bytes())) {
            let mut scrubbed = Vec::new();
            Stream::new(Mode::Text).push(&self.echoes, value, true, &mut scrubbed);
            // It was a field before, and what has been put into it is printable.
            let _ = clean.append(name, &scrubbed);
        }
        clean
    }

    /// The head as the sandbox may see it. A final one also decides what is done with the body.
    pub fn redact_head(&mut self, response: &Response) -> Result<Response, CredentialError> {
        let mut head = response.clone();
        if head.fields.iter().any(|(name, value)| self.is_in(name.as_bytes()) || self.is_in(value)) {
            head.fields = self.redact_fields(&response.fields);
        }
        if self.is_in(head.reason().as_bytes()) {
            head.reset_reason();
        }
        if head.framing.is_empty() {
            return Ok(head);
        }
        let is_success = (200..300).contains(&head.status);
        let is_object = self.stored && is_success;
        let keeps_length = is_object || head.status == 206;
        let mut codings = response.fields.list("content-encoding").filter(|c| !c.eq_ignore_ascii_case(b"identity"));
        match (codings.next(), codings.next()) {
            (None, _) => {}
            // A file that is stored compressed must arrive as it is, or its checksum and its ranges would be wrong.
            _ if is_object || (is_success && !is_text(&head.fields)) => return Ok(head),
            (Some(coding), None) if !keeps_length => {
                self.inflater = Some(Inflater::new(coding).ok_or(CredentialError::UnsupportedEncoding)?);
                head.fields.remove("content-encoding");
            }
            _ => return Err(CredentialError::UnsupportedEncoding),
        }
        let has_length = matches!(head.framing, Framing::Length(_));
        let mode = match is_text(&head.fields) {
            true if !keeps_length => Mode::Text,
            false if !has_length => Mode::BinaryStream,
            _ => Mode::SameLength,
        };
        if has_length && (mode == Mode::Text || self.inflater.is_some()) {
            head.fields.remove("content-length");
            head.framing = Framing::Chunked;
        }
        self.stream = Some(Stream::new(mode));
        Ok(head)
    }

    /// Whether the body has to go through [`Redactor::step`].
    pub fn redacts_body(&self) -> bool {
        self.stream.is_some()
    }

    /// Whether it is decoded as well.
    pub fn inflates(&self) -> bool {
        self.inflater.is_some()
    }

    /// Scrubs up to `most` bytes from the start of `data` into `out`, and says whether there may be more.
    pub fn redact_body(
        &mut self,
        data: &mut &[u8],
        most: usize,
        out: &mut Vec<u8>,
        limits: &Limits,
    ) -> Result<bool, CredentialError> {
        let Some(stream) = &mut self.stream else { return Ok(false) };
        let Some(inflater) = &mut self.inflater else {
            let step;
            (step, *data) = data.split_at(most.min(data.len()));
            stream.push(&self.echoes, step, false, out);
            return Ok(!data.is_empty());
        };
        let text = inflater.step(data, most, limits)?;
        stream.push(&self.echoes, &text, false, out);
        Ok(!data.is_empty() || text.len() == most)
    }

    /// At the body's end, gives up what was held back.
    pub fn finish(&mut self, out: &mut Vec<u8>) -> Result<(), CredentialError> {
        if self.inflater.as_ref().is_some_and(|inflater| !inflater.is_whole()) {
            return Err(CredentialError::UnsupportedEncoding);
        }
        self.stream.iter_mut().for_each(|stream| stream.push(&self.echoes, &[], true, out));
        Ok(())
    }

    fn is_in(&self, text: &[u8]) -> bool {
        self.echoes.iter().flat_map(|echo| echo.secret.forms()).any(|form| form.find(text).is_some())
    }
}

/// A body without a type may be anything, and so counts.
fn is_text(fields: &Fields) -> bool {
    let kind = fields.media_type().to_ascii_lowercase();
    // gRPC and its relatives put each message's length in front of it, whatever its encoding.
    let is_framed = kind.starts_with(b"application/grpc") || kind.starts_with(b"application/connect+");
    let is_named =
        TEXT_ENDINGS.iter().any(|end| kind.ends_with(end.as_bytes())) || kind.starts_with(b"application/x-amz-json");
    kind.is_empty() || kind.starts_with(b"text/") || (is_named && !is_framed)
}
