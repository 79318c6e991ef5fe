//! This module defines the traits through which bodies are read and written, and the loop that
//! streams one to another.

use weir_l7::http::{Fields, Framing, Response};
use weir_limits::{IdleTimer, Limit};

use crate::error::StreamError;

/// One piece of a body, with its HTTP framing removed.
pub(crate) enum BodyFrame<'a> {
    Data(&'a [u8]),
    /// The body is complete, and has these trailers.
    End(Option<Fields>),
}

/// A body that is being read.
pub(crate) trait BodySource: Send {
    /// Returns the next frame if it has already arrived. Once the body has ended, every call
    /// returns the end.
    fn try_next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError>;

    /// Waits until another frame may have arrived. The caller supplies the timeout.
    fn readable(&mut self) -> impl Future<Output = Result<(), StreamError>> + Send;
}

/// The body of a client's request, which is also how the pipeline learns that the client has
/// disconnected.
///
/// No method has a default, so that a wrapper cannot forget to delegate one.
pub(crate) trait RequestBody: BodySource {
    /// Waits for the client to close the connection or the stream. Call this only after the body
    /// has ended.
    ///
    /// Returns `Ok` if the client may have closed only its sending side, and so may still be
    /// reading.
    fn client_closed(&mut self) -> impl Future<Output = Result<(), StreamError>> + Send;

    /// Returns the number of HTTP/1 chunks that have been read so far.
    fn chunk_count(&self) -> usize;

    /// Returns whether the body is in memory, under a reservation that other requests may be
    /// waiting for.
    fn is_buffered(&self) -> bool;

    /// Frees any buffered data early, because the rest of the body will never be sent.
    fn release(&mut self);
}

/// A body that is being written.
pub(crate) trait BodySink: Send {
    type Error: Send;

    /// Writes some of the body. The bytes may stay buffered until the next flush.
    fn write(&mut self, data: &[u8]) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Sends everything that has been written so far.
    fn flush(&mut self) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Marks the body as complete, and flushes.
    fn finish(
        &mut self,
        trailers: Option<&Fields>,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Runs while the source has no data. It returns `Ok` when the sink has output of its own for
    /// the next flush, and an error when the sink will not wait for the source any longer.
    fn idle(&mut self) -> impl Future<Output = Result<(), Self::Error>> + Send {
        std::future::pending()
    }
}

/// Writes the response to one request to the client.
pub(crate) trait ResponseWriter: BodySink<Error = StreamError> {
    /// Sends a 1xx response at once.
    fn send_interim(
        &mut self,
        response: &Response,
    ) -> impl Future<Output = Result<(), StreamError>> + Send;

    /// Starts the final response. If `response.connection_close` is set, the connection will not be
    /// reused.
    fn start(&mut self, response: &Response) -> Result<(), StreamError>;

    /// Tests whether a client that has closed its sending side is still reading, before the
    /// response has started.
    ///
    /// After the client has gone, the second call fails at the latest. The future must be awaited
    /// to its end.
    fn probe(&mut self) -> impl Future<Output = Result<(), StreamError>> + Send;

    /// Waits until everything that has been written is past the point where aborting the response
    /// would discard it.
    fn drain(&mut self) -> impl Future<Output = Result<(), StreamError>> + Send;
}

/// Returns a `100 Continue` response.
pub(crate) fn continue_response() -> Response {
    Response::new(100, Fields::default(), Framing::None)
}

/// The error of [`pump`], which says which side failed.
pub(crate) enum PumpError<E> {
    Source(StreamError),
    Sink(E),
}

/// Streams a body to its end, or until neither direction of the exchange has moved for
/// `idle_timeout`.
///
/// The sink is flushed before each wait for the source. Nothing is read while a write is blocked,
/// which gives backpressure.
pub(crate) async fn pump<S: BodySink>(
    source: &mut impl BodySource,
    sink: &mut S,
    idle_timer: &IdleTimer<'_>,
    idle_timeout: Limit,
) -> Result<(), PumpError<S::Error>> {
    loop {
        match source.try_next().map_err(PumpError::Source)? {
            Some(BodyFrame::Data(data)) => sink.write(data).await.map_err(PumpError::Sink)?,
            Some(BodyFrame::End(trailers)) => {
                return sink
                    .finish(trailers.as_ref())
                    .await
                    .map_err(PumpError::Sink);
            }
            None => {
                sink.flush().await.map_err(PumpError::Sink)?;
                tokio::select! {
                    biased;
                    readable = idle_timer.run(idle_timeout, source.readable()) => {
                        let readable = readable.map_err(StreamError::from).flatten();
                        readable.map_err(PumpError::Source)?;
                    }
                    woken = sink.idle() => woken.map_err(PumpError::Sink)?,
                }
                idle_timer.reset();
            }
        }
    }
}
