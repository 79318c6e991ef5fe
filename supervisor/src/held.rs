//! Bodies that are read whole, so that they can be judged before any of them goes on.

use weir_l7::http::{Fields, Framing};
use weir_limits::bodies::{BODY_IDLE, BODY_TOTAL};
use weir_limits::{Deadline, Exceeded, Limit, Limits, Reservation};

use crate::body::{Frame, Source, Upload};
use crate::refusal::Broken;

/// The most that one body may be, and the row that says so.
#[derive(Clone, Copy)]
pub(crate) struct Bound {
    pub(crate) limit: Limit,
    pub(crate) bytes: u64,
}

/// A whole body, and the room that it takes.
pub(crate) struct Held {
    pub(crate) bytes: Vec<u8>,
    pub(crate) trailers: Option<Fields>,
    _room: Reservation,
}

impl Bound {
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

impl Held {
    /// Reads under the idle and total deadlines. `room` was reserved for `size`, which came from [`Bound::room`].
    pub(crate) async fn read(
        source: &mut impl Source,
        (room, size): (Reservation, usize),
        bound: Bound,
        limits: &Limits,
    ) -> Result<Self, Broken> {
        let deadline = Deadline::new(limits, BODY_IDLE, BODY_TOTAL);
        // Pages that are never written cost nothing, and growing would hold two copies at once.
        let mut bytes = Vec::with_capacity(size);
        loop {
            match source.next()? {
                Some(Frame::Data(data)) => {
                    limits.check_within(bound.limit, (bytes.len() + data.len()) as u64, bound.bytes)?;
                    bytes.extend_from_slice(data);
                }
                Some(Frame::End(trailers)) => return Ok(Self { bytes, trailers, _room: room }),
                None => deadline.run(source.more()).await??,
            }
        }
    }
}

/// A request's body as it goes upstream: from memory if it was held, and otherwise as it arrives.
///
/// The memory is returned as soon as the body has been written, however long the response then takes.
pub(crate) struct Outbound<'a, U> {
    upload: &'a mut U,
    held: Option<Held>,
    given: bool,
}

impl<'a, U> Outbound<'a, U> {
    pub(crate) fn new(upload: &'a mut U, held: Option<Held>) -> Self {
        Self { upload, held, given: false }
    }
}

impl<U: Upload> Source for Outbound<'_, U> {
    fn next(&mut self) -> Result<Option<Frame<'_>>, Broken> {
        if let Some(written) = self.held.take_if(|_| self.given) {
            return Ok(Some(Frame::End(written.trailers)));
        }
        self.given = true;
        match &self.held {
            Some(held) => Ok(Some(Frame::Data(&held.bytes))),
            None => self.upload.next(),
        }
    }

    async fn more(&mut self) -> Result<(), Broken> {
        self.upload.more().await
    }
}

impl<U: Upload> Upload for Outbound<'_, U> {
    async fn departure(&mut self) -> Result<(), Broken> {
        self.upload.departure().await
    }

    fn is_held(&self) -> bool {
        self.held.is_some()
    }
}
