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

use super::Shared;
use super::caller::Caller;
use super::refusal::Result;
use super::service::Updates;
use crate::lock;
use crate::proto::{Revision, Update, Watching};

/// How long another gateway's change can go unseen.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Hub {
    started_after: u64,
    look: Notify,
    /// Only those that are being watched here.
    workspaces: Mutex<HashMap<String, Audience>>,
}

#[derive(Default)]
struct Audience {
    policy: watch::Sender<Option<Revision>>,
    /// Each is sent to when its token or its own policy may have changed.
    sandboxes: HashMap<String, watch::Sender<()>>,
}

/// One supervisor's stream.
struct Watch {
    workspace: watch::Receiver<Option<Revision>>,
    own: watch::Receiver<()>,
    sent: Watching,
    // After the receivers, which it must outlive.
    seat: Seat,
}

/// Takes a sandbox out of the hub with its last stream.
struct Seat {
    shared: Arc<Shared>,
    caller: Caller,
}

impl Hub {
    pub(super) fn after(change: u64) -> Self {
        Self { started_after: change, look: Notify::new(), workspaces: Mutex::default() }
    }

    /// This gateway has just made a change, which need not wait for the next look.
    pub(super) fn look_now(&self) {
        self.look.notify_one();
    }
}

pub(super) async fn follow_store(shared: &Shared) -> ! {
    let mut seen = shared.hub.started_after;
    loop {
        let _ = tokio::time::timeout(POLL_INTERVAL, shared.hub.look.notified()).await;
        if let Err(error) = catch_up(shared, &mut seen).await {
            shared.status(error);
        }
    }
}

async fn catch_up(shared: &Shared, seen: &mut u64) -> Result<(), FleetError> {
    let (hub, changes) = (&shared.hub, shared.fleet.changes(*seen).await?);
    if changes.len() == shared.limits.size(PAGE) {
        hub.look_now();
    }
    if changes.first().is_some_and(|first| first.seq != *seen + 1) {
        let workspaces = lock(&hub.workspaces);
        workspaces.values().flat_map(|audience| audience.sandboxes.values()).for_each(|own| own.send_replace(()));
    }
    for Change { seq, workspace, sandbox } in changes {
        if !sandbox.is_empty() {
            let workspaces = lock(&hub.workspaces);
            workspaces
                .get(&workspace)
                .and_then(|found| found.sandboxes.get(&sandbox))
                .inspect(|own| own.send_replace(()));
        } else if lock(&hub.workspaces).contains_key(&workspace) {
            let newest = match shared.fleet.effective(&workspace, "").await {
                Err(FleetError::Missing(..)) => None,
                found => found?,
            };
            if let Some(audience) = lock(&hub.workspaces).get(&workspace) {
                // It has no policy only if it has been deleted, and its tokens with it.
                if newest.is_none() {
                    audience.sandboxes.values().for_each(|own| own.send_replace(()));
                }
                audience.policy.send_replace(newest.map(Into::into));
            }
        }
        *seen = seq;
    }
    Ok(())
}

pub(super) async fn watch(shared: &Arc<Shared>, caller: &Caller, sent: Watching) -> Result<Updates> {
    let (workspace, sandbox) = caller.supervisor()?;
    shared.text("the digest", &sent.sha256)?;
    let mut watch = {
        let mut workspaces = lock(&shared.hub.workspaces);
        let audience = workspaces.entry(workspace.into()).or_default();
        let own = audience.sandboxes.entry(sandbox.into()).or_default();
        let counted = shared.limits.check(WATCHES, own.receiver_count() + 1);
        counted.map_err(|limit| Status::resource_exhausted(limit.to_string()))?;
        let seat = Seat { shared: Arc::clone(shared), caller: caller.clone() };
        Watch { workspace: audience.policy.subscribe(), own: own.subscribe(), sent, seat }
    };
    // Only now, so that no change falls between this reading and the stream.
    let first = watch.read_store().await?;
    let later = try_unfold(watch, async |mut watch| match watch.next().await {
        Ok(update) => Ok(Some((update, watch))),
        Err(refusal) => Err(watch.seat.shared.status(refusal)),
    });
    Ok(once(async { Ok(first) }).chain(later).boxed())
}

impl Watch {
    async fn next(&mut self) -> Result<Update> {
        loop {
            let update = tokio::select! {
                biased;
                _ = self.own.changed() => Box::pin(self.read_store()).await?,
                _ = self.workspace.changed() => {
                    let has = self.sent.id.unwrap_or_default();
                    let is_news = |newest: &Revision| !has.own && newest.id.is_some_and(|id| id.version > has.version);
                    let newest = self.workspace.borrow_and_update().clone().filter(is_news);
                    self.offer(newest)
                }
            };
            if update != Update::default() {
                return Ok(update);
            }
        }
    }

    async fn read_store(&mut self) -> Result<Update> {
        let Seat { shared, caller } = &self.seat;
        caller.check_again(shared).await?;
        let (workspace, sandbox) = caller.supervisor()?;
        let effective = shared.fleet.effective(workspace, sandbox).await?;
        if effective.is_none() {
            self.sent = Watching::default();
        }
        Ok(self.offer(effective.map(Into::into)))
    }

    fn offer(&mut self, revision: Option<Revision>) -> Update {
        let revision = revision.filter(|new| (new.id, &new.sha256) != (self.sent.id, &self.sent.sha256));
        if let Some(new) = &revision {
            self.sent = Watching { id: new.id, sha256: new.sha256.clone() };
        }
        Update { revision }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let (token, mut workspaces) = (self.caller.token(), lock(&self.shared.hub.workspaces));
        let Some(audience) = workspaces.get_mut(&token.workspace) else { return };
        if audience.sandboxes.get(&token.sandbox).is_some_and(watch::Sender::is_closed) {
            audience.sandboxes.remove(&token.sandbox);
        }
        if audience.sandboxes.is_empty() {
            workspaces.remove(&token.workspace);
        }
    }
}
