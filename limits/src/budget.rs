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
pub struct Budget(Arc<Shared>);

struct Shared {
    limits: Limits,
    active: Limit,
    line: Option<Line>,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
struct Line {
    length: Limit,
    patience: Limit,
}

#[derive(Default)]
struct State {
    in_use: usize,
    waiters: BTreeMap<Turn, Waiter>,
    /// The round of the waiter that was admitted last.
    round: u64,
    next_ticket: u64,
}

/// A position in the line, which is ordered by round and then by arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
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
    pub fn new(limits: &Limits, active: Limit) -> Self {
        Self(Arc::new(Shared { limits: limits.clone(), active, line: None, state: Mutex::default() }))
    }

    /// A budget of `active` with a line of at most `waiters`, each of whom waits at most `patience`.
    pub fn with_line(limits: &Limits, active: Limit, waiters: Limit, patience: Limit) -> Self {
        let line = Some(Line { length: waiters, patience });
        Self(Arc::new(Shared { limits: limits.clone(), active, line, state: Mutex::default() }))
    }

    /// Takes `amount` if it is free and nobody waits. A miss is not counted: the caller has another way.
    pub fn take_if_free(&self, amount: usize) -> Option<Permit> {
        let mut state = self.state();
        (state.waiters.is_empty() && self.admit(&mut state, amount)).then(|| Permit { budget: self.clone(), amount })
    }

    /// Takes `amount` if it is free, ahead of any waiters.
    pub(crate) fn take_out_of_turn(&self, amount: usize) -> Option<Permit> {
        let admitted = self.admit(&mut self.state(), amount);
        admitted.then(|| Permit { budget: self.clone(), amount })
    }

    /// Takes `amount` now, or is shed.
    pub fn try_acquire(&self, amount: usize) -> Result<Permit, Exceeded> {
        self.take_if_free(amount).ok_or_else(|| self.0.limits.hit(self.0.active))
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
        let Shared { limits, active, line, .. } = &*self.0;
        let Some(line) = line.filter(|_| amount <= limits.size(*active)) else {
            return Err(limits.hit(*active));
        };
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let Some(place) = self.join(line, hasher.finish()) else {
            limits.hit(line.length);
            return Err(limits.hit(*active));
        };
        let turn = poll_fn(|cx| place.poll(cx, amount));
        Deadline::total(limits, line.patience).run(turn).await.map_err(|_| limits.hit(*active))
    }

    fn join(&self, line: Line, key: u64) -> Option<Place<'_>> {
        let mut state = self.state();
        if state.waiters.len() >= self.0.limits.size(line.length) {
            return None;
        }
        let ahead = state.waiters.iter().rev().find(|(_, waiter)| waiter.key == key);
        let round = ahead.map_or(state.round, |(turn, _)| turn.round) + 1;
        let turn = Turn { round, ticket: state.next_ticket };
        state.next_ticket += 1;
        state.waiters.insert(turn, Waiter { key, waker: None });
        let Shared { limits, active, .. } = &*self.0;
        limits.meter(*active).waiting.fetch_add(1, Relaxed);
        limits.observe(line.length, limits.meter(line.length).in_use.fetch_add(1, Relaxed) + 1);
        Some(Place { budget: self, line, turn })
    }

    fn admit(&self, state: &mut State, amount: usize) -> bool {
        let Shared { limits, active, .. } = &*self.0;
        let fits = state.in_use.saturating_add(amount) <= limits.size(*active);
        if fits {
            state.in_use += amount;
            limits.level(*active, state.in_use);
        }
        fits
    }

    fn release(&self, amount: usize) {
        let mut state = self.state();
        state.in_use -= amount;
        self.0.limits.level(self.0.active, state.in_use);
        state.wake_first();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }
}

impl State {
    fn wake_first(&mut self) {
        if let Some(waker) = self.waiters.values_mut().next().and_then(|waiter| waiter.waker.take()) {
            waker.wake();
        }
    }
}

/// A place in line, given up when dropped.
struct Place<'a> {
    budget: &'a Budget,
    line: Line,
    turn: Turn,
}

impl Place<'_> {
    fn poll(&self, cx: &Context<'_>, amount: usize) -> Poll<Permit> {
        let mut state = self.budget.state();
        let is_first = state.waiters.keys().next() == Some(&self.turn);
        if is_first && self.budget.admit(&mut state, amount) {
            state.round = self.turn.round;
            return Poll::Ready(Permit { budget: self.budget.clone(), amount });
        }
        if let Some(waiter) = state.waiters.get_mut(&self.turn) {
            waiter.waker = Some(cx.waker().clone());
        }
        Poll::Pending
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut state = self.budget.state();
        state.waiters.remove(&self.turn);
        let Shared { limits, active, .. } = &*self.budget.0;
        limits.meter(*active).waiting.fetch_sub(1, Relaxed);
        limits.meter(self.line.length).in_use.fetch_sub(1, Relaxed);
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
        write!(f, "Permit({} of {:?})", self.amount, self.budget.0.active)
    }
}

#[cfg(test)]
mod tests;
