//! The HTTP/2 front end: each stream becomes one request to the pipeline, under a place in the stream budget.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use h2::server::{Builder, Connection, SendResponse};
use h2::{Reason, RecvStream};
use tokio::task::JoinSet;
use weir_limits::egress::{CLOSE, STALL};
use weir_limits::http::{HEAD_IDLE, KEEP_ALIVE};
use weir_limits::http2::{CLIENT_WINDOW, CONNECTION_STREAMS, HEADER_LIST, RESETS, SEND_BUFFER};
use weir_limits::{Deadline, Limits, Permit};
use weir_net::Wire;

use crate::entrance::Entrance;
use crate::framing::paced::Paced;
use crate::framing::streams::{ClientBody, Inflow, Outflow, Receiving, Sending};
use crate::framing::{figure, heads};
use crate::pipeline::{self, Ending};
use crate::refusal::{Broken, Cause};
use crate::seats::StreamSeat;
use crate::{Session, answer};

/// How much larger a header list h2 will unpack than we accept, so that the refusal is ours to explain and count.
const HEADER_LIST_SLACK: u32 = 4096;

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
pub(crate) async fn serve(session: &Arc<Session>, wire: Wire, entrance: Entrance, _permit: Permit) {
    let (limits, entrance) = (&session.shared.limits, Arc::new(entrance));
    let paced = Paced::from_client(wire);
    let (late, handshake) = (paced.late(), settings(limits).handshake(paced));
    let connection = match Deadline::idle(limits, HEAD_IDLE).run(handshake).await {
        Ok(Ok(connection)) => connection,
        Ok(Err(error)) => return drop(entrance.refuse(session, Cause::Client(error.into()))),
        Err(exceeded) => return drop(entrance.refuse(session, Cause::Client(exceeded.into()))),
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
                let broken = exceeded.map_or_else(|| Broken::from(error), Broken::from);
                // Most clients end a connection by just closing it.
                if exceeded.is_some() || broken == Broken::Http2 {
                    entrance.refuse(session, Cause::Client(broken));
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

    fn admit(&mut self, session: &Arc<Session>, entrance: &Arc<Entrance>, (request, mut respond): Stream) {
        // h2 enforces this one, and counts streams that are still being written, so it is only observed here.
        session.shared.limits.observe(CONNECTION_STREAMS, self.streams.len() as u64 + 1);
        match session.shared.seats.stream(entrance.destination()) {
            Ok(seat) => {
                self.streams.spawn(exchange(Arc::clone(session), Arc::clone(entrance), (request, respond), seat));
            }
            Err(exceeded) => {
                respond.send_reset(Reason::REFUSED_STREAM);
                entrance.refuse(session, Cause::Overloaded(exceeded));
            }
        }
    }
}

async fn exchange(session: Arc<Session>, entrance: Arc<Entrance>, (request, respond): Stream, seat: StreamSeat) {
    let (limits, (head, body)) = (&session.shared.limits, request.into_parts());
    let request = heads::request_from(head, body.is_end_stream(), entrance.is_tls(), limits);
    let (sending, receiving) = (Sending::unanswered(respond), Receiving::new(body));
    let mut upload = ClientBody { body: Inflow::new(&receiving, limits), sending: &sending };
    let mut reply = Outflow::new(&sending, Some(seat), limits);
    let complete = match request {
        Ok(request) => {
            let handled = pin!(pipeline::handle(&session, &entrance, request, &mut upload, &mut reply));
            matches!(receiving.gather_during(handled).await, Ending::Complete)
        }
        Err(cause) => {
            let (refusal, to) = (entrance.refuse(&session, cause), entrance.destination());
            let attempt = session.attempt(to.as_ref());
            receiving.gather_during(pin!(answer::send(&attempt, &refusal, &mut reply))).await.is_ok()
        }
    };
    if !complete {
        sending.reset();
    }
}
