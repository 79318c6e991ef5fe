//! The HTTP/1 front end: it reads heads, hands each request to the pipeline, and keeps the connection in step.

use std::task::{Context, Waker};

use weir_l7::Authority;
use weir_l7::http::{HeadScanner, HttpError, RequestHead};
use weir_limits::Deadline;
use weir_limits::egress::OPENING;
use weir_limits::http::KEEP_ALIVE;
use weir_net::{BufferedReader, BufferedStream};

use crate::attempt::AuditContext;
use crate::entrance::RoutingMode;
use crate::framing::http1::{Incoming, Outgoing, read_head};
use crate::pipeline::{self, Ending};
use crate::refusal::{ErrorKind, ProxyError, StreamError};
use crate::{ClientSession, answer, tunnel, websocket};

/// Serves requests until the connection ends, or until a client of the proxy asks to CONNECT.
pub(crate) async fn serve(
    session: &ClientSession,
    mut wire: BufferedStream,
    entrance: &RoutingMode,
) -> Option<(BufferedStream, Authority)> {
    let mut first = true;
    let cause = loop {
        if !next_request_begins(session, &mut wire.reader, entrance, std::mem::take(&mut first)).await {
            Box::pin(wire.close(false)).await;
            return None;
        }
        let limits = &session.shared.limits;
        let parse = |scanner: &mut HeadScanner, bytes: &[u8]| {
            let admitted =
                |length| !matches!(entrance, RoutingMode::Proxy(_)) || session.shared.admits(&bytes[..length]);
            let parsed = RequestHead::parse(scanner, bytes, limits)?;
            Ok(parsed.map(|(head, length)| (admitted(length).then_some(head), length)))
        };
        let request = match read_head(&mut wire.reader, parse).await {
            Ok(None) => break ErrorKind::NoClientToken,
            Ok(Some(RequestHead::Request(request))) => request,
            Ok(Some(RequestHead::Connect(to))) if matches!(entrance, RoutingMode::Proxy(_)) => return Some((wire, to)),
            Ok(Some(RequestHead::Connect(_))) => break ErrorKind::NotHttp,
            Err(StreamError::Http(HttpError::StartLine))
                if matches!(entrance, RoutingMode::Opened { .. } | RoutingMode::Undecided { .. }) =>
            {
                break ErrorKind::NotHttp;
            }
            Err(broken) => break ErrorKind::Client(broken),
        };

        let mut upload = Incoming::new(&mut wire.reader, request.framing);
        let mut reply = Outgoing::reply(&mut wire.writer, &request);
        let ending = Box::pin(pipeline::handle(session, entrance, request, &mut upload, &mut reply)).await;
        let in_step = upload.finish() && !reply.closes();
        match ending {
            Ending::Complete if in_step => continue,
            Ending::Complete => Box::pin(wire.close(true)).await,
            Ending::Cut => wire.abort(),
            Ending::Relay(route, upstream) => Box::pin(tunnel::switched(session, wire, upstream.stream, &route)).await,
            Ending::Switched(route, upstream, upgrade, terms) => {
                Box::pin(websocket::relay(session, wire, upstream.stream, (&route, &terms), upgrade)).await;
            }
        }
        return None;
    };

    let to = entrance.destination().filter(|_| !matches!(entrance, RoutingMode::Proxy(_)));
    Box::pin(refuse(wire, &session.attempt(to.as_ref()), &entrance.refuse(session, cause))).await;
    None
}

async fn next_request_begins(
    session: &ClientSession,
    reader: &mut BufferedReader,
    entrance: &RoutingMode,
    first: bool,
) -> bool {
    if first {
        let deadline = Deadline::idle(&session.shared.limits, OPENING);
        return !reader.bytes().is_empty() || deadline.run(reader.fill()).await == Ok(Ok(true));
    }
    if !arrives(session, reader, entrance).await {
        return false;
    }
    // Some clients send a spare line end after a body.
    if reader.bytes().starts_with(b"\r\n") {
        reader.consume(2);
    }
    arrives(session, reader, entrance).await
}

async fn arrives(session: &ClientSession, reader: &mut BufferedReader, entrance: &RoutingMode) -> bool {
    let deadline = Deadline::idle(&session.shared.limits, KEEP_ALIVE);
    if !reader.bytes().is_empty() {
        return true;
    }
    let next = entrance.unless_revoked(session, deadline.run(reader.fill()));
    session.seat.while_idle(entrance.destination(), next).await.flatten() == Some(Ok(Ok(true)))
}

/// Answers something that never became a request, and closes.
pub(crate) async fn refuse(mut wire: BufferedStream, attempt: &AuditContext<'_>, refusal: &ProxyError) {
    stage(&mut wire, attempt, refusal);
    wire.close(true).await;
}

/// As [`refuse`], for a connection that has no place in the budget, and so may not wait for anything.
pub(crate) async fn shed(mut wire: BufferedStream, attempt: &AuditContext<'_>, refusal: &ProxyError) {
    stage(&mut wire, attempt, refusal);
    // A new socket is known to be writable only after one turn of the reactor.
    tokio::task::yield_now().await;
    let _ = std::pin::pin!(wire.close(true)).poll(&mut Context::from_waker(Waker::noop()));
}

fn stage(wire: &mut BufferedStream, attempt: &AuditContext<'_>, refusal: &ProxyError) {
    let (response, body) = answer::json(attempt, refusal);
    response.encode(response.framing, true, wire.writer.staged());
    wire.writer.staged().extend_from_slice(&body);
}
