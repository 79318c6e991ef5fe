//! This module puts bytes that a stage has already read back in front of the rest of a request
//! body.
//!
//! A git push uses it: the ref updates at the start are buffered and evaluated, and then the pack
//! is streamed.

use weir_l7::http::Fields;
use weir_limits::Reservation;

use super::stream::{BodyFrame, BodySource, RequestBody};
use crate::error::StreamError;

/// The first bytes of a body, together with the reservation that accounts for them.
pub(crate) struct BodyPrefix {
    pub(crate) bytes: Vec<u8>,
    /// Whether the body ended with these bytes.
    pub(crate) is_whole_body: bool,
    /// The trailers, if the body has ended and had any.
    pub(crate) trailers: Option<Fields>,
    pub(crate) _reservation: Reservation,
}

/// A request body that yields a prefix first, if there is one, and releases the prefix's memory at
/// the next read.
pub(crate) struct PrefixedBody<'a, B> {
    inner: &'a mut B,
    prefix: Option<Box<BodyPrefix>>,
    has_started: bool,
}

impl<'a, B> PrefixedBody<'a, B> {
    pub(crate) fn new(inner: &'a mut B, prefix: Option<Box<BodyPrefix>>) -> Self {
        Self {
            inner,
            prefix,
            has_started: false,
        }
    }

    /// Returns the prefix, or `None` if there is none or it has already been read.
    pub(crate) fn unread_prefix(&self) -> Option<&[u8]> {
        match &self.prefix {
            Some(prefix) if !self.has_started => Some(&prefix.bytes),
            _ => None,
        }
    }
}

impl<B: RequestBody> BodySource for PrefixedBody<'_, B> {
    fn try_next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        // The second call frees the prefix, which the first call's frame no longer borrows.
        if self.has_started
            && let Some(prefix) = self.prefix.take()
            && prefix.is_whole_body
        {
            return Ok(Some(BodyFrame::End(prefix.trailers)));
        }
        self.has_started = true;
        match &self.prefix {
            Some(prefix) => Ok(Some(BodyFrame::Data(&prefix.bytes))),
            None => self.inner.try_next(),
        }
    }

    async fn readable(&mut self) -> Result<(), StreamError> {
        self.inner.readable().await
    }
}

impl<B: RequestBody> RequestBody for PrefixedBody<'_, B> {
    async fn client_closed(&mut self) -> Result<(), StreamError> {
        self.inner.client_closed().await
    }

    fn chunk_count(&self) -> usize {
        self.inner.chunk_count()
    }

    /// The prefix does not count, because the rest of the body streams and must not get a total
    /// timeout.
    fn is_buffered(&self) -> bool {
        self.inner.is_buffered()
    }

    fn release(&mut self) {
        self.prefix = None;
        self.inner.release();
    }
}
