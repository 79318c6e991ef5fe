//! The sending half of a wire.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::Poll;

use weir_limits::{Buffers, Deadline, Exceeded, Limits, egress};

use super::{Shared, WireError};
use crate::lock;

/// Gathers small pieces, so that a head and a short body leave in one record and one system call.
///
/// Every wait for the peer to take bytes is under `egress.stall`. After a dropped or failed write the stream's
/// position is unknown, and the wire must be aborted.
pub struct Writer {
    pub(super) io: Shared,
    buffers: Buffers,
    pub(super) limits: Limits,
    pub(super) staged: Vec<u8>,
    pub(super) sending: bool,
}

impl Writer {
    pub(super) fn new(io: Shared, buffers: &Buffers) -> Self {
        Self { io, buffers: buffers.clone(), limits: buffers.limits().clone(), staged: Vec::new(), sending: false }
    }

    /// Whether every write so far has been completed.
    pub fn is_in_step(&self) -> bool {
        !self.sending
    }

    /// For a head or a piece of framing, which goes out with the next write or flush.
    pub fn staged(&mut self) -> &mut Vec<u8> {
        if self.staged.capacity() == 0 {
            self.staged.reserve(Buffers::OWN / 2);
        }
        &mut self.staged
    }

    /// Sends `data` and then `suffix`, or keeps them for the next flush if they are small.
    pub async fn write(&mut self, data: &[u8], suffix: &[u8]) -> Result<(), WireError> {
        if self.staged.len() + data.len() + suffix.len() > Buffers::OWN {
            return self.send(data, suffix).await;
        }
        self.staged().extend_from_slice(data);
        self.staged.extend_from_slice(suffix);
        Ok(())
    }

    /// Hands everything to the kernel.
    pub async fn flush(&mut self) -> Result<(), WireError> {
        self.send(&[], &[]).await
    }

    /// Flushes, and tells the peer that nothing more will come. The other direction stays open.
    pub async fn shutdown(&mut self) -> Result<(), WireError> {
        self.flush().await?;
        let shutdown = poll_fn(|cx| Pin::new(&mut *lock(&self.io)).poll_shutdown(cx));
        Ok(Deadline::idle(&self.limits, egress::STALL).run(shutdown).await??)
    }

    async fn send(&mut self, data: &[u8], suffix: &[u8]) -> Result<(), WireError> {
        let staged = std::mem::take(&mut self.staged);
        let mut parts = [&staged, data, suffix].map(IoSlice::new);
        let mut unsent = &mut parts[..];
        IoSlice::advance_slices(&mut unsent, 0);
        if unsent.is_empty() {
            return Ok(());
        }
        self.sending = true;
        let deadline = Deadline::idle(&self.limits, egress::STALL);
        // A large head that has to wait is charged to the pool, with its sealed copy.
        let mut room = None;
        let mut waits = || {
            if staged.len() > Buffers::OWN && room.is_none() {
                room = Some(self.buffers.reserve(2 * staged.len())?);
            }
            Ok(())
        };
        while !unsent.is_empty() {
            let write =
                poll_fn(|cx| unless_ready(Pin::new(&mut *lock(&self.io)).poll_write_vectored(cx, unsent), &mut waits));
            match deadline.run(write).await?? {
                0 => return Err(WireError::Io(ErrorKind::WriteZero)),
                sent => IoSlice::advance_slices(&mut unsent, sent),
            }
        }
        // TLS may still hold a sealed copy, which is charged to the buffer that `data` came from.
        deadline.run(poll_fn(|cx| unless_ready(Pin::new(&mut *lock(&self.io)).poll_flush(cx), &mut waits))).await??;
        self.sending = false;
        Ok(())
    }
}

fn unless_ready<T>(
    poll: Poll<io::Result<T>>,
    waits: &mut impl FnMut() -> Result<(), Exceeded>,
) -> Poll<Result<T, WireError>> {
    if poll.is_pending() {
        waits()?;
    }
    poll.map_err(WireError::from)
}
