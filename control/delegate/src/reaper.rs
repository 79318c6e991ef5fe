//! This module is the reaper, which removes idle conversations and orphaned sandboxes.
//!
//! Idleness is a property of the conversation, and its sandbox is removed with it. A sandbox's own
//! age never counts against a conversation that is in use.
//!
//! A conversation is removed in two stages. It is first *claimed*, after which no turn can use it,
//! and then *retired*: its sandbox and its record are deleted. An *orphan* is a sandbox whose
//! conversation no longer exists.
//!
//! The module implements single passes, and has no timer: cron or Temporal starts them. Every step
//! is idempotent, so the next pass finishes whatever an interrupted pass left.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use weir_backend::{SandboxState, SandboxSummary};
use weir_limits::delegate::{REAPER_BATCH, REAPER_IDLE, SESSION_TIME};
use weir_store::{ConversationKey, ConversationRecord, StoreError};

use crate::config::ReaperConfig;
use crate::error::Error;
use crate::file_lock::FileLock;
use crate::manager::{CONVERSATION_TAG, ConversationManager, DEPLOYMENT_TAG, OWNER_TAG};

/// The outcome of one pass of the reaper.
#[derive(Debug)]
pub enum Pass {
    /// The reaper is not enabled, or `reaper.idle` is 0.
    Off,
    /// Another pass is running on this host, so this one was skipped.
    Overlapping,
    /// The pass ran. The list has each thing that it removed or failed to remove, or in a dry run
    /// would remove. One failure does not stop the rest.
    Done(Vec<(Reaped, Result<(), Error>)>),
}

/// Something that the reaper removes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reaped {
    /// An idle conversation, which the public API calls a thread, with its ledger and sandbox.
    Thread(ConversationKey),
    /// A sandbox that belongs to no conversation, given by its id.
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

/// The list that becomes [`Pass::Done`].
#[derive(Default)]
struct PassResults(Vec<(Reaped, Result<(), Error>)>);

impl PassResults {
    /// Records a removal or a failure. `Ok(false)` means that the target was left alone, which is
    /// not listed.
    fn record(&mut self, target: Reaped, removed: Result<bool, Error>) {
        match removed {
            Ok(false) => {}
            Ok(true) => self.0.push((target, Ok(()))),
            Err(error) => self.0.push((target, Err(error))),
        }
    }
}

impl ConversationManager {
    /// Makes one pass over this host's idle conversations and orphaned sandboxes.
    ///
    /// A dry run changes nothing. It works before the reaper is enabled, so that an operator can
    /// see what the first real pass would remove.
    pub async fn reap(
        &self,
        config: ReaperConfig,
        dry_run: bool,
        now: SystemTime,
    ) -> Result<Pass, Error> {
        let Some(cutoff) = self.idle_cutoff(config.enabled || dry_run, now) else {
            return Ok(Pass::Off);
        };
        let list_idle = self
            .store
            .idle_conversations(&self.deployment, cutoff, Some(&self.host));
        self.run_pass(list_idle, config, dry_run, now).await
    }

    /// Runs the first half of a sweep over many hosts: claims the idle conversations of all hosts,
    /// and retires those that have no sandbox.
    ///
    /// Earlier claims that still wait for their host do not count towards the batch.
    pub async fn claim_idle(&self, config: ReaperConfig, now: SystemTime) -> Result<Pass, Error> {
        let Some(cutoff) = self.idle_cutoff(config.enabled, now) else {
            return Ok(Pass::Off);
        };
        let mut results = PassResults::default();
        for record in self
            .store
            .unclaimed_conversations(&self.deployment, cutoff)
            .await?
        {
            if record.sandbox.is_none() {
                let removed = self.retire(&record, now).await;
                results.record(Reaped::Thread(record.key), removed);
            } else if let Err(error) = self.store.claim(&record, now).await {
                results.record(Reaped::Thread(record.key), Err(error.into()));
            }
        }
        Ok(Pass::Done(results.0))
    }

    /// Returns the ids of the hosts that have the sandbox of a claimed conversation.
    pub async fn hosts_with_claims(&self) -> Result<Vec<String>, Error> {
        Ok(self.store.hosts_with_claims(&self.deployment).await?)
    }

    /// Runs the second half of a sweep, which each host does for itself: one pass over its claimed
    /// conversations and orphaned sandboxes.
    pub async fn reap_claimed(&self, config: ReaperConfig, now: SystemTime) -> Result<Pass, Error> {
        if self.idle_cutoff(config.enabled, now).is_none() {
            return Ok(Pass::Off);
        }
        let list_claimed = self
            .store
            .claimed_conversations(&self.deployment, &self.host);
        let dry_run = false;
        self.run_pass(list_claimed, config, dry_run, now).await
    }

    /// Removes one of this host's conversations, with its sandbox. Returns `false` if it has been
    /// used since the `listed` snapshot was read.
    pub async fn retire(
        &self,
        listed: &ConversationRecord,
        now: SystemTime,
    ) -> Result<bool, Error> {
        let sandbox_id = match &listed.sandbox {
            Some(placement) => Some(self.local_id(placement)?),
            None => None,
        };
        if !self.store.claim(listed, now).await? {
            return Ok(false);
        }
        if let Some(id) = sandbox_id {
            self.kill_sandbox(id).await?;
        }
        // The record goes last, because it is how the next pass finds whatever this one leaves.
        self.store.retire(&listed.key).await?;
        Ok(true)
    }

    /// Returns the time before which a conversation's last use makes it idle, or `None` if the
    /// reaper is off.
    fn idle_cutoff(&self, enabled: bool, now: SystemTime) -> Option<SystemTime> {
        let max_idle = self.limits.time(REAPER_IDLE);
        if !enabled || max_idle.is_zero() {
            return None;
        }
        Some(now.checked_sub(max_idle).unwrap_or(UNIX_EPOCH))
    }

    /// Takes this host's reaper lock, retires the conversations that `list_conversations` then
    /// yields, and removes a batch of orphans.
    async fn run_pass(
        &self,
        list_conversations: impl Future<Output = Result<Vec<ConversationRecord>, StoreError>>,
        config: ReaperConfig,
        dry_run: bool,
        now: SystemTime,
    ) -> Result<Pass, Error> {
        let _lock = if dry_run {
            None
        } else {
            let Some(lock) = FileLock::try_exclusive(&self.lock_file("reaper", &[]))? else {
                return Ok(Pass::Overlapping);
            };
            Some(lock)
        };

        let mut results = PassResults::default();
        for record in list_conversations.await? {
            let removed = if dry_run {
                Ok(true)
            } else {
                self.retire(&record, now).await
            };
            results.record(Reaped::Thread(record.key), removed);
        }

        let max_results = results.0.len() + self.limits.size(REAPER_BATCH);
        for sandbox in self.sandboxes.list().await? {
            if results.0.len() == max_results {
                break;
            }
            let removed = match self.is_orphan(&sandbox, config, now).await {
                Ok(false) => continue,
                Ok(true) if dry_run => Ok(true),
                Ok(true) => self.kill_unless_running(&sandbox.id).await,
                Err(error) => Err(error),
            };
            results.record(Reaped::Orphan(sandbox.id), removed);
        }
        Ok(Pass::Done(results.0))
    }

    /// Returns whether a sandbox belongs to no conversation, and is this deployment's to remove.
    async fn is_orphan(
        &self,
        sandbox: &SandboxSummary,
        config: ReaperConfig,
        now: SystemTime,
    ) -> Result<bool, Error> {
        match sandbox.state {
            SandboxState::Running => return Ok(false),
            // A broken sandbox has lost its tags. Without our marker it may be anyone's, even a
            // live conversation's.
            SandboxState::Broken => return Ok(self.removal_marker(&sandbox.id).exists()),
            SandboxState::Suspended | SandboxState::Stopped => {}
        }

        let age = now.duration_since(sandbox.created).unwrap_or_default();
        let tag = |name| sandbox.spec.tags.get(name);
        match (tag(DEPLOYMENT_TAG), tag(OWNER_TAG), tag(CONVERSATION_TAG)) {
            // No deployment has tagged this sandbox, so it is removed only if the operator has
            // opted in.
            (None, ..) => Ok(config.untagged && age > self.limits.time(REAPER_IDLE)),
            (Some(deployment), Some(owner), Some(id)) if *deployment == self.deployment => {
                let key = ConversationKey {
                    deployment: deployment.clone(),
                    owner: owner.clone(),
                    id: id.clone(),
                };
                Ok(age > self.limits.time(SESSION_TIME)
                    && self.store.conversation(&key).await?.is_none())
            }
            // This sandbox is another deployment's, or its tags are incomplete.
            _ => Ok(false),
        }
    }

    /// Kills an orphan unless it has started running since it was listed, and returns whether it
    /// did.
    ///
    /// This narrows the race without closing it, which is acceptable for a sandbox that has no
    /// conversation.
    async fn kill_unless_running(&self, id: &str) -> Result<bool, Error> {
        // Attaching succeeds only if the sandbox is running.
        if self.sandboxes.attach(id).await.is_ok() {
            return Ok(false);
        }
        self.kill_sandbox(id).await?;
        Ok(true)
    }
}
