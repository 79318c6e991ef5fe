//! Replaces secrets in text that arrives in chunks, including a secret that is split between
//! chunks.

use std::cmp::Reverse;

use super::pattern::RedactionPattern;
use crate::secret::EncodedSecret;

/// In a binary stream, a suffix of up to this many bytes is forwarded at once, even if it could
/// start a secret.
const MAX_EAGER_SUFFIX_BYTES: usize = 3;

/// The way in which a secret is replaced.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum ReplacementMode {
    /// The secret becomes its placeholder (the text that the sandbox knows it by), so the length of
    /// the text may change.
    #[default]
    Text,
    /// The placeholder is truncated or padded to the secret's length, so that lengths and offsets
    /// stay correct.
    SameLength,
    /// This is like `SameLength`, for a client that may wait for the last byte of one message
    /// before it sends the next, as in gRPC. One message in 256 ends in a secret's first byte, and
    /// buffering that byte would stall the call for good. So a short suffix is forwarded at once.
    BinaryStream,
}

/// Whether more of the stream follows a chunk.
#[derive(Clone, Copy, PartialEq)]
enum ChunkPosition {
    MoreFollows,
    Last,
}

/// A streaming search and replace. It buffers only a suffix that could be the start of a secret.
#[derive(Default)]
pub(super) struct StreamRedactor {
    mode: ReplacementMode,
    /// The suffix of the input so far that could be the start of a secret.
    pending: Vec<u8>,
    /// The number of bytes at the start of `pending` that [`ReplacementMode::BinaryStream`] has
    /// forwarded already.
    forwarded: usize,
}

/// The next occurrence of one encoding of a secret.
struct SecretMatch<'a> {
    start: usize,
    encoding: &'a EncodedSecret,
    replacement: &'a str,
}

impl StreamRedactor {
    /// Creates a redactor for a new stream.
    pub(super) fn new(mode: ReplacementMode) -> Self {
        Self {
            mode,
            ..Self::default()
        }
    }

    /// Returns a redacted copy of `text`, which is complete.
    pub(super) fn redact_all(
        mode: ReplacementMode,
        patterns: &[RedactionPattern],
        text: &[u8],
    ) -> Vec<u8> {
        let mut redacted = Vec::new();
        Self::new(mode).push_last(patterns, text, &mut redacted);
        redacted
    }

    /// Redacts the next chunk into `out`.
    pub(super) fn push(&mut self, patterns: &[RedactionPattern], chunk: &[u8], out: &mut Vec<u8>) {
        self.push_chunk(patterns, chunk, ChunkPosition::MoreFollows, out);
    }

    /// Redacts the last chunk into `out`, and flushes whatever is buffered.
    pub(super) fn push_last(
        &mut self,
        patterns: &[RedactionPattern],
        chunk: &[u8],
        out: &mut Vec<u8>,
    ) {
        self.push_chunk(patterns, chunk, ChunkPosition::Last, out);
    }

    fn push_chunk(
        &mut self,
        patterns: &[RedactionPattern],
        chunk: &[u8],
        position: ChunkPosition,
        out: &mut Vec<u8>,
    ) {
        let output_start = out.len();
        self.replace_secrets(patterns, chunk, position, out);

        // The output starts with the old `pending`, and the bytes of it that were forwarded must
        // not be sent twice.
        let repeated = self.forwarded.min(out.len() - output_start);
        out.drain(output_start..output_start + repeated);
        self.forwarded -= repeated;

        if self.mode == ReplacementMode::BinaryStream
            && self.pending.len() <= MAX_EAGER_SUFFIX_BYTES
        {
            out.extend_from_slice(&self.pending[self.forwarded..]);
            self.forwarded = self.pending.len();
        }
    }

    /// Redacts `pending` followed by `chunk`, and leaves the suffix that is still undecided in
    /// `pending`.
    ///
    /// The result does not depend on where the text is split. Of two matches, the earlier wins, and
    /// then the longer.
    fn replace_secrets(
        &mut self,
        patterns: &[RedactionPattern],
        chunk: &[u8],
        position: ChunkPosition,
        out: &mut Vec<u8>,
    ) {
        let mut joined = std::mem::take(&mut self.pending);
        let text = if joined.is_empty() {
            chunk
        } else {
            joined.extend_from_slice(chunk);
            &joined
        };
        // This returns where the suffix starts that could still become a secret. After the last
        // chunk, none can.
        let undecided_from = |from: usize| match position {
            ChunkPosition::MoreFollows => find_partial_match(patterns, text, from),
            ChunkPosition::Last => text.len(),
        };

        let mut matches = first_matches(patterns, text);
        let mut copied = 0;
        let mut undecided = undecided_from(0);
        loop {
            let decided = matches.iter().filter(|found| found.start < undecided);
            let Some(found) =
                decided.min_by_key(|found| (found.start, Reverse(found.encoding.needle().len())))
            else {
                break;
            };
            let secret_length = found.encoding.needle().len();
            out.extend_from_slice(&text[copied..found.start]);
            let same_length_end = out.len() + secret_length;
            out.extend_from_slice(found.replacement.as_bytes());
            if self.mode != ReplacementMode::Text {
                out.resize(same_length_end, b'*');
            }

            copied = found.start + secret_length;
            if undecided < copied {
                undecided = undecided_from(copied);
            }
            matches.retain_mut(|found| found.advance_to(text, copied));
        }
        out.extend_from_slice(&text[copied..undecided]);
        self.pending = text[undecided..].to_vec();
    }
}

impl SecretMatch<'_> {
    /// Moves to the first occurrence at or after `from`. Returns false if there is none.
    fn advance_to(&mut self, text: &[u8], from: usize) -> bool {
        if self.start >= from {
            return true;
        }
        let Some(offset) = self.encoding.find(&text[from..]) else {
            return false;
        };
        self.start = from + offset;
        true
    }
}

/// Returns the first occurrence in `text` of each encoding of each secret.
fn first_matches<'a>(patterns: &'a [RedactionPattern], text: &[u8]) -> Vec<SecretMatch<'a>> {
    let mut matches = Vec::new();
    for pattern in patterns {
        for encoding in pattern.secret.encodings() {
            if let Some(start) = encoding.find(text) {
                matches.push(SecretMatch {
                    start,
                    encoding,
                    replacement: &pattern.replacement,
                });
            }
        }
    }
    matches
}

/// Returns the start of the longest suffix of `text[from..]` that more input could complete into a
/// secret. Returns the length of `text` if there is no such suffix.
fn find_partial_match(patterns: &[RedactionPattern], text: &[u8], from: usize) -> usize {
    let encodings = patterns
        .iter()
        .flat_map(|pattern| pattern.secret.encodings());
    let offsets = encodings.filter_map(|encoding| find_truncated(&text[from..], encoding.needle()));
    offsets.min().map_or(text.len(), |offset| from + offset)
}

/// Returns the start of the longest suffix of `text` that is a proper prefix of `needle`.
fn find_truncated(text: &[u8], needle: &[u8]) -> Option<usize> {
    let earliest = (text.len() + 1).saturating_sub(needle.len());
    let mut candidates =
        memchr::memchr_iter(*needle.first()?, &text[earliest..]).map(|offset| earliest + offset);
    candidates.find(|&start| needle.starts_with(&text[start..]))
}
