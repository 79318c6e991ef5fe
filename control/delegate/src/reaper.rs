//! Retiring conversations that nobody has come back to. The conversation is what is reaped, and its sandbox goes with
//! it: a sandbox's own age never counts against a conversation that is alive.
//!
//! This is one pass, and has no timer. Every step can be taken twice, so whatever a pass leaves, the next finishes.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use weir_backend::{SandboxState, SandboxSummary};
use weir_limits::delegate::{REAPER_BATCH, REAPER_IDLE, SESSION_TIME};
use weir_store::{ConversationKey, ConversationRecord, StoreError};

use crate::file_lock::FileLock;
use crate::manager::{CONVERSATION_TAG, DEPLOYMENT_TAG, OWNER_TAG};
use crate::{Error, ReaperConfig, Threads};

/// How a pass of the reaper went.
#[derive(Debug)]
pub enum Pass {
    /// It is not enabled, or `reaper.idle` is 0.
    Off,
    /// Another pass is under way, and this one was skipped.
    Overlapping,
    /// What it removed, or would remove. A failure with one did not stop the rest.
    Done(Vec<(Reaped, Result<(), Error>)>),
}

/// Something that the reaper removes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reaped {
    /// An idle conversation, with its ledger and sandbox.
    Thread(ConversationKey),
    /// A sandbox that belongs to no conversation.
    Orphan(String),
}

impl fmt::Display for Reaped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Thread(key) => write!(f, "the conversation {:?} of {:?}", key.id, key.owner),
            Self::Orphan(id) => write!(f, "the orphaned sandbox {id}"),
        }
    }
}

impl Threads {
    /// One pass over this host's idle conversations and orphaned sandboxes. A dry run changes nothing, and works
    /// before the reaper is enabled: the first real pass takes everything that is already past `reaper.idle`.
    pub async fn reap(&self, config: ReaperConfig, dry_run: bool, now: SystemTime) -> Result<Pass, Error> {
        let Some(cutoff) = self.cutoff(config.enabled || dry_run, now) else { return Ok(Pass::Off) };
        self.run_pass(self.store.idle_conversations(&self.deployment, cutoff, Some(&self.host)), config, dry_run, now)
            .await
    }

    /// The first half of a sweep over many hosts: claims the idle conversations of them all, and retires those that
    /// have no sandbox. Claims that wait for their host take no place in the batch.
    pub async fn claim_idle(&self, config: ReaperConfig, now: SystemTime) -> Result<Pass, Error> {
        let Some(cutoff) = self.cutoff(config.enabled, now) else { return Ok(Pass::Off) };
        let mut done = Vec::new();
        for conversation in self.store.unclaimed_conversations(&self.deployment, cutoff).await? {
            let outcome = match conversation.sandbox {
                Some(_) => self.store.claim(&conversation, now).await.map(|_| false).map_err(Error::from),
                None => self.retire(&conversation, now).await,
            };
            done.extend(pass_entry(Reaped::Thread(conversation.key), outcome));
        }
        Ok(Pass::Done(done))
    }

    /// The hosts that have a claimed conversation's sandbox.
    pub async fn hosts_with_claims(&self) -> Result<Vec<String>, Error> {
        Ok(self.store.hosts_with_claims(&self.deployment).await?)
    }

    /// The second half, on each host: one pass over its claimed conversations and its orphaned sandboxes.
    pub async fn reap_claimed(&self, config: ReaperConfig, now: SystemTime) -> Result<Pass, Error> {
        if self.cutoff(config.enabled, now).is_none() {
            return Ok(Pass::Off);
        }
        self.run_pass(self.store.claimed_conversations(&self.deployment, &self.host), config, false, now).await
    }

    /// `None` if the reaper is off.
    fn cutoff(&self, enabled: bool, now: SystemTime) -> Option<SystemTime> {
        let idle = self.limits.time(REAPER_IDLE);
        (enabled && !idle.is_zero()).then(|| now.checked_sub(idle).unwrap_or(UNIX_EPOCH))
    }

    async fn run_pass(
        &self,
        listing: impl Future<Output = Result<Vec<ConversationRecord>, StoreError>>,
        config: ReaperConfig,
        dry_run: bool,
        now: SystemTime,
    ) -> Result<Pass, Error> {
        let lock = if dry_run { None } else { FileLock::try_exclusive(&self.lock_file("reaper", &[]))? };
        if lock.is_none() && !dry_run {
            return Ok(Pass::Overlapping);
        }
        let mut done = Vec::new();
        for conversation in listing.await? {
            let outcome = if dry_run { Ok(true) } else { self.retire(&conversation, now).await };
            done.extend(pass_entry(Reaped::Thread(conversation.key), outcome));
        }
        let threads = done.len();
        for sandbox in self.sandboxes.list().await? {
            if done.len() - threads == self.limits.size(REAPER_BATCH) {
                break;
            }
            let outcome = match self.is_orphan(&sandbox, config, now).await {
                Ok(true) if !dry_run => self.kill_unless_running(&sandbox.id).await,
                outcome => outcome,
            };
            done.extend(pass_entry(Reaped::Orphan(sandbox.id), outcome));
        }
        Ok(Pass::Done(done))
    }

    /// Retires a conversation of this host as it was `listed`, unless its user has come back since. The record goes
    /// last: it is the only thing by which the next pass can find what this one left.
    pub async fn retire(&self, listed: &ConversationRecord, now: SystemTime) -> Result<bool, Error> {
        let sandbox = listed.sandbox.as_ref().map(|sandbox| self.local_id(sandbox)).transpose()?;
        if !self.store.claim(listed, now).await? {
            return Ok(false);
        }
        if let Some(id) = sandbox {
            self.kill(id).await?;
        }
        self.store.retire(&listed.key).await?;
        Ok(true)
    }

    async fn is_orphan(&self, sandbox: &SandboxSummary, config: ReaperConfig, now: SystemTime) -> Result<bool, Error> {
        let (age, tag) = (now.duration_since(sandbox.created).unwrap_or_default(), |name| sandbox.spec.tags.get(name));
        match sandbox.state {
            SandboxState::Running => return Ok(false),
            // It has lost its tags, so without our mark it may be anyone's, even a live conversation's.
            SandboxState::Broken => return Ok(self.removal_marker(&sandbox.id).exists()),
            SandboxState::Suspended | SandboxState::Stopped => {}
        }
        match (tag(DEPLOYMENT_TAG), tag(OWNER_TAG), tag(CONVERSATION_TAG)) {
            (None, ..) => Ok(config.untagged && age > self.limits.time(REAPER_IDLE)),
            (Some(deployment), Some(owner), Some(id)) if *deployment == self.deployment => {
                let key = ConversationKey { deployment: deployment.clone(), owner: owner.clone(), id: id.clone() };
                Ok(age > self.limits.time(SESSION_TIME) && self.store.conversation(&key).await?.is_none())
            }
            _ => Ok(false),
        }
    }

    /// Looks again just before. That narrows the race and does not close it, which a sandbox with no conversation
    /// can afford.
    async fn kill_unless_running(&self, id: &str) -> Result<bool, Error> {
        if self.sandboxes.attach(id).await.is_ok() {
            return Ok(false);
        }
        self.kill(id).await.map(|()| true)
    }
}

fn pass_entry(what: Reaped, outcome: Result<bool, Error>) -> Option<(Reaped, Result<(), Error>)> {
    (!matches!(outcome, Ok(false))).then(|| (what, outcome.map(drop)))
}
