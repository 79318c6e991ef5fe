//! A push under `git.push`: its commands are held until they are judged, and then its pack is streamed.

use weir_l7::git::{PushRequest, PushScanner, RefUpdate};
use weir_l7::http::{Fields, Framing, Request, Response};
use weir_limits::bodies::{BODY_FORWARD, BODY_IDLE, BODY_TOTAL, INSPECTED};
use weir_limits::http::REQUEST_HEAD_BYTES;
use weir_limits::process::RELAY_BUFFER;
use weir_limits::rpc::PUSH_COMMANDS;
use weir_limits::{Deadline, Limits, Reservation};
use weir_policy::{PushRules, Verdict};

use crate::Shared;
use crate::body::{BodyFrame, BodySource, RequestBody, ResponseWriter};
use crate::refusal::{ErrorKind, StreamError};

/// The first bytes of a body, and the room that they take.
pub(crate) struct Start {
    pub(crate) bytes: Vec<u8>,
    /// Set if the body ended there, with its trailers.
    end: Option<Option<Fields>>,
    _room: Reservation,
}

impl Start {
    /// Reads until the commands are all there, or until it is plain that they never will be.
    pub(crate) async fn read(
        shared: &Shared,
        request: &mut Request,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Self, ErrorKind> {
        let limits = &shared.limits;
        // The read that ends the commands brings some of the pack with it.
        let size = limits.size(PUSH_COMMANDS) + limits.size(RELAY_BUFFER).max(2 * limits.size(REQUEST_HEAD_BYTES));
        let mut room = shared.pools.body(INSPECTED, size).await.map_err(ErrorKind::Overloaded)?;
        if std::mem::take(&mut request.expects_continue) {
            reply.interim(&Response::new(100, Fields::default(), Framing::None)).await.map_err(ErrorKind::Client)?;
        }
        let deadline = Deadline::new(limits, BODY_IDLE, BODY_TOTAL);
        let (mut bytes, mut end, mut scanner) = (Vec::with_capacity(size), None, PushScanner::default());
        while end.is_none() && scanner.is_complete(&bytes, limits) == Ok(false) {
            match upload.next().map_err(ErrorKind::Client)? {
                Some(BodyFrame::Data(data)) => bytes.extend_from_slice(data),
                Some(BodyFrame::End(trailers)) => end = Some(trailers),
                None => {
                    deadline.run(upload.more()).await.map_err(StreamError::from).flatten().map_err(ErrorKind::Client)?
                }
            }
        }
        bytes.shrink_to_fit();
        room.shrink_to(bytes.len());
        Ok(Self { bytes, end, _room: room })
    }

    /// Answers as a git server that rejects every ref, since git shows nothing of a 403 but its number.
    /// False if the client would not understand, and nothing was sent.
    pub(crate) async fn reject(
        &self,
        rules: &PushRules,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
        limits: &Limits,
    ) -> Result<bool, StreamError> {
        let reason = |command: RefUpdate<'_>| match rules.evaluate_ref(command) {
            Some((Verdict::Deny(reason), _)) => format!("weir: {reason}"),
            _ => "weir: another ref of this push is refused".to_owned(),
        };
        let Ok(push) = PushRequest::parse(&self.bytes, limits) else { return Ok(false) };
        let Some(report) = push.rejection_report(reason) else { return Ok(false) };
        // git reads no answer before it has sent the whole pack.
        let drained = drain(upload, limits).await;
        let mut fields = Fields::default();
        fields.append("Content-Type", b"application/x-git-receive-pack-result")?;
        let mut response = Response::new(200, fields, Framing::Chunked);
        response.connection_close = drained.is_err();
        reply.head(&response)?;
        let sending = async {
            for piece in report {
                reply.data(&piece).await?;
            }
            reply.end(None).await
        };
        Deadline::total(limits, BODY_FORWARD).run(sending).await?.map(|()| true)
    }
}

async fn drain(upload: &mut impl RequestBody, limits: &Limits) -> Result<(), StreamError> {
    let deadline = Deadline::new(limits, BODY_IDLE, BODY_TOTAL);
    loop {
        match upload.next()? {
            Some(BodyFrame::Data(_)) => {}
            Some(BodyFrame::End(_)) => return Ok(()),
            None => deadline.run(upload.more()).await??,
        }
    }
}

/// A body whose start may have been read already. That is given first, and its room is then returned.
pub(crate) struct Resumed<'a, U> {
    upload: &'a mut U,
    start: Option<Box<Start>>,
    given: bool,
}

impl<'a, U> Resumed<'a, U> {
    pub(crate) fn new(upload: &'a mut U, start: Option<Box<Start>>) -> Self {
        Self { upload, start, given: false }
    }

    pub(crate) fn unread_start(&self) -> Option<&[u8]> {
        self.start.as_ref().filter(|_| !self.given).map(|start| &*start.bytes)
    }
}

impl<U: RequestBody> BodySource for Resumed<'_, U> {
    fn next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        if let Some(trailers) = self.start.take_if(|_| self.given).and_then(|start| start.end) {
            return Ok(Some(BodyFrame::End(trailers)));
        }
        self.given = true;
        match &self.start {
            Some(start) => Ok(Some(BodyFrame::Data(&start.bytes))),
            None => self.upload.next(),
        }
    }

    async fn more(&mut self) -> Result<(), StreamError> {
        self.upload.more().await
    }
}

impl<U: RequestBody> RequestBody for Resumed<'_, U> {
    async fn departure(&mut self) -> Result<(), StreamError> {
        self.upload.departure().await
    }

    fn chunks(&self) -> usize {
        self.upload.chunks()
    }

    /// The pack that follows the commands streams, and has no total deadline.
    fn is_held(&self) -> bool {
        self.upload.is_held()
    }

    fn release(&mut self) {
        self.start = None;
        self.upload.release();
    }
}
