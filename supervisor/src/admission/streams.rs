//! This module admits HTTP/2 streams, with one budget for all clients, a share of it for each host
//! and a bounded queue.
//!
//! Each connection may open `http2.connection_streams` streams, and all connections together may
//! exceed the budget. A stream that gets no permit therefore waits, and is not rejected.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use weir_l7::Host;
use weir_limits::egress::DESTINATION_SHARE;
use weir_limits::http2::{STREAM_WAIT, STREAMS, WAITING_BYTES};
use weir_limits::{BufferPool, Deadline, Exceeded, Limits, lock, process};

/// Admits HTTP/2 streams within `http2.streams`.
pub(crate) struct StreamAdmission {
    buffers: BufferPool,
    table: Mutex<StreamTable>,
}

/// The streams that are active or waiting, by host.
#[derive(Default)]
struct StreamTable {
    /// The key is `None` for a client of the explicit proxy, whose streams name their own
    /// destinations.
    hosts: HashMap<Option<Host>, HostStreams>,
    active: usize,
    /// The memory that waiting streams may hold. It is zero exactly when no stream is waiting.
    waiting_bytes: usize,
    next_ticket: u64,
}

#[derive(Default)]
struct HostStreams {
    active: usize,
    /// The waiters are in order of arrival, and so are sorted by ticket.
    waiting: VecDeque<Waiter>,
}

struct Waiter {
    ticket: u64,
    waker: Waker,
}

/// One stream's permit under `http2.streams`, which is released when it is dropped.
pub(crate) struct StreamPermit {
    admission: Arc<StreamAdmission>,
    host: Option<Host>,
}

/// One stream's entry in the wait queue, which is removed when it is dropped.
struct QueueEntry<'a> {
    admission: &'a Arc<StreamAdmission>,
    host: &'a Option<Host>,
    ticket: u64,
    bytes: usize,
}

impl StreamAdmission {
    pub(crate) fn new(buffers: &BufferPool) -> Self {
        Self {
            buffers: buffers.clone(),
            table: Mutex::default(),
        }
    }

    /// Acquires a permit if one is free and no waiting stream could take it.
    pub(crate) fn try_admit(self: &Arc<Self>, host: &Option<Host>) -> Option<StreamPermit> {
        let mut table = lock(&self.table);
        let active = table.hosts.get(host).map_or(0, |streams| streams.active);
        if self.next_waiter(&table).is_some() || !self.has_capacity(&table, host, active) {
            return None;
        }
        Some(self.issue_permit(&mut table, host))
    }

    /// Waits in the queue for a permit. `bytes` is the most memory that the stream holds while it
    /// waits.
    pub(crate) async fn admit(
        self: &Arc<Self>,
        host: &Option<Host>,
        bytes: usize,
    ) -> Result<StreamPermit, Exceeded> {
        let entry = self.enqueue(host, bytes)?;
        let _reservation = self.buffers.reserve(bytes)?;
        Deadline::total(self.limits(), STREAM_WAIT)
            .run(poll_fn(|cx| entry.poll_permit(cx)))
            .await
    }

    /// Wakes the queue after a reload, which may have raised the limits that its streams are
    /// waiting on.
    pub(crate) fn limits_changed(&self) {
        self.wake_next_waiter(&lock(&self.table));
    }

    fn enqueue<'a>(
        self: &'a Arc<Self>,
        host: &'a Option<Host>,
        bytes: usize,
    ) -> Result<QueueEntry<'a>, Exceeded> {
        let limits = self.limits();
        let mut table = lock(&self.table);
        // Waiting streams may take at most half of the buffer pool, which active streams need too.
        let max_bytes = limits
            .get(WAITING_BYTES)
            .min(limits.get(process::STREAMS) / 2);
        limits.check_within(
            WAITING_BYTES,
            (table.waiting_bytes + bytes) as u64,
            max_bytes,
        )?;

        // The stream has to wait, which counts as a hit of whichever limit is full.
        limits.hit(if table.active >= limits.size(STREAMS) {
            STREAMS
        } else {
            DESTINATION_SHARE
        });
        table.waiting_bytes += bytes;
        limits.level(WAITING_BYTES, table.waiting_bytes);

        let ticket = table.next_ticket;
        table.next_ticket += 1;
        let waiter = Waiter {
            ticket,
            waker: Waker::noop().clone(),
        };
        table
            .hosts
            .entry(host.clone())
            .or_default()
            .waiting
            .push_back(waiter);
        Ok(QueueEntry {
            admission: self,
            host,
            ticket,
            bytes,
        })
    }

    /// Returns whether `host`, which has `active` streams, may have another.
    fn has_capacity(&self, table: &StreamTable, host: &Option<Host>, active: usize) -> bool {
        let max_streams = self.limits().size(STREAMS);
        let max_percent = self.limits().size(DESTINATION_SHARE);
        // A host may always have one stream, however small its share is.
        let is_within_share =
            host.is_none() || active == 0 || (active + 1) * 100 <= max_streams * max_percent;
        table.active < max_streams && is_within_share
    }

    /// Returns the waiter that can take a permit now: the oldest one of the host with the fewest
    /// active streams.
    fn next_waiter<'a>(&self, table: &'a StreamTable) -> Option<&'a Waiter> {
        if table.waiting_bytes == 0 {
            return None;
        }
        let eligible = table
            .hosts
            .iter()
            .filter(|(host, streams)| self.has_capacity(table, host, streams.active));
        let oldest_per_host =
            eligible.filter_map(|(_, streams)| Some((streams.active, streams.waiting.front()?)));
        let (_, waiter) =
            oldest_per_host.min_by_key(|(active, waiter)| (*active, waiter.ticket))?;
        Some(waiter)
    }

    fn wake_next_waiter(&self, table: &StreamTable) {
        if let Some(waiter) = self.next_waiter(table) {
            waiter.waker.wake_by_ref();
        }
    }

    fn issue_permit(
        self: &Arc<Self>,
        table: &mut StreamTable,
        host: &Option<Host>,
    ) -> StreamPermit {
        table.hosts.entry(host.clone()).or_default().active += 1;
        table.active += 1;
        self.limits().level(STREAMS, table.active);
        StreamPermit {
            admission: Arc::clone(self),
            host: host.clone(),
        }
    }

    /// Forgets `host` if it has no streams left, and wakes the waiter that can now proceed.
    fn after_removal(&self, table: &mut StreamTable, host: &Option<Host>) {
        if table
            .hosts
            .get(host)
            .is_some_and(|streams| streams.active == 0 && streams.waiting.is_empty())
        {
            table.hosts.remove(host);
        }
        self.wake_next_waiter(table);
    }

    fn limits(&self) -> &Limits {
        self.buffers.limits()
    }
}

impl QueueEntry<'_> {
    fn poll_permit(&self, cx: &Context<'_>) -> Poll<StreamPermit> {
        let mut table = lock(&self.admission.table);
        match self.admission.next_waiter(&table) {
            Some(next) if next.ticket == self.ticket => {
                return Poll::Ready(self.admission.issue_permit(&mut table, self.host));
            }
            // Another waiter may have become the next one since this stream was woken.
            Some(next) => next.waker.wake_by_ref(),
            None => {}
        }
        if let Some(streams) = table.hosts.get_mut(self.host)
            && let Ok(position) = streams
                .waiting
                .binary_search_by_key(&self.ticket, |waiter| waiter.ticket)
        {
            streams.waiting[position].waker.clone_from(cx.waker());
        }
        Poll::Pending
    }
}

impl Drop for QueueEntry<'_> {
    fn drop(&mut self) {
        let mut table = lock(&self.admission.table);
        if let Some(streams) = table.hosts.get_mut(self.host)
            && let Ok(position) = streams
                .waiting
                .binary_search_by_key(&self.ticket, |waiter| waiter.ticket)
        {
            streams.waiting.remove(position);
        }
        table.waiting_bytes -= self.bytes;
        self.admission
            .limits()
            .level(WAITING_BYTES, table.waiting_bytes);
        self.admission.after_removal(&mut table, self.host);
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        let mut table = lock(&self.admission.table);
        if let Some(streams) = table.hosts.get_mut(&self.host) {
            streams.active -= 1;
        }
        table.active -= 1;
        self.admission.limits().level(STREAMS, table.active);
        self.admission.after_removal(&mut table, &self.host);
    }
}
