//! The HTTP/2 front end: each stream becomes one request to the pipeline, under a place in the stream budget.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use h2::server::{Builder, Connection, SendResponse};
use h2::{Reason, RecvStream};
use tokio::task::JoinSet;
use weir_l7::Host;
use weir_l7::http::{Framing, Request};
use weir_limits::egress::{CLOSE, STALL};
use weir_limits::http::{HEAD_IDLE, KEEP_ALIVE};
use weir_limits::http2::{CLIENT_WINDOW, CONNECTION_STREAMS, HEADER_LIST, RESETS, SEND_BUFFER};
use weir_limits::{Deadline, Limits, Permit};
use weir_net::BufferedStream;

use crate::entrance::RoutingMode;
use crate::framing::paced::Paced;
use crate::framing::streams::{BLOCK, ClientBody, Inflow, Outflow, Receiving, Sending};
use crate::framing::{figure, heads};
use crate::pipeline::{self, Ending};
use crate::refusal::{ErrorKind, StreamError};
use crate::stream_admission::StreamPermit;
use crate::{ClientSession, answer};

/// How much larger a header list h2 will unpack than we accept, so that the refusal is ours to explain and count.
const HEADER_LIST_SLACK: u32 = 4096;

/// The task of a stream that waits, and h2's own state for it.
const WAITING_STREAM_BYTES: usize = 3072;

type Stream = (http::Request<RecvStream>, SendResponse<Bytes>);

/// What a connection is doing, which decides how long it may wait.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Its streams have deadlines of their own.
    Serving,
    /// Every response is complete, but the client has yet to take some of it.
    Draining,
    Idle,
}

struct Client {
    connection: Connection<Paced, Bytes>,
    streams: JoinSet<()>,
}

/// Serves streams until the connection ends. `_permit` is its place in `http2.connections`.
pub(crate) async fn serve(session: &Arc<ClientSession>, wire: BufferedStream, entrance: RoutingMode, _permit: Permit) {
    let (limits, entrance) = (&session.shared.limits, Arc::new(entrance));
    let paced = Paced::from_client(wire);
    let (late, handshake) = (paced.late(), settings(limits).handshake(paced));
    let connection = match Deadline::idle(limits, HEAD_IDLE).run(handshake).await {
        Ok(Ok(connection)) => connection,
        Ok(Err(error)) => return drop(entrance.refuse(session, ErrorKind::Client(error.into()))),
        Err(exceeded) => return drop(entrance.refuse(session, ErrorKind::Client(exceeded.into()))),
    };
    let mut client = Client { connection, streams: JoinSet::new() };
    loop {
        let state = client.state();
        let event = client.next_event(state);
        let event = match state {
            State::Serving => Some(event.await),
            State::Draining => Deadline::idle(limits, STALL).run(event).await.ok(),
            State::Idle => {
                let waiting = Deadline::idle(limits, KEEP_ALIVE);
                let next = entrance.unless_revoked(session, waiting.run(event));
                session.seat.while_idle(entrance.destination(), next).await.flatten().and_then(Result::ok)
            }
        };
        match event {
            Some(Event::Changed) => {}
            Some(Event::Opened(stream)) => client.admit(session, &entrance, *stream),
            Some(Event::Closed) => break,
            Some(Event::Failed(error)) => {
                let flooded = error.is_library() && error.reason() == Some(Reason::ENHANCE_YOUR_CALM);
                let exceeded = if flooded { Some(limits.hit(RESETS)) } else { late.get().copied() };
                let broken = exceeded.map_or_else(|| StreamError::from(error), StreamError::from);
                // Most clients end a connection by just closing it.
                if exceeded.is_some() || broken == StreamError::Http2 {
                    entrance.refuse(session, ErrorKind::Client(broken));
                }
                break;
            }
            None => {
                client.connection.abrupt_shutdown(Reason::NO_ERROR);
                let _ = Deadline::total(limits, CLOSE).run(poll_fn(|cx| client.connection.poll_closed(cx))).await;
                break;
            }
        }
    }
    // Each stream now learns that its client has gone, and records that.
    drop(client.connection);
    let _ = Deadline::total(limits, CLOSE).run(async { while client.streams.join_next().await.is_some() {} }).await;
}

fn settings(limits: &Limits) -> Builder {
    let (streams, window) = (figure(limits, CONNECTION_STREAMS), figure(limits, CLIENT_WINDOW));
    let mut builder = Builder::new();
    builder
        .max_concurrent_streams(streams)
        .initial_window_size(window)
        // With less, streams that wait for a permit could starve the one that holds it.
        .initial_connection_window_size(streams * window)
        .max_send_buffer_size(limits.size(SEND_BUFFER))
        .max_header_list_size(figure(limits, HEADER_LIST) + HEADER_LIST_SLACK)
        .max_pending_accept_reset_streams(limits.size(RESETS))
        .max_concurrent_reset_streams(limits.size(RESETS))
        .max_local_error_reset_streams(Some(limits.size(RESETS)));
    builder
}

enum Event {
    Opened(Box<Stream>),
    Changed,
    Closed,
    Failed(h2::Error),
}

impl Client {
    fn state(&self) -> State {
        match (self.streams.is_empty(), self.connection.has_streams()) {
            (false, _) => State::Serving,
            (true, true) => State::Draining,
            (true, false) => State::Idle,
        }
    }

    /// Drives the connection until a stream opens, it ends, or it is no longer in `state`.
    fn next_event(&mut self, state: State) -> impl Future<Output = Event> {
        poll_fn(move |cx| {
            while let Poll::Ready(Some(_)) = self.streams.poll_join_next(cx) {}
            Poll::Ready(match self.connection.poll_accept(cx) {
                Poll::Ready(Some(Ok(stream))) => Event::Opened(Box::new(stream)),
                Poll::Ready(Some(Err(error))) => Event::Failed(error),
                Poll::Ready(None) => Event::Closed,
                Poll::Pending if self.state() != state => Event::Changed,
                Poll::Pending => return Poll::Pending,
            })
        })
    }

    fn admit(&mut self, session: &Arc<ClientSession>, entrance: &Arc<RoutingMode>, stream: Stream) {
        // h2 enforces this one, and counts streams that are still being written, so it is only observed here.
        session.shared.limits.observe(CONNECTION_STREAMS, self.streams.len() as u64 + 1);
        self.streams.spawn(exchange(Arc::clone(session), Arc::clone(entrance), stream));
    }
}

async fn exchange(session: Arc<ClientSession>, entrance: Arc<RoutingMode>, (request, mut respond): Stream) {
    let (limits, (head, body)) = (&session.shared.limits, request.into_parts());
    let request = heads::request_from(head, body.is_end_stream(), entrance.is_tls(), limits);
    let receiving = Receiving::new(body);
    let host = entrance.destination().map(|to| to.host);
    let seat = match session.shared.streams.try_admit(&host) {
        Some(permit) => permit,
        None => {
            let bytes = waiting_bytes(request.as_ref().ok(), limits);
            let mut waiting = Box::pin(wait_for_place(&session, &entrance, &host, bytes, &mut respond));
            let Some(permit) = receiving.gather_during(waiting.as_mut()).await else { return };
            permit
        }
    };
    let sending = Sending::unanswered(respond);
    let mut upload = ClientBody { body: Inflow::new(&receiving, limits), sending: &sending };
    let mut reply = Outflow::new(&sending, Some(seat), limits);
    let complete = match request {
        Ok(request) => {
            let mut handled = Box::pin(pipeline::handle(&session, &entrance, request, &mut upload, &mut reply));
            matches!(receiving.gather_during(handled.as_mut()).await, Ending::Complete)
        }
        Err(cause) => {
            let (refusal, to) = (entrance.refuse(&session, cause), entrance.destination());
            let attempt = session.attempt(to.as_ref());
            let mut answered = Box::pin(answer::send(&attempt, &refusal, &mut reply));
            receiving.gather_during(answered.as_mut()).await.is_ok()
        }
    };
    if !complete {
        sending.reset();
    }
}

/// `None` if the stream is over, because its client gave up or because it was refused.
async fn wait_for_place(
    session: &ClientSession,
    entrance: &RoutingMode,
    host: &Option<Host>,
    bytes: usize,
    respond: &mut SendResponse<Bytes>,
) -> Option<StreamPermit> {
    let admitted = tokio::select! {
        biased;
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return None,
        admitted = session.shared.streams.admit(host, bytes) => admitted,
    };
    if let Err(exceeded) = admitted {
        respond.send_reset(Reason::REFUSED_STREAM);
        entrance.refuse(session, ErrorKind::Overloaded(exceeded));
    }
    admitted.ok()
}

/// The most that a stream holds while it waits: its task, its head, and what its window lets the client send.
fn waiting_bytes(request: Option<&Request>, limits: &Limits) -> usize {
    let window = limits.size(CLIENT_WINDOW);
    let Some(request) = request else { return WAITING_STREAM_BYTES + window };
    let body = match request.framing {
        Framing::None => 0,
        Framing::Length(length) => usize::try_from(length).map_or(window, |length| length.min(window)),
        Framing::Chunked | Framing::UntilClose => window,
    };
    WAITING_STREAM_BYTES + request.fields.heap_bytes() + request.target.as_str().len() + body.next_multiple_of(BLOCK)
}
