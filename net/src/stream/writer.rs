//! This module is the sending half of a [`BufferedStream`](crate::BufferedStream).

use std::future::poll_fn;
use std::io::{ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::Poll;

use weir_limits::{BufferPool, Deadline, Exceeded, Limits, egress, lock};

use super::transport::SharedTransport;
use crate::error::TransportError;

/// Writes to a connection. It combines small writes, so that a head and a short body leave in one
/// TLS record and one system call.
///
/// Every wait for the peer to accept bytes is under the timeout `egress.stall`. After a write is
/// cancelled or fails, the position in the stream is unknown, and the connection must be aborted.
pub struct BufferedWriter {
    pub(super) io: SharedTransport,
    buffers: BufferPool,
    pub(super) limits: Limits,
    /// The bytes that will go out with the next large write or flush.
    pub(super) staged: Vec<u8>,
    /// A write has started and not finished. This stays set if the write is cancelled or fails.
    pub(super) write_in_progress: bool,
}

impl BufferedWriter {
    /// Creates a writer that has no buffer yet.
    pub(super) fn new(io: SharedTransport, buffers: &BufferPool) -> Self {
        Self {
            io,
            buffers: buffers.clone(),
            limits: buffers.limits().clone(),
            staged: Vec::new(),
            write_in_progress: false,
        }
    }

    /// Returns whether every write so far has completed, so that more may be written.
    pub fn is_write_complete(&self) -> bool {
        !self.write_in_progress
    }

    /// Returns the buffer to which a caller appends a head or framing. It goes out with the next
    /// write or flush.
    pub fn staged(&mut self) -> &mut Vec<u8> {
        if self.staged.capacity() == 0 {
            self.staged.reserve(BufferPool::UNPOOLED_BYTES / 2);
        }
        &mut self.staged
    }

    /// Sends `data` and then `suffix`. If they are small, they are only staged until the next
    /// flush.
    pub async fn write(&mut self, data: &[u8], suffix: &[u8]) -> Result<(), TransportError> {
        if self.staged.len() + data.len() + suffix.len() > BufferPool::UNPOOLED_BYTES {
            return self.send(data, suffix).await;
        }
        self.staged().extend_from_slice(data);
        self.staged.extend_from_slice(suffix);
        Ok(())
    }

    /// Sends the staged bytes, and waits until the kernel has accepted all of them.
    pub async fn flush(&mut self) -> Result<(), TransportError> {
        self.send(&[], &[]).await
    }

    /// Flushes, and half-closes the connection. The other direction stays open.
    pub async fn shutdown(&mut self) -> Result<(), TransportError> {
        self.flush().await?;
        let shutdown = poll_fn(|cx| Pin::new(&mut *lock(&self.io)).poll_shutdown(cx));
        Ok(Deadline::idle(&self.limits, egress::STALL)
            .run(shutdown)
            .await??)
    }

    /// Writes the staged bytes, `data` and `suffix` with vectored writes, and flushes the
    /// transport.
    async fn send(&mut self, data: &[u8], suffix: &[u8]) -> Result<(), TransportError> {
        let staged = std::mem::take(&mut self.staged);
        let mut parts = [&staged, data, suffix].map(IoSlice::new);
        let mut unsent = &mut parts[..];
        // Advancing by zero removes the empty slices at the front.
        IoSlice::advance_slices(&mut unsent, 0);
        if unsent.is_empty() {
            return Ok(());
        }

        // If a large head has to wait for the peer, it is charged to the pool, together with its
        // encrypted copy.
        let mut reservation = None;
        let mut reserve_while_waiting = || -> Result<(), Exceeded> {
            if staged.len() > BufferPool::UNPOOLED_BYTES && reservation.is_none() {
                reservation = Some(self.buffers.reserve(2 * staged.len())?);
            }
            Ok(())
        };

        self.write_in_progress = true;
        let deadline = Deadline::idle(&self.limits, egress::STALL);
        while !unsent.is_empty() {
            let write = poll_fn(|cx| {
                let poll = Pin::new(&mut *lock(&self.io)).poll_write_vectored(cx, unsent);
                call_if_pending(poll, &mut reserve_while_waiting)
            });
            match deadline.run(write).await?? {
                0 => return Err(TransportError::Io(ErrorKind::WriteZero)),
                sent => IoSlice::advance_slices(&mut unsent, sent),
            }
        }

        // TLS may still hold an encrypted copy of `data`. It is charged to the buffer that `data`
        // came from, so it must be gone before this method returns.
        let flush = poll_fn(|cx| {
            let poll = Pin::new(&mut *lock(&self.io)).poll_flush(cx);
            call_if_pending(poll, &mut reserve_while_waiting)
        });
        deadline.run(flush).await??;
        self.write_in_progress = false;
        Ok(())
    }
}

/// Passes `poll` through, but first calls `on_pending` if it is pending, and fails if that fails.
fn call_if_pending<T>(
    poll: Poll<std::io::Result<T>>,
    on_pending: &mut impl FnMut() -> Result<(), Exceeded>,
) -> Poll<Result<T, TransportError>> {
    if poll.is_pending() {
        on_pending()?;
    }
    poll.map_err(TransportError::from)
}
