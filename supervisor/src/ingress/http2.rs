//! This is the HTTP/2 front end. Each stream gets a task, which acquires a stream permit and calls
//! the pipeline.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use h2::server::{Connection, SendResponse};
use h2::{Reason, RecvStream};
use tokio::task::JoinSet;
use weir_l7::Host;
use weir_l7::http::{Framing, Request};
use weir_limits::egress::{CLOSE, STALL};
use weir_limits::http::HEAD_IDLE;
use weir_limits::http2::{CLIENT_WINDOW, CONNECTION_STREAMS, RESETS};
use weir_limits::{Deadline, Exceeded, Limits, Permit};
use weir_net::BufferedStream;

use super::client::ClientConnection;
use crate::admission::streams::StreamPermit;
use crate::codec::http2::heads::decode_request;
use crate::codec::http2::paced::PacedStream;
use crate::codec::http2::recv::{BACKLOG_BLOCK_BYTES, Http2Body, Http2RequestBody, RecvHalf};
use crate::codec::http2::send::{Http2Writer, SendHalf};
use crate::codec::http2::settings::server_settings;
use crate::error::{ErrorKind, StreamError};
use crate::pipeline::exchange::Completion;
use crate::report::error_response::send_error;
use crate::routing::mode::RoutingMode;

/// The memory that a waiting stream's task and h2's own state for the stream take.
const WAITING_STREAM_BYTES: usize = 3072;

/// A client's HTTP/2 connection and the tasks that serve its streams.
struct Http2Server {
    connection: Connection<PacedStream, Bytes>,
    tasks: JoinSet<()>,
}

/// Says what a connection is doing, which determines its timeout.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    /// Some stream's task is running. The streams have timeouts of their own.
    Serving,
    /// Every response is complete, but the client has not yet read all of them.
    Draining,
    Idle,
}

enum ConnectionEvent {
    StreamOpened(Box<NewStream>),
    ActivityChanged,
    Closed,
    Failed(h2::Error),
}

struct NewStream {
    request: http::Request<RecvStream>,
    respond: SendResponse<Bytes>,
}

/// Serves streams until the connection ends. `_permit` counts the connection against
/// `http2.connections`.
pub(super) async fn serve(
    client: &Arc<ClientConnection>,
    stream: BufferedStream,
    routing: RoutingMode,
    _permit: Permit,
) {
    let session = &client.session;
    let limits = session.limits();
    let routing = Arc::new(routing);
    let stream = PacedStream::from_client(stream);
    let expired_timeout = stream.expired_timeout();

    let handshake = server_settings(limits).handshake(stream);
    let mut server = match Deadline::idle(limits, HEAD_IDLE).run(handshake).await {
        Ok(Ok(connection)) => Http2Server {
            connection,
            tasks: JoinSet::new(),
        },
        Ok(Err(error)) => {
            routing.reject(session, ErrorKind::client(error));
            return;
        }
        Err(timeout) => {
            routing.reject(session, ErrorKind::client(timeout));
            return;
        }
    };

    loop {
        let activity = server.activity();
        let next_event = server.next_event(activity);
        let event = match activity {
            Activity::Serving => Some(next_event.await),
            Activity::Draining => Deadline::idle(limits, STALL).run(next_event).await.ok(),
            Activity::Idle => client.while_idle(&routing, next_event).await,
        };
        match event {
            Some(ConnectionEvent::ActivityChanged) => {}
            Some(ConnectionEvent::StreamOpened(stream)) => {
                // h2 enforces this limit, and also counts streams that are still being written. It
                // is only observed here.
                limits.observe(CONNECTION_STREAMS, server.tasks.len() as u64 + 1);
                server.tasks.spawn(serve_stream(
                    Arc::clone(client),
                    Arc::clone(&routing),
                    *stream,
                ));
            }
            Some(ConnectionEvent::Closed) => break,
            Some(ConnectionEvent::Failed(error)) => {
                if let Some(error) = error_to_record(error, expired_timeout.get().copied(), limits)
                {
                    routing.reject(session, error);
                }
                break;
            }
            // A timeout, a reload or admission control has ended the connection.
            None => {
                server.connection.abrupt_shutdown(Reason::NO_ERROR);
                let _ = Deadline::total(limits, CLOSE)
                    .run(poll_fn(|cx| server.connection.poll_closed(cx)))
                    .await;
                break;
            }
        }
    }

    // Dropping the connection tells each stream's task that its client has gone, so that the task
    // records that.
    drop(server.connection);
    let join_all = async { while server.tasks.join_next().await.is_some() {} };
    let _ = Deadline::total(limits, CLOSE).run(join_all).await;
}

/// Returns the error to record for a failed connection, or `None` for an ordinary disconnect.
fn error_to_record(
    error: h2::Error,
    expired_timeout: Option<Exceeded>,
    limits: &Limits,
) -> Option<ErrorKind> {
    let is_reset_flood = error.is_library() && error.reason() == Some(Reason::ENHANCE_YOUR_CALM);
    if is_reset_flood {
        return Some(ErrorKind::client(limits.hit(RESETS)));
    }
    if let Some(timeout) = expired_timeout {
        return Some(ErrorKind::client(timeout));
    }
    match StreamError::from(error) {
        StreamError::Http2 => Some(ErrorKind::Client(StreamError::Http2)),
        // Most clients end a connection by just closing it.
        error => {
            tracing::debug!(%error, "HTTP/2 client disconnected");
            None
        }
    }
}

impl Http2Server {
    fn activity(&self) -> Activity {
        if !self.tasks.is_empty() {
            Activity::Serving
        } else if self.connection.has_streams() {
            Activity::Draining
        } else {
            Activity::Idle
        }
    }

    /// Drives the connection until a stream opens, the connection ends, or its activity is no
    /// longer `activity`.
    fn next_event(&mut self, activity: Activity) -> impl Future<Output = ConnectionEvent> {
        poll_fn(move |cx| {
            while let Poll::Ready(Some(_)) = self.tasks.poll_join_next(cx) {}
            Poll::Ready(match self.connection.poll_accept(cx) {
                Poll::Ready(Some(Ok((request, respond)))) => {
                    ConnectionEvent::StreamOpened(Box::new(NewStream { request, respond }))
                }
                Poll::Ready(Some(Err(error))) => ConnectionEvent::Failed(error),
                Poll::Ready(None) => ConnectionEvent::Closed,
                Poll::Pending if self.activity() != activity => ConnectionEvent::ActivityChanged,
                Poll::Pending => return Poll::Pending,
            })
        })
    }
}

/// Serves the request on one stream.
async fn serve_stream(client: Arc<ClientConnection>, routing: Arc<RoutingMode>, stream: NewStream) {
    let ClientConnection { session, http, .. } = &*client;
    let limits = session.limits();
    let NewStream {
        request,
        mut respond,
    } = stream;
    let (head, recv_stream) = request.into_parts();
    let request = decode_request(head, recv_stream.is_end_stream(), routing.is_tls(), limits);
    let recv = RecvHalf::new(recv_stream);

    let host = routing.authority().map(|authority| authority.host);
    let permit = match http.streams.try_admit(&host) {
        Some(permit) => permit,
        None => {
            let bytes = waiting_bytes(request.as_ref().ok(), limits);
            let mut wait = Box::pin(wait_for_permit(
                &client,
                &routing,
                &host,
                bytes,
                &mut respond,
            ));
            let Some(permit) = recv.coalesce_during(wait.as_mut()).await else {
                return;
            };
            permit
        }
    };

    let send = SendHalf::before_response(respond);
    let mut body = Http2RequestBody {
        body: Http2Body::new(&recv, limits),
        send: &send,
    };
    let mut writer = Http2Writer::new(&send, Some(permit), limits);
    let is_complete = match request {
        Ok(request) => {
            let mut handle =
                Box::pin(
                    http.pipeline
                        .handle(session, &routing, request, &mut body, &mut writer),
                );
            matches!(
                recv.coalesce_during(handle.as_mut()).await,
                Completion::Complete
            )
        }
        Err(kind) => {
            let error = routing.reject(session, kind);
            let authority = routing.authority();
            let context = session.audit_context(authority.as_ref());
            let mut respond = Box::pin(send_error(&context, &error, &mut writer));
            recv.coalesce_during(respond.as_mut()).await.is_ok()
        }
    };
    if !is_complete {
        send.reset();
    }
}

/// Waits in the stream queue. Returns `None` if the client resets the stream or the queue rejects
/// it.
async fn wait_for_permit(
    client: &ClientConnection,
    routing: &RoutingMode,
    host: &Option<Host>,
    bytes: usize,
    respond: &mut SendResponse<Bytes>,
) -> Option<StreamPermit> {
    let admitted = tokio::select! {
        biased;
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return None,
        admitted = client.http.streams.admit(host, bytes) => admitted,
    };
    if let Err(exceeded) = admitted {
        respond.send_reset(Reason::REFUSED_STREAM);
        routing.reject(&client.session, ErrorKind::Overloaded(exceeded));
    }
    admitted.ok()
}

/// Returns the most memory that a stream holds while it waits: its task, its head, and one window
/// of its body.
fn waiting_bytes(request: Option<&Request>, limits: &Limits) -> usize {
    let window = limits.size(CLIENT_WINDOW);
    let Some(request) = request else {
        return WAITING_STREAM_BYTES + window;
    };
    let head_bytes = request.fields.heap_bytes() + request.target.as_str().len();
    let body_bytes = match request.framing {
        Framing::None => 0,
        Framing::Length(length) => {
            usize::try_from(length).map_or(window, |length| length.min(window))
        }
        Framing::Chunked | Framing::UntilClose => window,
    };
    WAITING_STREAM_BYTES + head_bytes + body_bytes.next_multiple_of(BACKLOG_BLOCK_BYTES)
}
