//! This module defines [`ResponseFilter`], the one way to observe, rewrite or stop a response, and
//! the chain of them.
//!
//! Each part of a response is offered to the filters in order. A filter either lets the part pass,
//! or takes it over and writes whatever it likes to the rest of the chain. Those writes are
//! awaited, so a slow client slows the filter and the upstream too. An empty chain allocates
//! nothing, and neither does a filter that lets a part pass.

use std::future::pending;

use futures_util::future::{BoxFuture, select_all};
use weir_l7::http::{Fields, Response};

use crate::body::{BodySink, ResponseWriter};
use crate::error::ErrorKind;

/// The asynchronous work of a filter. Its error ends the exchange, and is reported as it is.
pub(crate) type FilterFuture<'a> = BoxFuture<'a, Result<(), ErrorKind>>;

/// The filters for one response, in order from the upstream to the client.
pub(crate) type FilterList<'f, W> = Vec<Box<dyn ResponseFilter<W> + 'f>>;

/// Says what a filter does with one part of a response.
pub(crate) enum FilterStep<'a> {
    /// The part goes to the next filter unchanged.
    Pass,
    /// The exchange ends with this error.
    Fail(ErrorKind),
    /// The filter has taken the part. The rest of the chain gets only what this future writes to
    /// it.
    Handle(FilterFuture<'a>),
}

impl<'a> FilterStep<'a> {
    /// Takes the part, and handles it with `work`.
    pub(crate) fn handle(work: impl Future<Output = Result<(), ErrorKind>> + Send + 'a) -> Self {
        Self::Handle(Box::pin(work))
    }
}

/// Observes, rewrites or stops one response. `W` writes to the client.
///
/// In each method, `next` is the rest of the chain. By default every part passes unchanged.
pub(crate) trait ResponseFilter<W>: Send {
    /// Filters a 1xx response other than 101.
    fn interim<'a>(
        &'a mut self,
        _head: &'a Response,
        _next: FilterChain<'a, '_, W>,
    ) -> FilterStep<'a> {
        FilterStep::Pass
    }

    /// Filters the final head. A filter may keep it and send it later, and until then can still
    /// reject the response.
    fn head<'a>(
        &'a mut self,
        _head: &'a Response,
        _next: FilterChain<'a, '_, W>,
    ) -> FilterStep<'a> {
        FilterStep::Pass
    }

    /// Filters some of the body.
    fn data<'a>(&'a mut self, _data: &'a [u8], _next: FilterChain<'a, '_, W>) -> FilterStep<'a> {
        FilterStep::Pass
    }

    /// Is called before each wait for the upstream. A filter can write output of its own here.
    fn flush<'a>(&'a mut self, _next: FilterChain<'a, '_, W>) -> FilterStep<'a> {
        FilterStep::Pass
    }

    /// Filters the end of the body.
    fn finish<'a>(
        &'a mut self,
        _trailers: Option<&'a Fields>,
        _next: FilterChain<'a, '_, W>,
    ) -> FilterStep<'a> {
        FilterStep::Pass
    }

    /// Is called when forwarding has failed with `error`, before the client's response is aborted.
    fn abort<'a>(&'a mut self, _error: ErrorKind, _next: FilterChain<'a, '_, W>) -> FilterStep<'a> {
        FilterStep::Pass
    }

    /// Returns a future to run while the upstream has no data. It is dropped when data arrives.
    ///
    /// The future returns `Ok` to ask for a flush, or an error, such as a timeout, to end the
    /// exchange.
    fn idle(&mut self) -> Option<FilterFuture<'_>> {
        None
    }
}

/// A list of filters followed by the client. The upstream stage writes a response to it.
pub(crate) struct FilterChain<'a, 'f, W> {
    filters: &'a mut [Box<dyn ResponseFilter<W> + 'f>],
    writer: &'a mut W,
    /// This is set when the final head reaches the client, after which an error can no longer be
    /// sent instead.
    sent_status: &'a mut Option<u16>,
}

#[derive(Clone, Copy)]
enum ResponsePart<'a> {
    Interim(&'a Response),
    Head(&'a Response),
    Data(&'a [u8]),
    Flush,
    Finish(Option<&'a Fields>),
    Abort(ErrorKind),
}

impl<'a, 'f, W: ResponseWriter> FilterChain<'a, 'f, W> {
    pub(crate) fn new(
        filters: &'a mut FilterList<'f, W>,
        writer: &'a mut W,
        sent_status: &'a mut Option<u16>,
    ) -> Self {
        Self {
            filters,
            writer,
            sent_status,
        }
    }

    /// Sends a 1xx response.
    pub(crate) async fn interim(&mut self, head: &Response) -> Result<(), ErrorKind> {
        if self.passes_filters(ResponsePart::Interim(head)).await? {
            self.writer
                .send_interim(head)
                .await
                .map_err(ErrorKind::Client)?;
        }
        Ok(())
    }

    /// Starts the final response.
    pub(crate) async fn head(&mut self, head: &Response) -> Result<(), ErrorKind> {
        if self.passes_filters(ResponsePart::Head(head)).await? {
            self.writer.start(head).map_err(ErrorKind::Client)?;
            *self.sent_status = Some(head.status);
        }
        Ok(())
    }

    /// Tells the filters that forwarding has failed.
    pub(crate) async fn abort(&mut self, error: ErrorKind) {
        if let Err(error) = self.passes_filters(ResponsePart::Abort(error)).await {
            tracing::debug!(%error, "a filter could not report an error to the client");
        }
    }

    /// Calls [`ResponseWriter::probe`] on the client's writer.
    pub(crate) async fn probe(&mut self) -> Result<(), ErrorKind> {
        self.writer.probe().await.map_err(ErrorKind::Client)
    }

    /// Calls [`ResponseWriter::drain`] on the client's writer.
    pub(crate) async fn drain(&mut self) -> Result<(), ErrorKind> {
        self.writer.drain().await.map_err(ErrorKind::Client)
    }

    /// Offers `part` to each filter until one takes it. Returns true if none did, so that it goes
    /// to the client.
    async fn passes_filters(&mut self, part: ResponsePart<'_>) -> Result<bool, ErrorKind> {
        let mut remaining = &mut *self.filters;
        while let Some((filter, rest)) = remaining.split_first_mut() {
            let next = FilterChain {
                filters: &mut *rest,
                writer: &mut *self.writer,
                sent_status: &mut *self.sent_status,
            };
            match offer(&mut **filter, part, next) {
                FilterStep::Pass => {}
                FilterStep::Fail(error) => return Err(error),
                FilterStep::Handle(work) => return work.await.map(|()| false),
            }
            remaining = rest;
        }
        Ok(true)
    }
}

fn offer<'a, W>(
    filter: &'a mut dyn ResponseFilter<W>,
    part: ResponsePart<'a>,
    next: FilterChain<'a, '_, W>,
) -> FilterStep<'a> {
    match part {
        ResponsePart::Interim(head) => filter.interim(head, next),
        ResponsePart::Head(head) => filter.head(head, next),
        ResponsePart::Data(data) => filter.data(data, next),
        ResponsePart::Flush => filter.flush(next),
        ResponsePart::Finish(trailers) => filter.finish(trailers, next),
        ResponsePart::Abort(error) => filter.abort(error, next),
    }
}

impl<W: ResponseWriter> BodySink for FilterChain<'_, '_, W> {
    type Error = ErrorKind;

    async fn write(&mut self, data: &[u8]) -> Result<(), ErrorKind> {
        if self.passes_filters(ResponsePart::Data(data)).await? {
            self.writer.write(data).await.map_err(ErrorKind::Client)?;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), ErrorKind> {
        if self.passes_filters(ResponsePart::Flush).await? {
            self.writer.flush().await.map_err(ErrorKind::Client)?;
        }
        Ok(())
    }

    async fn finish(&mut self, trailers: Option<&Fields>) -> Result<(), ErrorKind> {
        if self.passes_filters(ResponsePart::Finish(trailers)).await? {
            self.writer
                .finish(trailers)
                .await
                .map_err(ErrorKind::Client)?;
        }
        Ok(())
    }

    async fn idle(&mut self) -> Result<(), ErrorKind> {
        let waits: Vec<_> = self
            .filters
            .iter_mut()
            .filter_map(|filter| filter.idle())
            .collect();
        if waits.is_empty() {
            return pending().await;
        }
        let (first_result, ..) = select_all(waits).await;
        first_result
    }
}
