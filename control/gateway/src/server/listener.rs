//! This module accepts the gateway's connections, serves TLS and HTTP/2 on them, and admits and
//! authenticates each call.
//!
//! A call's token is checked before any of its message is read. A connection that has not made an
//! authenticated call within the greeting timeout is closed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::SetOnce;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service as _;
use weir_limits::gateway::{
    CALL_TIMEOUT, CONNECTIONS, GREETING, HEAD_BYTES, MESSAGE_BYTES, PING, STREAMS,
};
use weir_limits::{Budget, Deadline, Limits};

use super::auth::Principal;
use super::service::GatewayService;
use super::state::GatewayState;
use crate::proto::gateway_server::GatewayServer;
use crate::tls::ServerIdentity;

/// Each stream's flow-control window. This is HTTP/2's default, which a client may use before it
/// has received any other setting.
const STREAM_WINDOW: u32 = 65_535;
/// The pause after `accept` fails, which keeps the loop from spinning when descriptors run out.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Accepts connections for ever, and closes at once any that exceed `gateway.connections`. Dropping
/// the future closes every connection.
pub(super) async fn accept(
    gateway: &Arc<GatewayState>,
    listener: TcpListener,
    identity: &ServerIdentity,
) -> ! {
    let budget = Budget::new(&gateway.limits, CONNECTIONS);
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = connections.join_next() => continue,
        };
        let tcp = match accepted {
            Ok((tcp, _)) => tcp,
            Err(error) => {
                tracing::warn!(%error, "the gateway cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        let Ok(permit) = budget.try_acquire(1) else {
            continue;
        };

        let gateway = Arc::clone(gateway);
        let tls = TlsAcceptor::from(Arc::clone(&identity.config));
        connections.spawn(async move {
            serve_connection(gateway, tls, tcp).await;
            drop(permit);
        });
    }
}

/// Serves one connection. Its large futures are boxed, so that the task of an idle connection stays
/// small.
async fn serve_connection(gateway: Arc<GatewayState>, tls: TlsAcceptor, tcp: TcpStream) {
    let greeting_deadline = Deadline::total(&gateway.limits, GREETING);
    let _ = tcp.set_nodelay(true);
    // A failed or timed-out handshake is not logged, because anyone who can reach the port can
    // cause one.
    let Ok(Ok(stream)) = greeting_deadline.run(Box::pin(tls.accept(tcp))).await else {
        return;
    };

    let authenticated = Arc::new(SetOnce::new());
    let service = service_fn(|request| {
        // Each call runs in its own task, so that a client that disconnects neither frees the
        // call's permit early nor interrupts a transaction.
        let task = tokio::spawn(handle_call(
            Arc::clone(&gateway),
            Arc::clone(&authenticated),
            request,
        ));
        async move {
            let result = task
                .await
                .unwrap_or_else(|_| Err(Status::internal("the gateway failed")));
            Ok::<_, Infallible>(result.unwrap_or_else(Status::into_http))
        }
    });
    let connection =
        Box::pin(http2_builder(&gateway.limits).serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = connection => {}
        Err(_) = greeting_deadline.run(authenticated.wait()) => {}
    }
}

fn http2_builder(limits: &Limits) -> Builder<TokioExecutor> {
    let limit_value = |limit| u32::try_from(limits.get(limit)).unwrap_or(u32::MAX);
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .keep_alive_interval(limits.time(PING))
        .keep_alive_timeout(limits.time(PING))
        .max_concurrent_streams(limit_value(STREAMS))
        .max_header_list_size(limit_value(HEAD_BYTES))
        .max_send_buf_size(STREAM_WINDOW as usize)
        .initial_stream_window_size(STREAM_WINDOW)
        // The connection's window covers every stream's, so that calls waiting for a permit do not
        // block the others.
        .initial_connection_window_size(STREAM_WINDOW * limit_value(STREAMS));
    builder
}

/// Waits for a call permit, and then authenticates and handles the call within
/// `gateway.call_timeout`. Sets `authenticated` if the token is valid.
async fn handle_call(
    gateway: Arc<GatewayState>,
    authenticated: Arc<SetOnce<()>>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Status> {
    let permit = gateway.calls.acquire(1).await;
    let _permit = permit.map_err(|exceeded| {
        Status::resource_exhausted(format!("the gateway is busy: {exceeded}"))
    })?;

    let handle = async {
        let (mut head, body) = request.into_parts();
        let principal = Principal::authenticate(&gateway, &head.headers).await;
        head.extensions
            .insert(principal.map_err(|error| gateway.errors.report(error))?);
        let _ = authenticated.set(());

        let mut server = GatewayServer::new(GatewayService(Arc::clone(&gateway)))
            .max_decoding_message_size(gateway.limits.size(MESSAGE_BYTES));
        let Ok(response) = server.call(Request::from_parts(head, body)).await;
        Ok(response)
    };
    match Deadline::total(&gateway.limits, CALL_TIMEOUT)
        .run(Box::pin(handle))
        .await
    {
        Ok(result) => result,
        Err(exceeded) => Err(Status::deadline_exceeded(exceeded.to_string())),
    }
}
