//! MCP has no turns, so they are read from when the calls come.

use std::ops::Deref;
use std::sync::Arc;

use tokio::sync::{Mutex, watch};
use weir_limits::delegate::{HOST_CALLS, TURN_IDLE};

use crate::{Conversation, Error, Turn};

pub(super) struct Turns {
    pub(super) conversation: Conversation,
    current: Mutex<Current>,
    /// The calls under way.
    calls: watch::Sender<usize>,
}

enum Current {
    Between,
    Turn(Arc<Turn>),
    Closed,
}

/// The current turn, which does not end for idleness while this is held.
pub(super) struct Entered<'a> {
    turn: Arc<Turn>,
    _counted: Counted<'a>,
}

struct Counted<'a>(&'a watch::Sender<usize>);

impl Turns {
    pub(super) fn new(conversation: Conversation) -> Self {
        Self { conversation, current: Mutex::new(Current::Between), calls: watch::Sender::new(0) }
    }

    pub(super) async fn enter(&self) -> Result<Entered<'_>, Error> {
        self.calls.send_modify(|calls| *calls += 1);
        let counted = Counted(&self.calls);
        self.conversation.shared.threads.limits.check(HOST_CALLS, *self.calls.borrow())?;
        let mut current = self.current.lock().await;
        let turn = match &*current {
            Current::Turn(turn) => turn.clone(),
            Current::Between => Arc::new(self.conversation.begin().await?),
            Current::Closed => return Err(Error::Ended),
        };
        *current = Current::Turn(turn.clone());
        Ok(Entered { turn, _counted: counted })
    }

    /// A step's turn ends with its last call: the owner is waiting for that, and the next call may find it gone.
    pub(super) async fn end_when_idle(self: Arc<Self>) {
        let (mut calls, idle) = (self.calls.subscribe(), self.conversation.shared.threads.limits.time(TURN_IDLE));
        loop {
            if *calls.borrow_and_update() == 0 {
                let is_step = match &*self.current.lock().await {
                    Current::Turn(turn) => turn.session.is_step().await,
                    _ => false,
                };
                if !is_step && tokio::time::timeout(idle, calls.changed()).await.is_ok() {
                    continue;
                }
                let mut current = self.current.lock().await;
                if let (Current::Turn(turn), 0) = (&*current, { *calls.borrow() }) {
                    // Nobody is there to tell. The id stays stored, and the next turn takes the sandbox as it is.
                    let _ = turn.session.finish(false).await;
                    *current = Current::Between;
                }
            }
            let _ = calls.changed().await;
        }
    }

    pub(super) async fn close(&self) -> Result<(), Error> {
        let last = std::mem::replace(&mut *self.current.lock().await, Current::Closed);
        if let Current::Turn(turn) = last { turn.session.finish(false).await } else { Ok(()) }
    }
}

impl Deref for Entered<'_> {
    type Target = Turn;

    fn deref(&self) -> &Turn {
        &self.turn
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|calls| *calls -= 1);
    }
}
