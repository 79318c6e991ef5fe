//! One turn's hold on its conversation's sandbox.
//!
//! The first process to need the sandbox owns it for its turn: it alone creates, resumes, suspends or kills it, and
//! writes its id. Any other is a step, which attaches and leaves it as it found it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Mutex;
use weir_backend::{Backend, Error as SandboxError, Spec, Start};
use weir_limits::Deadline;
use weir_limits::delegate::{ATTACH_WAIT, DELEGATION_TIME, SESSION_TIME};
use weir_limits::lock;
use weir_store::{Entry, Kind, Placement, StoreError, ThreadKey};

use crate::delegator::Shared;
use crate::lock::Lock;
use crate::{Conversation, Error, Threads, threads};

/// A file lock can't be awaited.
const POLL: Duration = Duration::from_millis(25);

pub(crate) struct Session {
    pub(crate) shared: Arc<Shared>,
    pub(crate) key: ThreadKey,
    pub(crate) may_delegate: bool,
    attach_only: bool,
    role: Mutex<Role>,
    notices: std::sync::Mutex<BTreeSet<String>>,
}

enum Role {
    /// It has not needed the sandbox, and has no reason to touch it or its stored id.
    Undecided,
    Owner {
        _lock: Lock,
        opened: Opened,
    },
    Step {
        _lock: Lock,
    },
    Ended,
}

#[derive(Clone)]
struct Opened {
    id: String,
    /// By this turn, so it holds no earlier turn's work.
    created: bool,
}

impl Session {
    pub(crate) fn new(conversation: &Conversation) -> Arc<Self> {
        let Conversation { shared, key, may_delegate, attach_only } = conversation.clone();
        let (role, notices) = (Mutex::new(Role::Undecided), Default::default());
        Arc::new(Self { shared, key, may_delegate, attach_only, role, notices })
    }

    /// The running sandbox. A task of its own opens it, so a caller that is cancelled strands nothing half made.
    pub(crate) async fn sandbox(self: &Arc<Self>) -> Result<Arc<dyn Backend>, Error> {
        if !self.may_delegate {
            return Err(Error::NotPermitted);
        }
        let session = self.clone();
        tokio::spawn(async move { session.open().await }).await.map_err(|_| Error::Ended)?
    }

    async fn open(&self) -> Result<Arc<dyn Backend>, Error> {
        let mut role = self.role.lock().await;
        let deadline = Deadline::total(&self.threads().limits, ATTACH_WAIT);
        loop {
            match &mut *role {
                Role::Ended => return Err(Error::Ended),
                Role::Step { .. } => return self.attach().await,
                // Again for each call: it may have suspended itself, crashed or been removed since the last.
                Role::Owner { opened, .. } => {
                    let (backend, created) = self.own().await?;
                    *opened = Opened { created: created || opened.created, id: backend.id().into() };
                    return Ok(backend);
                }
                Role::Undecided => {}
            }
            if !self.attach_only
                && let Some(lock) = Lock::alone(&self.lock_file("owner"))?
            {
                let (backend, created) = self.own().await?;
                *role = Role::Owner { _lock: lock, opened: Opened { id: backend.id().into(), created } };
                return Ok(backend);
            }
            if let Some(lock) = Lock::shared(&self.lock_file("steps"))? {
                match self.attach().await {
                    Ok(backend) => {
                        *role = Role::Step { _lock: lock };
                        return Ok(backend);
                    }
                    // The owner is in the middle of opening it.
                    Err(Error::NothingToAttach | Error::Sandbox(SandboxError::Unreachable { .. }))
                        if !self.attach_only => {}
                    Err(error) => return Err(error),
                }
            }
            let late = |limit| Error::Late { limit, waiting_for: "the process that holds this conversation".into() };
            deadline.run(tokio::time::sleep(POLL)).await.map_err(late)?;
        }
    }

    /// Resumes the stored sandbox, or makes one if there is none or it is gone for good. After any other failure the
    /// old one still exists, and a new id would leave it where nobody can reach it.
    async fn own(&self) -> Result<(Arc<dyn Backend>, bool), Error> {
        let threads = self.threads();
        if let Some(stored) = threads.store.touch(&self.key, SystemTime::now()).await?.sandbox {
            let (id, wanted) = (threads.local(&stored)?, self.spec()?);
            let connected = match threads.sandboxes.spec(id).await {
                Ok(made) if (made.backend, &made.policy) != (wanted.backend, &wanted.policy) => {
                    return Err(Error::OtherSpec);
                }
                Ok(_) | Err(SandboxError::Unknown(_)) => threads.sandboxes.connect(id).await,
                Err(error) => Err(error),
            };
            match connected {
                Ok(connected) => {
                    if connected.start == Start::Cold {
                        self.notify("the sandbox started cold: its files are whole, and its variables are gone".into());
                    }
                    return Ok((connected.backend, false));
                }
                Err(SandboxError::Unknown(_)) => {
                    threads.store.place(&self.key, None).await?;
                    self.notify(
                        "this conversation's sandbox is gone, with its files; a new one takes its place".into(),
                    );
                }
                Err(error) => return Err(error.into()),
            }
        }
        let backend = threads.sandboxes.create(&self.spec()?).await?;
        let placement = Placement { host: threads.host.clone(), id: backend.id().into() };
        if let Err(error) = threads.store.place(&self.key, Some(&placement)).await {
            threads.kill(backend.id()).await?;
            return Err(error.into());
        }
        Ok((backend, true))
    }

    /// Isolation is all that makes it safe to run a model's code unasked: no credentials, and no network but by a
    /// policy written for this.
    fn spec(&self) -> Result<Spec, Error> {
        let config = &self.shared.config;
        let absolute = |path: PathBuf| std::path::absolute(&path).map_err(Error::file(path));
        Ok(Spec {
            backend: config.backend,
            policy: config.policy.as_ref().map(|policy| absolute(config.directory().join(policy))).transpose()?,
            config: config.file.clone().map(absolute).transpose()?,
            credentials: false,
            suspend_after: Some(self.threads().limits.time(SESSION_TIME)),
            tags: threads::tags(&self.key),
            ..Spec::default()
        })
    }

    async fn attach(&self) -> Result<Arc<dyn Backend>, Error> {
        let threads = self.threads();
        if threads.store.thread(&self.key).await?.is_none() {
            return Err(Error::NothingToAttach);
        }
        let stored = threads.store.touch(&self.key, SystemTime::now()).await?.sandbox.ok_or(Error::NothingToAttach)?;
        threads.sandboxes.attach(threads.local(&stored)?).await.map_err(|error| match error {
            SandboxError::Unknown(_) | SandboxError::Suspended(_) => Error::NothingToAttach,
            error => error.into(),
        })
    }

    /// Suspends the sandbox with its memory, as the interpreter is a process. It is destroyed if nothing is to
    /// persist, or if the turn `failed` and had made it; one that was resumed holds the work of turns that did not.
    pub(crate) async fn finish(&self, failed: bool) -> Result<(), Error> {
        let mut role = self.role.lock().await;
        let Role::Owner { _lock, opened } = std::mem::replace(&mut *role, Role::Ended) else { return Ok(()) };
        let threads = self.threads();
        let _steps = Deadline::total(&threads.limits, DELEGATION_TIME).run(self.steps_gone()).await;
        if self.shared.config.persist && !(failed && opened.created) {
            match threads.sandboxes.suspend(&opened.id).await {
                Ok(()) => return unless_retired(threads.store.touch(&self.key, SystemTime::now()).await.map(drop)),
                Err(SandboxError::Unknown(_)) => {}
                Err(error) => return Err(error.into()),
            }
        } else {
            threads.kill(&opened.id).await?;
        }
        unless_retired(threads.store.place(&self.key, None).await)
    }

    /// Waits until no step is attached, and keeps new ones out.
    async fn steps_gone(&self) -> Result<Lock, Error> {
        loop {
            match Lock::alone(&self.lock_file("steps"))? {
                Some(lock) => return Ok(lock),
                None => tokio::time::sleep(POLL).await,
            }
        }
    }

    pub(crate) async fn is_step(&self) -> bool {
        matches!(*self.role.lock().await, Role::Step { .. })
    }

    pub(crate) async fn record(
        &self,
        kind: Kind,
        sandbox: &str,
        subject: &str,
        detail: String,
    ) -> Result<Entry, Error> {
        let entry = Entry { kind, sandbox: sandbox.into(), subject: subject.into(), detail };
        self.threads().store.record(&self.key, &entry).await?;
        Ok(entry)
    }

    pub(crate) fn notify(&self, notice: String) {
        lock(&self.notices).insert(notice);
    }

    pub(crate) fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut *lock(&self.notices)).into_iter().collect()
    }

    pub(crate) fn threads(&self) -> &Threads {
        &self.shared.threads
    }

    fn lock_file(&self, purpose: &str) -> PathBuf {
        self.threads().lock_file(purpose, &[&self.key.owner, &self.key.id])
    }
}

/// A conversation that was removed during its turn leaves nothing to write to.
fn unless_retired(outcome: Result<(), StoreError>) -> Result<(), Error> {
    match outcome {
        Ok(()) | Err(StoreError::Retired) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
