//! This module is the receiving half of a [`BufferedStream`](crate::BufferedStream).

use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::ReadBuf;
use weir_limits::{Buffer, BufferPool, Exceeded, Limits, lock};

use super::transport::SharedTransport;
use crate::error::{TlsError, TransportError};

/// Reads from a connection, and keeps the bytes that have not been consumed yet.
///
/// The reader outlives a request, so bytes that arrive after the end of one are not lost. It
/// borrows a large buffer from the pool for each read, and returns that as soon as it is empty or
/// no more data is ready. If the pool has no buffer, reading continues in small steps.
pub struct BufferedReader {
    pub(super) io: SharedTransport,
    buffers: BufferPool,
    /// The unconsumed bytes are `buffer[start..end]`.
    buffer: Buffer,
    start: usize,
    end: usize,
    /// How the stream ended, or `None` while it is open. The end is reported only after the bytes
    /// that came before it.
    pub(super) terminal_result: Option<Result<(), TransportError>>,
    /// The peer asked for a client certificate, got none, and has sent nothing since. A failure of
    /// the connection in this state is reported as [`TlsError::ClientCertificate`].
    pub(crate) certificate_withheld: bool,
}

impl BufferedReader {
    /// Creates a reader that has no buffer yet.
    pub(super) fn new(io: SharedTransport, buffers: &BufferPool) -> Self {
        Self {
            io,
            buffers: buffers.clone(),
            buffer: Buffer::default(),
            start: 0,
            end: 0,
            terminal_result: None,
            certificate_withheld: false,
        }
    }

    /// Returns the bytes that have been read and not yet consumed.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Marks the first `length` bytes as consumed. The buffer goes back to the pool once all of
    /// them are.
    pub fn consume(&mut self, length: usize) {
        self.start = self.end.min(self.start + length);
        if self.start == self.end {
            self.buffer = Buffer::default();
            self.start = 0;
            self.end = 0;
        }
    }

    /// Reads more bytes, or returns `false` at the end of the stream. This method is cancel-safe.
    ///
    /// The caller enforces the timeout, and limits how much it leaves unconsumed.
    pub async fn fill(&mut self) -> Result<bool, TransportError> {
        poll_fn(|cx| self.poll_fill(cx)).await
    }

    /// Returns whether the peer has neither sent data nor closed. This does not wait.
    pub fn is_idle(&mut self) -> bool {
        self.bytes().is_empty()
            && self
                .poll_fill(&mut Context::from_waker(Waker::noop()))
                .is_pending()
    }

    /// Returns the limits that apply to this connection.
    pub fn limits(&self) -> &Limits {
        self.buffers.limits()
    }

    /// Returns the pool that this connection borrows its buffers from.
    pub(crate) fn buffers(&self) -> &BufferPool {
        &self.buffers
    }

    /// Returns whether the reader holds neither data nor an end of stream, so that what comes next
    /// is in the transport.
    pub(super) fn is_drained(&self) -> bool {
        self.bytes().is_empty() && self.terminal_result.is_none()
    }

    /// Discards the buffered bytes and reads more, or returns `false` at the end of the stream.
    pub(super) async fn discard_and_fill(&mut self) -> Result<bool, TransportError> {
        self.consume(self.bytes().len());
        self.fill().await
    }

    /// Polls for more bytes, with the result of [`BufferedReader::fill`].
    pub(super) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, TransportError>> {
        if self.is_drained() {
            ready!(lock(&self.io).poll_readable(cx));
        }
        if self.terminal_result.is_none() {
            self.ensure_capacity()?;
            if self.read_while_ready(cx) {
                return Poll::Ready(Ok(true));
            }
            self.shrink_to_fit();
        }
        match self.terminal_result {
            None => Poll::Pending,
            Some(Ok(())) => Poll::Ready(Ok(false)),
            Some(Err(error)) => Poll::Ready(Err(error)),
        }
    }

    /// Reads until the buffer is full or the transport would block, and returns whether any bytes
    /// arrived.
    ///
    /// TLS yields one record at a time, so a single read would leave most of the buffer unused.
    fn read_while_ready(&mut self, cx: &mut Context<'_>) -> bool {
        let mut io = lock(&self.io);
        let mut read_buf = ReadBuf::new(&mut self.buffer[self.end..]);
        while self.terminal_result.is_none() && read_buf.remaining() > 0 {
            let filled_before = read_buf.filled().len();
            let Poll::Ready(result) = Pin::new(&mut *io).poll_read(cx, &mut read_buf) else {
                break;
            };
            let awaits_certificate = self.certificate_withheld && filled_before == 0;
            self.terminal_result = match result {
                Ok(()) if read_buf.filled().len() > filled_before => None,
                Ok(()) => Some(Ok(())),
                // `Other` is one of weir's own limits, from the stream under TLS, and says nothing
                // about the peer.
                Err(error) if awaits_certificate && error.kind() != ErrorKind::Other => {
                    Some(Err(TransportError::Tls(TlsError::ClientCertificate)))
                }
                // Many servers close without TLS's close_notify. HTTP's framing, if any, still
                // reveals a truncation.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => Some(Ok(())),
                Err(error) => Some(Err(error.into())),
            };
        }

        let received = read_buf.filled().len();
        if received > 0 {
            self.certificate_withheld = false;
        }
        self.end += received;
        received > 0
    }

    /// Makes space for a read after the unconsumed bytes, in one of the pool's large ("relay")
    /// buffers if one is available.
    fn ensure_capacity(&mut self) -> Result<(), Exceeded> {
        let unread = self.end - self.start;
        if unread < self.buffer.len() && self.buffer.is_relay() {
            self.buffer.copy_within(self.start..self.end, 0);
            self.start = 0;
            self.end = unread;
            return Ok(());
        }

        let larger = match self.buffers.relay().filter(|relay| relay.len() > unread) {
            Some(relay) => relay,
            None if unread < BufferPool::UNPOOLED_BYTES => {
                self.buffers.exact(BufferPool::UNPOOLED_BYTES)?
            }
            None => self.buffers.exact(unread + BufferPool::UNPOOLED_BYTES)?,
        };
        self.move_into(larger);
        Ok(())
    }

    /// Moves the unconsumed bytes into a buffer of their own size, so that the large one goes back
    /// to the pool.
    fn shrink_to_fit(&mut self) {
        if let Ok(exact) = self.buffers.exact(self.end - self.start) {
            self.move_into(exact);
        }
    }

    fn move_into(&mut self, mut buffer: Buffer) {
        let unread = self.end - self.start;
        buffer[..unread].copy_from_slice(self.bytes());
        self.buffer = buffer;
        self.start = 0;
        self.end = unread;
    }
}
