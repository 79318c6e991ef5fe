//! The state that coordinates calls with suspension: the sandbox's phase, and the calls that are in
//! progress.

use std::cell::Cell;

use tokio::sync::{RwLock, RwLockReadGuard, watch};
use tokio::time::Instant;

use crate::instance::Suspension;

/// The lifecycle phase of a sandbox that has a supervisor.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Running,
    /// New calls are rejected while earlier calls finish and the backend suspends the sandbox.
    Suspending,
    Suspended(Suspension),
}

/// Tracks a sandbox's phase and its calls. The server changes the phase, and the relay registers
/// the calls.
pub(super) struct Activity {
    phase: watch::Sender<Phase>,
    /// Each call holds a read lock, so taking the write lock waits for the last agent stream to
    /// close.
    calls: RwLock<()>,
    last_used: Cell<Instant>,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self {
            phase: watch::Sender::new(Phase::Running),
            calls: RwLock::new(()),
            last_used: Cell::new(Instant::now()),
        }
    }

    pub(super) fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub(super) fn set_phase(&self, phase: Phase) {
        self.phase.send_replace(phase);
    }

    /// Waits until the phase satisfies `condition`, which it may already do.
    pub(super) async fn wait_for_phase(&self, condition: impl FnMut(&Phase) -> bool) {
        // This fails only when the sender is dropped, and `self` owns the sender.
        let _ = self.phase.subscribe().wait_for(condition).await;
    }

    /// Waits until a suspension has begun.
    pub(super) async fn wait_for_suspension(&self) {
        self.wait_for_phase(|phase| *phase != Phase::Running).await;
    }

    /// Counts a call as in progress until the returned guard is dropped.
    pub(super) async fn begin_call(&self) -> RwLockReadGuard<'_, ()> {
        self.calls.read().await
    }

    /// Returns whether no call is in progress.
    pub(super) fn is_idle(&self) -> bool {
        self.calls.try_write().is_ok()
    }

    /// Waits until every call in progress has ended.
    pub(super) async fn wait_until_idle(&self) {
        let _exclusive = self.calls.write().await;
    }

    /// Returns when the sandbox was last used, which is when the idle timeout starts.
    pub(super) fn last_used(&self) -> Instant {
        self.last_used.get()
    }

    /// Restarts the idle timeout.
    pub(super) fn mark_used(&self) {
        self.last_used.set(Instant::now());
    }
}
