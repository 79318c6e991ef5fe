//! This module streams a request and its response concurrently, and applies the timeouts that
//! depend on both.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use tokio::sync::SetOnce;
use weir_l7::http::{Framing, Response};
use weir_limits::bodies::BODY_FORWARD;
use weir_limits::egress::STALL;
use weir_limits::http::{EOF_IDLE, HALF_CLOSED, RESPONSE_WAIT};
use weir_limits::{Deadline, IdleTimer, Limit, Limits};
use weir_net::TransportError;

use crate::body::{BodySink, BodySource, PumpError, RequestBody, ResponseWriter, pump};
use crate::error::{ErrorKind, StreamError};
use crate::response::filter::FilterChain;

/// The state that the two directions of one exchange with an upstream share, whatever its HTTP
/// version.
pub(super) struct Transfer<'a> {
    pub(super) limits: &'a Limits,
    /// Activity in either direction resets this timer.
    idle_timer: IdleTimer<'a>,
    response_idle_timeout: Limit,
    /// This is set when sending stops, to whether the upstream was sent the whole request.
    request_sent: SetOnce<bool>,
    client_half_closed: SetOnce<()>,
    response_started: SetOnce<()>,
}

impl<'a> Transfer<'a> {
    pub(super) fn new(limits: &'a Limits, response_idle_timeout: Limit) -> Self {
        Self {
            limits,
            idle_timer: IdleTimer::new(limits),
            response_idle_timeout,
            request_sent: SetOnce::new(),
            client_half_closed: SetOnce::new(),
            response_started: SetOnce::new(),
        }
    }

    /// Returns whether the upstream has been sent the whole request.
    pub(super) fn is_request_sent(&self) -> bool {
        self.request_sent.get() == Some(&true)
    }

    /// Sends the request's body, and then watches for the client to disconnect.
    ///
    /// This returns only with an error that ends the exchange. Otherwise it runs until the response
    /// side finishes.
    pub(super) async fn send_request(
        &self,
        body: &mut impl RequestBody,
        upstream: &mut impl BodySink<Error = StreamError>,
    ) -> ErrorKind {
        // Other requests may be waiting for a buffered body's memory, so sending it has a total
        // timeout too.
        let is_buffered = body.is_buffered();
        let sending = pump(body, upstream, &self.idle_timer, STALL);
        let result = if is_buffered {
            let result = Deadline::total(self.limits, BODY_FORWARD)
                .run(sending)
                .await;
            result.unwrap_or_else(|timeout| Err(PumpError::Sink(timeout.into())))
        } else {
            sending.await
        };
        let _ = self.request_sent.set(result.is_ok());

        match result {
            Ok(()) => {}
            Err(PumpError::Source(error)) => return ErrorKind::Client(error),
            Err(PumpError::Sink(error @ StreamError::Transport(TransportError::Limit(_)))) => {
                return ErrorKind::Upstream(error);
            }
            // An upstream that stops reading has often sent a response that says why, and the
            // client should get it.
            Err(PumpError::Sink(error)) => {
                tracing::debug!(%error, "upstream stopped reading the request");
                body.release();
                return pending().await;
            }
        }

        if let Err(error) = body.client_closed().await {
            return ErrorKind::Client(error);
        }
        // A close and a half-close look the same. Until the response starts, probes tell them
        // apart. After that, the client is assumed to be reading only for as long as the body keeps
        // moving.
        let _ = self.client_half_closed.set(());
        self.response_started.wait().await;
        self.idle_timer.reset();
        let Err(timeout) = self
            .idle_timer
            .run(HALF_CLOSED, pending::<Infallible>())
            .await;
        ErrorKind::HalfCloseTimeout(timeout)
    }

    /// Waits for `arrival`, which is the start of a response, and meanwhile probes a client that
    /// has half-closed.
    ///
    /// The response timeout starts only when the upstream has been sent everything that it is going
    /// to get.
    pub(super) async fn wait_for_response<T>(
        &self,
        arrival: impl Future<Output = T>,
        response: &mut FilterChain<'_, '_, impl ResponseWriter>,
    ) -> Result<T, ErrorKind> {
        let mut arrival = pin!(arrival);
        let mut arrival_or_timeout = pin!(async {
            tokio::select! {
                biased;
                output = &mut arrival => Ok(output),
                _ = self.request_sent.wait() => Deadline::idle(self.limits, RESPONSE_WAIT).run(arrival).await,
            }
        });

        let mut probe_delay = Duration::ZERO;
        loop {
            let probe_is_due = async {
                self.client_half_closed.wait().await;
                tokio::time::sleep(probe_delay).await;
            };
            tokio::select! {
                biased;
                result = &mut arrival_or_timeout => return result.map_err(ErrorKind::upstream),
                () = probe_is_due => Box::pin(response.probe()).await?,
            }
            probe_delay = self.limits.time(HALF_CLOSED);
        }
    }

    /// Streams a final response through the filters to the client.
    pub(super) async fn relay_response(
        &self,
        mut head: Response,
        body: &mut impl BodySource,
        response: &mut FilterChain<'_, '_, impl ResponseWriter>,
    ) -> Result<(), ErrorKind> {
        // An upstream may respond before it has the whole request. What the client sends next is
        // then unpredictable.
        head.connection_close = !self.is_request_sent();
        response.head(&head).await?;
        let _ = self.response_started.set(());

        let ends_at_close = head.framing == Framing::UntilClose && !head.is_streaming();
        let idle_timeout = if ends_at_close {
            EOF_IDLE
        } else {
            self.response_idle_timeout
        };
        drop(head);
        match pump(body, response, &self.idle_timer, idle_timeout).await {
            Ok(()) => Ok(()),
            Err(PumpError::Source(error)) => Err(ErrorKind::Upstream(error)),
            Err(PumpError::Sink(error)) => Err(error),
        }
    }
}
