//! From a connection to an authenticated call. No message is read before its token has been checked.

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
use weir_limits::gateway::{CALL_TIMEOUT, CONNECTIONS, GREETING, HEAD_BYTES, MESSAGE_BYTES, PING, STREAMS};
use weir_limits::{Budget, Deadline};

use super::GatewayState;
use super::auth::Principal;
use super::service::GatewayService;
use crate::ServerIdentity;
use crate::proto::gateway_server::GatewayServer;

/// HTTP/2's own first window, which a client may use before it has heard of any other.
const STREAM_WINDOW: u32 = 65_535;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Dropping this closes every connection.
pub(super) async fn accept(gateway: &Arc<GatewayState>, listener: TcpListener, identity: &ServerIdentity) -> ! {
    let (budget, mut connections) = (Budget::new(&gateway.limits, CONNECTIONS), JoinSet::new());
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = connections.join_next() => continue,
        };
        let Ok((tcp, _)) = accepted else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        if let Ok(permit) = budget.try_acquire(1) {
            let (gateway, tls) = (Arc::clone(gateway), TlsAcceptor::from(Arc::clone(&identity.config)));
            connections.spawn(async move { (serve_connection(gateway, tls, tcp).await, permit).0 });
        }
    }
}

async fn serve_connection(gateway: Arc<GatewayState>, tls: TlsAcceptor, tcp: TcpStream) {
    let (limits, authenticated) = (&gateway.limits, Arc::new(SetOnce::new()));
    let greeting = Deadline::total(limits, GREETING);
    let _ = tcp.set_nodelay(true);
    let Ok(Ok(stream)) = greeting.run(Box::pin(tls.accept(tcp))).await else { return };

    let limit_value = |limit| u32::try_from(limits.get(limit)).unwrap_or(u32::MAX);
    let mut builder = Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(limits.time(PING)).keep_alive_timeout(limits.time(PING));
    builder.max_concurrent_streams(limit_value(STREAMS)).max_header_list_size(limit_value(HEAD_BYTES));
    // The connection's window covers every stream's, so that calls which wait in line hold up no other.
    builder
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * limit_value(STREAMS));
    let service = service_fn(|request| {
        // A task of its own, so that a caller who hangs up neither frees its permit nor cuts a transaction short.
        let answering = tokio::spawn(handle_call(Arc::clone(&gateway), Arc::clone(&authenticated), request));
        async move {
            let answer = answering.await.unwrap_or_else(|_| Err(Status::internal("the gateway failed")));
            Ok::<_, Infallible>(answer.unwrap_or_else(Status::into_http))
        }
    });
    tokio::select! {
        _ = Box::pin(builder.max_send_buf_size(STREAM_WINDOW as usize).serve_connection(TokioIo::new(stream), service)) => {}
        Err(_) = greeting.run(authenticated.wait()) => {}
    }
}

async fn handle_call(
    gateway: Arc<GatewayState>,
    authenticated: Arc<SetOnce<()>>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Status> {
    let busy = |limit| Status::resource_exhausted(format!("the gateway is busy: {limit}"));
    let _permit = gateway.calls.acquire(1).await.map_err(busy)?;
    let work = async {
        let (mut head, body) = request.into_parts();
        let caller =
            Principal::authenticate(&gateway, &head.headers).await.map_err(|error| gateway.error_status(error))?;
        let _ = authenticated.set(());
        head.extensions.insert(caller);
        let server = GatewayServer::new(GatewayService(Arc::clone(&gateway)));
        let mut server = server.max_decoding_message_size(gateway.limits.size(MESSAGE_BYTES));
        let Ok(response) = server.call(Request::from_parts(head, body)).await;
        Ok(response)
    };
    let finished = Deadline::total(&gateway.limits, CALL_TIMEOUT).run(Box::pin(work)).await;
    finished.map_err(|limit| Status::deadline_exceeded(limit.to_string()))?
}
