//! This module enforces the connection limits: one budget for all client connections, and a share
//! of it for each host.
//!
//! When the budget is full, the connection that has been idle the longest is closed to admit a new
//! one.
//!
//! A budget is a semaphore whose capacity is a configured limit. A connection that can neither get
//! a permit nor wait for one is shed.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use tokio::sync::{Notify, oneshot};
use weir_l7::{Authority, Host};
use weir_limits::egress::{ADMISSION, CONNECTION_WAITERS, CONNECTIONS};
use weir_limits::http::OVERFLOW_CONNECTIONS;
use weir_limits::{Budget, Exceeded, Limits, Permit, lock};

use super::per_host::{HostPermit, PerHostCounter};
use super::tracker::{ConnectionTracker, TrackerGuard};

/// Admits client connections within `egress.connections`.
pub(crate) struct ConnectionAdmission {
    limits: Limits,
    budget: Budget,
    /// This budget covers shed connections that stay open only so that their clients can read the
    /// error.
    overflow: Budget,
    per_host: Arc<PerHostCounter>,
    /// The connections that are between requests, in the order in which they became idle.
    idle: Mutex<BTreeMap<u64, IdleConnection>>,
    next_idle_id: AtomicU64,
    draining: AtomicBool,
    pub(crate) tracker: ConnectionTracker,
}

struct IdleConnection {
    authority: Option<Authority>,
    evicted: Arc<Notify>,
}

/// Represents a connection that has been accepted and does not have a permit yet.
///
/// Its listener waits until the connection has a permit, has joined the wait queue or has been
/// closed. A flood of connections therefore holds no file descriptors outside the budgets.
pub(crate) struct AdmissionTicket {
    tracked: TrackerGuard,
    /// Dropping this sender lets the listener accept the next connection.
    listener_paused: Option<oneshot::Sender<()>>,
}

/// One client connection's permit, which is released when it is dropped.
pub(crate) struct ConnectionPermit {
    admission: Arc<ConnectionAdmission>,
    evicted: Arc<Notify>,
    _permit: Permit,
    /// This is `None` for an overflow connection, because shutdown does not wait for those.
    _tracked: Option<TrackerGuard>,
}

impl ConnectionAdmission {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            budget: Budget::with_wait_queue(limits, CONNECTIONS, CONNECTION_WAITERS, ADMISSION),
            overflow: Budget::new(limits, OVERFLOW_CONNECTIONS),
            per_host: Arc::new(PerHostCounter::new(limits)),
            idle: Mutex::default(),
            next_idle_id: AtomicU64::default(),
            draining: AtomicBool::default(),
            tracker: ConnectionTracker::new(),
        }
    }

    /// Issues the ticket for a connection that was just accepted, and the future that its listener
    /// must wait for.
    pub(crate) fn issue_ticket(&self) -> (AdmissionTicket, impl Future<Output = ()> + use<>) {
        let (sender, receiver) = oneshot::channel();
        let ticket = AdmissionTicket {
            tracked: self.tracker.track(),
            listener_paused: Some(sender),
        };
        let resumed = async {
            // Nothing is ever sent. The signal is that the sender has been dropped.
            let _ = receiver.await;
        };
        (ticket, resumed)
    }

    /// Acquires a permit. If the budget is full, this evicts an idle connection and waits in the
    /// queue.
    ///
    /// If the connection is shed without waiting, its listener stays paused until the caller drops
    /// `ticket`.
    pub(crate) async fn admit(
        self: &Arc<Self>,
        ticket: &mut AdmissionTicket,
    ) -> Result<ConnectionPermit, Exceeded> {
        let permit = match self.budget.take_if_free(1) {
            Some(permit) => permit,
            None => Box::pin(self.evict_and_wait(ticket)).await?,
        };
        ticket.listener_paused = None;
        Ok(self.connection_permit(permit, Some(ticket.tracked.clone())))
    }

    async fn evict_and_wait(&self, ticket: &mut AdmissionTicket) -> Result<Permit, Exceeded> {
        if self.evict_longest_idle(None) {
            self.limits.hit(CONNECTIONS);
        }
        let mut acquire = pin!(self.budget.acquire(1));
        // The first poll joins the wait queue, or fails at once if the queue is full.
        if let Poll::Ready(result) = poll_fn(|cx| Poll::Ready(acquire.as_mut().poll(cx))).await {
            return result;
        }
        // The connection is now in the wait queue, which is bounded.
        ticket.listener_paused = None;
        acquire.await
    }

    /// Acquires a permit that lets a shed connection stay open for long enough to send its client
    /// the error.
    pub(crate) fn admit_overflow(self: &Arc<Self>) -> Result<ConnectionPermit, Exceeded> {
        let permit = self.overflow.try_acquire(1)?;
        Ok(self.connection_permit(permit, None))
    }

    fn connection_permit(
        self: &Arc<Self>,
        permit: Permit,
        tracked: Option<TrackerGuard>,
    ) -> ConnectionPermit {
        ConnectionPermit {
            admission: Arc::clone(self),
            evicted: Arc::default(),
            _permit: permit,
            _tracked: tracked,
        }
    }

    /// Counts a connection against its host's share, and evicts an idle connection to the same host
    /// if that is full.
    pub(crate) fn admit_to_host(&self, host: &Host) -> Result<HostPermit, Exceeded> {
        self.per_host
            .acquire(host, || self.evict_longest_idle(Some(host)))
    }

    /// Returns whether a new connection would be served, either with a free permit or by evicting
    /// an idle connection.
    pub(crate) fn has_capacity(&self) -> bool {
        self.budget.has_capacity() || !lock(&self.idle).is_empty()
    }

    /// Closes every idle connection, and from now on each connection that becomes idle.
    pub(crate) fn start_draining(&self) {
        self.draining.store(true, Relaxed);
        while self.evict_longest_idle(None) {}
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// Tells the longest idle connection, to `only_host` if that is given, to close. Returns
    /// whether there was one.
    fn evict_longest_idle(&self, only_host: Option<&Host>) -> bool {
        let mut idle = lock(&self.idle);
        let is_candidate = |connection: &IdleConnection| {
            let host = connection
                .authority
                .as_ref()
                .map(|authority| &authority.host);
            only_host.is_none() || host == only_host
        };
        let Some((&id, connection)) = idle.iter().find(|(_, connection)| is_candidate(connection))
        else {
            return false;
        };
        connection.evicted.notify_one();
        idle.remove(&id);
        true
    }
}

impl ConnectionPermit {
    /// Marks the connection as idle while it waits for `next_request`.
    ///
    /// Returns `None` if the connection must close instead, because its permit is needed or the
    /// supervisor is draining.
    pub(crate) async fn while_idle<T>(
        &self,
        authority: Option<Authority>,
        next_request: impl Future<Output = T>,
    ) -> Option<T> {
        let admission = &*self.admission;
        if admission.budget.has_waiters() || admission.is_draining() {
            return None;
        }

        let entry = IdleEntry {
            admission,
            id: admission.next_idle_id.fetch_add(1, Relaxed),
        };
        let connection = IdleConnection {
            authority,
            evicted: Arc::clone(&self.evicted),
        };
        lock(&admission.idle).insert(entry.id, connection);
        tokio::select! {
            biased;
            () = self.evicted.notified() => None,
            request = next_request => Some(request),
        }
    }
}

/// Removes a connection from the idle list when it is dropped.
struct IdleEntry<'a> {
    admission: &'a ConnectionAdmission,
    id: u64,
}

impl Drop for IdleEntry<'_> {
    fn drop(&mut self) {
        lock(&self.admission.idle).remove(&self.id);
    }
}
