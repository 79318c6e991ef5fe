//! MCP has no turns, so they are read from when the calls come.

use std::ops::Deref;
use std::sync::Arc;

use tokio::sync::{Mutex, watch};
use weir_limits::delegate::{HOST_CALLS, TURN_IDLE};

use crate::{Conversation, Error, Turn};

pub(super) struct TurnTracker {
    pub(super) conversation: Conversation,
    current: Mutex<TurnState>,
    /// The calls under way.
    active_calls: watch::Sender<usize>,
}

enum TurnState {
    Idle,
    Active(Arc<Turn>),
    Closed,
}

/// The current turn, which does not end for idleness while this is held.
pub(super) struct TurnGuard<'a> {
    turn: Arc<Turn>,
    _counter: CallCounter<'a>,
}

struct CallCounter<'a>(&'a watch::Sender<usize>);

impl TurnTracker {
    pub(super) fn new(conversation: Conversation) -> Self {
        Self { conversation, current: Mutex::new(TurnState::Idle), active_calls: watch::Sender::new(0) }
    }

    pub(super) async fn enter(&self) -> Result<TurnGuard<'_>, Error> {
        self.active_calls.send_modify(|calls| *calls += 1);
        let counter = CallCounter(&self.active_calls);
        self.conversation.state.conversations.limits.check(HOST_CALLS, *self.active_calls.borrow())?;
        let mut current = self.current.lock().await;
        let turn = match &*current {
            TurnState::Active(turn) => turn.clone(),
            TurnState::Idle => Arc::new(self.conversation.begin().await?),
            TurnState::Closed => return Err(Error::Ended),
        };
        *current = TurnState::Active(turn.clone());
        Ok(TurnGuard { turn, _counter: counter })
    }

    /// A step's turn ends with its last call: the owner is waiting for that, and the next call may find it gone.
    pub(super) async fn end_when_idle(self: Arc<Self>) {
        let (mut calls, idle) =
            (self.active_calls.subscribe(), self.conversation.state.conversations.limits.time(TURN_IDLE));
        loop {
            if *calls.borrow_and_update() == 0 {
                let is_step = match &*self.current.lock().await {
                    TurnState::Active(turn) => turn.context.is_step().await,
                    _ => false,
                };
                if !is_step && tokio::time::timeout(idle, calls.changed()).await.is_ok() {
                    continue;
                }
                let mut current = self.current.lock().await;
                if let (TurnState::Active(turn), 0) = (&*current, { *calls.borrow() }) {
                    // Nobody is there to tell. The id stays stored, and the next turn takes the sandbox as it is.
                    let _ = turn.context.finish(false).await;
                    *current = TurnState::Idle;
                }
            }
            let _ = calls.changed().await;
        }
    }

    pub(super) async fn close(&self) -> Result<(), Error> {
        let last = std::mem::replace(&mut *self.current.lock().await, TurnState::Closed);
        if let TurnState::Active(turn) = last { turn.context.finish(false).await } else { Ok(()) }
    }
}

impl Deref for TurnGuard<'_> {
    type Target = Turn;

    fn deref(&self) -> &Turn {
        &self.turn
    }
}

impl Drop for CallCounter<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|calls| *calls -= 1);
    }
}
