//! This module keeps track of the `Watch` streams that are open on this replica, and wakes those
//! that a change affects.
//!
//! Nothing is queued for a stream. It is woken, and then reads whatever is newest. `watch`
//! implements the streams themselves.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use weir_limits::gateway::WATCHES;
use weir_limits::{Exceeded, Limits, lock};

use crate::proto::Revision;

/// The store's change feed is polled at this interval, which bounds how long another replica's
/// change goes unseen.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The registry of open `Watch` streams.
pub(super) struct WatchHub {
    /// The number of the newest change when this replica started.
    pub(super) initial_seq: u64,
    poll_requested: Notify,
    /// A workspace has an entry only while one of its sandboxes has a stream here.
    workspaces: Mutex<HashMap<String, WorkspaceWatchers>>,
}

#[derive(Default)]
struct WorkspaceWatchers {
    /// Carries the workspace's newest revision, so that it is read from the store once for all
    /// streams.
    policy: watch::Sender<Option<Revision>>,
    /// Each channel signals that one sandbox's token or own policy may have changed.
    sandboxes: HashMap<String, watch::Sender<()>>,
}

/// The channels on which one stream learns of changes.
pub(super) struct Subscription {
    /// Receives each new revision of the workspace's policy.
    pub(super) workspace_policy: watch::Receiver<Option<Revision>>,
    /// Signals that the stream must check its token and policy in the store again.
    pub(super) sandbox_changed: watch::Receiver<()>,
}

impl WatchHub {
    pub(super) fn new(initial_seq: u64) -> Self {
        Self {
            initial_seq,
            poll_requested: Notify::new(),
            workspaces: Mutex::default(),
        }
    }

    /// Has the change feed polled without waiting for the interval. A handler calls this after it
    /// has made a change.
    pub(super) fn poll_now(&self) {
        self.poll_requested.notify_one();
    }

    /// Waits until the change feed should next be polled.
    pub(super) async fn wait_for_poll(&self) {
        let _ = tokio::time::timeout(POLL_INTERVAL, self.poll_requested.notified()).await;
    }

    /// Registers a stream. Fails if the sandbox already has as many as it may.
    pub(super) fn subscribe(
        &self,
        workspace: &str,
        sandbox: &str,
        limits: &Limits,
    ) -> Result<Subscription, Exceeded> {
        let mut workspaces = lock(&self.workspaces);
        let watchers = workspaces.entry(workspace.into()).or_default();
        let sandbox_sender = watchers.sandboxes.entry(sandbox.into()).or_default();
        limits.check(WATCHES, sandbox_sender.receiver_count() + 1)?;
        Ok(Subscription {
            workspace_policy: watchers.policy.subscribe(),
            sandbox_changed: sandbox_sender.subscribe(),
        })
    }

    /// Removes the sandbox's entry if its last [`Subscription`] has been dropped, and the
    /// workspace's entry if that leaves it empty.
    pub(super) fn remove_if_unused(&self, workspace: &str, sandbox: &str) {
        let mut workspaces = lock(&self.workspaces);
        let Some(watchers) = workspaces.get_mut(workspace) else {
            return;
        };
        if watchers
            .sandboxes
            .get(sandbox)
            .is_some_and(watch::Sender::is_closed)
        {
            watchers.sandboxes.remove(sandbox);
        }
        if watchers.sandboxes.is_empty() {
            workspaces.remove(workspace);
        }
    }

    /// Returns whether any sandbox of `workspace` has a stream on this replica.
    pub(super) fn is_watched(&self, workspace: &str) -> bool {
        lock(&self.workspaces).contains_key(workspace)
    }

    /// Has one sandbox's streams read the store again.
    pub(super) fn wake_sandbox(&self, workspace: &str, sandbox: &str) {
        if let Some(watchers) = lock(&self.workspaces).get(workspace)
            && let Some(sender) = watchers.sandboxes.get(sandbox)
        {
            sender.send_replace(());
        }
    }

    /// Has every stream read the store again.
    pub(super) fn wake_all(&self) {
        for watchers in lock(&self.workspaces).values() {
            watchers.wake_sandboxes();
        }
    }

    /// Gives a workspace's newest revision to its streams.
    pub(super) fn publish_policy(&self, workspace: &str, revision: Option<Revision>) {
        let workspaces = lock(&self.workspaces);
        let Some(watchers) = workspaces.get(workspace) else {
            return;
        };
        // A changed workspace has no policy only if it has been deleted. Its tokens are gone too,
        // which its streams must notice.
        if revision.is_none() {
            watchers.wake_sandboxes();
        }
        watchers.policy.send_replace(revision);
    }
}

impl WorkspaceWatchers {
    fn wake_sandboxes(&self) {
        for sender in self.sandboxes.values() {
            sender.send_replace(());
        }
    }
}
