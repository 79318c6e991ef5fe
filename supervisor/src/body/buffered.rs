//! This module reads a whole request body into memory, so that it can be evaluated before any of it
//! is forwarded.

use weir_l7::Host;
use weir_l7::http::{Fields, Framing, Request};
use weir_limits::bodies::{BODY_IDLE, BODY_TOTAL};
use weir_limits::{BodyPools, Deadline, Exceeded, Limit, Limits, Permit, Reservation, middleware};
use weir_middleware::BufferedPayload;
use weir_policy::BodyInspection;

use super::pacer::Pacer;
use super::stream::{BodyFrame, BodySource, RequestBody, ResponseWriter, continue_response};
use crate::error::{ErrorKind, StreamError};
use crate::resources::Resources;

/// The maximum size of one body, and the limit that is reported when a body exceeds it.
#[derive(Clone, Copy)]
pub(crate) struct BodyLimit {
    pub(crate) limit: Limit,
    /// This can differ from the limit's own value, because an endpoint may set a size of its own.
    pub(crate) max_bytes: u64,
}

/// A whole body in memory, together with the reservations that account for it.
pub(crate) struct BufferedBody {
    pub(crate) bytes: Vec<u8>,
    pub(crate) trailers: Option<Fields>,
    reservation: Reservation,
    /// The middleware work permit, if the body was buffered for middleware.
    _work_permit: Option<Permit>,
    /// The reservation for the bytes that a rewrite has added.
    _growth: Option<Permit>,
}

/// Describes how to buffer a body that middleware will see.
pub(crate) struct MiddlewareBuffering {
    pub(crate) limit: BodyLimit,
    /// The size of the largest replacement that a stage may return. Memory for it is reserved up
    /// front.
    pub(crate) max_replacement_bytes: u64,
    /// The permit for middleware work, which is released together with the body.
    pub(crate) work_permit: Permit,
}

/// Describes the memory to reserve for a body.
struct ReservationPlan {
    /// The limit that caps how much of the body pool this kind of body may take.
    share: Limit,
    limit: BodyLimit,
    /// At least this much is reserved, even if the body is smaller.
    min_bytes: usize,
}

impl BodyLimit {
    /// Takes the maximum size from the limit's current value.
    pub(crate) fn new(limit: Limit, limits: &Limits) -> Self {
        Self {
            limit,
            max_bytes: limits.get(limit),
        }
    }

    /// Takes the maximum size from the endpoint whose rules will inspect the body.
    pub(crate) fn for_inspection(inspection: &BodyInspection) -> Self {
        let (limit, max_bytes) = inspection.body_limit();
        Self { limit, max_bytes }
    }

    /// Returns how many bytes to reserve for a body with this framing. A declared length that is
    /// too large is an error.
    pub(crate) fn bytes_to_reserve(
        self,
        framing: Framing,
        limits: &Limits,
    ) -> Result<usize, Exceeded> {
        let bytes = match framing {
            Framing::None => 0,
            Framing::Length(length) => {
                limits.check_within(self.limit, length, self.max_bytes)?;
                length
            }
            Framing::Chunked | Framing::UntilClose => self.max_bytes,
        };
        Ok(usize::try_from(bytes).unwrap_or(usize::MAX))
    }
}

impl BufferedBody {
    /// Reserves memory under `share`, sends `100 Continue` if the client expects it, and reads the
    /// body.
    ///
    /// Afterwards the framing of `request` describes the buffered body.
    pub(crate) async fn read_request(
        resources: &Resources,
        share: Limit,
        limit: BodyLimit,
        request: &mut Request,
        body: &mut impl RequestBody,
        writer: &mut impl ResponseWriter,
    ) -> Result<Self, ErrorKind> {
        let plan = ReservationPlan {
            share,
            limit,
            min_bytes: 0,
        };
        let buffered = Self::reserve_and_read(resources, plan, request, body, writer).await?;
        Ok(buffered.shrink_to_fit())
    }

    /// Works like [`BufferedBody::read_request`], but keeps enough memory reserved for a stage's
    /// replacement.
    pub(crate) async fn read_for_middleware(
        resources: &Resources,
        buffering: MiddlewareBuffering,
        request: &mut Request,
        body: &mut impl RequestBody,
        writer: &mut impl ResponseWriter,
    ) -> Result<Self, ErrorKind> {
        let plan = ReservationPlan {
            share: middleware::BODIES,
            limit: buffering.limit,
            min_bytes: usize::try_from(buffering.max_replacement_bytes).unwrap_or(usize::MAX),
        };
        let buffered = Self::reserve_and_read(resources, plan, request, body, writer).await?;
        Ok(Self {
            _work_permit: Some(buffering.work_permit),
            ..buffered
        })
    }

    async fn reserve_and_read(
        resources: &Resources,
        plan: ReservationPlan,
        request: &mut Request,
        body: &mut impl RequestBody,
        writer: &mut impl ResponseWriter,
    ) -> Result<Self, ErrorKind> {
        let Resources { limits, pools, .. } = resources;
        let size = plan
            .limit
            .bytes_to_reserve(request.framing, limits)
            .map_err(ErrorKind::client)?;
        // Waiters take turns by destination, and the Host header identifies the destination well
        // enough for that.
        let reservation = pools
            .body_for(
                request.fields.get("host"),
                plan.share,
                size.max(plan.min_bytes),
            )
            .await;
        let reservation = reservation.map_err(ErrorKind::Overloaded)?;

        if std::mem::take(&mut request.expects_continue) && !request.framing.is_empty() {
            writer
                .send_interim(&continue_response())
                .await
                .map_err(ErrorKind::Client)?;
        }

        // Pages that are never written cost nothing, whereas growing the vector would hold two
        // copies at once.
        let mut bytes = Vec::with_capacity(size);
        let trailers = read_to_end(body, &mut bytes, plan.limit, limits)
            .await
            .map_err(ErrorKind::Client)?;
        if trailers.is_none() && request.framing != Framing::None {
            request.framing = Framing::Length(bytes.len() as u64);
        }
        Ok(Self {
            bytes,
            trailers,
            reservation,
            _work_permit: None,
            _growth: None,
        })
    }

    /// Runs `work` on the body's bytes, on a worker thread unless the body is small.
    ///
    /// The body moves to the worker, and is back in `slot` when this returns `Ok`.
    pub(crate) async fn compute<T: Send + 'static>(
        slot: &mut Option<Self>,
        pools: &BodyPools,
        host: &Host,
        work: impl FnOnce(&[u8]) -> T + Send + 'static,
    ) -> Result<T, ErrorKind> {
        let body = slot.take();
        let length = bytes_or_empty(body.as_ref()).len();
        let job = move || (work(bytes_or_empty(body.as_ref())), body);
        let scratch_bytes = 0;
        let (result, body) = pools
            .compute(host, length, scratch_bytes, job)
            .await
            .map_err(ErrorKind::Overloaded)?;
        *slot = body;
        Ok(result)
    }

    /// Replaces the body with `bytes`, which were built in the memory that `scratch` reserves.
    ///
    /// Only as much of `scratch` is kept as the body has grown by.
    pub(crate) fn replace(&mut self, mut bytes: Vec<u8>, mut scratch: Permit) {
        bytes.shrink_to_fit();
        scratch.shrink_to(bytes.len().saturating_sub(self.bytes.len()));
        self.bytes = bytes;
        self._growth = Some(scratch);
    }

    /// Frees the body, and returns its reservation for use by something no larger.
    pub(crate) fn into_reservation(self) -> Reservation {
        self.reservation
    }

    /// Releases the part of the reservation that the body does not fill.
    pub(crate) fn shrink_to_fit(mut self) -> Self {
        self.bytes.shrink_to_fit();
        self.reservation.shrink_to(self.bytes.len());
        self
    }
}

impl BufferedPayload for BufferedBody {
    fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// Returns the bytes of a buffered body, or an empty slice if there is none.
pub(crate) fn bytes_or_empty(body: Option<&BufferedBody>) -> &[u8] {
    body.map_or(&[], |body| &body.bytes)
}

/// Appends the rest of a body to `bytes` under the idle and total timeouts, and returns its
/// trailers.
async fn read_to_end(
    source: &mut impl BodySource,
    bytes: &mut Vec<u8>,
    limit: BodyLimit,
    limits: &Limits,
) -> Result<Option<Fields>, StreamError> {
    let deadline = Deadline::new(limits, BODY_IDLE, BODY_TOTAL);
    let mut pacer = Pacer::default();
    loop {
        match source.try_next()? {
            Some(BodyFrame::Data(data)) => {
                limits.check_within(
                    limit.limit,
                    (bytes.len() + data.len()) as u64,
                    limit.max_bytes,
                )?;
                bytes.extend_from_slice(data);
                pacer.spend(data.len()).await;
            }
            Some(BodyFrame::End(trailers)) => return Ok(trailers),
            None => deadline.run(source.readable()).await??,
        }
    }
}
