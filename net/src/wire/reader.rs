//! The receiving half of a wire.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::ReadBuf;
use weir_limits::{Buffer, Buffers, Exceeded, Limits};

use super::{Shared, WireError};
use crate::lock;
use crate::tls::TlsError;

/// Bytes that have been read and not yet used. They outlive a request, so nothing that follows one is lost.
///
/// A relay buffer is borrowed for a read and given back as soon as it is empty or the peer falls silent. When the
/// pool has none, reading goes on in small steps.
pub struct Reader {
    pub(super) io: Shared,
    buffers: Buffers,
    buffer: Buffer,
    start: usize,
    end: usize,
    /// How the stream ended, to be reported once the bytes before that have been.
    pub(super) ending: Option<Result<(), WireError>>,
    /// Set while the peer has asked for a client certificate, got none, and sent nothing since.
    pub(crate) certificate_withheld: bool,
}

impl Reader {
    pub(super) fn new(io: Shared, buffers: &Buffers) -> Self {
        Self {
            io,
            buffers: buffers.clone(),
            buffer: Buffer::default(),
            start: 0,
            end: 0,
            ending: None,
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
    pub async fn fill(&mut self) -> Result<bool, WireError> {
        poll_fn(|cx| self.poll_fill(cx)).await
    }

    /// Whether the peer has neither spoken nor closed.
    pub fn is_quiet(&mut self) -> bool {
        self.bytes().is_empty() && self.poll_fill(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    /// The bounds that this connection works under.
    pub fn limits(&self) -> &Limits {
        self.buffers.limits()
    }

    pub(crate) fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    /// Whether whatever comes next is still with the transport.
    pub(super) fn is_drained(&self) -> bool {
        self.bytes().is_empty() && self.ending.is_none()
    }

    pub(super) async fn skip(&mut self) -> Result<bool, WireError> {
        self.consume(self.bytes().len());
        self.fill().await
    }

    pub(super) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, WireError>> {
        if self.is_drained() {
            ready!(lock(&self.io).poll_readable(cx));
        }
        if self.ending.is_none() {
            self.make_room()?;
            if self.read_while_ready(cx) {
                return Poll::Ready(Ok(true));
            }
            self.give_back();
        }
        self.ending.map_or(Poll::Pending, |ending| Poll::Ready(ending.map(|()| false)))
    }

    /// TLS gives up one record at a time, so one read would leave most of the buffer unused.
    fn read_while_ready(&mut self, cx: &mut Context<'_>) -> bool {
        let mut io = lock(&self.io);
        let mut room = ReadBuf::new(&mut self.buffer[self.end..]);
        while self.ending.is_none() && room.remaining() > 0 {
            let before = room.filled().len();
            self.ending = match Pin::new(&mut *io).poll_read(cx, &mut room) {
                Poll::Pending => break,
                Poll::Ready(Ok(())) => (room.filled().len() == before).then_some(Ok(())),
                Poll::Ready(Err(error))
                    if self.certificate_withheld && before == 0 && error.kind() != ErrorKind::Other =>
                {
                    Some(Err(WireError::Tls(TlsError::ClientCertificate)))
                }
                // Many servers close without TLS's close_notify. Framing, where there is any, still shows a cut.
                Poll::Ready(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => Some(Ok(())),
                Poll::Ready(Err(error)) => Some(Err(error.into())),
            };
        }
        self.certificate_withheld &= room.filled().is_empty();
        self.end += room.filled().len();
        !room.filled().is_empty()
    }

    fn make_room(&mut self) -> Result<(), Exceeded> {
        let unused = self.end - self.start;
        if unused < self.buffer.len() && self.buffer.is_relay() {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, unused);
            return Ok(());
        }
        let larger = match self.buffers.relay().filter(|relay| relay.len() > unused) {
            Some(relay) => relay,
            None if unused < Buffers::OWN => self.buffers.exact(Buffers::OWN)?,
            None => self.buffers.exact(unused + Buffers::OWN)?,
        };
        self.move_into(larger);
        Ok(())
    }

    fn give_back(&mut self) {
        if let Ok(exact) = self.buffers.exact(self.end - self.start) {
            self.move_into(exact);
        }
    }

    fn move_into(&mut self, mut buffer: Buffer) {
        let unused = self.end - self.start;
        buffer[..unused].copy_from_slice(self.bytes());
        (self.buffer, self.start, self.end) = (buffer, 0, unused);
    }
}
