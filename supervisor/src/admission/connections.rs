//! The budgets of connections, and fairness between destinations.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;
use weir_l7::{Authority, Host};
use weir_limits::egress::{ADMISSION, CONNECTION_WAITERS, CONNECTIONS, DESTINATION_SHARE};
use weir_limits::http::OVERFLOW_CONNECTIONS;
use weir_limits::{Budget, Exceeded, Limits, Permit, http2};

use crate::lock;

pub(crate) struct Seats {
    limits: Limits,
    budget: Budget,
    /// Connections between requests, longest idle first.
    idle: Mutex<BTreeMap<u64, Idle>>,
    next_idle: AtomicU64,
    closing: AtomicBool,
    connections_by_destination: Arc<Tally>,
    http2: Budget,
    /// For connections that are served only so that their clients can read a refusal.
    overflow: Budget,
}

/// How many connections each destination holds. A host is one destination, whatever the port.
struct Tally {
    limits: Limits,
    held: Mutex<HashMap<Host, u64>>,
}

struct Idle {
    destination: Option<Authority>,
    evicted: Arc<Notify>,
}

/// One connection's place.
pub(crate) struct Seat {
    seats: Arc<Seats>,
    evicted: Arc<Notify>,
    _permit: Permit,
}

/// One connection's part of its destination's share.
pub(crate) struct Share {
    tally: Arc<Tally>,
    destination: Host,
}

impl Seats {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            budget: Budget::with_wait_queue(limits, CONNECTIONS, CONNECTION_WAITERS, ADMISSION),
            idle: Mutex::default(),
            next_idle: AtomicU64::default(),
            closing: AtomicBool::default(),
            connections_by_destination: Arc::new(Tally { limits: limits.clone(), held: Mutex::default() }),
            http2: Budget::new(limits, http2::CONNECTIONS),
            overflow: Budget::new(limits, OVERFLOW_CONNECTIONS),
        }
    }

    pub(crate) async fn admit(self: &Arc<Self>) -> Result<Seat, Exceeded> {
        let permit = match self.budget.take_if_free(1) {
            Some(permit) => permit,
            None => {
                if self.evict(None) {
                    self.limits.hit(CONNECTIONS);
                }
                self.budget.acquire(1).await?
            }
        };
        Ok(Seat { seats: Arc::clone(self), evicted: Arc::default(), _permit: permit })
    }

    /// Counts a connection against its destination, closing an idle one of the same destination if need be.
    pub(crate) fn share(&self, destination: &Authority) -> Result<Share, Exceeded> {
        self.connections_by_destination.take(&destination.host, || self.evict(Some(&destination.host)))
    }

    /// A place for one more HTTP/2 connection, on either side.
    pub(crate) fn http2(&self) -> Result<Permit, Exceeded> {
        self.http2.try_acquire(1)
    }

    /// A place for a connection that [`Seats::admit`] has refused, for as long as it takes to tell its client so.
    pub(crate) fn overflow(self: &Arc<Self>) -> Result<Seat, Exceeded> {
        Ok(Seat { seats: Arc::clone(self), evicted: Arc::default(), _permit: self.overflow.try_acquire(1)? })
    }

    /// Whether a new connection would be served.
    pub(crate) fn has_room(&self) -> bool {
        self.limits.reading(CONNECTIONS).in_use < self.limits.get(CONNECTIONS) || !lock(&self.idle).is_empty()
    }

    /// Ends every idle connection, and from now on each one that falls idle.
    pub(crate) fn close(&self) {
        self.closing.store(true, Relaxed);
        while self.evict(None) {}
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.closing.load(Relaxed)
    }

    fn evict(&self, only: Option<&Host>) -> bool {
        let mut idle = lock(&self.idle);
        let oldest =
            idle.iter().find(|(_, idle)| only.is_none() || idle.destination.as_ref().map(|to| &to.host) == only);
        let evicted = oldest.map(|(turn, _)| *turn).and_then(|turn| idle.remove(&turn));
        evicted.inspect(|idle| idle.evicted.notify_one()).is_some()
    }
}

impl Tally {
    fn take(self: &Arc<Self>, destination: &Host, make_room: impl FnOnce() -> bool) -> Result<Share, Exceeded> {
        let (all, percent) = (self.limits.get(CONNECTIONS), self.limits.get(DESTINATION_SHARE));
        let mut held = lock(&self.held);
        let count = held.get(destination).map_or(1, |count| count + 1);
        // A destination may always have one, however small its share.
        if count > 1
            && let Err(exceeded) = self.limits.check_within(DESTINATION_SHARE, (count * 100).div_ceil(all), percent)
            && !make_room()
        {
            return Err(exceeded);
        }
        held.insert(destination.clone(), count);
        Ok(Share { tally: Arc::clone(self), destination: destination.clone() })
    }
}

impl Seat {
    /// Waits for the client's next request, or gives `None` when the place is wanted for a new connection.
    pub(crate) async fn while_idle<T>(
        &self,
        destination: Option<Authority>,
        next: impl Future<Output = T>,
    ) -> Option<T> {
        let seats = &*self.seats;
        if seats.limits.reading(CONNECTIONS).waiting > 0 || seats.is_closing() {
            return None;
        }
        let listing = Listing { seats, turn: seats.next_idle.fetch_add(1, Relaxed) };
        lock(&seats.idle).insert(listing.turn, Idle { destination, evicted: Arc::clone(&self.evicted) });
        tokio::select! {
            biased;
            () = self.evicted.notified() => None,
            next = next => Some(next),
        }
    }
}

struct Listing<'a> {
    seats: &'a Seats,
    turn: u64,
}

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        lock(&self.seats.idle).remove(&self.turn);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut held = lock(&self.tally.held);
        match held.get_mut(&self.destination) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(held.remove(&self.destination)),
        }
    }
}
