//! This module forwards one request, and retries it when it is safe to do so and the first
//! connection was unusable.

use weir_l7::http::Request;
use weir_limits::Limit;
use weir_net::Upstream;

use super::connections::UpstreamTarget;
use super::connector::{Connector, HttpConnection, is_retryable};
use super::http1::Disposition;
use super::transfer::Transfer;
use super::{http1, http2};
use crate::body::{RequestBody, ResponseWriter, continue_response};
use crate::error::{ErrorKind, StreamError};
use crate::response::filter::FilterChain;

/// Sends one authorized request to its upstream.
pub(crate) struct Forwarder<'a> {
    pub(crate) connector: &'a Connector,
    pub(crate) target: UpstreamTarget<'a>,
    /// The head to send, with any credentials already injected.
    pub(crate) request: &'a Request,
    /// The idle timeout for the response's body.
    pub(crate) response_idle_timeout: Limit,
}

impl Forwarder<'_> {
    /// Sends the request and streams the response, both at once.
    ///
    /// Returns the upstream connection if a 101 response has switched it to another protocol.
    pub(crate) async fn run(
        &self,
        body: &mut impl RequestBody,
        response: &mut FilterChain<'_, '_, impl ResponseWriter>,
    ) -> Result<Option<Upstream>, ErrorKind> {
        let Self {
            connector,
            target,
            request,
            ..
        } = *self;
        let mut ready = connector.reuse(target, request);
        loop {
            // The upstream may have closed an idle connection just as it was taken.
            let may_be_stale = ready.is_some();
            let connection = match ready.take() {
                Some(connection) => connection,
                None => Box::pin(connector.connect(target, request)).await?,
            };
            let is_version_assumed = connection.is_version_assumed();

            if request.expects_continue && !request.framing.is_empty() {
                response.interim(&continue_response()).await?;
            }
            let transfer = Transfer::new(&connector.limits, self.response_idle_timeout);
            let result = match connection {
                HttpConnection::Http1(mut upstream) => {
                    let result =
                        http1::exchange(&mut upstream.stream, request, body, response, &transfer)
                            .await;
                    self.dispose_of(upstream, result)
                }
                HttpConnection::Http2(connection) => {
                    let exchange = http2::exchange(
                        &connection,
                        request,
                        target.tls,
                        body,
                        response,
                        &transfer,
                    );
                    Box::pin(exchange).await.map(|()| None)
                }
            };
            let got_no_response =
                matches!(result, Err(ErrorKind::Upstream(StreamError::NoResponse)));
            if !(got_no_response && is_retryable(request)) {
                return result;
            }

            // A retry needs a reason to expect better: the connection was stale, or the upstream
            // speaks only HTTP/2.
            if is_version_assumed {
                ready = Box::pin(connector.fall_back_to_http2(target, request)).await;
            }
            if !may_be_stale && ready.is_none() {
                return result;
            }
            tracing::debug!("upstream closed without a response; retrying");
        }
    }

    /// Pools, closes or resets an HTTP/1 connection after an exchange. Returns it if it has
    /// switched protocols.
    fn dispose_of(
        &self,
        mut upstream: Upstream,
        result: Result<Disposition, ErrorKind>,
    ) -> Result<Option<Upstream>, ErrorKind> {
        match result {
            Ok(Disposition::Upgraded) => return Ok(Some(upstream)),
            Ok(Disposition::Close) => {}
            Ok(Disposition::Reusable) => self.connector.release(self.target, upstream),
            Ok(Disposition::Exclusive) => {
                upstream.make_exclusive();
                self.connector.release(self.target, upstream);
            }
            Err(error) => {
                upstream.stream.abort();
                return Err(error);
            }
        }
        Ok(None)
    }
}
