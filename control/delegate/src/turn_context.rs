//! One turn's hold on its conversation's sandbox.
//!
//! The first process to need the sandbox owns it for its turn: it alone creates, resumes, suspends or kills it, and
//! writes its id. Any other is a step, which attaches and leaves it as it found it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Mutex;
use weir_backend::{Sandbox, SandboxError, SandboxSpec, StartKind};
use weir_limits::Deadline;
use weir_limits::delegate::{ATTACH_WAIT, DELEGATION_TIME, SESSION_TIME};
use weir_limits::lock;
use weir_store::{ConversationKey, LedgerEntry, LedgerKind, Placement, StoreError};

use crate::delegator::DelegatorState;
use crate::file_lock::FileLock;
use crate::{Conversation, Error, Threads, manager};

/// A file lock can't be awaited.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(25);

pub(crate) struct TurnContext {
    pub(crate) state: Arc<DelegatorState>,
    pub(crate) key: ConversationKey,
    pub(crate) may_delegate: bool,
    attach_only: bool,
    role: Mutex<TurnRole>,
    notices: std::sync::Mutex<BTreeSet<String>>,
}

enum TurnRole {
    /// It has not needed the sandbox, and has no reason to touch it or its stored id.
    Undecided,
    Owner {
        _lock: FileLock,
        opened: OwnedSandbox,
    },
    Step {
        _lock: FileLock,
    },
    Ended,
}

#[derive(Clone)]
struct OwnedSandbox {
    id: String,
    /// By this turn, so it holds no earlier turn's work.
    created: bool,
}

impl TurnContext {
    pub(crate) fn new(conversation: &Conversation) -> Arc<Self> {
        let Conversation { state: shared, key, may_delegate, attach_only } = conversation.clone();
        let (role, notices) = (Mutex::new(TurnRole::Undecided), Default::default());
        Arc::new(Self { state: shared, key, may_delegate, attach_only, role, notices })
    }

    /// The running sandbox. A task of its own opens it, so a caller that is cancelled strands nothing half made.
    pub(crate) async fn sandbox(self: &Arc<Self>) -> Result<Arc<dyn Sandbox>, Error> {
        if !self.may_delegate {
            return Err(Error::NotPermitted);
        }
        let context = self.clone();
        tokio::spawn(async move { context.open().await }).await.map_err(|_| Error::Ended)?
    }

    async fn open(&self) -> Result<Arc<dyn Sandbox>, Error> {
        let mut role = self.role.lock().await;
        let deadline = Deadline::total(&self.conversations().limits, ATTACH_WAIT);
        loop {
            match &mut *role {
                TurnRole::Ended => return Err(Error::Ended),
                TurnRole::Step { .. } => return self.attach().await,
                // Again for each call: it may have suspended itself, crashed or been removed since the last.
                TurnRole::Owner { opened, .. } => {
                    let (backend, created) = self.resume_or_create().await?;
                    *opened = OwnedSandbox { created: created || opened.created, id: backend.id().into() };
                    return Ok(backend);
                }
                TurnRole::Undecided => {}
            }
            if !self.attach_only
                && let Some(lock) = FileLock::try_exclusive(&self.lock_file("owner"))?
            {
                let (backend, created) = self.resume_or_create().await?;
                *role = TurnRole::Owner { _lock: lock, opened: OwnedSandbox { id: backend.id().into(), created } };
                return Ok(backend);
            }
            if let Some(lock) = FileLock::try_shared(&self.lock_file("steps"))? {
                match self.attach().await {
                    Ok(backend) => {
                        *role = TurnRole::Step { _lock: lock };
                        return Ok(backend);
                    }
                    // The owner is in the middle of opening it.
                    Err(Error::NothingToAttach | Error::Sandbox(SandboxError::Unreachable { .. }))
                        if !self.attach_only => {}
                    Err(error) => return Err(error),
                }
            }
            let late = |limit| Error::Late { limit, waiting_for: "the process that holds this conversation".into() };
            deadline.run(tokio::time::sleep(LOCK_POLL_INTERVAL)).await.map_err(late)?;
        }
    }

    /// Resumes the stored sandbox, or makes one if there is none or it is gone for good. After any other failure the
    /// old one still exists, and a new id would leave it where nobody can reach it.
    async fn resume_or_create(&self) -> Result<(Arc<dyn Sandbox>, bool), Error> {
        let conversations = self.conversations();
        if let Some(stored) = conversations.store.touch(&self.key, SystemTime::now()).await?.sandbox {
            let (id, wanted) = (conversations.local_id(&stored)?, self.spec()?);
            let connected = match conversations.sandboxes.spec(id).await {
                Ok(made) if (made.backend, &made.policy) != (wanted.backend, &wanted.policy) => {
                    return Err(Error::OtherSpec);
                }
                Ok(_) | Err(SandboxError::Unknown(_)) => conversations.sandboxes.connect(id).await,
                Err(error) => Err(error),
            };
            match connected {
                Ok(connected) => {
                    if connected.start == StartKind::Cold {
                        self.notify("the sandbox started cold: its files are whole, and its variables are gone".into());
                    }
                    return Ok((connected.backend, false));
                }
                Err(SandboxError::Unknown(_)) => {
                    conversations.store.set_sandbox(&self.key, None).await?;
                    self.notify(
                        "this conversation's sandbox is gone, with its files; a new one takes its place".into(),
                    );
                }
                Err(error) => return Err(error.into()),
            }
        }
        let backend = conversations.sandboxes.create(&self.spec()?).await?;
        let placement = Placement { host: conversations.host.clone(), id: backend.id().into() };
        if let Err(error) = conversations.store.set_sandbox(&self.key, Some(&placement)).await {
            conversations.kill(backend.id()).await?;
            return Err(error.into());
        }
        Ok((backend, true))
    }

    /// Isolation is all that makes it safe to run a model's code unasked: no credentials, and no network but by a
    /// policy written for this.
    fn spec(&self) -> Result<SandboxSpec, Error> {
        let config = &self.state.config;
        let absolute = |path: PathBuf| std::path::absolute(&path).map_err(Error::file(path));
        Ok(SandboxSpec {
            backend: config.backend,
            policy: config.policy.as_ref().map(|policy| absolute(config.directory().join(policy))).transpose()?,
            config: config.file.clone().map(absolute).transpose()?,
            credentials: false,
            suspend_after: Some(self.conversations().limits.time(SESSION_TIME)),
            tags: manager::sandbox_tags(&self.key),
            ..SandboxSpec::default()
        })
    }

    async fn attach(&self) -> Result<Arc<dyn Sandbox>, Error> {
        let conversations = self.conversations();
        if conversations.store.conversation(&self.key).await?.is_none() {
            return Err(Error::NothingToAttach);
        }
        let stored =
            conversations.store.touch(&self.key, SystemTime::now()).await?.sandbox.ok_or(Error::NothingToAttach)?;
        conversations.sandboxes.attach(conversations.local_id(&stored)?).await.map_err(|error| match error {
            SandboxError::Unknown(_) | SandboxError::Suspended(_) => Error::NothingToAttach,
            error => error.into(),
        })
    }

    /// Suspends the sandbox with its memory, as the interpreter is a process. It is destroyed if nothing is to
    /// persist, or if the turn `failed` and had made it; one that was resumed holds the work of turns that did not.
    pub(crate) async fn finish(&self, failed: bool) -> Result<(), Error> {
        let mut role = self.role.lock().await;
        let TurnRole::Owner { _lock, opened } = std::mem::replace(&mut *role, TurnRole::Ended) else { return Ok(()) };
        let conversations = self.conversations();
        let _steps = Deadline::total(&conversations.limits, DELEGATION_TIME).run(self.wait_for_steps()).await;
        if self.state.config.persist && !(failed && opened.created) {
            match conversations.sandboxes.suspend(&opened.id).await {
                Ok(()) => {
                    return ignore_retired(conversations.store.touch(&self.key, SystemTime::now()).await.map(drop));
                }
                Err(SandboxError::Unknown(_)) => {}
                Err(error) => return Err(error.into()),
            }
        } else {
            conversations.kill(&opened.id).await?;
        }
        ignore_retired(conversations.store.set_sandbox(&self.key, None).await)
    }

    /// Waits until no step is attached, and keeps new ones out.
    async fn wait_for_steps(&self) -> Result<FileLock, Error> {
        loop {
            match FileLock::try_exclusive(&self.lock_file("steps"))? {
                Some(lock) => return Ok(lock),
                None => tokio::time::sleep(LOCK_POLL_INTERVAL).await,
            }
        }
    }

    pub(crate) async fn is_step(&self) -> bool {
        matches!(*self.role.lock().await, TurnRole::Step { .. })
    }

    pub(crate) async fn record(
        &self,
        kind: LedgerKind,
        sandbox: &str,
        subject: &str,
        detail: String,
    ) -> Result<LedgerEntry, Error> {
        let entry = LedgerEntry { kind, sandbox: sandbox.into(), subject: subject.into(), detail };
        self.conversations().store.append_to_ledger(&self.key, &entry).await?;
        Ok(entry)
    }

    pub(crate) fn notify(&self, notice: String) {
        lock(&self.notices).insert(notice);
    }

    pub(crate) fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut *lock(&self.notices)).into_iter().collect()
    }

    pub(crate) fn conversations(&self) -> &Threads {
        &self.state.conversations
    }

    fn lock_file(&self, purpose: &str) -> PathBuf {
        self.conversations().lock_file(purpose, &[&self.key.owner, &self.key.id])
    }
}

/// A conversation that was removed during its turn leaves nothing to write to.
fn ignore_retired(outcome: Result<(), StoreError>) -> Result<(), Error> {
    match outcome {
        Ok(()) | Err(StoreError::Retired) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
