//! Admission of HTTP/2 streams: a budget for all clients, a share of it for each host, and a bounded queue.
//!
//! Each connection is promised `http2.connection_streams`, which together may be more than the budget has. A stream
//! that finds no place therefore waits, and is not refused.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use weir_l7::Host;
use weir_limits::egress::DESTINATION_SHARE;
use weir_limits::http2::{STREAM_WAIT, STREAMS, WAITING_BYTES};
use weir_limits::{BufferPool, Deadline, Exceeded, Limits, lock, process};

/// The streams that are being served or are waiting, by destination.
pub(crate) struct StreamAdmission {
    buffers: BufferPool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The key is `None` for a client of the explicit proxy, whose streams name their own destinations.
    hosts: HashMap<Option<Host>, HostStreams>,
    active: usize,
    waiting_bytes: usize,
    next_ticket: u64,
}

#[derive(Default)]
struct HostStreams {
    active: usize,
    waiting: VecDeque<Waiter>,
}

struct Waiter {
    ticket: u64,
    waker: Waker,
}

/// One stream's place in `http2.streams`, returned when dropped.
pub(crate) struct StreamPermit {
    admission: Arc<StreamAdmission>,
    host: Option<Host>,
}

/// One stream's place in the queue, given up when dropped.
struct QueueEntry<'a> {
    admission: &'a Arc<StreamAdmission>,
    host: &'a Option<Host>,
    ticket: u64,
    bytes: usize,
}

impl StreamAdmission {
    pub(crate) fn new(buffers: &BufferPool) -> Arc<Self> {
        Arc::new(Self { buffers: buffers.clone(), state: Mutex::default() })
    }

    /// Takes a place if one is free and no waiting stream could have it.
    pub(crate) fn try_admit(self: &Arc<Self>, host: &Option<Host>) -> Option<StreamPermit> {
        let mut state = lock(&self.state);
        let is_contested = state.waiting_bytes > 0 && self.next_waiter(&state).is_some();
        let active = state.hosts.get(host).map_or(0, |streams| streams.active);
        (!is_contested && self.has_room(&state, host, active)).then(|| self.grant(&mut state, host))
    }

    /// Waits for a place, for a stream that holds at most `bytes` meanwhile.
    pub(crate) async fn admit(self: &Arc<Self>, host: &Option<Host>, bytes: usize) -> Result<StreamPermit, Exceeded> {
        let entry = self.enqueue(host, bytes)?;
        let _memory = self.buffers.reserve(bytes)?;
        Deadline::total(self.limits(), STREAM_WAIT).run(poll_fn(|cx| entry.poll_turn(cx))).await
    }

    fn enqueue<'a>(self: &'a Arc<Self>, host: &'a Option<Host>, bytes: usize) -> Result<QueueEntry<'a>, Exceeded> {
        let (limits, mut state) = (self.limits(), lock(&self.state));
        let most = limits.get(WAITING_BYTES).min(limits.get(process::STREAMS) / 2);
        limits.check_within(WAITING_BYTES, (state.waiting_bytes + bytes) as u64, most)?;
        // The stream has to wait, which counts as reaching whichever bound is full.
        limits.hit(if state.active >= limits.size(STREAMS) { STREAMS } else { DESTINATION_SHARE });
        state.waiting_bytes += bytes;
        limits.level(WAITING_BYTES, state.waiting_bytes);
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        state.hosts.entry(host.clone()).or_default().waiting.push_back(Waiter { ticket, waker: Waker::noop().clone() });
        Ok(QueueEntry { admission: self, host, ticket, bytes })
    }

    fn has_room(&self, state: &State, host: &Option<Host>, active: usize) -> bool {
        let (all, percent) = (self.limits().size(STREAMS), self.limits().size(DESTINATION_SHARE));
        // A host may always have one stream, however small its share.
        state.active < all && (host.is_none() || active == 0 || (active + 1) * 100 <= all * percent)
    }

    /// Who has the next free place: the oldest waiter of the host that has the fewest streams.
    fn next_waiter<'a>(&self, state: &'a State) -> Option<&'a Waiter> {
        let eligible = state.hosts.iter().filter(|(host, streams)| self.has_room(state, host, streams.active));
        let firsts = eligible.filter_map(|(_, streams)| Some((streams.active, streams.waiting.front()?)));
        firsts.min_by_key(|(active, waiter)| (*active, waiter.ticket)).map(|(_, waiter)| waiter)
    }

    fn grant(self: &Arc<Self>, state: &mut State, host: &Option<Host>) -> StreamPermit {
        state.hosts.entry(host.clone()).or_default().active += 1;
        state.active += 1;
        self.limits().level(STREAMS, state.active);
        StreamPermit { admission: Arc::clone(self), host: host.clone() }
    }

    /// Forgets a host that has no streams left, and wakes whoever can now go on.
    fn after_departure(&self, state: &mut State, host: &Option<Host>) {
        if state.hosts.get(host).is_some_and(|streams| streams.active == 0 && streams.waiting.is_empty()) {
            state.hosts.remove(host);
        }
        if state.waiting_bytes > 0
            && let Some(waiter) = self.next_waiter(state)
        {
            waiter.waker.wake_by_ref();
        }
    }

    fn limits(&self) -> &Limits {
        self.buffers.limits()
    }
}

impl QueueEntry<'_> {
    fn poll_turn(&self, cx: &Context<'_>) -> Poll<StreamPermit> {
        let mut state = lock(&self.admission.state);
        match self.admission.next_waiter(&state) {
            Some(next) if next.ticket == self.ticket => {
                return Poll::Ready(self.admission.grant(&mut state, self.host));
            }
            // The turn may have passed to it since this stream was woken.
            Some(next) => next.waker.wake_by_ref(),
            None => {}
        }
        if let Some(streams) = state.hosts.get_mut(self.host)
            && let Ok(position) = streams.waiting.binary_search_by_key(&self.ticket, |waiter| waiter.ticket)
        {
            streams.waiting[position].waker.clone_from(cx.waker());
        }
        Poll::Pending
    }
}

impl Drop for QueueEntry<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.admission.state);
        if let Some(streams) = state.hosts.get_mut(self.host)
            && let Ok(position) = streams.waiting.binary_search_by_key(&self.ticket, |waiter| waiter.ticket)
        {
            streams.waiting.remove(position);
        }
        state.waiting_bytes -= self.bytes;
        self.admission.limits().level(WAITING_BYTES, state.waiting_bytes);
        self.admission.after_departure(&mut state, self.host);
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        let mut state = lock(&self.admission.state);
        if let Some(streams) = state.hosts.get_mut(&self.host) {
            streams.active -= 1;
        }
        state.active -= 1;
        self.admission.limits().level(STREAMS, state.active);
        self.admission.after_departure(&mut state, &self.host);
    }
}
