//! The two halves of an HTTP/2 stream, as a body's source and sink.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use weir_l7::http::{Fields, Framing, Response};
use weir_limits::egress::STALL;
use weir_limits::{Deadline, Limits};

use super::heads;
use crate::body::{Frame, Reply, Sink, Source, Upload};
use crate::lock;
use crate::refusal::Broken;
use crate::seats::StreamSeat;

/// The receiving half. The peer's window opens again only once a frame has been passed on.
pub(crate) struct Inflow<'a> {
    stream: RecvStream,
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
    pub(crate) fn new(stream: RecvStream, limits: &'a Limits) -> Self {
        Self { stream, limits, arrived: None, lent: Bytes::new() }
    }

    fn poll_arrival(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        if self.arrived.is_none() {
            self.arrived = Some(match ready!(self.stream.poll_data(cx)) {
                Some(data) => Arrival::Data(data?),
                None => {
                    let trailers = ready!(self.stream.poll_trailers(cx))?;
                    let trailers = trailers.map(|map| heads::fields_from(&map, self.limits)).transpose()?;
                    Arrival::End(trailers.and_then(Fields::into_trailers))
                }
            });
        }
        Poll::Ready(Ok(()))
    }
}

impl Source for Inflow<'_> {
    fn next(&mut self) -> Result<Option<Frame<'_>>, Broken> {
        self.stream.flow_control().release_capacity(std::mem::take(&mut self.lent).len())?;
        let _ = self.poll_arrival(&mut Context::from_waker(Waker::noop()))?;
        Ok(match self.arrived.take() {
            None => None,
            Some(Arrival::Data(data)) => {
                self.lent = data;
                Some(Frame::Data(&self.lent))
            }
            Some(Arrival::End(trailers)) => {
                self.arrived = Some(Arrival::End(None));
                Some(Frame::End(trailers))
            }
        })
    }

    async fn more(&mut self) -> Result<(), Broken> {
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
    seat: Option<Arc<StreamSeat>>,
}

struct Queued {
    bytes: Vec<u8>,
    _seat: Option<Arc<StreamSeat>>,
}

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<'a> Outflow<'a> {
    pub(crate) fn new(sending: &'a Sending, seat: Option<StreamSeat>, limits: &'a Limits) -> Self {
        Self { sending, limits, seat: seat.map(Arc::new) }
    }

    /// Queues as much of `data` as the window and the send buffer have room for.
    fn poll_send(&self, cx: &mut Context<'_>, data: &[u8]) -> Poll<Result<usize, Broken>> {
        let Stage::Open(stream) = &mut *lock(&self.sending.0) else { return Poll::Ready(Ok(data.len())) };
        stream.reserve_capacity(data.len());
        while stream.capacity() == 0 {
            ready!(stream.poll_capacity(cx)).ok_or(Broken::Reset)??;
        }
        let length = data.len().min(stream.capacity());
        let queued = Queued { bytes: data[..length].to_vec(), _seat: self.seat.clone() };
        stream.send_data(Bytes::from_owner(queued), false)?;
        Poll::Ready(Ok(length))
    }
}

impl Sink for Outflow<'_> {
    async fn data(&mut self, mut data: &[u8]) -> Result<(), Broken> {
        let deadline = Deadline::idle(self.limits, STALL);
        while !data.is_empty() {
            data = &data[deadline.run(poll_fn(|cx| self.poll_send(cx, data))).await??..];
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), Broken> {
        Ok(())
    }

    async fn end(&mut self, trailers: Option<Fields>) -> Result<(), Broken> {
        match (&mut *lock(&self.sending.0), trailers) {
            (Stage::Open(stream), Some(trailers)) => {
                stream.send_trailers(heads::fields_into(&trailers, Framing::None)?)?
            }
            (Stage::Open(stream), None) => stream.send_data(Bytes::new(), true)?,
            _ => {}
        }
        Ok(())
    }
}

impl Reply for Outflow<'_> {
    async fn interim(&mut self, response: &Response) -> Result<(), Broken> {
        if let Stage::Unanswered(respond) = &mut *lock(&self.sending.0) {
            respond.send_informational(heads::response_into(response)?)?;
        }
        Ok(())
    }

    fn head(&mut self, response: &Response) -> Result<(), Broken> {
        let (mut stage, ended) = (lock(&self.sending.0), response.framing.is_empty());
        if let Stage::Unanswered(respond) = &mut *stage {
            *stage = Stage::after_head(respond.send_response(heads::response_into(response)?, ended)?, ended);
        }
        Ok(())
    }
}

/// A client's request body.
pub(crate) struct ClientBody<'a> {
    pub(crate) body: Inflow<'a>,
    pub(crate) sending: &'a Sending,
}

impl Source for ClientBody<'_> {
    fn next(&mut self) -> Result<Option<Frame<'_>>, Broken> {
        self.body.next()
    }

    async fn more(&mut self) -> Result<(), Broken> {
        self.body.more().await
    }
}

impl Upload for ClientBody<'_> {
    async fn departure(&mut self) -> Result<(), Broken> {
        poll_fn(|cx| match &mut *lock(&self.sending.0) {
            Stage::Unanswered(respond) => respond.poll_reset(cx),
            Stage::Open(stream) | Stage::Ended(stream) => stream.poll_reset(cx),
        })
        .await?;
        Err(Broken::Reset)
    }
}
