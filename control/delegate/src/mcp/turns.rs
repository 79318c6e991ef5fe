//! This module divides an MCP session into *turns*, the periods of use between which the sandbox is
//! suspended. MCP has no turns, so one begins with the first call, and ends when no call has been
//! made for `delegate.turn_idle`.

use std::ops::Deref;
use std::sync::Arc;

use tokio::sync::{Mutex, watch};
use weir_limits::delegate::{HOST_CALLS, TURN_IDLE};

use crate::conversation::Conversation;
use crate::error::Error;
use crate::turn::Turn;
use crate::turn_context::TurnOutcome;

/// The tracker of one MCP session's current turn.
pub(super) struct TurnTracker {
    pub(super) conversation: Conversation,
    state: Mutex<TurnState>,
    /// The number of calls that are running.
    active_calls: watch::Sender<usize>,
}

enum TurnState {
    /// No turn is running, and the next call begins one.
    Idle,
    Active(Arc<Turn>),
    /// The session has ended.
    Closed,
}

/// A reference to the current turn, which keeps it from ending for idleness.
pub(super) struct TurnGuard<'a> {
    turn: Arc<Turn>,
    _active_call: ActiveCall<'a>,
}

/// A guard that counts one call in `active_calls` until it is dropped.
struct ActiveCall<'a>(&'a watch::Sender<usize>);

impl TurnTracker {
    pub(super) fn new(conversation: Conversation) -> Self {
        Self {
            conversation,
            state: Mutex::new(TurnState::Idle),
            active_calls: watch::Sender::new(0),
        }
    }

    /// Admits one call, and returns the current turn. If there is none, this begins one.
    pub(super) async fn enter(&self) -> Result<TurnGuard<'_>, Error> {
        let active_call = ActiveCall::new(&self.active_calls);
        self.conversation
            .state
            .limits()
            .check(HOST_CALLS, *self.active_calls.borrow())?;

        let mut state = self.state.lock().await;
        let turn = match &*state {
            TurnState::Active(turn) => Arc::clone(turn),
            TurnState::Idle => Arc::new(self.conversation.begin().await?),
            TurnState::Closed => return Err(Error::Ended),
        };
        *state = TurnState::Active(Arc::clone(&turn));
        Ok(TurnGuard {
            turn,
            _active_call: active_call,
        })
    }

    /// Ends each turn once it has been idle for `delegate.turn_idle`. This runs until its task is
    /// aborted.
    ///
    /// A turn that is attached to another process's sandbox ends as soon as its last call does. The
    /// sandbox's owner is waiting for that, and the owner may be gone by the next call.
    pub(super) async fn end_idle_turns(self: Arc<Self>) {
        let idle_timeout = self.conversation.state.limits().time(TURN_IDLE);
        let mut active_calls = self.active_calls.subscribe();
        loop {
            if *active_calls.borrow_and_update() == 0 {
                let may_idle = !self.is_attached().await;
                if may_idle
                    && tokio::time::timeout(idle_timeout, active_calls.changed())
                        .await
                        .is_ok()
                {
                    // A call began before the timeout.
                    continue;
                }
                self.end_turn_if_unused().await;
            }
            let _ = active_calls.changed().await;
        }
    }

    /// Ends the current turn, and rejects all later calls.
    pub(super) async fn close(&self) -> Result<(), Error> {
        let previous = std::mem::replace(&mut *self.state.lock().await, TurnState::Closed);
        match previous {
            TurnState::Active(turn) => turn.context.finish(TurnOutcome::Succeeded).await,
            TurnState::Idle | TurnState::Closed => Ok(()),
        }
    }

    /// Returns whether the current turn is attached to a sandbox that another process owns.
    async fn is_attached(&self) -> bool {
        match &*self.state.lock().await {
            TurnState::Active(turn) => turn.context.is_step().await,
            TurnState::Idle | TurnState::Closed => false,
        }
    }

    async fn end_turn_if_unused(&self) {
        let mut state = self.state.lock().await;
        let TurnState::Active(turn) = &*state else {
            return;
        };
        if *self.active_calls.borrow() > 0 {
            return;
        }
        // There is no call to return an error to. The sandbox's id stays stored, and the next turn
        // takes the sandbox as it is.
        if turn.context.finish(TurnOutcome::Succeeded).await.is_err() {
            tracing::warn!("an idle turn did not end cleanly");
        }
        *state = TurnState::Idle;
    }
}

impl Deref for TurnGuard<'_> {
    type Target = Turn;

    fn deref(&self) -> &Turn {
        &self.turn
    }
}

impl<'a> ActiveCall<'a> {
    fn new(counter: &'a watch::Sender<usize>) -> Self {
        counter.send_modify(|count| *count += 1);
        Self(counter)
    }
}

impl Drop for ActiveCall<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}
