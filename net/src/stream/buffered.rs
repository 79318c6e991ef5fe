//! This module joins a reader and a writer into one connection, which can be closed, or have TLS
//! run over it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use weir_limits::{BufferPool, Deadline, egress, lock};

use super::reader::BufferedReader;
use super::transport::{AsyncTransport, SharedTransport};
use super::writer::BufferedWriter;
use crate::error::TransportError;

/// One connection, with or without TLS, whose two directions can be used at the same time.
pub struct BufferedStream {
    /// The receiving half.
    pub reader: BufferedReader,
    /// The sending half.
    pub writer: BufferedWriter,
}

impl BufferedStream {
    /// Wraps a transport. The stream holds no buffer until there is something to read or write.
    pub fn new(io: impl AsyncTransport, buffers: &BufferPool) -> Self {
        let io: SharedTransport = Arc::new(Mutex::new(io));
        Self {
            reader: BufferedReader::new(Arc::clone(&io), buffers),
            writer: BufferedWriter::new(io, buffers),
        }
    }

    /// Resets the connection, so that the peer cannot mistake a truncated message for a complete
    /// one.
    pub fn abort(self) {
        self.reset();
    }

    /// Closes the connection gracefully, within the timeout `egress.close`.
    ///
    /// With `linger`, whatever the peer still sends is read and discarded. Closing a socket that
    /// has unread bytes makes the kernel send a reset, which can overtake the response that
    /// explains the close.
    pub async fn close(mut self, linger: bool) {
        let limits = self.reader.limits().clone();
        let deadline = Deadline::total(&limits, egress::CLOSE);
        if !matches!(deadline.run(self.writer.shutdown()).await, Ok(Ok(()))) || !linger {
            return;
        }

        loop {
            // The connection is closed next in any case, so neither a timeout nor a failed read is
            // reported.
            let Ok(read) = deadline.run(self.reader.discard_and_fill()).await else {
                return;
            };
            let is_still_open = read.unwrap_or(false);
            if !is_still_open {
                return;
            }
        }
    }
}

/// A buffered stream is itself a transport. TLS runs over one, so that rustls's small reads come
/// out of a large one.
impl AsyncTransport for BufferedStream {
    fn reset(&self) {
        lock(&self.writer.io).reset();
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        if self.reader.is_drained() {
            lock(&self.reader.io).poll_readable(cx)
        } else {
            Poll::Ready(())
        }
    }
}

impl AsyncRead for BufferedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.reader.bytes().is_empty() {
            ready!(self.reader.poll_fill(cx)).map_err(|error| match error {
                TransportError::Io(kind) => io::Error::from(kind),
                TransportError::Limit(exceeded) => io::Error::other(exceeded),
                TransportError::Tls(error) => io::Error::other(error),
            })?;
        }
        let length = self.reader.bytes().len().min(buf.remaining());
        buf.put_slice(&self.reader.bytes()[..length]);
        self.reader.consume(length);
        Poll::Ready(Ok(()))
    }
}

/// These methods write straight to the transport, so the writer must have been flushed first.
impl AsyncWrite for BufferedStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *lock(&self.writer.io)).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *lock(&self.writer.io)).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *lock(&self.writer.io)).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *lock(&self.writer.io)).poll_shutdown(cx)
    }
}
