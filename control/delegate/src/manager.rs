//! A deployment's conversations and their sandboxes, apart from any model or tool.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_backend::Sandboxes;
use weir_limits::Limits;
use weir_store::{ConversationKey, ConversationRecord, Placement, Store, host_id};

use crate::text::fingerprint;
use crate::{Config, Error, file_lock};

/// The tags on a sandbox. They say only what is true for its whole life.
pub(crate) const DEPLOYMENT_TAG: &str = "weir.deployment";
pub(crate) const OWNER_TAG: &str = "weir.owner";
pub(crate) const CONVERSATION_TAG: &str = "weir.thread";

/// Lists, removes and reaps conversations.
pub struct Threads {
    pub(crate) store: Store,
    pub(crate) sandboxes: Arc<dyn Sandboxes>,
    pub(crate) limits: Limits,
    pub(crate) deployment: String,
    pub(crate) host: String,
    locks: PathBuf,
}

impl Threads {
    /// Of `config`, only `store` and `deployment` matter here.
    pub async fn open(
        config: &Config,
        limits: &Limits,
        state_dir: &Path,
        sandboxes: Arc<dyn Sandboxes>,
    ) -> Result<Self, Error> {
        let file = config.store.as_deref().and_then(|url| url.strip_prefix("sqlite:"));
        let base = if file.is_some() { config.directory() } else { state_dir.into() };
        Ok(Self {
            store: Store::open(config.store.as_deref(), &base, limits).await?,
            sandboxes,
            limits: limits.clone(),
            deployment: config.deployment.clone(),
            host: host_id(state_dir)?,
            locks: state_dir.join("locks"),
        })
    }

    /// One page of them, by owner and id. The next starts after the last of this one.
    pub async fn list(&self, after: Option<&ConversationKey>) -> Result<Vec<ConversationRecord>, Error> {
        Ok(self.store.conversations(&self.deployment, after).await?)
    }

    /// Deletes a conversation with its ledger and sandbox, and says whether there was one. The record goes first, so
    /// it is gone at once; a sandbox that then can't be removed is an orphan, which the reaper finds.
    pub async fn remove(&self, owner: &str, id: &str) -> Result<bool, Error> {
        let key = self.key(owner, id)?;
        let Some(conversation) = self.store.remove(&key).await? else { return Ok(false) };
        if let Some(sandbox) = &conversation.sandbox {
            self.kill(self.local_id(sandbox)?).await?;
        }
        Ok(true)
    }

    /// The name by which a thread's record says that its sandbox is here.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Waits for queries under way, and closes the store.
    pub async fn close(&self) {
        self.store.close().await;
    }

    pub(crate) fn key(&self, owner: &str, id: &str) -> Result<ConversationKey, Error> {
        let key = ConversationKey { deployment: self.deployment.clone(), owner: owner.into(), id: id.into() };
        self.store.validate_key(&key)?;
        Ok(key)
    }

    /// The sandbox's id here. Another host's would be unknown here, and be taken for one that is gone.
    pub(crate) fn local_id<'a>(&self, sandbox: &'a Placement) -> Result<&'a str, Error> {
        if sandbox.host == self.host { Ok(&sandbox.id) } else { Err(Error::OtherHost(sandbox.host.clone())) }
    }

    /// One that is already gone counts as killed. A sandbox loses its tags as soon as its removal begins, so a mark
    /// says meanwhile that it was ours, and lets the reaper finish a removal that was cut short.
    pub(crate) async fn kill(&self, id: &str) -> Result<(), Error> {
        let marker = self.removal_marker(id);
        // A full disk must not stop what would free it.
        let _ = file_lock::create(&marker);
        match self.sandboxes.kill(id).await {
            Ok(()) | Err(weir_backend::SandboxError::Unknown(_)) => drop(std::fs::remove_file(marker)),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    pub(crate) fn removal_marker(&self, id: &str) -> PathBuf {
        self.lock_file("removing", &[id])
    }

    /// The file of the lock with this purpose, for whatever `names` name.
    pub(crate) fn lock_file(&self, purpose: &str, names: &[&str]) -> PathBuf {
        let names = [self.deployment.as_str()].into_iter().chain(names.iter().copied());
        self.locks.join(format!("{}.{purpose}", fingerprint(names.map(str::as_bytes))))
    }
}

pub(crate) fn sandbox_tags(key: &ConversationKey) -> BTreeMap<String, String> {
    let tags = [(DEPLOYMENT_TAG, &key.deployment), (OWNER_TAG, &key.owner), (CONVERSATION_TAG, &key.id)];
    tags.into_iter().map(|(name, value)| (name.into(), value.clone())).collect()
}
