//! This module lets a later stage read a request body in the same way whether or not an earlier
//! stage buffered it.

use weir_limits::{Buffer, BufferPool};

use super::buffered::BufferedBody;
use super::pacer::{Pacer, TURN_BYTES};
use super::stream::{BodyFrame, BodySource, RequestBody};
use crate::error::StreamError;

/// A request body that is replayed from memory if it was buffered, and is otherwise streamed from
/// the client.
///
/// The memory is released as soon as the body has been read, however long the response then takes.
pub(crate) struct ReplayBody<'a, B> {
    inner: &'a mut B,
    buffered: Option<BufferedBody>,
    buffers: &'a BufferPool,
    /// How much of the buffered body has been returned. It is `None` before the first frame.
    offset: Option<usize>,
    /// The offset at which this task last yielded.
    offset_at_yield: usize,
    pacer: Pacer,
    /// TLS encrypts a copy of each frame, so a relay buffer is reserved for as long as a large
    /// frame is in use.
    copy_reservation: Option<Buffer>,
}

impl<'a, B> ReplayBody<'a, B> {
    pub(crate) fn new(
        inner: &'a mut B,
        buffered: Option<BufferedBody>,
        buffers: &'a BufferPool,
    ) -> Self {
        Self {
            inner,
            buffered,
            buffers,
            offset: None,
            offset_at_yield: 0,
            pacer: Pacer::default(),
            copy_reservation: None,
        }
    }
}

impl<B: RequestBody> BodySource for ReplayBody<'_, B> {
    fn try_next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        self.copy_reservation = None;
        if let Some(finished) = self
            .buffered
            .take_if(|body| self.offset == Some(body.bytes.len()))
        {
            return Ok(Some(BodyFrame::End(finished.trailers)));
        }
        let Some(buffered) = &self.buffered else {
            return self.inner.try_next();
        };

        let offset = self.offset.get_or_insert(0);
        if *offset - self.offset_at_yield >= TURN_BYTES {
            // Having no frame makes the reader call `readable`, which yields.
            self.offset_at_yield = *offset;
            return Ok(None);
        }

        let remaining = &buffered.bytes[*offset..];
        if remaining.len() > BufferPool::UNPOOLED_BYTES {
            self.copy_reservation = self.buffers.relay();
        }
        let max_length = self
            .copy_reservation
            .as_ref()
            .map_or(BufferPool::UNPOOLED_BYTES, |buffer| buffer.len());
        let length = remaining.len().min(max_length);
        *offset += length;
        Ok(Some(BodyFrame::Data(&remaining[..length])))
    }

    async fn readable(&mut self) -> Result<(), StreamError> {
        if self.buffered.is_some() {
            self.pacer.spend(TURN_BYTES).await;
            return Ok(());
        }
        self.inner.readable().await
    }
}

impl<B: RequestBody> RequestBody for ReplayBody<'_, B> {
    async fn client_closed(&mut self) -> Result<(), StreamError> {
        self.inner.client_closed().await
    }

    fn chunk_count(&self) -> usize {
        self.inner.chunk_count()
    }

    fn is_buffered(&self) -> bool {
        self.buffered.is_some() || self.inner.is_buffered()
    }

    fn release(&mut self) {
        self.buffered = None;
        self.copy_reservation = None;
        self.inner.release();
    }
}
