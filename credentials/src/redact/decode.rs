//! Decodes a gzip or deflate response body in bounded steps, so that it can be searched for
//! secrets.

use weir_l7::inflate::{DeflateFormat, InflateStatus, Inflater};
use weir_limits::Limits;
use weir_limits::credentials::DECODED_BYTES;

use crate::error::CredentialError;

/// The decoder of one compressed body.
pub(super) struct ContentDecoder(Inflater);

impl ContentDecoder {
    /// Creates a decoder for a value of `Content-Encoding`. Fails unless that is gzip or deflate.
    pub(super) fn new(coding: &[u8]) -> Result<Self, CredentialError> {
        let format =
            if coding.eq_ignore_ascii_case(b"gzip") || coding.eq_ignore_ascii_case(b"x-gzip") {
                DeflateFormat::Gzip
            } else if coding.eq_ignore_ascii_case(b"deflate") {
                DeflateFormat::Zlib
            } else {
                return Err(CredentialError::UnsupportedEncoding);
            };
        Ok(Self(Inflater::new(format)))
    }

    /// Returns up to `max_bytes` of decoded body, and advances `data` past the input that was used.
    pub(super) fn decode(
        &mut self,
        data: &mut &[u8],
        max_bytes: usize,
        limits: &Limits,
    ) -> Result<Vec<u8>, CredentialError> {
        if self.is_complete() && data.is_empty() {
            return Ok(Vec::new());
        }
        let mut decoded = vec![0; max_bytes];
        let step = self.0.step(data, &mut decoded);
        if matches!(step.status, InflateStatus::Corrupt) {
            return Err(CredentialError::UnsupportedEncoding);
        }
        *data = &data[step.consumed..];
        limits
            .check(DECODED_BYTES, self.0.total_out())
            .map_err(CredentialError::DecodedTooLarge)?;
        decoded.truncate(step.produced);
        Ok(decoded)
    }

    /// Returns whether the body could end here, because no compressed stream is half read.
    pub(super) fn is_complete(&self) -> bool {
        self.0.is_between_streams()
    }
}
