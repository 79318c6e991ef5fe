//! This module manages a deployment's stored conversations and their sandboxes. It needs no model,
//! tool server or skill, so the reaper can run without them.
//!
//! A *deployment* is one installation among those that share a database. A *host* is one state
//! directory, and only it can reach the sandboxes that it created. The *reaper* is the job that
//! removes idle conversations.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_backend::{SandboxError, Sandboxes};
use weir_limits::Limits;
use weir_store::{ConversationKey, ConversationRecord, Placement, Store, host_id};

use crate::config::Config;
use crate::error::Error;
use crate::file_lock;
use crate::text::fingerprint;

// These tags on a sandbox give its conversation's key. They never change during the sandbox's life.
pub(crate) const DEPLOYMENT_TAG: &str = "weir.deployment";
pub(crate) const OWNER_TAG: &str = "weir.owner";
pub(crate) const CONVERSATION_TAG: &str = "weir.thread";

/// A handle that lists, removes and reaps one deployment's conversations. The crate exports it as
/// `Threads`.
pub struct ConversationManager {
    pub(crate) store: Store,
    pub(crate) sandboxes: Arc<dyn Sandboxes>,
    pub(crate) limits: Limits,
    pub(crate) deployment: String,
    /// The host id of this state directory.
    pub(crate) host: String,
    lock_dir: PathBuf,
}

impl ConversationManager {
    /// Opens the store. Only the `store` and `deployment` settings of `config` are used.
    pub async fn open(
        config: &Config,
        limits: &Limits,
        state_dir: &Path,
        sandboxes: Arc<dyn Sandboxes>,
    ) -> Result<Self, Error> {
        // A SQLite path in the operator file is relative to that file. The default database is in
        // the state directory.
        let url = config.store.as_deref();
        let names_sqlite_file = url.is_some_and(|url| url.starts_with("sqlite:"));
        let base_dir = if names_sqlite_file {
            config.directory()
        } else {
            state_dir.into()
        };
        Ok(Self {
            store: Store::open(url, &base_dir, limits).await?,
            sandboxes,
            limits: limits.clone(),
            deployment: config.deployment.clone(),
            host: host_id(state_dir)?,
            lock_dir: state_dir.join("locks"),
        })
    }

    /// Returns one page of conversations, ordered by owner and id. To get the next page, pass the
    /// key of the last one as `after`.
    pub async fn list(
        &self,
        after: Option<&ConversationKey>,
    ) -> Result<Vec<ConversationRecord>, Error> {
        Ok(self.store.conversations(&self.deployment, after).await?)
    }

    /// Deletes a conversation with its ledger and sandbox, and returns whether it existed.
    ///
    /// The record is deleted first, so the conversation disappears at once. If the sandbox then
    /// cannot be removed, it is left as an orphan for the reaper.
    pub async fn remove(&self, owner: &str, id: &str) -> Result<bool, Error> {
        let key = self.key(owner, id)?;
        let Some(record) = self.store.remove(&key).await? else {
            return Ok(false);
        };
        if let Some(placement) = &record.sandbox {
            self.kill_sandbox(self.local_id(placement)?).await?;
        }
        Ok(true)
    }

    /// Returns this host's id, which a conversation's record holds if its sandbox is here.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Waits for running queries to finish, and closes the store.
    pub async fn close(&self) {
        self.store.close().await;
    }

    /// Builds and validates the key of a conversation in this deployment.
    pub(crate) fn key(&self, owner: &str, id: &str) -> Result<ConversationKey, Error> {
        let key = ConversationKey {
            deployment: self.deployment.clone(),
            owner: owner.into(),
            id: id.into(),
        };
        self.store.validate_key(&key)?;
        Ok(key)
    }

    /// Returns the sandbox's id, and fails if it is on another host. Without this check, another
    /// host's sandbox would look like one that has been deleted.
    pub(crate) fn local_id<'a>(&self, placement: &'a Placement) -> Result<&'a str, Error> {
        if placement.host != self.host {
            return Err(Error::OtherHost(placement.host.clone()));
        }
        Ok(&placement.id)
    }

    /// Kills a sandbox and deletes its files. It is not an error if the sandbox is already gone.
    pub(crate) async fn kill_sandbox(&self, id: &str) -> Result<(), Error> {
        // A sandbox loses its tags as soon as its removal begins. If the removal is interrupted,
        // this marker tells the reaper that the remains are ours.
        let marker = self.removal_marker(id);
        if let Err(error) = file_lock::open_or_create(&marker) {
            // The removal goes ahead, because a full disk must not prevent the thing that would
            // free it.
            tracing::warn!(%error, "cannot mark a sandbox as being removed");
        }
        match self.sandboxes.kill(id).await {
            Ok(()) | Err(SandboxError::Unknown(_)) => {
                let _ = std::fs::remove_file(marker);
                Ok(())
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Returns the path of the file that exists while this deployment is removing the sandbox `id`.
    pub(crate) fn removal_marker(&self, id: &str) -> PathBuf {
        self.lock_file("removing", &[id])
    }

    /// Returns the path of the lock file with this `purpose`, for the object in this deployment
    /// that `names` identify.
    pub(crate) fn lock_file(&self, purpose: &str, names: &[&str]) -> PathBuf {
        let names = [self.deployment.as_str()]
            .into_iter()
            .chain(names.iter().copied());
        self.lock_dir.join(format!(
            "{}.{purpose}",
            fingerprint(names.map(str::as_bytes))
        ))
    }
}

/// Returns the tags for the sandbox of the conversation `key`.
pub(crate) fn sandbox_tags(key: &ConversationKey) -> BTreeMap<String, String> {
    let tags = [
        (DEPLOYMENT_TAG, &key.deployment),
        (OWNER_TAG, &key.owner),
        (CONVERSATION_TAG, &key.id),
    ];
    tags.into_iter()
        .map(|(name, value)| (name.into(), value.clone()))
        .collect()
}
