//! The receiving half of a wire.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::ReadBuf;
use weir_limits::{Buffer, BufferPool, Exceeded, Limits};

use super::{SharedTransport, TransportError};
use crate::lock;
use crate::tls::TlsError;

/// Bytes that have been read and not yet used. They outlive a request, so nothing that follows one is lost.
///
/// A relay buffer is borrowed for a read and given back as soon as it is empty or the peer falls silent. When the
/// pool has none, reading goes on in small steps.
pub struct BufferedReader {
    pub(super) io: SharedTransport,
    buffers: BufferPool,
    buffer: Buffer,
    start: usize,
    end: usize,
    /// How the stream ended, to be reported once the bytes before that have been.
    pub(super) terminal_result: Option<Result<(), TransportError>>,
    /// Set while the peer has asked for a client certificate, got none, and sent nothing since.
    pub(crate) certificate_withheld: bool,
}

impl BufferedReader {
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

    /// The unused bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Marks the first `length` of them as used.
    pub fn consume(&mut self, length: usize) {
        self.start = self.end.min(self.start + length);
        if self.start == self.end {
            (self.buffer, self.start, self.end) = (Buffer::default(), 0, 0);
        }
    }

    /// Reads more, or returns `false` at the end of the stream. The caller supplies the deadline, and bounds what it
    /// leaves unused. Nothing is lost if the wait is dropped.
    pub async fn fill(&mut self) -> Result<bool, TransportError> {
        poll_fn(|cx| self.poll_fill(cx)).await
    }

    /// Whether the peer has neither spoken nor closed.
    pub fn is_idle(&mut self) -> bool {
        self.bytes().is_empty() && self.poll_fill(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    /// The bounds that this connection works under.
    pub fn limits(&self) -> &Limits {
        self.buffers.limits()
    }

    pub(crate) fn buffers(&self) -> &BufferPool {
        &self.buffers
    }

    /// Whether whatever comes next is still with the transport.
    pub(super) fn is_drained(&self) -> bool {
        self.bytes().is_empty() && self.terminal_result.is_none()
    }

    pub(super) async fn discard_and_fill(&mut self) -> Result<bool, TransportError> {
        self.consume(self.bytes().len());
        self.fill().await
    }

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
        self.terminal_result.map_or(Poll::Pending, |terminal_result| Poll::Ready(terminal_result.map(|()| false)))
    }

    /// TLS gives up one record at a time, so one read would leave most of the buffer unused.
    fn read_while_ready(&mut self, cx: &mut Context<'_>) -> bool {
        let mut io = lock(&self.io);
        let mut read_buf = ReadBuf::new(&mut self.buffer[self.end..]);
        while self.terminal_result.is_none() && read_buf.remaining() > 0 {
            let before = read_buf.filled().len();
            self.terminal_result = match Pin::new(&mut *io).poll_read(cx, &mut read_buf) {
                Poll::Pending => break,
                Poll::Ready(Ok(())) => (read_buf.filled().len() == before).then_some(Ok(())),
                Poll::Ready(Err(error))
                    if self.certificate_withheld && before == 0 && error.kind() != ErrorKind::Other =>
                {
                    Some(Err(TransportError::Tls(TlsError::ClientCertificate)))
                }
                // Many servers close without TLS's close_notify. Framing, where there is any, still shows a cut.
                Poll::Ready(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => Some(Ok(())),
                Poll::Ready(Err(error)) => Some(Err(error.into())),
            };
        }
        self.certificate_withheld &= read_buf.filled().is_empty();
        self.end += read_buf.filled().len();
        !read_buf.filled().is_empty()
    }

    fn ensure_capacity(&mut self) -> Result<(), Exceeded> {
        let unread = self.end - self.start;
        if unread < self.buffer.len() && self.buffer.is_relay() {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, unread);
            return Ok(());
        }
        let larger = match self.buffers.relay().filter(|relay| relay.len() > unread) {
            Some(relay) => relay,
            None if unread < BufferPool::UNPOOLED_BYTES => self.buffers.exact(BufferPool::UNPOOLED_BYTES)?,
            None => self.buffers.exact(unread + BufferPool::UNPOOLED_BYTES)?,
        };
        self.move_into(larger);
        Ok(())
    }

    fn shrink_to_fit(&mut self) {
        if let Ok(exact) = self.buffers.exact(self.end - self.start) {
            self.move_into(exact);
        }
    }

    fn move_into(&mut self, mut buffer: Buffer) {
        let unread = self.end - self.start;
        buffer[..unread].copy_from_slice(self.bytes());
        (self.buffer, self.start, self.end) = (buffer, 0, unread);
    }
}
