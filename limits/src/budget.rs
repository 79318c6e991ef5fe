//! Permits for a shared resource, handed out to each destination in turn.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use crate::deadline::Deadline;
use crate::lock;
use crate::meter::{Exceeded, Limits};
use crate::table::Limit;

/// So many active, so many waiting in line for a bounded time, and the rest shed. Clones share the permits.
///
/// A waiter takes its permit itself, when it is first in line and there is room. Nothing is ever set aside for it,
/// so dropping the wait at any point loses nothing. The capacity is read from [`Limits`] each time: after it is
/// narrowed, nobody is admitted until enough permits have come back.
///
/// Each waiter has a key, such as its destination. The line moves in rounds that admit one waiter of each key, so one
/// key may hold every permit and still delays another by only one turn.
#[derive(Clone)]
pub struct Budget(Arc<BudgetInner>);

struct BudgetInner {
    limits: Limits,
    capacity: Limit,
    wait_queue: Option<WaitQueue>,
    state: Mutex<BudgetState>,
}

#[derive(Clone, Copy)]
struct WaitQueue {
    max_waiters: Limit,
    wait_timeout: Limit,
}

#[derive(Default)]
struct BudgetState {
    in_use: usize,
    waiters: BTreeMap<QueuePosition, Waiter>,
    /// The round of the waiter that was admitted last.
    round: u64,
    next_ticket: u64,
}

/// A position in the line, which is ordered by round and then by arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueuePosition {
    round: u64,
    ticket: u64,
}

struct Waiter {
    key: u64,
    waker: Option<Waker>,
}

/// A share of a [`Budget`], returned when dropped.
#[must_use]
pub struct Permit {
    budget: Budget,
    amount: usize,
}

impl Budget {
    /// A budget of `active` that admits at once or not at all.
    pub fn new(limits: &Limits, capacity: Limit) -> Self {
        Self(Arc::new(BudgetInner { limits: limits.clone(), capacity, wait_queue: None, state: Mutex::default() }))
    }

    /// A budget of `active` with a line of at most `waiters`, each of whom waits at most `patience`.
    pub fn with_wait_queue(limits: &Limits, capacity: Limit, waiters: Limit, wait_timeout: Limit) -> Self {
        let wait_queue = Some(WaitQueue { max_waiters: waiters, wait_timeout });
        Self(Arc::new(BudgetInner { limits: limits.clone(), capacity, wait_queue, state: Mutex::default() }))
    }

    /// Takes `amount` if it is free and nobody waits. A miss is not counted: the caller has another way.
    pub fn take_if_free(&self, amount: usize) -> Option<Permit> {
        let mut state = self.state();
        (state.waiters.is_empty() && self.admit(&mut state, amount)).then(|| Permit { budget: self.clone(), amount })
    }

    /// Returns whether any caller is waiting for a permit.
    pub fn has_waiters(&self) -> bool {
        !self.state().waiters.is_empty()
    }

    /// Returns whether any of the budget is unused.
    pub fn has_capacity(&self) -> bool {
        self.state().in_use < self.0.limits.size(self.0.capacity)
    }

    /// Takes `amount` if it is free, ahead of any waiters.
    pub(crate) fn take_ahead_of_waiters(&self, amount: usize) -> Option<Permit> {
        let admitted = self.admit(&mut self.state(), amount);
        admitted.then(|| Permit { budget: self.clone(), amount })
    }

    /// Takes `amount` now, or is shed.
    pub fn try_acquire(&self, amount: usize) -> Result<Permit, Exceeded> {
        self.take_if_free(amount).ok_or_else(|| self.0.limits.hit(self.0.capacity))
    }

    /// Takes `amount`, waiting in line if there is one and it has room. The refusal names the active row.
    pub async fn acquire(&self, amount: usize) -> Result<Permit, Exceeded> {
        self.acquire_for((), amount).await
    }

    /// As [`Budget::acquire`], but waiters with different keys take turns.
    pub async fn acquire_for(&self, key: impl Hash, amount: usize) -> Result<Permit, Exceeded> {
        if let Some(permit) = self.take_if_free(amount) {
            return Ok(permit);
        }
        let BudgetInner { limits, capacity, wait_queue, .. } = &*self.0;
        let Some(wait_queue) = wait_queue.filter(|_| amount <= limits.size(*capacity)) else {
            return Err(limits.hit(*capacity));
        };
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let Some(entry) = self.enqueue(wait_queue, hasher.finish()) else {
            limits.hit(wait_queue.max_waiters);
            return Err(limits.hit(*capacity));
        };
        let position = poll_fn(|cx| entry.poll(cx, amount));
        Deadline::total(limits, wait_queue.wait_timeout).run(position).await.map_err(|_| limits.hit(*capacity))
    }

    fn enqueue(&self, wait_queue: WaitQueue, key: u64) -> Option<QueueEntry<'_>> {
        let mut state = self.state();
        if state.waiters.len() >= self.0.limits.size(wait_queue.max_waiters) {
            return None;
        }
        let last_with_key = state.waiters.iter().rev().find(|(_, waiter)| waiter.key == key);
        let round = last_with_key.map_or(state.round, |(position, _)| position.round) + 1;
        let position = QueuePosition { round, ticket: state.next_ticket };
        state.next_ticket += 1;
        state.waiters.insert(position, Waiter { key, waker: None });
        let BudgetInner { limits, capacity, .. } = &*self.0;
        limits.meter(*capacity).waiting.fetch_add(1, Relaxed);
        limits.observe(wait_queue.max_waiters, limits.meter(wait_queue.max_waiters).in_use.fetch_add(1, Relaxed) + 1);
        Some(QueueEntry { budget: self, wait_queue, position })
    }

    fn admit(&self, state: &mut BudgetState, amount: usize) -> bool {
        let BudgetInner { limits, capacity, .. } = &*self.0;
        let fits = state.in_use.saturating_add(amount) <= limits.size(*capacity);
        if fits {
            state.in_use += amount;
            limits.level(*capacity, state.in_use);
        }
        fits
    }

    fn release(&self, amount: usize) {
        let mut state = self.state();
        state.in_use -= amount;
        self.0.limits.level(self.0.capacity, state.in_use);
        state.wake_first();
    }

    fn state(&self) -> MutexGuard<'_, BudgetState> {
        lock(&self.0.state)
    }
}

impl BudgetState {
    fn wake_first(&mut self) {
        if let Some(waker) = self.waiters.values_mut().next().and_then(|waiter| waiter.waker.take()) {
            waker.wake();
        }
    }
}

/// A place in line, given up when dropped.
struct QueueEntry<'a> {
    budget: &'a Budget,
    wait_queue: WaitQueue,
    position: QueuePosition,
}

impl QueueEntry<'_> {
    fn poll(&self, cx: &Context<'_>, amount: usize) -> Poll<Permit> {
        let mut state = self.budget.state();
        let is_first = state.waiters.keys().next() == Some(&self.position);
        if is_first && self.budget.admit(&mut state, amount) {
            state.round = self.position.round;
            return Poll::Ready(Permit { budget: self.budget.clone(), amount });
        }
        if let Some(waiter) = state.waiters.get_mut(&self.position) {
            waiter.waker = Some(cx.waker().clone());
        }
        Poll::Pending
    }
}

impl Drop for QueueEntry<'_> {
    fn drop(&mut self) {
        let mut state = self.budget.state();
        state.waiters.remove(&self.position);
        let BudgetInner { limits, capacity, .. } = &*self.budget.0;
        limits.meter(*capacity).waiting.fetch_sub(1, Relaxed);
        limits.meter(self.wait_queue.max_waiters).in_use.fetch_sub(1, Relaxed);
        state.wake_first();
    }
}

impl Permit {
    /// Gives back all but `amount`.
    pub fn shrink_to(&mut self, amount: usize) {
        if amount < self.amount {
            self.budget.release(self.amount - amount);
            self.amount = amount;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

impl std::fmt::Debug for Permit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Permit({} of {:?})", self.amount, self.budget.0.capacity)
    }
}

#[cfg(test)]
mod tests;
