//! [`SecretMask`]: the bytes of a payload that are to be redacted.

use std::ops::Range;

/// The text that replaces each secret.
pub(super) const REDACTED: &[u8] = b"[REDACTED]";

const WORD_BITS: usize = u64::BITS as usize;

/// A bitmap with one bit for each byte of a payload. Its size does not depend on the number of
/// matches, and matches that overlap or touch merge into one run.
#[derive(Default)]
pub(super) struct SecretMask(Vec<u64>);

impl SecretMask {
    /// Marks the bytes in `range`. Returns false if all of them were marked already.
    pub(super) fn mark(&mut self, range: Range<usize>) -> bool {
        self.0
            .resize(self.0.len().max(range.end.div_ceil(WORD_BITS)), 0);
        let is_new = range.clone().any(|position| !self.is_marked(position));
        for position in range {
            self.0[position / WORD_BITS] |= 1 << (position % WORD_BITS);
        }
        is_new
    }

    /// Returns the length that [`SecretMask::redact`] gives to a text of `length` bytes.
    pub(super) fn redacted_length(&self, length: usize) -> usize {
        self.runs()
            .fold(length, |length, run| length + REDACTED.len() - run.len())
    }

    /// Returns `text` with [`REDACTED`] in place of each run of marked bytes. `redacted_length` is
    /// the result's length.
    pub(super) fn redact(&self, text: &[u8], redacted_length: usize) -> Vec<u8> {
        let mut redacted = Vec::with_capacity(redacted_length);
        let mut copied = 0;
        for run in self.runs() {
            redacted.extend_from_slice(&text[copied..run.start]);
            redacted.extend_from_slice(REDACTED);
            copied = run.end;
        }
        redacted.extend_from_slice(&text[copied..]);
        redacted
    }

    /// Returns `bytes` with `*` in place of each marked byte, so that the length does not change.
    pub(super) fn overwrite(&self, bytes: &[u8]) -> Vec<u8> {
        let mut overwritten = bytes.to_vec();
        for run in self.runs() {
            overwritten[run].fill(b'*');
        }
        overwritten
    }

    fn is_marked(&self, position: usize) -> bool {
        self.0
            .get(position / WORD_BITS)
            .is_some_and(|word| word >> (position % WORD_BITS) & 1 == 1)
    }

    /// Returns each maximal range of marked bytes, in order.
    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = self.next_marked(end)?;
            end = (start..).find(|position| !self.is_marked(*position))?;
            Some(start..end)
        })
    }

    /// Returns the first marked position at or after `from`. Words without a mark are skipped
    /// whole.
    fn next_marked(&self, from: usize) -> Option<usize> {
        let nonzero_words = (from / WORD_BITS..self.0.len()).filter(|word| self.0[*word] != 0);
        let mut positions =
            nonzero_words.flat_map(|word| from.max(word * WORD_BITS)..(word + 1) * WORD_BITS);
        positions.find(|position| self.is_marked(*position))
    }
}
