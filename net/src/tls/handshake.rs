//! This module limits a TLS handshake by an idle timeout, a total timeout, and the number of bytes
//! that the peer sends.
//!
//! rustls does not report the progress of a handshake, so the handshake runs over a stream that
//! counts what it reads.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;
use weir_limits::egress::{HANDSHAKE_IDLE, HANDSHAKE_TOTAL};
use weir_limits::{BufferPool, Deadline, Limit};

use crate::error::TlsError;
use crate::stream::{AsyncTransport, BufferedStream};

/// Enforces the limits of one handshake, which may consist of several phases.
pub(super) struct HandshakeLimiter {
    /// The pool that the connection borrows its buffers from.
    pub(super) buffers: BufferPool,
    started: Instant,
    /// The number of bytes that the [`CountingStream`] has read.
    received: Arc<AtomicUsize>,
    /// The limit on what the peer may send before the handshake is complete.
    size_limit: Option<Limit>,
}

/// A stream that counts the bytes that it reads, for its [`HandshakeLimiter`].
pub(super) struct CountingStream {
    stream: BufferedStream,
    received: Arc<AtomicUsize>,
}

impl HandshakeLimiter {
    /// Starts the total timeout. Returns the limiter, and the stream that the handshake must run
    /// over.
    pub(super) fn begin(
        stream: BufferedStream,
        size_limit: Option<Limit>,
    ) -> (Self, CountingStream) {
        let received = Arc::new(AtomicUsize::new(0));
        let buffers = stream.reader.buffers().clone();
        let limiter = Self {
            buffers,
            started: Instant::now(),
            received: Arc::clone(&received),
            size_limit,
        };
        (limiter, CountingStream { stream, received })
    }

    /// Returns the idle and total timeouts of the handshake.
    pub(super) fn deadline(&self) -> Deadline<'_> {
        Deadline::new(self.buffers.limits(), HANDSHAKE_IDLE, HANDSHAKE_TOTAL).since(self.started)
    }

    /// Runs the handshake, or one phase of it, within the limits.
    pub(super) async fn run<T>(
        &self,
        phase: impl Future<Output = io::Result<T>>,
    ) -> Result<T, TlsError> {
        let deadline = self.deadline();
        let mut phase = pin!(phase);
        loop {
            // This wait ends with `None` as soon as bytes arrive, so that the idle timeout starts
            // again.
            let received_before = self.received.load(Relaxed);
            let progress = poll_fn(|cx| match phase.as_mut().poll(cx) {
                Poll::Ready(result) => Poll::Ready(Some(result)),
                Poll::Pending if self.received.load(Relaxed) > received_before => Poll::Ready(None),
                Poll::Pending => Poll::Pending,
            });
            if let Some(result) = deadline.run(progress).await? {
                return Ok(result?);
            }

            if let Some(size_limit) = self.size_limit {
                self.buffers
                    .limits()
                    .check(size_limit, self.received.load(Relaxed))?;
            }
        }
    }
}

impl CountingStream {
    /// Polls for readability on behalf of a TLS session, which is ready at once if it still holds
    /// plaintext.
    fn poll_session_readable(
        &self,
        session: &rustls::CommonState,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        if session.wants_read() {
            self.stream.poll_readable(cx)
        } else {
            Poll::Ready(())
        }
    }
}

impl AsyncTransport for tokio_rustls::server::TlsStream<CountingStream> {
    fn reset(&self) {
        let (inner, _session) = self.get_ref();
        inner.stream.reset();
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let (inner, session) = self.get_ref();
        inner.poll_session_readable(session, cx)
    }
}

impl AsyncTransport for tokio_rustls::client::TlsStream<CountingStream> {
    fn reset(&self) {
        let (inner, _session) = self.get_ref();
        inner.stream.reset();
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let (inner, session) = self.get_ref();
        inner.poll_session_readable(session, cx)
    }
}

impl AsyncRead for CountingStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let outcome = Pin::new(&mut self.stream).poll_read(cx, buf);
        self.received
            .fetch_add(buf.filled().len() - before, Relaxed);
        outcome
    }
}

impl AsyncWrite for CountingStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
