//! The two halves of an HTTP/2 stream, as a body's source and sink.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, HeaderValue};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use weir_l7::http::{Fields, Framing, Response};
use weir_limits::egress::STALL;
use weir_limits::http2::{QUEUED_FRAMES, SEND_BUFFER};
use weir_limits::{Deadline, Limits};

use super::heads;
use crate::body::{BodyFrame, BodySink, BodySource, RequestBody, ResponseWriter};
use crate::lock;
use crate::refusal::StreamError;
use crate::stream_admission::StreamPermit;

/// The size of a frame, unless the peers agree on more.
pub(crate) const BLOCK: usize = 16 * 1024;

/// The receiving half.
pub(crate) struct Receiving(Mutex<Inbox>);

struct Inbox {
    stream: RecvStream,
    /// What has had to wait, packed.
    backlog: VecDeque<Vec<u8>>,
}

impl Receiving {
    pub(crate) fn new(stream: RecvStream) -> Self {
        Self(Mutex::new(Inbox { stream, backlog: VecDeque::new() }))
    }

    /// Runs `reader`, and copies out each frame that it leaves waiting. Left with h2, a frame of one byte could keep a
    /// whole read buffer alive.
    pub(crate) fn gather_during<F: Future>(&self, mut reader: Pin<&mut F>) -> impl Future<Output = F::Output> {
        poll_fn(move |cx| {
            let outcome = reader.as_mut().poll(cx);
            if outcome.is_pending() {
                lock(&self.0).gather(cx);
            }
            outcome
        })
    }
}

impl Inbox {
    /// An end or an error stays with h2, which tells it again.
    fn gather(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(Some(Ok(data))) = self.stream.poll_data(cx) {
            let mut rest = &data[..];
            while !rest.is_empty() {
                let last = self.backlog.pop_back_if(|block| block.len() < BLOCK);
                let mut block = last.unwrap_or_else(|| Vec::with_capacity(BLOCK));
                let (now, later) = rest.split_at(rest.len().min(BLOCK - block.len()));
                block.extend_from_slice(now);
                self.backlog.push_back(block);
                rest = later;
            }
        }
    }
}

/// A body on its way from a peer, whose window opens again only once a frame has been passed on.
pub(crate) struct Inflow<'a> {
    receiving: &'a Receiving,
    limits: &'a Limits,
    /// What has arrived and has not been given out.
    arrived: Option<Arrival>,
    /// What the latest frame borrows.
    lent: Bytes,
}

enum Arrival {
    Data(Bytes),
    End(Option<Fields>),
}

impl<'a> Inflow<'a> {
    pub(crate) fn new(receiving: &'a Receiving, limits: &'a Limits) -> Self {
        Self { receiving, limits, arrived: None, lent: Bytes::new() }
    }

    fn poll_arrival(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamError>> {
        if self.arrived.is_none() {
            let Inbox { stream, backlog } = &mut *lock(&self.receiving.0);
            let data = match backlog.pop_front() {
                Some(block) => Some(Ok(block.into())),
                None => ready!(stream.poll_data(cx)),
            };
            self.arrived = Some(match data {
                Some(data) => Arrival::Data(data?),
                None => {
                    let trailers = ready!(stream.poll_trailers(cx))?;
                    let trailers = trailers.map(|map| heads::fields_from(&map, self.limits)).transpose()?;
                    Arrival::End(trailers.and_then(Fields::into_trailers))
                }
            });
        }
        Poll::Ready(Ok(()))
    }
}

impl BodySource for Inflow<'_> {
    fn next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        lock(&self.receiving.0).stream.flow_control().release_capacity(std::mem::take(&mut self.lent).len())?;
        let _ = self.poll_arrival(&mut Context::from_waker(Waker::noop()))?;
        Ok(match self.arrived.take() {
            None => None,
            Some(Arrival::Data(data)) => {
                self.lent = data;
                Some(BodyFrame::Data(&self.lent))
            }
            Some(Arrival::End(trailers)) => {
                self.arrived = Some(Arrival::End(None));
                Some(BodyFrame::End(trailers))
            }
        })
    }

    async fn more(&mut self) -> Result<(), StreamError> {
        poll_fn(|cx| self.poll_arrival(cx)).await
    }
}

/// The sending half. It is shared, since a reset by the peer shows here, and the other half needs to hear of it.
pub(crate) struct Sending(Mutex<Stage>);

enum Stage {
    /// A client's stream before its response.
    Unanswered(SendResponse<Bytes>),
    Open(SendStream<Bytes>),
    Ended(SendStream<Bytes>),
}

impl Sending {
    pub(crate) fn unanswered(respond: SendResponse<Bytes>) -> Self {
        Self(Mutex::new(Stage::Unanswered(respond)))
    }

    /// After a head, which may have `ended` the stream.
    pub(crate) fn started(stream: SendStream<Bytes>, ended: bool) -> Self {
        Self(Mutex::new(Stage::after_head(stream, ended)))
    }

    /// Tells the peer that what it got is not the whole.
    pub(crate) fn reset(&self) {
        match &mut *lock(&self.0) {
            Stage::Unanswered(respond) => respond.send_reset(Reason::INTERNAL_ERROR),
            Stage::Open(stream) => stream.send_reset(Reason::INTERNAL_ERROR),
            Stage::Ended(_) => {}
        }
    }
}

impl Stage {
    fn after_head(stream: SendStream<Bytes>, ended: bool) -> Self {
        if ended { Self::Ended(stream) } else { Self::Open(stream) }
    }
}

/// A body on its way to a peer. h2 writes from its own task, so there is nothing to flush.
pub(crate) struct Outflow<'a> {
    sending: &'a Sending,
    limits: &'a Limits,
    /// Goes with every queued frame, so that a client's stream keeps its place until the last has been written.
    seat: Option<Arc<StreamPermit>>,
    frames: Arc<Semaphore>,
    /// What its interim responses have come to. No window holds them back.
    interim_bytes: usize,
}

struct Queued {
    bytes: Vec<u8>,
    _place: Option<OwnedSemaphorePermit>,
    _seat: Option<Arc<StreamPermit>>,
}

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<'a> Outflow<'a> {
    pub(crate) fn new(sending: &'a Sending, seat: Option<StreamPermit>, limits: &'a Limits) -> Self {
        let frames = Arc::new(Semaphore::new(limits.size(QUEUED_FRAMES)));
        Self { sending, limits, seat: seat.map(Arc::new), frames, interim_bytes: 0 }
    }

    fn queued(&self, bytes: &[u8], place: Option<OwnedSemaphorePermit>) -> Bytes {
        Bytes::from_owner(Queued { bytes: bytes.to_vec(), _place: place, _seat: self.seat.clone() })
    }

    /// Where fields end the stream, one value carries the seat. As a sensitive one, no header table keeps it.
    fn seat_with(&self, fields: &mut HeaderMap) {
        if let Some(value) = fields.values_mut().next().filter(|_| self.seat.is_some())
            && let Ok(seated) = HeaderValue::from_maybe_shared(self.queued(value.as_bytes(), None))
        {
            *value = seated;
            value.set_sensitive(true);
        }
    }

    /// Queues as much of `data` as the window and the send buffer have room for.
    fn poll_send(
        &self,
        cx: &mut Context<'_>,
        data: &[u8],
        place: &mut Option<OwnedSemaphorePermit>,
    ) -> Poll<Result<usize, StreamError>> {
        let Stage::Open(stream) = &mut *lock(&self.sending.0) else { return Poll::Ready(Ok(data.len())) };
        stream.reserve_capacity(data.len());
        while stream.capacity() == 0 {
            ready!(stream.poll_capacity(cx)).ok_or(StreamError::Reset)??;
        }
        let length = data.len().min(stream.capacity());
        stream.send_data(self.queued(&data[..length], place.take()), false)?;
        Poll::Ready(Ok(length))
    }
}

impl BodySink for Outflow<'_> {
    async fn data(&mut self, mut data: &[u8]) -> Result<(), StreamError> {
        let deadline = Deadline::idle(self.limits, STALL);
        while !data.is_empty() {
            let mut place = deadline.run(Arc::clone(&self.frames).acquire_owned()).await?.ok();
            let queued = self.limits.size(QUEUED_FRAMES) - self.frames.available_permits();
            self.limits.observe(QUEUED_FRAMES, queued as u64);
            data = &data[deadline.run(poll_fn(|cx| self.poll_send(cx, data, &mut place))).await??..];
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), StreamError> {
        Ok(())
    }

    async fn end(&mut self, trailers: Option<Fields>) -> Result<(), StreamError> {
        match (&mut *lock(&self.sending.0), trailers) {
            (Stage::Open(stream), Some(trailers)) => {
                let mut trailers = heads::fields_into(&trailers, Framing::None)?;
                self.seat_with(&mut trailers);
                stream.send_trailers(trailers)?;
            }
            (Stage::Open(stream), None) => stream.send_data(self.queued(&[], None), true)?,
            _ => {}
        }
        Ok(())
    }
}

impl ResponseWriter for Outflow<'_> {
    async fn interim(&mut self, response: &Response) -> Result<(), StreamError> {
        self.interim_bytes += response.fields.heap_bytes();
        // They are only hints, so those that don't fit are left out.
        if self.limits.check(SEND_BUFFER, self.interim_bytes).is_ok()
            && let Stage::Unanswered(respond) = &mut *lock(&self.sending.0)
        {
            respond.send_informational(heads::response_into(response)?)?;
        }
        Ok(())
    }

    /// An HTTP/2 client that leaves says so, by resetting the stream.
    async fn probe(&mut self) -> Result<(), StreamError> {
        Ok(())
    }

    fn head(&mut self, response: &Response) -> Result<(), StreamError> {
        let (mut stage, ended) = (lock(&self.sending.0), response.framing.is_empty());
        if let Stage::Unanswered(respond) = &mut *stage {
            let mut head = heads::response_into(response)?;
            if ended {
                self.seat_with(head.headers_mut());
            }
            *stage = Stage::after_head(respond.send_response(head, ended)?, ended);
        }
        Ok(())
    }
}

/// A client's request body.
pub(crate) struct ClientBody<'a> {
    pub(crate) body: Inflow<'a>,
    pub(crate) sending: &'a Sending,
}

impl BodySource for ClientBody<'_> {
    fn next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        self.body.next()
    }

    async fn more(&mut self) -> Result<(), StreamError> {
        self.body.more().await
    }
}

impl RequestBody for ClientBody<'_> {
    fn chunks(&self) -> usize {
        0
    }

    fn is_held(&self) -> bool {
        false
    }

    fn release(&mut self) {}

    async fn departure(&mut self) -> Result<(), StreamError> {
        poll_fn(|cx| match &mut *lock(&self.sending.0) {
            Stage::Unanswered(respond) => respond.poll_reset(cx),
            Stage::Open(stream) | Stage::Ended(stream) => stream.poll_reset(cx),
        })
        .await?;
        Err(StreamError::Reset)
    }
}
