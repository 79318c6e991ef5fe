//! This module adapts the sending half of an HTTP/2 stream to [`BodySink`] and [`ResponseWriter`].
//!
//! h2 queues frames and writes them from the connection's task. Each queued frame carries its
//! permits with it, so they are released only when h2 has written or discarded the frame.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::{HeaderMap, HeaderValue};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use weir_l7::http::{Fields, Framing, Response};
use weir_limits::egress::STALL;
use weir_limits::http2::{QUEUED_FRAMES, SEND_BUFFER};
use weir_limits::{Deadline, Limits, lock};

use super::heads::{encode_fields, encode_response};
use super::settings::value_u32;
use crate::admission::streams::StreamPermit;
use crate::body::{BodySink, ResponseWriter};
use crate::error::StreamError;

/// The sending half of a stream. The request's reader shares it with the writer, in order to see a
/// reset by the peer.
pub(crate) struct SendHalf(Mutex<SendState>);

enum SendState {
    /// The stream belongs to a client, and its response has not started.
    AwaitingHead(SendResponse<Bytes>),
    /// The head has been sent, and a body follows.
    Open(SendStream<Bytes>),
    /// The head has been sent, and it ended the stream.
    Ended(SendStream<Bytes>),
}

impl SendHalf {
    /// Wraps a client's stream whose response has not started.
    pub(crate) fn before_response(respond: SendResponse<Bytes>) -> Self {
        Self(Mutex::new(SendState::AwaitingHead(respond)))
    }

    /// Wraps a stream whose head has been sent.
    pub(crate) fn after_head(stream: SendStream<Bytes>, end_of_stream: bool) -> Self {
        Self(Mutex::new(SendState::after_head(stream, end_of_stream)))
    }

    /// Resets the stream, so that the peer does not take what it has received for a complete
    /// message.
    pub(crate) fn reset(&self) {
        match &mut *lock(&self.0) {
            SendState::AwaitingHead(respond) => respond.send_reset(Reason::INTERNAL_ERROR),
            SendState::Open(stream) => stream.send_reset(Reason::INTERNAL_ERROR),
            SendState::Ended(_) => {}
        }
    }

    /// Polls for a reset of the stream by the peer.
    pub(super) fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<Result<Reason, h2::Error>> {
        match &mut *lock(&self.0) {
            SendState::AwaitingHead(respond) => respond.poll_reset(cx),
            SendState::Open(stream) | SendState::Ended(stream) => stream.poll_reset(cx),
        }
    }
}

impl SendState {
    fn after_head(stream: SendStream<Bytes>, end_of_stream: bool) -> Self {
        if end_of_stream {
            Self::Ended(stream)
        } else {
            Self::Open(stream)
        }
    }
}

/// Writes the body of a request to an upstream, or a whole response to a client.
pub(crate) struct Http2Writer<'a> {
    send: &'a SendHalf,
    limits: &'a Limits,
    /// Every queued frame shares this permit, so that a client's stream stays counted until its
    /// last frame is written.
    stream_permit: Option<Arc<StreamPermit>>,
    /// This semaphore bounds the number of queued DATA frames.
    frame_permits: Arc<Semaphore>,
    /// The total size of the 1xx responses so far. Flow control does not bound them.
    interim_bytes: usize,
}

/// Bytes that are queued in h2, together with the permits that are released when h2 drops them.
struct QueuedBytes {
    bytes: Vec<u8>,
    _frame_permit: Option<OwnedSemaphorePermit>,
    _stream_permit: Option<Arc<StreamPermit>>,
}

impl AsRef<[u8]> for QueuedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<'a> Http2Writer<'a> {
    /// Creates a writer. `stream_permit` is `None` for a stream to an upstream.
    pub(crate) fn new(
        send: &'a SendHalf,
        stream_permit: Option<StreamPermit>,
        limits: &'a Limits,
    ) -> Self {
        let frame_permits = Arc::new(Semaphore::new(limits.size(QUEUED_FRAMES)));
        Self {
            send,
            limits,
            stream_permit: stream_permit.map(Arc::new),
            frame_permits,
            interim_bytes: 0,
        }
    }

    fn copy_with_permits(&self, bytes: &[u8], frame_permit: Option<OwnedSemaphorePermit>) -> Bytes {
        Bytes::from_owner(QueuedBytes {
            bytes: bytes.to_vec(),
            _frame_permit: frame_permit,
            _stream_permit: self.stream_permit.clone(),
        })
    }

    /// Makes one header value carry the stream permit, for a stream that ends with headers and not
    /// with a DATA frame.
    fn attach_stream_permit(&self, headers: &mut HeaderMap) {
        if self.stream_permit.is_some()
            && let Some(value) = headers.values_mut().next()
            && let Ok(with_permit) =
                HeaderValue::from_maybe_shared(self.copy_with_permits(value.as_bytes(), None))
        {
            *value = with_permit;
            // HPACK does not index a sensitive value, so its table cannot keep the permit alive.
            value.set_sensitive(true);
        }
    }

    /// Queues as much of `data` as the window and the send buffer allow, and returns that length.
    fn poll_send(
        &self,
        cx: &mut Context<'_>,
        data: &[u8],
        frame_permit: &mut Option<OwnedSemaphorePermit>,
    ) -> Poll<Result<usize, StreamError>> {
        let SendState::Open(stream) = &mut *lock(&self.send.0) else {
            // The message has no body, so the data is discarded.
            return Poll::Ready(Ok(data.len()));
        };
        stream.reserve_capacity(data.len());
        while stream.capacity() == 0 {
            ready!(stream.poll_capacity(cx)).ok_or(StreamError::Reset)??;
        }
        let length = data.len().min(stream.capacity());
        let end_of_stream = false;
        stream.send_data(
            self.copy_with_permits(&data[..length], frame_permit.take()),
            end_of_stream,
        )?;
        Poll::Ready(Ok(length))
    }
}

impl BodySink for Http2Writer<'_> {
    type Error = StreamError;

    async fn write(&mut self, mut data: &[u8]) -> Result<(), StreamError> {
        let deadline = Deadline::idle(self.limits, STALL);
        while !data.is_empty() {
            let mut frame_permit = deadline
                .run(Arc::clone(&self.frame_permits).acquire_owned())
                .await?
                .ok();
            let queued_frames =
                self.limits.size(QUEUED_FRAMES) - self.frame_permits.available_permits();
            self.limits.observe(QUEUED_FRAMES, queued_frames as u64);

            let sent = deadline
                .run(poll_fn(|cx| self.poll_send(cx, data, &mut frame_permit)))
                .await??;
            data = &data[sent..];
        }
        Ok(())
    }

    /// Does nothing, because the connection's task writes queued frames without being asked.
    async fn flush(&mut self) -> Result<(), StreamError> {
        Ok(())
    }

    async fn finish(&mut self, trailers: Option<&Fields>) -> Result<(), StreamError> {
        let SendState::Open(stream) = &mut *lock(&self.send.0) else {
            return Ok(());
        };
        match trailers {
            Some(trailers) => {
                let mut trailers = encode_fields(trailers, Framing::None)?;
                self.attach_stream_permit(&mut trailers);
                stream.send_trailers(trailers)?;
            }
            None => {
                let end_of_stream = true;
                stream.send_data(self.copy_with_permits(&[], None), end_of_stream)?;
            }
        }
        Ok(())
    }
}

impl ResponseWriter for Http2Writer<'_> {
    async fn send_interim(&mut self, response: &Response) -> Result<(), StreamError> {
        self.interim_bytes += response.fields.heap_bytes();
        // Interim responses are only hints, so those that do not fit in the send buffer are
        // dropped.
        if self.limits.check(SEND_BUFFER, self.interim_bytes).is_ok()
            && let SendState::AwaitingHead(respond) = &mut *lock(&self.send.0)
        {
            respond.send_informational(encode_response(response)?)?;
        }
        Ok(())
    }

    fn start(&mut self, response: &Response) -> Result<(), StreamError> {
        let mut state = lock(&self.send.0);
        let SendState::AwaitingHead(respond) = &mut *state else {
            return Ok(());
        };
        let end_of_stream = response.framing.is_empty();
        let mut head = encode_response(response)?;
        if end_of_stream {
            self.attach_stream_permit(head.headers_mut());
        }
        let stream = respond.send_response(head, end_of_stream)?;
        *state = SendState::after_head(stream, end_of_stream);
        Ok(())
    }

    /// Does nothing, because an HTTP/2 client that leaves resets the stream.
    async fn probe(&mut self) -> Result<(), StreamError> {
        Ok(())
    }

    /// Waits until h2 has released every DATA frame, because a reset discards the frames that are
    /// still queued.
    async fn drain(&mut self) -> Result<(), StreamError> {
        // The semaphore is never closed, so this cannot fail.
        let _all_permits = self
            .frame_permits
            .acquire_many(value_u32(self.limits, QUEUED_FRAMES))
            .await;
        Ok(())
    }
}
