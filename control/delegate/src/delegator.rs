//! The way into the library.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use weir_backend::Sandboxes;
use weir_limits::Limits;
use weir_store::ThreadKey;

use crate::memory::Memory;
use crate::model::Model;
use crate::secret::Host;
use crate::servers::Servers;
use crate::session::Session;
use crate::skills::Skills;
use crate::{Config, Error, Threads, Turn};

/// The operator's model, tool servers and skills, for any number of conversations. Clones share them.
#[derive(Clone)]
pub struct Delegator(Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) threads: Threads,
    pub(crate) skills: Skills,
    pub(crate) servers: Servers,
}

/// One conversation, as one caller may use it. Making this stores nothing and starts nothing.
#[derive(Clone)]
pub struct Conversation {
    pub(crate) shared: Arc<Shared>,
    pub(crate) key: ThreadKey,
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
        let (skills, servers) = (Skills::load(&config, limits)?, Servers::new(&config, limits)?);
        let threads = Threads::open(&config, limits, state_dir, sandboxes).await?;
        Ok(Self(Arc::new(Shared { config, threads, skills, servers })))
    }

    /// The conversation that `owner` calls `id`. It need not exist yet.
    pub fn conversation(&self, owner: &str, id: &str) -> Result<Conversation, Error> {
        let key = self.0.threads.key(owner, id)?;
        Ok(Conversation { shared: self.0.clone(), key, may_delegate: true, attach_only: false })
    }

    /// For listing, removing and reaping conversations.
    pub fn threads(&self) -> &Threads {
        &self.0.threads
    }

    /// Lets the tool servers and the store end cleanly. End every turn first.
    pub async fn close(self) {
        tokio::join!(self.0.servers.close(), self.0.threads.close());
    }
}

impl Shared {
    /// The model, with its key as the source has it now. A key that has been rotated or removed is never sent again.
    pub(crate) async fn model(&self) -> Result<Model, Error> {
        let (config, limits) = (self.config.model.as_ref().ok_or(Error::NoModel)?, &self.threads.limits);
        Ok(Model::new(config, &Host::new(&self.config, limits), limits).await?)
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
            self.shared.threads.store.enter(&self.key, SystemTime::now()).await?;
        }
        Ok(Turn::new(Session::new(self)))
    }

    /// What earlier turns did and which files they left, fenced as untrusted, for the agent that delegates.
    pub async fn digest(&self) -> Result<Option<String>, Error> {
        let threads = &self.shared.threads;
        let stored = threads.store.thread(&self.key).await?.and_then(|thread| thread.sandbox);
        let mut sandbox = stored.as_ref().and_then(|stored| threads.local(stored).ok());
        if let Some(id) = sandbox
            && let Err(weir_backend::Error::Unknown(_)) = threads.sandboxes.attach(id).await
        {
            sandbox = None;
        }
        Ok(Memory::read(&threads.store, &self.key, sandbox).await?.digest(&threads.limits))
    }
}
