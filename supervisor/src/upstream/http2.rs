//! One exchange with an HTTP/2 upstream.

use super::{Forward, Progress};
use crate::body::{RequestBody, ResponseWriter};
use crate::framing::heads;
use crate::framing::streams::{Inflow, Outflow, Receiving, Sending};
use crate::links::Multiplexed;
use crate::refusal::{ErrorKind, StreamError};
use std::pin::pin;

impl Forward<'_> {
    pub(super) async fn over_http2(
        &mut self,
        upstream: &Multiplexed,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
        progress: &Progress<'_>,
    ) -> Result<(), ErrorKind> {
        let (request, limits) = (self.request, progress.limits);
        let head = heads::request_into(request, self.tls).map_err(|error| ErrorKind::Client(error.into()))?;
        let ended = request.framing.is_empty();
        let opened = upstream.sender().send_request(head, ended);
        let (response, stream) = opened.map_err(|_| ErrorKind::Upstream(StreamError::Unanswered))?;
        let sending = Sending::started(stream, ended);
        let mut outflow = Outflow::new(&sending, None, limits);
        let receive = async {
            let response = progress.response(response, reply).await?;
            let (head, body) = response.map_err(unanswered).map_err(ErrorKind::Upstream)?.into_parts();
            let response = heads::response_from(&head, body.is_end_stream(), &request.method, limits);
            let response = response.map_err(|error| ErrorKind::Upstream(error.into()))?;
            drop(head);
            let receiving = Receiving::new(body);
            let mut body = Inflow::new(&receiving, limits);
            receiving.gather_during(pin!(self.respond(response, &mut body, reply, progress))).await
        };
        // Dropping a stream that is still open cancels it.
        let outcome = tokio::select! {
            biased;
            cause = progress.send(upload, &mut outflow) => Err(cause),
            outcome = receive => outcome,
        };
        outcome.map_err(|cause| match (cause, upstream.late()) {
            (ErrorKind::Upstream(_), Some(late)) => ErrorKind::Upstream(late.into()),
            _ => cause,
        })
    }
}

fn unanswered(error: h2::Error) -> StreamError {
    match StreamError::from(error) {
        StreamError::Http2 => StreamError::Http2,
        _ => StreamError::Unanswered,
    }
}
