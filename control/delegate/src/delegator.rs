//! The way into the library.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use weir_backend::Sandboxes;
use weir_limits::Limits;
use weir_store::ConversationKey;

use crate::host_environment::HostEnvironment;
use crate::ledger_view::LedgerView;
use crate::model::ModelClient;
use crate::skills::Skills;
use crate::tool_servers::ToolServers;
use crate::turn_context::TurnContext;
use crate::{Config, Error, Threads, Turn};

/// The operator's model, tool servers and skills, for any number of conversations. Clones share them.
#[derive(Clone)]
pub struct Delegator(Arc<DelegatorState>);

pub(crate) struct DelegatorState {
    pub(crate) config: Config,
    pub(crate) conversations: Threads,
    pub(crate) skills: Skills,
    pub(crate) servers: ToolServers,
}

/// One conversation, as one caller may use it. Making this stores nothing and starts nothing.
#[derive(Clone)]
pub struct Conversation {
    pub(crate) state: Arc<DelegatorState>,
    pub(crate) key: ConversationKey,
    pub(crate) may_delegate: bool,
    pub(crate) attach_only: bool,
}

impl Delegator {
    /// Opens the store and reads the skills. The model and the tool servers are first reached when they are needed.
    pub async fn open(
        config: Config,
        limits: &Limits,
        state_dir: &Path,
        sandboxes: Arc<dyn Sandboxes>,
    ) -> Result<Self, Error> {
        let (skills, servers) = (Skills::load(&config, limits)?, ToolServers::new(&config, limits)?);
        let conversations = Threads::open(&config, limits, state_dir, sandboxes).await?;
        Ok(Self(Arc::new(DelegatorState { config, conversations, skills, servers })))
    }

    /// The conversation that `owner` calls `id`. It need not exist yet.
    pub fn conversation(&self, owner: &str, id: &str) -> Result<Conversation, Error> {
        let key = self.0.conversations.key(owner, id)?;
        Ok(Conversation { state: self.0.clone(), key, may_delegate: true, attach_only: false })
    }

    /// For listing, removing and reaping conversations.
    pub fn threads(&self) -> &Threads {
        &self.0.conversations
    }

    /// Lets the tool servers and the store end cleanly. End every turn first.
    pub async fn close(self) {
        tokio::join!(self.0.servers.close(), self.0.conversations.close());
    }
}

impl DelegatorState {
    /// The model, with its key as the source has it now. A key that has been rotated or removed is never sent again.
    pub(crate) async fn model(&self) -> Result<ModelClient, Error> {
        let (config, limits) = (self.config.model.as_ref().ok_or(Error::NoModel)?, &self.conversations.limits);
        Ok(ModelClient::new(config, &HostEnvironment::new(&self.config, limits), limits).await?)
    }
}

impl Conversation {
    /// For a step of a turn that another process coordinates. Its turns use the sandbox that the coordinator has
    /// [opened](Turn::open), and never create, resume, suspend or kill one.
    #[must_use]
    pub fn attached(self) -> Self {
        Self { attach_only: true, ..self }
    }

    /// For a caller who may not delegate. Skills still render, and no sandbox is ever opened.
    #[must_use]
    pub fn without_sandbox(self) -> Self {
        Self { may_delegate: false, ..self }
    }

    /// Starts a turn. The activity is stored before this returns, so the reaper can no longer take the conversation;
    /// if the reaper came first, this fails.
    pub async fn begin(&self) -> Result<Turn, Error> {
        if !self.attach_only {
            self.state.conversations.store.begin_turn(&self.key, SystemTime::now()).await?;
        }
        Ok(Turn::new(TurnContext::new(self)))
    }

    /// What earlier turns did and which files they left, fenced as untrusted, for the agent that delegates.
    pub async fn digest(&self) -> Result<Option<String>, Error> {
        let conversations = &self.state.conversations;
        let stored = conversations.store.conversation(&self.key).await?.and_then(|thread| thread.sandbox);
        let mut sandbox = stored.as_ref().and_then(|stored| conversations.local_id(stored).ok());
        if let Some(id) = sandbox
            && let Err(weir_backend::SandboxError::Unknown(_)) = conversations.sandboxes.attach(id).await
        {
            sandbox = None;
        }
        Ok(LedgerView::read(&conversations.store, &self.key, sandbox).await?.digest(&conversations.limits))
    }
}
