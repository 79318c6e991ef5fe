//! This module wraps the transport under h2, to limit how much h2 reads at a time and how long it
//! waits for a frame.
//!
//! h2 reads for as long as there is input, and queues each DATA frame as a slice that keeps a whole
//! read buffer alive. Flow-control windows count neither the number of frames nor the bytes between
//! them, so they do not bound that memory. [`PacedStream`] therefore makes the connection's task
//! yield regularly, which lets the streams take their frames before more are read. h2 would also
//! wait forever for the rest of a frame or a head, so that is timed here.

use std::convert::Infallible;
use std::future::pending;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;
use tokio::time::Instant;
use weir_limits::http::{HEAD_IDLE, HEAD_TOTAL};
use weir_limits::{Deadline, Exceeded, Limits};
use weir_net::BufferedStream;

const CLIENT_PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;

const FRAME_TYPE_DATA: u8 = 0;
const FRAME_TYPE_HEADERS: u8 = 1;
const FRAME_TYPE_CONTINUATION: u8 = 9;
const FLAG_END_HEADERS: u8 = 4;

/// Reading this many bytes costs one unit of tokio's cooperative budget. A task has 128 units
/// before it must yield, so it yields after 64 KiB or 64 DATA frames.
const BYTES_PER_COOP_UNIT: usize = 512;
const DATA_FRAME_COST_BYTES: usize = 2 * BYTES_PER_COOP_UNIT;

/// A transport for h2 that follows frame boundaries in order to pace reads and to time out
/// incomplete frames.
pub(crate) struct PacedStream {
    stream: BufferedStream,
    /// The number of bytes left in the client preface or in the current frame's payload.
    payload_remaining: usize,
    /// The part of the next frame header that has been read.
    header: Vec<u8>,
    /// The cost of past reads, in bytes, that has not yet been charged to the cooperative budget.
    uncharged_bytes: usize,
    /// Whether the current frame is a DATA frame. Its payload streams, so it has no timeout here.
    in_data_frame: bool,
    /// Whether the current head continues in another frame.
    expects_continuation: bool,
    /// This is set from the first wait for the rest of a head, or of any frame other than DATA.
    partial_frame: Option<PartialFrameTimer>,
    expired_timeout: Arc<OnceLock<Exceeded>>,
}

struct PartialFrameTimer {
    /// The total timeout counts from this time.
    started: Instant,
    /// This future completes at the nearer timeout. It is dropped whenever bytes arrive, which
    /// resets the idle timeout.
    expiry: Option<BoxFuture<'static, Exceeded>>,
}

impl PacedStream {
    /// Wraps a connection from a client, which starts with the client preface.
    pub(crate) fn from_client(stream: BufferedStream) -> Self {
        Self {
            payload_remaining: CLIENT_PREFACE_BYTES,
            ..Self::from_server(stream)
        }
    }

    /// Wraps a connection to an upstream.
    pub(crate) fn from_server(stream: BufferedStream) -> Self {
        Self {
            stream,
            payload_remaining: 0,
            header: Vec::with_capacity(FRAME_HEADER_BYTES),
            uncharged_bytes: 0,
            in_data_frame: false,
            expects_continuation: false,
            partial_frame: None,
            expired_timeout: Arc::default(),
        }
    }

    /// Returns the cell in which a timeout is stored when it expires, because h2 keeps only the
    /// text of an I/O error.
    pub(crate) fn expired_timeout(&self) -> Arc<OnceLock<Exceeded>> {
        Arc::clone(&self.expired_timeout)
    }

    /// Returns whether the peer is in the middle of a frame header, a head or a frame other than
    /// DATA.
    fn has_partial_frame(&self) -> bool {
        !self.header.is_empty()
            || (self.payload_remaining > 0 && !self.in_data_frame)
            || self.expects_continuation
    }

    fn poll_timeout(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        if !self.has_partial_frame() {
            return Poll::Pending;
        }
        let timer = self.partial_frame.get_or_insert(PartialFrameTimer {
            started: Instant::now(),
            expiry: None,
        });
        let expiry = timer.expiry.get_or_insert_with(|| {
            let limits = self.stream.reader.limits().clone();
            Box::pin(head_timeout(limits, timer.started))
        });
        let exceeded = ready!(expiry.as_mut().poll(cx));
        timer.expiry = None;
        self.expired_timeout.get_or_init(|| exceeded);
        Poll::Ready(io::ErrorKind::TimedOut.into())
    }

    /// Advances over bytes that were just read. They must not extend past the end of the next frame
    /// header.
    fn advance(&mut self, bytes: &[u8]) {
        let (payload, header) = bytes.split_at(self.payload_remaining.min(bytes.len()));
        self.payload_remaining -= payload.len();
        self.update_timer();
        self.header.extend_from_slice(header);
        self.uncharged_bytes += bytes.len();

        // A complete frame header is a 24-bit length, a type, flags and a 4-byte stream id (RFC
        // 9113, section 4.1).
        if let [high, middle, low, frame_type, flags, _, _, _, _] = self.header[..] {
            self.header.clear();
            self.payload_remaining =
                usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low);
            self.in_data_frame = frame_type == FRAME_TYPE_DATA;
            if self.in_data_frame {
                self.uncharged_bytes += DATA_FRAME_COST_BYTES;
            }
            let is_head = matches!(frame_type, FRAME_TYPE_HEADERS | FRAME_TYPE_CONTINUATION);
            self.expects_continuation = is_head && flags & FLAG_END_HEADERS == 0;
            self.update_timer();
        }
    }

    /// Stops the timer if the frame is complete, and otherwise resets its idle timeout.
    fn update_timer(&mut self) {
        if !self.has_partial_frame() {
            self.partial_frame = None;
        } else if let Some(timer) = &mut self.partial_frame {
            timer.expiry = None;
        }
    }
}

async fn head_timeout(limits: Limits, started: Instant) -> Exceeded {
    let deadline = Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL).since(started);
    let Err(exceeded) = deadline.run(pending::<Infallible>()).await;
    exceeded
}

impl AsyncRead for PacedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.uncharged_bytes >= BYTES_PER_COOP_UNIT {
            ready!(coop::poll_proceed(cx)).made_progress();
            self.uncharged_bytes -= BYTES_PER_COOP_UNIT;
        }

        let to_end_of_next_header = self.payload_remaining + FRAME_HEADER_BYTES - self.header.len();
        let max_length = buf.remaining().min(to_end_of_next_header);
        let mut part = ReadBuf::new(buf.initialize_unfilled_to(max_length));
        if Pin::new(&mut self.stream)
            .poll_read(cx, &mut part)?
            .is_pending()
        {
            return self.poll_timeout(cx).map(Err);
        }

        self.advance(part.filled());
        let length = part.filled().len();
        buf.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for PacedStream {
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
