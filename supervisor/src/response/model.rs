//! These two response filters apply to responses from inference.local, the built-in host that
//! forwards to the operator's model.

use serde_json::json;
use weir_l7::http::{Framing, Response};
use weir_limits::credentials::INFERENCE_REPLY_BYTES;
use weir_limits::egress::CLOSE;
use weir_limits::{Deadline, Limits};

use super::filter::{FilterChain, FilterStep, ResponseFilter};
use crate::body::{BodySink, ResponseWriter};
use crate::error::ErrorKind;

/// Stops a response that is larger than `inference.reply_bytes`. It goes first, so that it counts
/// the bytes as sent.
pub(crate) struct SizeLimitFilter<'a> {
    limits: &'a Limits,
    received_bytes: u64,
}

impl<'a> SizeLimitFilter<'a> {
    pub(crate) fn new(limits: &'a Limits) -> Self {
        Self {
            limits,
            received_bytes: 0,
        }
    }

    fn check(&self, length: u64) -> FilterStep<'static> {
        match self.limits.check(
            INFERENCE_REPLY_BYTES,
            usize::try_from(length).unwrap_or(usize::MAX),
        ) {
            Ok(()) => FilterStep::Pass,
            Err(exceeded) => FilterStep::Fail(ErrorKind::upstream(exceeded)),
        }
    }
}

impl<W> ResponseFilter<W> for SizeLimitFilter<'_> {
    fn head<'a>(&'a mut self, head: &'a Response, _next: FilterChain<'a, '_, W>) -> FilterStep<'a> {
        match head.framing {
            Framing::Length(length) => self.check(length),
            _ => FilterStep::Pass,
        }
    }

    fn data<'a>(&'a mut self, data: &'a [u8], _next: FilterChain<'a, '_, W>) -> FilterStep<'a> {
        self.received_bytes += data.len() as u64;
        self.check(self.received_bytes)
    }
}

/// Appends an error event to a server-sent event stream that is about to be aborted, so that its
/// reader learns why.
///
/// It goes after redaction, which can change the response's framing and encoding.
pub(crate) struct ErrorEventFilter<'a> {
    limits: &'a Limits,
    /// Whether the response is an event stream to which another event can be appended.
    is_event_stream: bool,
}

impl<'a> ErrorEventFilter<'a> {
    pub(crate) fn new(limits: &'a Limits) -> Self {
        Self {
            limits,
            is_event_stream: false,
        }
    }
}

impl<W: ResponseWriter> ResponseFilter<W> for ErrorEventFilter<'_> {
    fn head<'a>(&'a mut self, head: &'a Response, _next: FilterChain<'a, '_, W>) -> FilterStep<'a> {
        self.is_event_stream = matches!(head.framing, Framing::Chunked | Framing::UntilClose)
            && head
                .fields
                .media_type()
                .eq_ignore_ascii_case(b"text/event-stream")
            && head.fields.get("content-encoding").is_none();
        FilterStep::Pass
    }

    fn abort<'a>(
        &'a mut self,
        error: ErrorKind,
        mut next: FilterChain<'a, '_, W>,
    ) -> FilterStep<'a> {
        let client_is_gone = matches!(error, ErrorKind::Client(_) | ErrorKind::HalfCloseTimeout(_));
        if !self.is_event_stream || client_is_gone {
            return FilterStep::Pass;
        }

        let payload = json!({ "error": { "message": format!("weir: {error}"), "type": "proxy_stream_error" } });
        // The leading blank line ends any event that was interrupted.
        let event = format!("\n\ndata: {payload}\n\n");
        let deadline = Deadline::total(self.limits, CLOSE);
        FilterStep::handle(async move {
            let send = async {
                next.write(event.as_bytes()).await?;
                next.flush().await?;
                next.drain().await
            };
            let sent = deadline.run(send).await;
            next.abort(error).await;
            sent.map_err(ErrorKind::client)?
        })
    }
}
