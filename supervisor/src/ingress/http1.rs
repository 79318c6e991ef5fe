//! This is the HTTP/1 front end. It reads request heads, passes each request to the pipeline, and
//! handles keep-alive.

use std::pin::pin;
use std::task::{Context, Waker};

use weir_l7::Authority;
use weir_l7::http::{HeadScanner, HttpError, RequestHead};
use weir_limits::Deadline;
use weir_limits::egress::{CLOSE, OPENING};
use weir_net::{BufferedReader, BufferedStream};

use super::client::ClientConnection;
use crate::codec::http1::{Http1Body, Http1Writer, read_head};
use crate::error::{ErrorKind, ProxyError, StreamError};
use crate::pipeline::exchange::Completion;
use crate::relay::tunnel;
use crate::report::context::AuditContext;
use crate::report::error_response::ErrorResponse;
use crate::routing::mode::RoutingMode;

/// When a connection is closed with this flag, what the client still sends is read and discarded.
/// Unread input would cause a reset, which can overtake the response.
const LINGER: bool = true;
const NO_LINGER: bool = false;

/// Serves requests until the connection ends.
///
/// If a client of the explicit proxy sends CONNECT, this returns the stream and the destination
/// that it asks for.
pub(super) async fn serve(
    client: &ClientConnection,
    mut stream: BufferedStream,
    routing: &RoutingMode,
) -> Option<(BufferedStream, Authority)> {
    let ClientConnection { session, http, .. } = client;
    let mut is_first = true;
    let error = loop {
        if !wait_for_request(client, &mut stream.reader, routing, is_first).await {
            Box::pin(stream.close(NO_LINGER)).await;
            return None;
        }
        is_first = false;
        let request = match read_request_head(client, &mut stream.reader, routing).await {
            Ok(RequestHead::Request(request)) => request,
            Ok(RequestHead::Connect(authority)) if routing.is_forward_proxy() => {
                return Some((stream, authority));
            }
            Ok(RequestHead::Connect(_)) => break ErrorKind::NotHttp,
            Err(error) => break error,
        };

        let mut body = Http1Body::new(&mut stream.reader, request.framing);
        let mut writer = Http1Writer::for_response(&mut stream.writer, &request);
        let completion =
            Box::pin(
                http.pipeline
                    .handle(session, routing, request, &mut body, &mut writer),
            )
            .await;
        let can_keep_alive = body.finish() && !writer.closes_connection();
        match completion {
            Completion::Complete if can_keep_alive => continue,
            Completion::Complete => Box::pin(stream.close(LINGER)).await,
            Completion::Aborted => stream.abort(),
            Completion::Tunnel { route, upstream } => {
                Box::pin(tunnel::relay_upgraded(
                    session,
                    stream,
                    upstream.stream,
                    &route,
                ))
                .await;
            }
            Completion::WebSocket(handoff) => {
                Box::pin(http.websockets.run(session, stream, handoff)).await
            }
        }
        return None;
    };

    // The destination of an earlier request to the explicit proxy says nothing about this one.
    let authority = if routing.is_forward_proxy() {
        None
    } else {
        routing.authority()
    };
    let error = routing.reject(session, error);
    Box::pin(send_error_and_close(
        stream,
        &session.audit_context(authority.as_ref()),
        &error,
    ))
    .await;
    None
}

/// Waits for the first byte of a request. Returns false if the connection is to be closed instead.
async fn wait_for_request(
    client: &ClientConnection,
    reader: &mut BufferedReader,
    routing: &RoutingMode,
    is_first: bool,
) -> bool {
    if is_first {
        if !reader.bytes().is_empty() {
            return true;
        }
        let deadline = Deadline::idle(client.session.limits(), OPENING);
        return deadline
            .run(reader.fill())
            .await
            .is_ok_and(|filled| filled.unwrap_or(false));
    }
    if !wait_while_idle(client, reader, routing).await {
        return false;
    }
    // Some clients send an extra CRLF after a body.
    if reader.bytes().starts_with(b"\r\n") {
        reader.consume(b"\r\n".len());
    }
    wait_while_idle(client, reader, routing).await
}

/// Waits between requests. Returns whether there are bytes to read.
async fn wait_while_idle(
    client: &ClientConnection,
    reader: &mut BufferedReader,
    routing: &RoutingMode,
) -> bool {
    if !reader.bytes().is_empty() {
        return true;
    }
    client
        .while_idle(routing, reader.fill())
        .await
        .is_some_and(|filled| filled.unwrap_or(false))
}

/// Reads a request's head, and checks the client token if the request is to the explicit proxy.
async fn read_request_head(
    client: &ClientConnection,
    reader: &mut BufferedReader,
    routing: &RoutingMode,
) -> Result<RequestHead, ErrorKind> {
    let parse = |scanner: &mut HeadScanner, bytes: &[u8]| {
        let Some((head, length)) = RequestHead::parse(scanner, bytes, client.session.limits())?
        else {
            return Ok(None);
        };
        let is_authenticated =
            !routing.is_forward_proxy() || client.http.client_token.accepts(&bytes[..length]);
        let result = if is_authenticated {
            Ok(head)
        } else {
            Err(ErrorKind::NoClientToken)
        };
        Ok(Some((result, length)))
    };
    match (read_head(reader, parse).await, routing) {
        (Ok(result), _) => result,
        (
            Err(StreamError::Http(HttpError::StartLine)),
            RoutingMode::Routed { .. } | RoutingMode::Undecided { .. },
        ) => Err(ErrorKind::NotHttp),
        (Err(error), _) => Err(ErrorKind::Client(error)),
    }
}

/// Sends the response for an error that happened outside any request, and closes the connection.
pub(super) async fn send_error_and_close(
    mut stream: BufferedStream,
    context: &AuditContext<'_>,
    error: &ProxyError,
) {
    stage_error(&mut stream, context, error);
    stream.close(LINGER).await;
}

/// Sends an error response on a new connection that has no permit, and so may not wait for its
/// client to finish sending.
pub(super) async fn send_error_without_lingering(
    mut stream: BufferedStream,
    context: &AuditContext<'_>,
    error: &ProxyError,
) {
    stage_error(&mut stream, context, error);
    // The send buffer of a new socket is empty, so this waits only until the reactor reports the
    // socket as writable.
    let limits = stream.reader.limits().clone();
    let flushed = Deadline::total(&limits, CLOSE)
        .run(stream.writer.flush())
        .await;
    if !flushed.is_ok_and(|result| result.is_ok()) {
        return stream.abort();
    }
    // One poll discards the input that has already arrived. Closing with unread input would reset
    // the connection.
    let _ = pin!(stream.close(LINGER)).poll(&mut Context::from_waker(Waker::noop()));
}

fn stage_error(stream: &mut BufferedStream, context: &AuditContext<'_>, error: &ProxyError) {
    let ErrorResponse { head, body } = ErrorResponse::json(context, error);
    let connection_close = true;
    head.encode(head.framing, connection_close, stream.writer.staged());
    stream.writer.staged().extend_from_slice(&body);
}
