//! This module manages a conversation's sandbox during one turn, when several processes may be
//! using it.
//!
//! The first process that needs the sandbox becomes its *owner* for its turn. Only the owner
//! creates, resumes, suspends or kills the sandbox, and stores its id. Any other process is a
//! *step*, which attaches to the running sandbox and leaves it running.
//!
//! Two file locks for each conversation enforce this. The owner holds the `owner` lock exclusively.
//! Steps share the `steps` lock, which the owner takes exclusively before it suspends the sandbox.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Mutex;
use weir_backend::{Sandbox, SandboxError, SandboxSpec, StartKind};
use weir_limits::delegate::{ATTACH_WAIT, DELEGATION_TIME, SESSION_TIME};
use weir_limits::{Deadline, Limits, lock};
use weir_store::{ConversationKey, LedgerEntry, LedgerKind, Placement, Store, StoreError};

use crate::error::Error;
use crate::file_lock::FileLock;
use crate::manager::sandbox_tags;
use crate::state::DelegatorState;

/// A file lock cannot be awaited, so it is polled at this interval.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// The sandbox id of a ledger entry that applies to the whole conversation, and so outlives any one
/// sandbox.
pub(crate) const ANY_SANDBOX: &str = "";

/// The permissions that a caller has on a conversation's sandbox.
#[derive(Clone, Copy)]
pub(crate) struct SandboxAccess {
    /// Whether the caller may use a sandbox at all.
    pub(crate) allowed: bool,
    /// Whether the caller may only be a step, and never the owner.
    pub(crate) attach_only: bool,
}

/// The way in which a turn ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TurnOutcome {
    Succeeded,
    Failed,
}

/// The state that all the calls of one turn share.
pub(crate) struct TurnContext {
    pub(crate) state: Arc<DelegatorState>,
    pub(crate) key: ConversationKey,
    pub(crate) access: SandboxAccess,
    role: Mutex<TurnRole>,
    notices: std::sync::Mutex<BTreeSet<String>>,
}

enum TurnRole {
    /// The turn has not needed the sandbox yet, so it touches neither the sandbox nor its stored
    /// id.
    Undecided,
    Owner {
        _lock: FileLock,
        sandbox_id: String,
        /// Whether this turn created the sandbox, which then holds no earlier turn's work.
        created: bool,
    },
    Step {
        _lock: FileLock,
    },
    Ended,
}

/// A sandbox that its owner has made sure is running.
struct OwnedSandbox {
    sandbox: Arc<dyn Sandbox>,
    /// Whether the sandbox was just created, and not resumed.
    created: bool,
}

impl TurnContext {
    pub(crate) fn new(
        state: Arc<DelegatorState>,
        key: ConversationKey,
        access: SandboxAccess,
    ) -> Self {
        Self {
            state,
            key,
            access,
            role: Mutex::new(TurnRole::Undecided),
            notices: Default::default(),
        }
    }

    /// Returns the running sandbox, and opens it first if necessary.
    pub(crate) async fn sandbox(self: &Arc<Self>) -> Result<Arc<dyn Sandbox>, Error> {
        if !self.access.allowed {
            return Err(Error::NotPermitted);
        }
        // A separate task opens the sandbox, so that cancelling the caller cannot leave one half
        // created.
        let context = Arc::clone(self);
        tokio::spawn(async move { context.open().await })
            .await
            .map_err(|_| Error::Ended)?
    }

    async fn open(&self) -> Result<Arc<dyn Sandbox>, Error> {
        let mut role = self.role.lock().await;
        match &mut *role {
            TurnRole::Ended => Err(Error::Ended),
            TurnRole::Step { .. } => self.attach().await,
            // The owner checks on every call, because the sandbox may have suspended itself,
            // crashed or been removed since the last.
            TurnRole::Owner {
                sandbox_id,
                created,
                ..
            } => {
                let owned = self.resume_or_create().await?;
                *sandbox_id = owned.sandbox.id().into();
                *created |= owned.created;
                Ok(owned.sandbox)
            }
            TurnRole::Undecided => self.take_role(&mut role).await,
        }
    }

    /// Becomes the owner if nobody else is, and otherwise a step. Waits for at most
    /// `delegate.attach_wait` while neither is possible.
    async fn take_role(&self, role: &mut TurnRole) -> Result<Arc<dyn Sandbox>, Error> {
        let deadline = Deadline::total(self.limits(), ATTACH_WAIT);
        loop {
            if !self.access.attach_only
                && let Some(lock) = FileLock::try_exclusive(&self.lock_file("owner"))?
            {
                let OwnedSandbox { sandbox, created } = self.resume_or_create().await?;
                *role = TurnRole::Owner {
                    _lock: lock,
                    sandbox_id: sandbox.id().into(),
                    created,
                };
                return Ok(sandbox);
            }

            if let Some(lock) = FileLock::try_shared(&self.lock_file("steps"))? {
                match self.attach().await {
                    Ok(sandbox) => {
                        *role = TurnRole::Step { _lock: lock };
                        return Ok(sandbox);
                    }
                    // The owner is still opening the sandbox.
                    Err(
                        Error::NothingToAttach | Error::Sandbox(SandboxError::Unreachable { .. }),
                    ) if !self.access.attach_only => {}
                    Err(error) => return Err(error),
                }
            }

            if let Err(limit) = deadline.run(tokio::time::sleep(LOCK_POLL_INTERVAL)).await {
                return Err(Error::Late {
                    limit,
                    waiting_for: "the process that holds this conversation".into(),
                });
            }
        }
    }

    /// Resumes the stored sandbox, or creates one if there is none or it no longer exists.
    ///
    /// Any other failure to resume is an error. The old sandbox still exists then, and storing a
    /// new id would make it unreachable.
    async fn resume_or_create(&self) -> Result<OwnedSandbox, Error> {
        if let Some(placement) = self
            .store()
            .touch(&self.key, SystemTime::now())
            .await?
            .sandbox
        {
            match self.resume(&placement).await {
                Ok(sandbox) => {
                    return Ok(OwnedSandbox {
                        sandbox,
                        created: false,
                    });
                }
                Err(Error::Sandbox(SandboxError::Unknown(_))) => {
                    self.store().set_sandbox(&self.key, None).await?;
                    self.notify(
                        "this conversation's sandbox is gone, with its files; \
                         a new one takes its place",
                    );
                }
                Err(error) => return Err(error),
            }
        }
        Ok(OwnedSandbox {
            sandbox: self.create().await?,
            created: true,
        })
    }

    /// Resumes a sandbox, unless it was created with a different backend or policy from the
    /// configured ones.
    async fn resume(&self, placement: &Placement) -> Result<Arc<dyn Sandbox>, Error> {
        let conversations = &self.state.conversations;
        let id = conversations.local_id(placement)?;
        let configured = self.sandbox_spec()?;
        match conversations.sandboxes.spec(id).await {
            Ok(actual)
                if actual.backend != configured.backend || actual.policy != configured.policy =>
            {
                return Err(Error::OtherSpec);
            }
            // Only `connect` is trusted to say that a sandbox no longer exists.
            Ok(_) | Err(SandboxError::Unknown(_)) => {}
            Err(error) => return Err(error.into()),
        }

        let connected = conversations.sandboxes.connect(id).await?;
        if connected.start == StartKind::Cold {
            self.notify(
                "the sandbox started cold: its files are whole, and its variables are gone",
            );
        }
        let sandbox = connected.backend;
        Ok(sandbox)
    }

    /// Creates a sandbox and stores its id. If the id cannot be stored, the sandbox is killed
    /// again.
    async fn create(&self) -> Result<Arc<dyn Sandbox>, Error> {
        let conversations = &self.state.conversations;
        let sandbox = conversations
            .sandboxes
            .create(&self.sandbox_spec()?)
            .await?;
        let placement = Placement {
            host: conversations.host.clone(),
            id: sandbox.id().into(),
        };
        if let Err(error) = self.store().set_sandbox(&self.key, Some(&placement)).await {
            conversations.kill_sandbox(sandbox.id()).await?;
            return Err(error.into());
        }
        Ok(sandbox)
    }

    /// Returns the specification of this conversation's sandbox.
    ///
    /// A model's code runs without confirmation, which only isolation makes safe. So the sandbox
    /// gets no credentials, and no network except through a policy written for it.
    fn sandbox_spec(&self) -> Result<SandboxSpec, Error> {
        let config = &self.state.config;
        let mut spec = SandboxSpec {
            backend: config.backend,
            credentials: false,
            suspend_after: Some(self.limits().time(SESSION_TIME)),
            tags: sandbox_tags(&self.key),
            ..SandboxSpec::default()
        };
        let absolute = |path: PathBuf| std::path::absolute(&path).map_err(Error::file(path));
        if let Some(policy) = &config.policy {
            spec.policy = Some(absolute(config.directory().join(policy))?);
        }
        if let Some(file) = &config.file {
            spec.config = Some(absolute(file.clone())?);
        }
        Ok(spec)
    }

    /// Joins the sandbox if it is running, without starting or resuming it.
    async fn attach(&self) -> Result<Arc<dyn Sandbox>, Error> {
        if self.store().conversation(&self.key).await?.is_none() {
            return Err(Error::NothingToAttach);
        }
        let record = self.store().touch(&self.key, SystemTime::now()).await?;
        let placement = record.sandbox.ok_or(Error::NothingToAttach)?;

        let conversations = &self.state.conversations;
        match conversations
            .sandboxes
            .attach(conversations.local_id(&placement)?)
            .await
        {
            Ok(sandbox) => Ok(sandbox),
            Err(SandboxError::Unknown(_) | SandboxError::Suspended(_)) => {
                Err(Error::NothingToAttach)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Ends the turn. An owner waits for its steps, and then suspends the sandbox with its memory,
    /// which keeps the interpreter's variables.
    ///
    /// The sandbox is destroyed instead if `persist` is off, or if the turn created it and then
    /// failed. A resumed sandbox survives a failed turn, because it holds earlier turns' work.
    pub(crate) async fn finish(&self, outcome: TurnOutcome) -> Result<(), Error> {
        let mut role = self.role.lock().await;
        let TurnRole::Owner {
            _lock,
            sandbox_id,
            created,
        } = std::mem::replace(&mut *role, TurnRole::Ended)
        else {
            return Ok(());
        };
        // If the steps take too long, the owner goes ahead without the lock.
        let _steps_lock = Deadline::total(self.limits(), DELEGATION_TIME)
            .run(self.wait_for_steps())
            .await;

        let conversations = &self.state.conversations;
        let must_destroy =
            !self.state.config.persist || (created && outcome == TurnOutcome::Failed);
        if must_destroy {
            conversations.kill_sandbox(&sandbox_id).await?;
            return ignore_retired(self.store().set_sandbox(&self.key, None).await);
        }
        match conversations.sandboxes.suspend(&sandbox_id).await {
            Ok(()) => ignore_retired(self.store().touch(&self.key, SystemTime::now()).await),
            Err(SandboxError::Unknown(_)) => {
                ignore_retired(self.store().set_sandbox(&self.key, None).await)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Waits until no step is attached, and returns the lock that keeps new steps out.
    async fn wait_for_steps(&self) -> Result<FileLock, Error> {
        loop {
            if let Some(lock) = FileLock::try_exclusive(&self.lock_file("steps"))? {
                return Ok(lock);
            }
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        }
    }

    /// Returns whether this turn is attached to a sandbox that another turn owns.
    pub(crate) async fn is_step(&self) -> bool {
        matches!(*self.role.lock().await, TurnRole::Step { .. })
    }

    /// Adds an entry to the conversation's ledger, which is its record of earlier work, and returns
    /// the entry.
    pub(crate) async fn append_to_ledger(
        &self,
        kind: LedgerKind,
        sandbox_id: &str,
        subject: &str,
        detail: String,
    ) -> Result<LedgerEntry, Error> {
        let entry = LedgerEntry {
            kind,
            sandbox: sandbox_id.into(),
            subject: subject.into(),
            detail,
        };
        self.store().append_to_ledger(&self.key, &entry).await?;
        Ok(entry)
    }

    /// Queues a message for the turn's caller. Duplicates are merged.
    pub(crate) fn notify(&self, notice: impl Into<String>) {
        lock(&self.notices).insert(notice.into());
    }

    pub(crate) fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut *lock(&self.notices))
            .into_iter()
            .collect()
    }

    pub(crate) fn limits(&self) -> &Limits {
        self.state.limits()
    }

    pub(crate) fn store(&self) -> &Store {
        &self.state.conversations.store
    }

    fn lock_file(&self, purpose: &str) -> PathBuf {
        // `key.owner` is the conversation's user, and not the process that owns the turn.
        self.state
            .conversations
            .lock_file(purpose, &[&self.key.owner, &self.key.id])
    }
}

/// Treats a write to a missing record as a success. A conversation may be removed during its own
/// turn.
fn ignore_retired<T>(result: Result<T, StoreError>) -> Result<(), Error> {
    match result {
        Ok(_) | Err(StoreError::Retired) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
