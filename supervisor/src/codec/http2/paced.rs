//! A wire that gives h2 only so much in one turn of its task.
//!
//! h2 reads for as long as there is input, and queues each DATA frame as a slice that keeps a whole read buffer alive.
//! Windows count neither the frames nor what came between them. So the streams get a turn to take their frames before
//! more are read. h2 also waits without end for the rest of a frame or a head, so that wait is timed here.

use std::convert::Infallible;
use std::future::pending;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;
use tokio::time::Instant;
use weir_limits::http::{HEAD_IDLE, HEAD_TOTAL};
use weir_limits::{Deadline, Exceeded};
use weir_net::BufferedStream;

const PREFACE: usize = 24;
const HEADER: usize = 9;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;
/// The runtime gives a task 128 units in a turn, which makes a turn 64 KiB or 64 DATA frames.
const UNIT: usize = 512;
const DATA_FRAME_COST: usize = 2 * UNIT;

pub(crate) struct Paced {
    wire: BufferedStream,
    /// What is left of the preface or of a frame's payload.
    payload: usize,
    /// As much of the next frame's header as has passed.
    header: Vec<u8>,
    /// The cost, in bytes, of what has been read and not yet paid for in units.
    owed: usize,
    /// Whether the payload is a body's, which streams.
    is_data: bool,
    /// Whether the head goes on in another frame.
    continues: bool,
    /// Set from the first wait for the rest of a head, or of a frame that is no body's.
    unfinished: Option<Unfinished>,
    late: Arc<OnceLock<Exceeded>>,
}

struct Unfinished {
    began: Instant,
    /// Ends at a deadline, and is dropped whenever bytes come.
    wait: Option<Pin<Box<dyn Future<Output = Exceeded> + Send>>>,
}

impl Paced {
    pub(crate) fn from_client(wire: BufferedStream) -> Self {
        Self { payload: PREFACE, ..Self::from_server(wire) }
    }

    pub(crate) fn from_server(wire: BufferedStream) -> Self {
        Self {
            wire,
            payload: 0,
            header: Vec::with_capacity(HEADER),
            owed: 0,
            is_data: false,
            continues: false,
            unfinished: None,
            late: Arc::default(),
        }
    }

    /// Where to find the deadline that a head missed, since h2 keeps only the text of an error.
    pub(crate) fn late(&self) -> Arc<OnceLock<Exceeded>> {
        Arc::clone(&self.late)
    }

    fn is_at_rest(&self) -> bool {
        self.header.is_empty() && (self.payload == 0 || self.is_data) && !self.continues
    }

    fn poll_overdue(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        if self.is_at_rest() {
            return Poll::Pending;
        }
        let Unfinished { began, wait } =
            self.unfinished.get_or_insert(Unfinished { began: Instant::now(), wait: None });
        let expiry = wait.get_or_insert_with(|| {
            let (limits, began) = (self.wire.reader.limits().clone(), *began);
            Box::pin(async move {
                let deadline = Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL).since(began);
                let Err(late) = deadline.run(pending::<Infallible>()).await;
                late
            })
        });
        let _ = self.late.set(ready!(expiry.as_mut().poll(cx)));
        *wait = None;
        Poll::Ready(io::ErrorKind::TimedOut.into())
    }

    /// `read` goes no further than the end of the next header.
    fn count(&mut self, read: &[u8]) {
        let (payload, header) = read.split_at(self.payload.min(read.len()));
        self.payload -= payload.len();
        self.note_progress();
        self.header.extend_from_slice(header);
        self.owed += read.len();
        if let [high, middle, low, kind, flags, _, _, _, _] = self.header[..] {
            self.payload = usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low);
            self.owed += if kind == DATA { DATA_FRAME_COST } else { 0 };
            self.header.clear();
            self.is_data = kind == DATA;
            self.continues = matches!(kind, HEADERS | CONTINUATION) && flags & END_HEADERS == 0;
            self.note_progress();
        }
    }

    fn note_progress(&mut self) {
        let is_at_rest = self.is_at_rest();
        self.unfinished = self.unfinished.take().filter(|_| !is_at_rest).map(|rest| Unfinished { wait: None, ..rest });
    }
}

impl AsyncRead for Paced {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.owed >= UNIT {
            ready!(coop::poll_proceed(cx)).made_progress();
            self.owed -= UNIT;
        }
        let most = buf.remaining().min(self.payload + HEADER - self.header.len());
        let mut part = ReadBuf::new(buf.initialize_unfilled_to(most));
        if Pin::new(&mut self.wire).poll_read(cx, &mut part)?.is_pending() {
            return self.poll_overdue(cx).map(Err);
        }
        self.count(part.filled());
        let length = part.filled().len();
        buf.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Paced {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.wire).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.wire).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_shutdown(cx)
    }
}
