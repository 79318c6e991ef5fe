//! Decoding gzip and deflate, a bounded step at a time.

use flate2::{Decompress, FlushDecompress, Status};
use weir_limits::Limits;
use weir_limits::credentials::DECODED_BYTES;

use crate::error::CredentialError;

pub(super) struct Inflater {
    gzip: bool,
    /// `None` between two members.
    state: Option<Decompress>,
    total: usize,
}

impl Inflater {
    pub(super) fn new(coding: &[u8]) -> Option<Self> {
        let gzip = coding.eq_ignore_ascii_case(b"gzip") || coding.eq_ignore_ascii_case(b"x-gzip");
        (gzip || coding.eq_ignore_ascii_case(b"deflate")).then_some(Self { gzip, state: None, total: 0 })
    }

    /// At most `most` bytes of text, from the start of `data`.
    pub(super) fn step(&mut self, data: &mut &[u8], most: usize, limits: &Limits) -> Result<Vec<u8>, CredentialError> {
        if self.is_whole() && data.is_empty() {
            return Ok(Vec::new());
        }
        let state =
            self.state.get_or_insert_with(|| if self.gzip { Decompress::new_gzip(15) } else { Decompress::new(true) });
        let (mut text, before) = (vec![0; most], (state.total_in(), state.total_out()));
        let status = state
            .decompress(data, &mut text, FlushDecompress::None)
            .map_err(|_| CredentialError::UnsupportedEncoding)?;
        let since = |now: u64, before| usize::try_from(now - before).map_err(|_| CredentialError::UnsupportedEncoding);
        let (used, made) = (since(state.total_in(), before.0)?, since(state.total_out(), before.1)?);
        if status == Status::StreamEnd {
            self.state = None;
        } else if used == 0 && made == 0 && !data.is_empty() {
            return Err(CredentialError::UnsupportedEncoding);
        }
        *data = &data[used..];
        self.total += made;
        limits.check(DECODED_BYTES, self.total).map_err(CredentialError::DecodedTooLarge)?;
        text.truncate(made);
        Ok(text)
    }

    pub(super) fn is_whole(&self) -> bool {
        self.state.is_none()
    }
}
