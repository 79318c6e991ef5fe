//! The reply to a request that was lent something: scrubbed, and bounded if it is a model's.

use serde_json::json;
use weir_credentials::Redactor;
use weir_l7::http::{Fields, Framing, Response};
use weir_limits::credentials::INFERENCE_REPLY_BYTES;
use weir_limits::egress::CLOSE;
use weir_limits::{Buffer, BufferPool, Deadline, Permit};

use crate::body::{BodySink, ResponseWriter};
use crate::held::Pacer;
use crate::refusal::{ErrorKind, StreamError};

/// A placeholder may be this many times as long as the shortest secret that is scrubbed.
const GROWTH: usize = 8;

/// A reply that is watched, if there is anything to watch for.
pub(super) struct Scrubbed<'a, R> {
    reply: &'a mut R,
    watch: Option<Box<Watch<'a>>>,
}

struct Watch<'a> {
    buffers: &'a BufferPool,
    scrub: Option<Redactor>,
    /// How much of a model's reply has come.
    counted: Option<u64>,
    /// Whether the client has the head of a stream that another event can be added to.
    has_events: bool,
    inflater: Option<Permit>,
    /// Why the reply was stopped here. A sink's own error could only blame the client.
    failure: Option<ErrorKind>,
}

/// How much text to scrub at a time, and the room for the result. Like a relay, it does with less if the pool is dry.
pub(super) fn step(buffers: &BufferPool) -> (usize, Option<Buffer>) {
    let room = buffers.relay();
    (room.as_ref().map_or(BufferPool::UNPOOLED_BYTES, |room| room.len()) / GROWTH, room)
}

impl<'a, R: ResponseWriter> Scrubbed<'a, R> {
    pub(super) fn new(reply: &'a mut R, buffers: &'a BufferPool, scrub: Option<Redactor>, is_model: bool) -> Self {
        let watch = (scrub.is_some() || is_model).then(|| {
            let counted = is_model.then_some(0);
            Box::new(Watch { buffers, scrub, counted, has_events: false, inflater: None, failure: None })
        });
        Self { reply, watch }
    }

    /// The real cause of a relay's failure.
    pub(super) fn blame(&self, cause: ErrorKind) -> ErrorKind {
        self.watch.as_ref().and_then(|watch| watch.failure).unwrap_or(cause)
    }

    /// Tells the reader of a stream of events why it is about to be cut.
    pub(super) async fn explain(&mut self, cause: ErrorKind) {
        let is_listening = !matches!(cause, ErrorKind::Client(_) | ErrorKind::Departed(_));
        let Some(watch) = self.watch.as_ref().filter(|watch| watch.has_events && is_listening) else { return };
        let error = json!({ "error": { "message": format!("weir: {cause}"), "type": "proxy_stream_error" } });
        // The blank line ends an event that broke off.
        let event = format!("\n\ndata: {error}\n\n");
        let tell = async { self.reply.data(event.as_bytes()).await.and(self.reply.flush().await) };
        let _ = Deadline::total(watch.buffers.limits(), CLOSE).run(tell).await;
        // HTTP/2 writes from a task of its own, and a reset drops what is still queued.
        tokio::task::yield_now().await;
    }
}

impl<R: ResponseWriter> ResponseWriter for Scrubbed<'_, R> {
    async fn interim(&mut self, response: &Response) -> Result<(), StreamError> {
        let Some(watch) = &mut self.watch else { return self.reply.interim(response).await };
        let head = Box::new(watch.head(response).map_err(|cause| watch.fail(cause))?);
        self.reply.interim(&head).await
    }

    async fn probe(&mut self) -> Result<(), StreamError> {
        self.reply.probe().await
    }

    fn head(&mut self, response: &Response) -> Result<(), StreamError> {
        let Some(watch) = &mut self.watch else { return self.reply.head(response) };
        let head = watch.head(response).map_err(|cause| watch.fail(cause))?;
        self.reply.head(&head)?;
        watch.has_events = matches!(head.framing, Framing::Chunked | Framing::UntilClose)
            && head.fields.media_type().eq_ignore_ascii_case(b"text/event-stream")
            && head.fields.get("content-encoding").is_none();
        Ok(())
    }
}

impl<R: ResponseWriter> BodySink for Scrubbed<'_, R> {
    async fn data(&mut self, data: &[u8]) -> Result<(), StreamError> {
        let Some(watch) = &mut self.watch else { return self.reply.data(data).await };
        Box::pin(watch.data(data, self.reply)).await.map_err(|cause| watch.fail(cause))
    }

    async fn flush(&mut self) -> Result<(), StreamError> {
        self.reply.flush().await
    }

    async fn interjection(&mut self) {
        self.reply.interjection().await;
    }

    async fn end(&mut self, mut trailers: Option<Fields>) -> Result<(), StreamError> {
        if let Some(watch) = &mut self.watch
            && let Some(scrub) = &mut watch.scrub
        {
            trailers = trailers.map(|trailers| scrub.redact_fields(&trailers));
            let mut rest = Vec::new();
            scrub.finish(&mut rest).map_err(|fault| watch.fail(fault.into()))?;
            Box::pin(self.reply.data(&rest)).await?;
        }
        self.reply.end(trailers).await
    }
}

impl Watch<'_> {
    fn head(&mut self, response: &Response) -> Result<Response, ErrorKind> {
        if let (Some(_), Framing::Length(length)) = (self.counted, response.framing) {
            self.check(length)?;
        }
        let Some(scrub) = &mut self.scrub else { return Ok(response.clone()) };
        let head = scrub.redact_head(response)?;
        if scrub.inflates() {
            self.inflater = Some(self.buffers.reserve(Redactor::INFLATER_BYTES).map_err(ErrorKind::Overloaded)?);
        }
        Ok(head)
    }

    async fn data(&mut self, mut data: &[u8], reply: &mut impl ResponseWriter) -> Result<(), ErrorKind> {
        self.counted = self.counted.map(|counted| counted + data.len() as u64);
        self.counted.map_or(Ok(()), |counted| self.check(counted))?;
        let Some(scrub) = self.scrub.as_mut().filter(|scrub| scrub.redacts_body()) else {
            return reply.data(data).await.map_err(ErrorKind::Client);
        };
        let ((most, _room), mut clean) = (step(self.buffers), Vec::new());
        let mut pacer = Pacer::default();
        loop {
            let more = scrub.redact_body(&mut data, most, &mut clean, self.buffers.limits())?;
            reply.data(&clean).await.map_err(ErrorKind::Client)?;
            if !more {
                return Ok(());
            }
            pacer.spend(clean.len()).await;
            clean.clear();
        }
    }

    fn check(&self, length: u64) -> Result<(), ErrorKind> {
        let checked = self.buffers.limits().check(INFERENCE_REPLY_BYTES, usize::try_from(length).unwrap_or(usize::MAX));
        checked.map_err(|exceeded| ErrorKind::Upstream(exceeded.into()))
    }

    fn fail(&mut self, cause: ErrorKind) -> StreamError {
        self.failure = Some(cause);
        StreamError::Unanswered
    }
}
