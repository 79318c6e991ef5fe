//! This module wraps tonic's `Channel` to add the bearer token to each request, and to report
//! transport failures as UNAVAILABLE.

use std::error::Error;
use std::future::poll_fn;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Response};
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::transport::{Channel, Endpoint};
use tonic::{ConnectError, Status};
use weir_limits::Limits;
use weir_limits::gateway::PING;

use super::connector::GatewayConnector;

/// The scheme and authority of every request. The connector ignores it, and takes its addresses
/// from the gateway file.
const ORIGIN: &str = "https://gateway";
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
const CONNECTION_WINDOW_BYTES: u32 = 1 << 20;

/// The transport under the generated gRPC client. Clones share one HTTP/2 connection.
#[derive(Clone)]
pub struct AuthenticatedChannel(Arc<ChannelInner>);

struct ChannelInner {
    connector: GatewayConnector,
    authorization: HeaderValue,
    limits: Limits,
    /// Creating a `Channel` spawns a task, so that is put off until the first call. A client can
    /// then be created outside a runtime.
    channel: OnceLock<Channel>,
}

impl AuthenticatedChannel {
    pub(super) fn new(
        connector: GatewayConnector,
        authorization: HeaderValue,
        limits: &Limits,
    ) -> Self {
        Self(Arc::new(ChannelInner {
            connector,
            authorization,
            limits: limits.clone(),
            channel: OnceLock::new(),
        }))
    }
}

impl ChannelInner {
    fn create_channel(&self) -> Channel {
        let ping_interval = self.limits.time(PING);
        Endpoint::from_static(ORIGIN)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .http2_keep_alive_interval(ping_interval)
            .keep_alive_timeout(ping_interval)
            .keep_alive_while_idle(true)
            .connect_with_connector_lazy(self.connector.clone())
    }
}

impl Service<Request<Body>> for AuthenticatedChannel {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Self::Response, Status>>;

    /// Always reports ready, because each call waits for its own clone of the channel.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let inner = Arc::clone(&self.0);
        Box::pin(async move {
            request
                .headers_mut()
                .insert(AUTHORIZATION, inner.authorization.clone());
            let mut channel = inner.channel.get_or_init(|| inner.create_channel()).clone();
            poll_fn(|context| channel.poll_ready(context))
                .await
                .map_err(unavailable)?;
            channel.call(request).await.map_err(unavailable)
        })
    }
}

/// Converts a transport error to a status. A failure to connect keeps the connector's message,
/// which says why.
fn unavailable(error: tonic::transport::Error) -> Status {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    match causes.find(|cause| cause.is::<ConnectError>()) {
        Some(connect_error) => Status::unavailable(connect_error.to_string()),
        None => Status::unavailable("the connection to the gateway was lost"),
    }
}
