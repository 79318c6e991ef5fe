//! From a change in the store to the supervisors that it concerns.
//!
//! A gateway reads the store's list of changes, whichever gateway made them. A workspace's new revision is read once
//! and shared. Nothing is queued for a stream: it is woken, and takes what is newest.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{once, try_unfold};
use tokio::sync::{Notify, watch};
use tonic::Status;
use weir_limits::gateway::{PAGE, WATCHES};
use weir_store::fleet::{Change, FleetError};

use super::GatewayState;
use super::auth::Principal;
use super::error::Result;
use super::service::UpdateStream;
use crate::lock;
use crate::proto::{Revision, Update, Watching};

/// How long another gateway's change can go unseen.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct WatchHub {
    started_after: u64,
    poll_requested: Notify,
    /// Only those that are being watched here.
    workspaces: Mutex<HashMap<String, WorkspaceWatchers>>,
}

#[derive(Default)]
struct WorkspaceWatchers {
    policy: watch::Sender<Option<Revision>>,
    /// Each is sent to when its token or its own policy may have changed.
    sandboxes: HashMap<String, watch::Sender<()>>,
}

/// One supervisor's stream.
struct WatchStream {
    workspace: watch::Receiver<Option<Revision>>,
    own: watch::Receiver<()>,
    sent: Watching,
    // After the receivers, which it must outlive.
    registration: Registration,
}

/// Takes a sandbox out of the hub with its last stream.
struct Registration {
    gateway: Arc<GatewayState>,
    caller: Principal,
}

impl WatchHub {
    pub(super) fn after(change: u64) -> Self {
        Self { started_after: change, poll_requested: Notify::new(), workspaces: Mutex::default() }
    }

    /// This gateway has just made a change, which need not wait for the next look.
    pub(super) fn poll_now(&self) {
        self.poll_requested.notify_one();
    }
}

pub(super) async fn follow_store(gateway: &GatewayState) -> ! {
    let mut seen = gateway.hub.started_after;
    loop {
        let _ = tokio::time::timeout(POLL_INTERVAL, gateway.hub.poll_requested.notified()).await;
        if let Err(error) = catch_up(gateway, &mut seen).await {
            gateway.error_status(error);
        }
    }
}

async fn catch_up(gateway: &GatewayState, seen: &mut u64) -> Result<(), FleetError> {
    let (hub, changes) = (&gateway.hub, gateway.fleet.changes_after(*seen).await?);
    if changes.len() == gateway.limits.size(PAGE) {
        hub.poll_now();
    }
    if changes.first().is_some_and(|first| first.seq != *seen + 1) {
        let workspaces = lock(&hub.workspaces);
        workspaces.values().flat_map(|watchers| watchers.sandboxes.values()).for_each(|own| own.send_replace(()));
    }
    for Change { seq, workspace, sandbox } in changes {
        if !sandbox.is_empty() {
            let workspaces = lock(&hub.workspaces);
            workspaces
                .get(&workspace)
                .and_then(|found| found.sandboxes.get(&sandbox))
                .inspect(|own| own.send_replace(()));
        } else if lock(&hub.workspaces).contains_key(&workspace) {
            let newest = match gateway.fleet.effective_revision(&workspace, "").await {
                Err(FleetError::NotFound(..)) => None,
                found => found?,
            };
            if let Some(watchers) = lock(&hub.workspaces).get(&workspace) {
                // It has no policy only if it has been deleted, and its tokens with it.
                if newest.is_none() {
                    watchers.sandboxes.values().for_each(|own| own.send_replace(()));
                }
                watchers.policy.send_replace(newest.map(Into::into));
            }
        }
        *seen = seq;
    }
    Ok(())
}

pub(super) async fn watch(gateway: &Arc<GatewayState>, caller: &Principal, sent: Watching) -> Result<UpdateStream> {
    let (workspace, sandbox) = caller.require_supervisor()?;
    gateway.validate_text("the digest", &sent.sha256)?;
    let mut watch = {
        let mut workspaces = lock(&gateway.hub.workspaces);
        let watchers = workspaces.entry(workspace.into()).or_default();
        let own = watchers.sandboxes.entry(sandbox.into()).or_default();
        let counted = gateway.limits.check(WATCHES, own.receiver_count() + 1);
        counted.map_err(|limit| Status::resource_exhausted(limit.to_string()))?;
        let registration = Registration { gateway: Arc::clone(gateway), caller: caller.clone() };
        WatchStream { workspace: watchers.policy.subscribe(), own: own.subscribe(), sent, registration }
    };
    // Only now, so that no change falls between this reading and the stream.
    let first = watch.read_store().await?;
    let later = try_unfold(watch, async |mut watch| match watch.next().await {
        Ok(update) => Ok(Some((update, watch))),
        Err(error) => Err(watch.registration.gateway.error_status(error)),
    });
    Ok(once(async { Ok(first) }).chain(later).boxed())
}

impl WatchStream {
    async fn next(&mut self) -> Result<Update> {
        loop {
            let update = tokio::select! {
                biased;
                _ = self.own.changed() => Box::pin(self.read_store()).await?,
                _ = self.workspace.changed() => {
                    let has = self.sent.id.unwrap_or_default();
                    let is_news = |newest: &Revision| !has.own && newest.id.is_some_and(|id| id.version > has.version);
                    let newest = self.workspace.borrow_and_update().clone().filter(is_news);
                    self.update_if_new(newest)
                }
            };
            if update != Update::default() {
                return Ok(update);
            }
        }
    }

    async fn read_store(&mut self) -> Result<Update> {
        let Registration { gateway, caller } = &self.registration;
        caller.revalidate(gateway).await?;
        let (workspace, sandbox) = caller.require_supervisor()?;
        let effective = gateway.fleet.effective_revision(workspace, sandbox).await?;
        if effective.is_none() {
            self.sent = Watching::default();
        }
        Ok(self.update_if_new(effective.map(Into::into)))
    }

    fn update_if_new(&mut self, revision: Option<Revision>) -> Update {
        let revision = revision.filter(|new| (new.id, &new.sha256) != (self.sent.id, &self.sent.sha256));
        if let Some(new) = &revision {
            self.sent = Watching { id: new.id, sha256: new.sha256.clone() };
        }
        Update { revision }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (token, mut workspaces) = (self.caller.token(), lock(&self.gateway.hub.workspaces));
        let Some(watchers) = workspaces.get_mut(&token.workspace) else { return };
        if watchers.sandboxes.get(&token.sandbox).is_some_and(watch::Sender::is_closed) {
            watchers.sandboxes.remove(&token.sandbox);
        }
        if watchers.sandboxes.is_empty() {
            workspaces.remove(&token.workspace);
        }
    }
}
