//! Bodies that are read whole, so that they can be judged before any of them goes on.

#[path = "pacer.rs"]
mod pacer;

use tokio::task::yield_now;
use weir_l7::Host;
use weir_l7::http::{Fields, Framing, Request, Response};
use weir_limits::bodies::{BODY_IDLE, BODY_TOTAL};
use weir_limits::{Buffer, BufferPool, Deadline, Exceeded, Limit, Limits, Permit, Reservation, middleware};
use weir_middleware::BufferedPayload;

pub(crate) use self::pacer::{Pacer, TURN_BYTES};
use crate::Shared;
use crate::body::{BodyFrame, BodySource, RequestBody, ResponseWriter};
use crate::refusal::{ErrorKind, StreamError};

/// The most that one body may be, and the row that says so.
#[derive(Clone, Copy)]
pub(crate) struct BodyLimit {
    pub(crate) limit: Limit,
    pub(crate) bytes: u64,
}

/// A whole body, and the room that it takes.
pub(crate) struct BufferedBody {
    pub(crate) bytes: Vec<u8>,
    pub(crate) trailers: Option<Fields>,
    room: Reservation,
    /// Its unit of middleware work.
    _work: Option<Permit>,
    /// For what a rewrite has added.
    _growth: Option<Permit>,
}

impl BodyLimit {
    /// The room to reserve for a body with this framing. One that declares too much is refused unread.
    pub(crate) fn room(self, framing: Framing, limits: &Limits) -> Result<usize, Exceeded> {
        let bytes = match framing {
            Framing::None => 0,
            Framing::Length(length) => limits.check_within(self.limit, length, self.bytes).map(|()| length)?,
            Framing::Chunked | Framing::UntilClose => self.bytes,
        };
        Ok(usize::try_from(bytes).unwrap_or(usize::MAX))
    }
}

impl BufferedBody {
    /// Takes room under `share`, then asks for the body and reads it. `request` is left describing what is held.
    pub(crate) async fn request(
        shared: &Shared,
        (share, bound): (Limit, BodyLimit),
        request: &mut Request,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Self, ErrorKind> {
        Self::with_room(shared, (share, bound, 0), request, upload, reply).await.map(Self::fitted)
    }

    /// As [`BufferedBody::request`], under a unit of `work`, and with room for a replacement of up to `capacity`.
    pub(crate) async fn for_stages(
        shared: &Shared,
        (work, capacity, bound): (Permit, u64, BodyLimit),
        request: &mut Request,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Self, ErrorKind> {
        let plan = (middleware::BODIES, bound, usize::try_from(capacity).unwrap_or(usize::MAX));
        Ok(Self { _work: Some(work), ..Self::with_room(shared, plan, request, upload, reply).await? })
    }

    async fn with_room(
        shared: &Shared,
        (share, bound, least): (Limit, BodyLimit, usize),
        request: &mut Request,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Self, ErrorKind> {
        let size =
            bound.room(request.framing, &shared.limits).map_err(|exceeded| ErrorKind::Client(exceeded.into()))?;
        // The Host field names the destination well enough for taking turns.
        let room = shared
            .pools
            .body_for(request.fields.get("host"), share, size.max(least))
            .await
            .map_err(ErrorKind::Overloaded)?;
        if std::mem::take(&mut request.expects_continue) && !request.framing.is_empty() {
            reply.interim(&Response::new(100, Fields::default(), Framing::None)).await.map_err(ErrorKind::Client)?;
        }
        let held = Self::read(upload, (room, size), bound, &shared.limits).await.map_err(ErrorKind::Client)?;
        if held.trailers.is_none() && request.framing != Framing::None {
            request.framing = Framing::Length(held.bytes.len() as u64);
        }
        Ok(held)
    }

    /// Shows the body to `work`, on a worker unless it is small. It is back in `held` afterwards, unless this fails.
    pub(crate) async fn read_with<T: Send + 'static>(
        held: &mut Option<Self>,
        shared: &Shared,
        host: &Host,
        work: impl FnOnce(&[u8]) -> T + Send + 'static,
    ) -> Result<T, ErrorKind> {
        let body = held.take();
        let length = bytes_of(body.as_ref()).len();
        let job = move || (work(bytes_of(body.as_ref())), body);
        let (result, body) = shared.pools.compute(host, length, 0, job).await.map_err(ErrorKind::Overloaded)?;
        *held = body;
        Ok(result)
    }

    /// Takes `bytes`, if there are any, which were made in `scratch`. Of that, only what they have grown by is kept.
    pub(crate) fn rewrite(&mut self, bytes: Option<Vec<u8>>, mut scratch: Permit) {
        let Some(mut bytes) = bytes else { return };
        bytes.shrink_to_fit();
        scratch.shrink_to(bytes.len().saturating_sub(self.bytes.len()));
        (self.bytes, self._growth) = (bytes, Some(scratch));
    }

    /// Frees the body, and keeps its room for something no larger.
    pub(crate) fn into_room(self) -> Reservation {
        self.room
    }

    /// Gives back the room that the body does not fill.
    pub(crate) fn fitted(mut self) -> Self {
        self.bytes.shrink_to_fit();
        self.room.shrink_to(self.bytes.len());
        self
    }

    /// Reads under the idle and total deadlines. `room` was reserved for `size`, which came from [`BodyLimit::room`].
    async fn read(
        source: &mut impl BodySource,
        (room, size): (Reservation, usize),
        bound: BodyLimit,
        limits: &Limits,
    ) -> Result<Self, StreamError> {
        let deadline = Deadline::new(limits, BODY_IDLE, BODY_TOTAL);
        // Pages that are never written cost nothing, and growing would hold two copies at once.
        let (mut bytes, mut pacer) = (Vec::with_capacity(size), Pacer::default());
        loop {
            match source.next()? {
                Some(BodyFrame::Data(data)) => {
                    limits.check_within(bound.limit, (bytes.len() + data.len()) as u64, bound.bytes)?;
                    bytes.extend_from_slice(data);
                    pacer.spend(data.len()).await;
                }
                Some(BodyFrame::End(trailers)) => {
                    return Ok(Self { bytes, trailers, room, _work: None, _growth: None });
                }
                None => deadline.run(source.more()).await??,
            }
        }
    }
}

/// A body that may not have been read, in which case it is empty.
pub(crate) fn bytes_of(held: Option<&BufferedBody>) -> &[u8] {
    held.map_or(&[], |held| &held.bytes)
}

impl BufferedPayload for BufferedBody {
    fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// A request's body as it goes upstream: from memory if it was held, and otherwise as it arrives.
///
/// The memory is returned as soon as the body has been written, however long the response then takes.
pub(crate) struct Outbound<'a, U> {
    upload: &'a mut U,
    held: Option<BufferedBody>,
    buffers: &'a BufferPool,
    /// How much of it has been given out, once any has.
    given: Option<usize>,
    /// How much had been given out when other tasks last had a turn.
    paused_at: usize,
    /// TLS seals a copy of each piece, so a large piece takes a relay buffer's room.
    room: Option<Buffer>,
}

impl<'a, U> Outbound<'a, U> {
    pub(crate) fn new(upload: &'a mut U, held: Option<BufferedBody>, buffers: &'a BufferPool) -> Self {
        Self { upload, held, buffers, given: None, paused_at: 0, room: None }
    }
}

impl<U: RequestBody> BodySource for Outbound<'_, U> {
    fn next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        self.room = None;
        if let Some(written) = self.held.take_if(|held| self.given == Some(held.bytes.len())) {
            return Ok(Some(BodyFrame::End(written.trailers)));
        }
        let Some(held) = &self.held else { return self.upload.next() };
        let given = self.given.get_or_insert(0);
        if *given - self.paused_at >= TURN_BYTES {
            self.paused_at = *given;
            return Ok(None);
        }
        let rest = &held.bytes[*given..];
        if rest.len() > BufferPool::UNPOOLED_BYTES {
            self.room = self.buffers.relay();
        }
        let length = rest.len().min(self.room.as_ref().map_or(BufferPool::UNPOOLED_BYTES, |room| room.len()));
        *given += length;
        Ok(Some(BodyFrame::Data(&rest[..length])))
    }

    async fn more(&mut self) -> Result<(), StreamError> {
        if self.held.is_some() {
            yield_now().await;
            return Ok(());
        }
        self.upload.more().await
    }
}

impl<U: RequestBody> RequestBody for Outbound<'_, U> {
    async fn departure(&mut self) -> Result<(), StreamError> {
        self.upload.departure().await
    }

    fn chunks(&self) -> usize {
        self.upload.chunks()
    }

    fn is_held(&self) -> bool {
        self.held.is_some() || self.upload.is_held()
    }

    fn release(&mut self) {
        (self.held, self.room) = (None, None);
        self.upload.release();
    }
}
