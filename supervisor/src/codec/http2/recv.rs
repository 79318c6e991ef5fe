//! This module adapts the receiving half of an HTTP/2 stream to [`BodySource`].

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h2::RecvStream;
use weir_l7::http::Fields;
use weir_limits::{Limits, lock};

use super::heads::decode_fields;
use super::send::SendHalf;
use crate::body::{BodyFrame, BodySource, RequestBody};
use crate::error::StreamError;

/// Frames that have to wait are copied into blocks of this size, which is HTTP/2's default maximum
/// frame size.
pub(crate) const BACKLOG_BLOCK_BYTES: usize = 16 * 1024;

/// The receiving half of a stream. The body's reader and [`RecvHalf::coalesce_during`] share it.
pub(crate) struct RecvHalf(Mutex<RecvQueue>);

struct RecvQueue {
    stream: RecvStream,
    /// The data that has been taken from h2 and not yet read, packed into blocks.
    backlog: VecDeque<Vec<u8>>,
}

impl RecvHalf {
    pub(crate) fn new(stream: RecvStream) -> Self {
        Self(Mutex::new(RecvQueue {
            stream,
            backlog: VecDeque::new(),
        }))
    }

    /// Runs `reader`, and copies the frames that it leaves unread into the backlog whenever it is
    /// blocked.
    ///
    /// If they were left with h2, each frame of one byte could keep a whole read buffer alive.
    pub(crate) fn coalesce_during<F: Future>(
        &self,
        mut reader: Pin<&mut F>,
    ) -> impl Future<Output = F::Output> {
        poll_fn(move |cx| {
            let poll = reader.as_mut().poll(cx);
            if poll.is_pending() {
                lock(&self.0).coalesce(cx);
            }
            poll
        })
    }
}

impl RecvQueue {
    /// Moves all available data to the backlog. The end of the stream or an error stays with h2,
    /// which repeats it.
    fn coalesce(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(Some(Ok(data))) = self.stream.poll_data(cx) {
            let mut remaining = &data[..];
            while !remaining.is_empty() {
                let partial_block = self
                    .backlog
                    .pop_back_if(|block| block.len() < BACKLOG_BLOCK_BYTES);
                let mut block =
                    partial_block.unwrap_or_else(|| Vec::with_capacity(BACKLOG_BLOCK_BYTES));
                let length = remaining.len().min(BACKLOG_BLOCK_BYTES - block.len());
                block.extend_from_slice(&remaining[..length]);
                self.backlog.push_back(block);
                remaining = &remaining[length..];
            }
        }
    }
}

/// Reads a body from an HTTP/2 stream. A frame's flow-control window is released only when the next
/// frame is requested.
pub(crate) struct Http2Body<'a> {
    recv: &'a RecvHalf,
    limits: &'a Limits,
    /// The frame that has arrived and has not yet been returned.
    next: Option<OwnedFrame>,
    /// The data that the latest returned frame borrows.
    current: Bytes,
}

enum OwnedFrame {
    Data(Bytes),
    End(Option<Fields>),
}

impl<'a> Http2Body<'a> {
    pub(crate) fn new(recv: &'a RecvHalf, limits: &'a Limits) -> Self {
        Self {
            recv,
            limits,
            next: None,
            current: Bytes::new(),
        }
    }

    /// Stores the next frame in `self.next`, unless one is already there.
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamError>> {
        if self.next.is_some() {
            return Poll::Ready(Ok(()));
        }
        let RecvQueue { stream, backlog } = &mut *lock(&self.recv.0);
        let frame = if let Some(block) = backlog.pop_front() {
            OwnedFrame::Data(block.into())
        } else if let Some(data) = ready!(stream.poll_data(cx)) {
            OwnedFrame::Data(data?)
        } else if let Some(trailers) = ready!(stream.poll_trailers(cx))? {
            OwnedFrame::End(decode_fields(&trailers, self.limits)?.into_trailers())
        } else {
            OwnedFrame::End(None)
        };
        self.next = Some(frame);
        Poll::Ready(Ok(()))
    }
}

impl BodySource for Http2Body<'_> {
    fn try_next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        let consumed = std::mem::take(&mut self.current).len();
        lock(&self.recv.0)
            .stream
            .flow_control()
            .release_capacity(consumed)?;

        if let Poll::Ready(result) = self.poll_frame(&mut Context::from_waker(Waker::noop())) {
            result?;
        }
        match self.next.take() {
            None => Ok(None),
            Some(OwnedFrame::Data(data)) => {
                self.current = data;
                Ok(Some(BodyFrame::Data(&self.current)))
            }
            Some(OwnedFrame::End(trailers)) => {
                self.next = Some(OwnedFrame::End(None));
                Ok(Some(BodyFrame::End(trailers)))
            }
        }
    }

    async fn readable(&mut self) -> Result<(), StreamError> {
        poll_fn(|cx| self.poll_frame(cx)).await
    }
}

/// The body of a client's HTTP/2 request.
pub(crate) struct Http2RequestBody<'a> {
    pub(crate) body: Http2Body<'a>,
    /// h2 reports a reset by the client on the sending half.
    pub(crate) send: &'a SendHalf,
}

impl BodySource for Http2RequestBody<'_> {
    fn try_next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        self.body.try_next()
    }

    async fn readable(&mut self) -> Result<(), StreamError> {
        self.body.readable().await
    }
}

impl RequestBody for Http2RequestBody<'_> {
    async fn client_closed(&mut self) -> Result<(), StreamError> {
        poll_fn(|cx| self.send.poll_reset(cx)).await?;
        Err(StreamError::Reset)
    }

    fn chunk_count(&self) -> usize {
        0
    }

    fn is_buffered(&self) -> bool {
        false
    }

    fn release(&mut self) {}
}
