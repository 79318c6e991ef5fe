//! The sending half of a wire.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::Poll;

use weir_limits::{BufferPool, Deadline, Exceeded, Limits, egress};

use super::{SharedTransport, TransportError};
use crate::lock;

/// Gathers small pieces, so that a head and a short body leave in one record and one system call.
///
/// Every wait for the peer to take bytes is under `egress.stall`. After a dropped or failed write the stream's
/// position is unknown, and the wire must be aborted.
pub struct BufferedWriter {
    pub(super) io: SharedTransport,
    buffers: BufferPool,
    pub(super) limits: Limits,
    pub(super) staged: Vec<u8>,
    pub(super) write_in_progress: bool,
}

impl BufferedWriter {
    pub(super) fn new(io: SharedTransport, buffers: &BufferPool) -> Self {
        Self {
            io,
            buffers: buffers.clone(),
            limits: buffers.limits().clone(),
            staged: Vec::new(),
            write_in_progress: false,
        }
    }

    /// Whether every write so far has been completed.
    pub fn is_write_complete(&self) -> bool {
        !self.write_in_progress
    }

    /// For a head or a piece of framing, which goes out with the next write or flush.
    pub fn staged(&mut self) -> &mut Vec<u8> {
        if self.staged.capacity() == 0 {
            self.staged.reserve(BufferPool::UNPOOLED_BYTES / 2);
        }
        &mut self.staged
    }

    /// Sends `data` and then `suffix`, or keeps them for the next flush if they are small.
    pub async fn write(&mut self, data: &[u8], suffix: &[u8]) -> Result<(), TransportError> {
        if self.staged.len() + data.len() + suffix.len() > BufferPool::UNPOOLED_BYTES {
            return self.send(data, suffix).await;
        }
        self.staged().extend_from_slice(data);
        self.staged.extend_from_slice(suffix);
        Ok(())
    }

    /// Hands everything to the kernel.
    pub async fn flush(&mut self) -> Result<(), TransportError> {
        self.send(&[], &[]).await
    }

    /// Flushes, and tells the peer that nothing more will come. The other direction stays open.
    pub async fn shutdown(&mut self) -> Result<(), TransportError> {
        self.flush().await?;
        let shutdown = poll_fn(|cx| Pin::new(&mut *lock(&self.io)).poll_shutdown(cx));
        Ok(Deadline::idle(&self.limits, egress::STALL).run(shutdown).await??)
    }

    async fn send(&mut self, data: &[u8], suffix: &[u8]) -> Result<(), TransportError> {
        let staged = std::mem::take(&mut self.staged);
        let mut parts = [&staged, data, suffix].map(IoSlice::new);
        let mut unsent = &mut parts[..];
        IoSlice::advance_slices(&mut unsent, 0);
        if unsent.is_empty() {
            return Ok(());
        }
        self.write_in_progress = true;
        let deadline = Deadline::idle(&self.limits, egress::STALL);
        // A large head that has to wait is charged to the pool, with its sealed copy.
        let mut reservation = None;
        let mut on_pending = || {
            if staged.len() > BufferPool::UNPOOLED_BYTES && reservation.is_none() {
                reservation = Some(self.buffers.reserve(2 * staged.len())?);
            }
            Ok(())
        };
        while !unsent.is_empty() {
            let write = poll_fn(|cx| {
                notify_if_pending(Pin::new(&mut *lock(&self.io)).poll_write_vectored(cx, unsent), &mut on_pending)
            });
            match deadline.run(write).await?? {
                0 => return Err(TransportError::AsyncTransport(ErrorKind::WriteZero)),
                sent => IoSlice::advance_slices(&mut unsent, sent),
            }
        }
        // TLS may still hold a sealed copy, which is charged to the buffer that `data` came from.
        deadline
            .run(poll_fn(|cx| notify_if_pending(Pin::new(&mut *lock(&self.io)).poll_flush(cx), &mut on_pending)))
            .await??;
        self.write_in_progress = false;
        Ok(())
    }
}

fn notify_if_pending<T>(
    poll: Poll<io::Result<T>>,
    on_pending: &mut impl FnMut() -> Result<(), Exceeded>,
) -> Poll<Result<T, TransportError>> {
    if poll.is_pending() {
        on_pending()?;
    }
    poll.map_err(TransportError::from)
}
