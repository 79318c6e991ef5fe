//! Bodies on the move, with no framing in sight.

use weir_l7::http::{Fields, Response};
use weir_limits::{Limit, Silence};

use crate::refusal::Broken;

pub(crate) enum Frame<'a> {
    Data(&'a [u8]),
    /// The body is complete, with these trailers.
    End(Option<Fields>),
}

/// Where a body comes from.
pub(crate) trait Source: Send {
    /// The next frame if it has already arrived. After the end, the end again.
    fn next(&mut self) -> Result<Option<Frame<'_>>, Broken>;

    /// Waits until there may be another. The caller supplies the deadline.
    fn more(&mut self) -> impl Future<Output = Result<(), Broken>> + Send;
}

/// A request's body, which is also the way to learn that its client has left.
///
/// No method has a default, so that a wrapper can't forget to pass one on.
pub(crate) trait Upload: Source {
    /// After the body's end: `Ok` if the client has only closed its side, and may still be reading.
    fn departure(&mut self) -> impl Future<Output = Result<(), Broken>> + Send;

    /// How many chunks of HTTP/1 it has come in so far.
    fn chunks(&self) -> usize;

    /// Whether the body is in memory, under permits that others may be waiting for.
    fn is_held(&self) -> bool;

    /// Returns those permits early, as the rest of the body will never be sent.
    fn release(&mut self);
}

/// Where a body goes.
pub(crate) trait Sink: Send {
    /// May hold the bytes back until the next flush.
    fn data(&mut self, data: &[u8]) -> impl Future<Output = Result<(), Broken>> + Send;

    fn flush(&mut self) -> impl Future<Output = Result<(), Broken>> + Send;

    /// Ends when the sink has something of its own to send at the next flush.
    fn interjection(&mut self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// Marks the body as complete, and flushes.
    fn end(&mut self, trailers: Option<Fields>) -> impl Future<Output = Result<(), Broken>> + Send;
}

/// The client's side of one exchange.
pub(crate) trait Reply: Sink {
    /// Sends a 1xx response at once.
    fn interim(&mut self, response: &Response) -> impl Future<Output = Result<(), Broken>> + Send;

    /// Finds out whether a client that has closed its side is still reading, before its response has begun. It
    /// fails at the latest on the second call after the client has left, and must be awaited to its end.
    fn probe(&mut self) -> impl Future<Output = Result<(), Broken>> + Send;

    /// Starts the final response. With `response.last`, the client is asked not to use the connection again.
    fn head(&mut self, response: &Response) -> Result<(), Broken>;
}

/// Which end of a pump failed.
pub(crate) enum Stopped {
    Source(Broken),
    Sink(Broken),
}

/// Moves a body to its end. Whatever has arrived is sent before the next wait, and nothing is read while a write waits.
pub(crate) async fn pump(
    source: &mut impl Source,
    sink: &mut impl Sink,
    silence: &Silence<'_>,
    idle: Limit,
) -> Result<(), Stopped> {
    loop {
        match source.next().map_err(Stopped::Source)? {
            Some(Frame::Data(data)) => sink.data(data).await.map_err(Stopped::Sink)?,
            Some(Frame::End(trailers)) => return sink.end(trailers).await.map_err(Stopped::Sink),
            None => {
                sink.flush().await.map_err(Stopped::Sink)?;
                tokio::select! {
                    biased;
                    more = silence.run(idle, source.more()) => more.map_err(Broken::from).flatten().map_err(Stopped::Source)?,
                    () = sink.interjection() => {}
                }
                silence.broken();
            }
        }
    }
}
