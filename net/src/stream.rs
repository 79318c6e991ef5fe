//! A byte stream with a borrowed read buffer, whose two directions can be driven at once.

mod reader;
mod splice;
mod writer;

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::net::TcpStream;
use weir_limits::{BufferPool, Deadline, Exceeded, egress};

pub use self::reader::BufferedReader;
pub use self::writer::BufferedWriter;
use crate::lock;
use crate::tls::TlsError;

/// What a [`BufferedStream`] runs over.
pub trait AsyncTransport: AsyncRead + AsyncWrite + Send + Unpin + 'static {
    /// Makes the coming drop look like a failure to the peer, where the transport can.
    fn reset(&self) {}

    /// Pending only if a read would be, which spares the reader from borrowing a buffer to find that out.
    fn poll_readable(&self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// The socket, if what is read and written here is exactly what it carries.
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }
}

impl AsyncTransport for TcpStream {
    fn reset(&self) {
        let _ = self.set_zero_linger();
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_read_ready(cx).map(drop)
    }

    fn tcp(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl AsyncTransport for DuplexStream {}

type SharedTransport = Arc<Mutex<dyn AsyncTransport>>;

/// One connection, plain or TLS.
pub struct BufferedStream {
    /// What the peer sends.
    pub reader: BufferedReader,
    /// What it is sent.
    pub writer: BufferedWriter,
}

/// Why bytes stopped moving.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransportError {
    /// A deadline passed, or the pool was empty.
    #[error(transparent)]
    Limit(#[from] Exceeded),
    /// The transport failed.
    #[error("{0}")]
    AsyncTransport(io::ErrorKind),
    /// The peer refused the handshake after it had seemed to be complete, as TLS 1.3 allows.
    #[error(transparent)]
    Tls(TlsError),
}

impl From<io::Error> for TransportError {
    fn from(error: io::Error) -> Self {
        Self::AsyncTransport(error.kind())
    }
}

impl BufferedStream {
    /// Holds no buffer until there is something to read or write.
    pub fn new(io: impl AsyncTransport, buffers: &BufferPool) -> Self {
        let io: SharedTransport = Arc::new(Mutex::new(io));
        Self { reader: BufferedReader::new(Arc::clone(&io), buffers), writer: BufferedWriter::new(io, buffers) }
    }

    /// Ends the connection so that the peer can't take what it got for the whole.
    pub fn abort(self) {
        self.reset();
    }

    /// Ends the connection in good order, within `egress.close`.
    ///
    /// With `linger`, what the peer still sends is read and dropped: closing over unread bytes makes the kernel
    /// send a reset, which can overtake the answer that explains it.
    pub async fn close(mut self, linger: bool) {
        let limits = self.reader.limits().clone();
        let deadline = Deadline::total(&limits, egress::CLOSE);
        if deadline.run(self.writer.shutdown()).await == Ok(Ok(())) && linger {
            while deadline.run(self.reader.discard_and_fill()).await == Ok(Ok(true)) {}
        }
    }
}

/// TLS runs over a wire, so that rustls's small reads come out of one large one.
impl AsyncTransport for BufferedStream {
    fn reset(&self) {
        lock(&self.writer.io).reset();
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        if self.reader.is_drained() { lock(&self.reader.io).poll_readable(cx) } else { Poll::Ready(()) }
    }
}

impl AsyncRead for BufferedStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.reader.bytes().is_empty() {
            ready!(self.reader.poll_fill(cx)).map_err(|error| match error {
                TransportError::AsyncTransport(kind) => io::Error::from(kind),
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

/// These go straight to the transport, so the writer must have been flushed.
impl AsyncWrite for BufferedStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio::time::{Instant, timeout};
    use weir_limits::Limits;
    use weir_limits::process::STREAMS;

    use super::*;

    fn pair(capacity: usize) -> (BufferedStream, DuplexStream, Limits) {
        let (limits, (local, peer)) = (Limits::default(), duplex(capacity));
        (BufferedStream::new(local, &BufferPool::new(&limits)), peer, limits)
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_reader_keeps_only_unread_bytes() {
        let (mut stream, mut peer, limits) = pair(1 << 20);
        for (unread, borrowed) in [(100, 0), (9000, 9000)] {
            peer.write_all(&vec![7; unread - stream.reader.bytes().len()]).await.unwrap();
            assert_eq!(stream.reader.fill().await, Ok(true));
            assert!(timeout(Duration::from_secs(1), stream.reader.fill()).await.is_err());
            assert_eq!((stream.reader.bytes(), limits.reading(STREAMS).in_use), (&vec![7; unread][..], borrowed));
        }
        stream.reader.consume(9000);
        assert_eq!(limits.reading(STREAMS).in_use, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn small_and_large_writes_arrive_in_order() {
        let (mut stream, mut peer, _) = pair(1000);
        let pieces = [vec![1; 10], vec![2; 50_000], vec![3; 4000], vec![4; 4000]];
        let send = async {
            for piece in &pieces {
                stream.writer.write(piece, b"|").await.unwrap();
            }
            stream.close(false).await;
        };
        let mut received = Vec::new();
        tokio::join!(send, peer.read_to_end(&mut received)).1.unwrap();
        assert_eq!(received, [pieces.join(&b'|'), b"|".to_vec()].concat());
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_head_is_charged_only_while_it_waits() {
        for (capacity, taken, charged, sent) in [(10_000, 40 << 20, 0, true), (8, 0, 18_000, false)] {
            let (mut stream, _idle_peer, limits) = pair(capacity);
            let _taken = stream.reader.buffers().reserve(taken).unwrap();
            stream.writer.staged().extend_from_slice(&[0; 9000]);
            assert_eq!(timeout(Duration::from_secs(1), stream.writer.flush()).await == Ok(Ok(())), sent);
            assert_eq!(limits.reading(STREAMS).peak, taken as u64 + charged);
        }
        let (mut stream, _idle_peer, _) = pair(8);
        let _all = stream.reader.buffers().reserve(40 << 20).unwrap();
        stream.writer.staged().extend_from_slice(&[0; 9000]);
        assert!(
            matches!(stream.writer.flush().await, Err(TransportError::Limit(exceeded)) if exceeded.limit() == STREAMS)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn closing_times_out_if_the_peer_does_not_respond() {
        for unsent in [&b""[..], b"more than the peer will take"] {
            let (mut stream, _idle_peer, limits) = pair(8);
            stream.writer.staged().extend_from_slice(unsent);
            let started = Instant::now();
            stream.close(true).await;
            assert_eq!((started.elapsed(), limits.reading(egress::CLOSE).hits), (Duration::from_secs(2), 1));
        }
    }
}
