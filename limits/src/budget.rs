//! A semaphore whose capacity is a limit, with an optional bounded wait queue that is fair between
//! destinations.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use crate::deadline::Deadline;
use crate::meter::{Exceeded, Limits};
use crate::sync::lock;
use crate::table::Limit;

/// Hands out permits up to a capacity. Callers past it wait in a bounded queue, if there is one, or
/// are rejected. Clones share the permits.
///
/// A waiter takes its permit itself, when it is first in the queue and its amount fits. Nothing is
/// set aside for it, so cancelling the wait at any point loses nothing. The capacity is read from
/// [`Limits`] each time. After a reload lowers it, nobody is admitted until enough permits have
/// come back; a reload that raises it wakes the waiters.
///
/// Each waiter has a key, such as its destination. The queue moves in rounds that admit one waiter
/// for each key, so one key may hold every permit and still delays another key by only one turn.
#[derive(Clone)]
pub struct Budget(Arc<BudgetInner>);

struct BudgetInner {
    limits: Limits,
    capacity: Limit,
    wait_queue: Option<WaitQueue>,
    state: Mutex<BudgetState>,
}

/// The limits on a budget's wait queue.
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

/// A position in the wait queue, which is ordered by round and then by arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueuePosition {
    round: u64,
    ticket: u64,
}

struct Waiter {
    key: u64,
    waker: Option<Waker>,
}

/// An amount taken from a [`Budget`]. Dropping the permit gives the amount back.
#[must_use]
pub struct Permit {
    budget: Budget,
    amount: usize,
}

impl Budget {
    /// Creates a budget with no wait queue, which admits a caller at once or not at all.
    pub fn new(limits: &Limits, capacity: Limit) -> Self {
        Self(Arc::new(BudgetInner {
            limits: limits.clone(),
            capacity,
            wait_queue: None,
            state: Mutex::default(),
        }))
    }

    /// Creates a budget for which up to `max_waiters` callers may wait, each for at most
    /// `wait_timeout`.
    pub fn with_wait_queue(
        limits: &Limits,
        capacity: Limit,
        max_waiters: Limit,
        wait_timeout: Limit,
    ) -> Self {
        let wait_queue = Some(WaitQueue {
            max_waiters,
            wait_timeout,
        });
        Self(Arc::new(BudgetInner {
            limits: limits.clone(),
            capacity,
            wait_queue,
            state: Mutex::default(),
        }))
    }

    /// Takes `amount` if it is free and nobody is waiting. A failure is not counted as a hit of the
    /// limit, because the caller has a fallback.
    pub fn take_if_free(&self, amount: usize) -> Option<Permit> {
        let mut state = self.state();
        if !state.waiters.is_empty() {
            return None;
        }
        self.admit(&mut state, amount)
    }

    /// Returns whether any caller is waiting for a permit.
    pub fn has_waiters(&self) -> bool {
        !self.state().waiters.is_empty()
    }

    /// Returns whether any of the budget is unused.
    pub fn has_capacity(&self) -> bool {
        self.in_use() < self.0.limits.size(self.0.capacity)
    }

    /// Returns the total amount of the permits that are out.
    pub(crate) fn in_use(&self) -> usize {
        self.state().in_use
    }

    /// Takes `amount` if it is free, ahead of any waiters.
    pub(crate) fn take_ahead_of_waiters(&self, amount: usize) -> Option<Permit> {
        self.admit(&mut self.state(), amount)
    }

    /// Takes `amount` without waiting, or counts a hit of the limit and fails.
    pub fn try_acquire(&self, amount: usize) -> Result<Permit, Exceeded> {
        self.take_if_free(amount)
            .ok_or_else(|| self.0.limits.hit(self.0.capacity))
    }

    /// Takes `amount`, waiting in the queue if the budget has one and it is not full. The error
    /// always names the capacity limit, since that is the one to raise.
    pub async fn acquire(&self, amount: usize) -> Result<Permit, Exceeded> {
        self.acquire_for((), amount).await
    }

    /// Works like [`Budget::acquire`], except that waiters with different keys take turns.
    pub async fn acquire_for(&self, key: impl Hash, amount: usize) -> Result<Permit, Exceeded> {
        if let Some(permit) = self.take_if_free(amount) {
            return Ok(permit);
        }
        let BudgetInner {
            limits,
            capacity,
            wait_queue,
            ..
        } = &*self.0;
        let Some(wait_queue) = *wait_queue else {
            return Err(limits.hit(*capacity));
        };
        if amount > limits.size(*capacity) {
            // No amount of waiting would make it fit.
            return Err(limits.hit(*capacity));
        }

        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let Some(entry) = self.enqueue(wait_queue, hasher.finish()) else {
            limits.hit(wait_queue.max_waiters);
            return Err(limits.hit(*capacity));
        };
        let deadline = Deadline::total(limits, wait_queue.wait_timeout);
        deadline
            .run(entry.admitted(amount))
            .await
            .map_err(|_| limits.hit(*capacity))
    }

    /// Joins the wait queue in the round after the last waiter with the same key. Returns `None` if
    /// the queue is full.
    fn enqueue(&self, wait_queue: WaitQueue, key: u64) -> Option<QueueEntry<'_>> {
        let mut state = self.state();
        if state.waiters.len() >= self.0.limits.size(wait_queue.max_waiters) {
            return None;
        }
        let last_with_key = state
            .waiters
            .iter()
            .rev()
            .find(|(_, waiter)| waiter.key == key);
        let round = last_with_key.map_or(state.round, |(position, _)| position.round) + 1;
        let position = QueuePosition {
            round,
            ticket: state.next_ticket,
        };
        state.next_ticket += 1;
        state.waiters.insert(position, Waiter { key, waker: None });

        let BudgetInner {
            limits, capacity, ..
        } = &*self.0;
        limits.meter(*capacity).waiting.fetch_add(1, Relaxed);
        // Several budgets can share one limit on waiters, so its gauge is their sum.
        let waiters_before = limits
            .meter(wait_queue.max_waiters)
            .in_use
            .fetch_add(1, Relaxed);
        limits.observe(wait_queue.max_waiters, waiters_before + 1);
        Some(QueueEntry {
            budget: self,
            wait_queue,
            position,
        })
    }

    /// Returns a permit for `amount` if it fits within the capacity.
    fn admit(&self, state: &mut BudgetState, amount: usize) -> Option<Permit> {
        let BudgetInner {
            limits, capacity, ..
        } = &*self.0;
        if state.in_use.saturating_add(amount) > limits.size(*capacity) {
            return None;
        }
        state.in_use += amount;
        limits.level(*capacity, state.in_use);
        Some(Permit {
            budget: self.clone(),
            amount,
        })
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
        if let Some(waker) = self
            .waiters
            .values_mut()
            .next()
            .and_then(|waiter| waiter.waker.take())
        {
            waker.wake();
        }
    }
}

/// A waiter's entry in the wait queue. Dropping it leaves the queue and wakes the next waiter.
struct QueueEntry<'a> {
    budget: &'a Budget,
    wait_queue: WaitQueue,
    position: QueuePosition,
}

impl QueueEntry<'_> {
    /// Waits until this entry is first in the queue and `amount` fits.
    async fn admitted(&self, amount: usize) -> Permit {
        let BudgetInner {
            limits, capacity, ..
        } = &*self.budget.0;
        loop {
            let capacity_changed = limits.meter(*capacity).value_changed.notified();
            tokio::select! {
                biased;
                permit = poll_fn(|cx| self.poll_admit(cx, amount)) => return permit,
                () = capacity_changed => {}
            }
        }
    }

    fn poll_admit(&self, cx: &Context<'_>, amount: usize) -> Poll<Permit> {
        let mut state = self.budget.state();
        let is_first = state.waiters.keys().next() == Some(&self.position);
        if is_first && let Some(permit) = self.budget.admit(&mut state, amount) {
            state.round = self.position.round;
            return Poll::Ready(permit);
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
        let BudgetInner {
            limits, capacity, ..
        } = &*self.budget.0;
        limits.meter(*capacity).waiting.fetch_sub(1, Relaxed);
        limits
            .meter(self.wait_queue.max_waiters)
            .in_use
            .fetch_sub(1, Relaxed);
        state.wake_first();
    }
}

impl Permit {
    /// Keeps at most `amount`, and gives the rest back to the budget.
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
