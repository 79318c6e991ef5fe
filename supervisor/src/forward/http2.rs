//! An HTTP/2 upstream, and one exchange on it.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::client::{Builder, SendRequest};
use tokio::task::AbortHandle;
use weir_limits::egress::HANDSHAKE_IDLE;
use weir_limits::http::RESPONSE_HEAD_BYTES;
use weir_limits::http2::{CONNECTION_STREAMS, RESETS, SEND_BUFFER, UPSTREAM_WINDOW};
use weir_limits::{Deadline, Limits, Permit};
use weir_net::Wire;

use super::{Forward, Progress};
use crate::body::{Reply, Upload};
use crate::http2::paced::Paced;
use crate::http2::streams::{Inflow, Outflow, Receiving, Sending};
use crate::http2::{figure, heads};
use crate::refusal::{Broken, Cause};

/// A connection that the streams of one client share. It closes when the last of them lets go.
pub(super) struct Multiplexed {
    sender: SendRequest<Bytes>,
    driver: AbortHandle,
}

impl Multiplexed {
    /// Returns once the peer has answered a ping, which shows that it speaks HTTP/2.
    pub(super) async fn start(wire: Wire, permit: Permit, limits: &Limits) -> Result<Self, Broken> {
        let (streams, window) = (figure(limits, CONNECTION_STREAMS), figure(limits, UPSTREAM_WINDOW));
        let handshake = Builder::new()
            .enable_push(false)
            .initial_window_size(window)
            .initial_connection_window_size(streams * window)
            .max_send_buffer_size(limits.size(SEND_BUFFER))
            .max_header_list_size(figure(limits, RESPONSE_HEAD_BYTES))
            .max_concurrent_reset_streams(limits.size(RESETS))
            .max_local_error_reset_streams(Some(limits.size(RESETS)))
            .handshake(Paced::from_server(wire));
        let deadline = Deadline::idle(limits, HANDSHAKE_IDLE);
        let (sender, mut connection) = deadline.run(handshake).await??;
        let mut pings = connection.ping_pong().ok_or(Broken::Http2)?;
        let driver = tokio::spawn(async move { drop((connection.await, permit)) }).abort_handle();
        let started = Self { sender, driver };
        deadline.run(pings.ping(h2::Ping::opaque())).await??;
        Ok(started)
    }

    /// Whether it can take another stream: it has not failed, closed or been told to go away.
    pub(super) fn is_open(&self) -> bool {
        let ready = self.sender.clone().poll_ready(&mut Context::from_waker(Waker::noop()));
        !self.driver.is_finished() && matches!(ready, Poll::Ready(Ok(())))
    }
}

impl Drop for Multiplexed {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Forward<'_> {
    pub(super) async fn over_http2(
        &mut self,
        upstream: &Multiplexed,
        upload: &mut impl Upload,
        reply: &mut impl Reply,
        progress: &Progress<'_>,
    ) -> Result<(), Cause> {
        let (request, limits) = (self.request, progress.limits);
        let head = heads::request_into(request, self.tls).map_err(|error| Cause::Client(error.into()))?;
        let ended = request.framing.is_empty();
        let opened = upstream.sender.clone().send_request(head, ended);
        let (response, stream) = opened.map_err(|_| Cause::Upstream(Broken::Unanswered))?;
        let sending = Sending::started(stream, ended);
        let mut outflow = Outflow::new(&sending, None, limits);
        let receive = async {
            let response = progress.response(response).await.map_err(|late| Cause::Upstream(late.into()))?;
            let (head, body) = response.map_err(unanswered).map_err(Cause::Upstream)?.into_parts();
            let response = heads::response_from(&head, body.is_end_stream(), &request.method, limits);
            let response = response.map_err(|error| Cause::Upstream(error.into()))?;
            drop(head);
            let receiving = Receiving::new(body);
            let mut body = Inflow::new(&receiving, limits);
            receiving.gather_during(pin!(self.respond(response, &mut body, reply, progress))).await
        };
        // Dropping a stream that is still open cancels it.
        tokio::select! {
            biased;
            cause = progress.send(upload, &mut outflow) => Err(cause),
            outcome = receive => outcome,
        }
    }
}

fn unanswered(error: h2::Error) -> Broken {
    match Broken::from(error) {
        Broken::Http2 => Broken::Http2,
        _ => Broken::Unanswered,
    }
}
