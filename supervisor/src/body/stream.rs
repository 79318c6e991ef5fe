//! Bodies on the move, with no framing in sight.

use weir_l7::http::{Fields, Response};
use weir_limits::{IdleTimer, Limit};

use crate::refusal::StreamError;

pub(crate) enum BodyFrame<'a> {
    Data(&'a [u8]),
    /// The body is complete, with these trailers.
    End(Option<Fields>),
}

/// Where a body comes from.
pub(crate) trait BodySource: Send {
    /// The next frame if it has already arrived. After the end, the end again.
    fn next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError>;

    /// Waits until there may be another. The caller supplies the deadline.
    fn more(&mut self) -> impl Future<Output = Result<(), StreamError>> + Send;
}

/// A request's body, which is also the way to learn that its client has left.
///
/// No method has a default, so that a wrapper can't forget to pass one on.
pub(crate) trait RequestBody: BodySource {
    /// After the body's end: `Ok` if the client has only closed its side, and may still be reading.
    fn departure(&mut self) -> impl Future<Output = Result<(), StreamError>> + Send;

    /// How many chunks of HTTP/1 it has come in so far.
    fn chunks(&self) -> usize;

    /// Whether the body is in memory, under permits that others may be waiting for.
    fn is_held(&self) -> bool;

    /// Returns those permits early, as the rest of the body will never be sent.
    fn release(&mut self);
}

/// Where a body goes.
pub(crate) trait BodySink: Send {
    /// May hold the bytes back until the next flush.
    fn data(&mut self, data: &[u8]) -> impl Future<Output = Result<(), StreamError>> + Send;

    fn flush(&mut self) -> impl Future<Output = Result<(), StreamError>> + Send;

    /// Ends when the sink has something of its own to send at the next flush.
    fn interjection(&mut self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// Marks the body as complete, and flushes.
    fn end(&mut self, trailers: Option<Fields>) -> impl Future<Output = Result<(), StreamError>> + Send;
}

/// The client's side of one exchange.
pub(crate) trait ResponseWriter: BodySink {
    /// Sends a 1xx response at once.
    fn interim(&mut self, response: &Response) -> impl Future<Output = Result<(), StreamError>> + Send;

    /// Finds out whether a client that has closed its side is still reading, before its response has begun. It
    /// fails at the latest on the second call after the client has left, and must be awaited to its end.
    fn probe(&mut self) -> impl Future<Output = Result<(), StreamError>> + Send;

    /// Starts the final response. With `response.last`, the client is asked not to use the connection again.
    fn head(&mut self, response: &Response) -> Result<(), StreamError>;
}

/// Which end of a pump failed.
pub(crate) enum PumpError {
    BodySource(StreamError),
    BodySink(StreamError),
}

/// Moves a body to its end. Whatever has arrived is sent before the next wait, and nothing is read while a write waits.
pub(crate) async fn pump(
    source: &mut impl BodySource,
    sink: &mut impl BodySink,
    silence: &IdleTimer<'_>,
    idle: Limit,
) -> Result<(), PumpError> {
    loop {
        match source.next().map_err(PumpError::BodySource)? {
            Some(BodyFrame::Data(data)) => sink.data(data).await.map_err(PumpError::BodySink)?,
            Some(BodyFrame::End(trailers)) => return sink.end(trailers).await.map_err(PumpError::BodySink),
            None => {
                sink.flush().await.map_err(PumpError::BodySink)?;
                tokio::select! {
                    biased;
                    more = silence.run(idle, source.more()) => more.map_err(StreamError::from).flatten().map_err(PumpError::BodySource)?,
                    () = sink.interjection() => {}
                }
                silence.reset();
            }
        }
    }
}
