//! This module defines [`Conversation`], the handle from which a caller begins turns.
//!
//! A *conversation* has one sandbox, and a *ledger* that records its earlier tasks and files. A
//! *turn* is one period of its use, after which the sandbox is suspended.

use std::sync::Arc;
use std::time::SystemTime;

use weir_backend::SandboxError;
use weir_store::ConversationKey;

use crate::error::Error;
use crate::ledger_view::LedgerView;
use crate::state::DelegatorState;
use crate::turn::Turn;
use crate::turn_context::{SandboxAccess, TurnContext};

/// A handle to one conversation, with one caller's permissions. Creating it stores nothing and
/// starts nothing.
#[derive(Clone)]
pub struct Conversation {
    pub(crate) state: Arc<DelegatorState>,
    key: ConversationKey,
    pub(crate) access: SandboxAccess,
}

impl Conversation {
    pub(crate) fn new(state: Arc<DelegatorState>, key: ConversationKey) -> Self {
        Self {
            state,
            key,
            access: SandboxAccess {
                allowed: true,
                attach_only: false,
            },
        }
    }

    /// Restricts this handle to sharing a sandbox that another process, the coordinator, has
    /// [opened](Turn::open).
    ///
    /// Its turns, which are called *steps*, never create, resume, suspend or kill a sandbox.
    #[must_use]
    pub fn attached(mut self) -> Self {
        self.access.attach_only = true;
        self
    }

    /// Restricts this handle to a caller who may not delegate. Skills still render, but no sandbox
    /// is ever opened.
    #[must_use]
    pub fn without_sandbox(mut self) -> Self {
        self.access.allowed = false;
        self
    }

    /// Starts a turn.
    ///
    /// The activity is stored before this returns, so the reaper, which deletes idle conversations,
    /// can no longer claim this one. If the reaper has already claimed it, this fails.
    pub async fn begin(&self) -> Result<Turn, Error> {
        if !self.access.attach_only {
            self.state
                .conversations
                .store
                .begin_turn(&self.key, SystemTime::now())
                .await?;
        }
        Ok(Turn::new(TurnContext::new(
            Arc::clone(&self.state),
            self.key.clone(),
            self.access,
        )))
    }

    /// Returns a summary of earlier turns' tasks and files for the delegating agent, or `None` if
    /// there are none. The text is marked as untrusted.
    pub async fn digest(&self) -> Result<Option<String>, Error> {
        let sandbox_id = self.existing_sandbox_id().await?;
        let ledger = LedgerView::read(
            &self.state.conversations.store,
            &self.key,
            sandbox_id.as_deref(),
        )
        .await?;
        Ok(ledger.digest(self.state.limits()))
    }

    /// Returns the id of the conversation's sandbox, unless it has none, it is on another host, or
    /// it no longer exists.
    async fn existing_sandbox_id(&self) -> Result<Option<String>, Error> {
        let conversations = &self.state.conversations;
        let record = conversations.store.conversation(&self.key).await?;
        let Some(placement) = record.and_then(|record| record.sandbox) else {
            return Ok(None);
        };
        let Ok(id) = conversations.local_id(&placement) else {
            return Ok(None);
        };
        // Attaching never resumes a sandbox, so it is a harmless way to ask whether one exists.
        match conversations.sandboxes.attach(id).await {
            Err(SandboxError::Unknown(_)) => Ok(None),
            _ => Ok(Some(id.into())),
        }
    }
}
