//! This module handles the `Watch` RPC, which streams policy revisions to a supervisor.
//!
//! One task polls the store's change feed, which has the changes of every replica, and wakes the
//! affected streams through `watch_hub`.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tonic::Status;
use weir_limits::gateway::PAGE;
use weir_store::fleet::{Change, FleetError, WHOLE_WORKSPACE};

use super::auth::Principal;
use super::error::Result;
use super::state::GatewayState;
use super::watch_hub::Subscription;
use crate::proto::{Revision, Update, Watching as KnownRevision};

/// The response stream of the `Watch` RPC.
pub(super) type UpdateStream = BoxStream<'static, Result<Update, Status>>;

/// The state of one supervisor's stream.
struct WatchStream {
    subscription: Subscription,
    /// Identifies the revision that the supervisor already has.
    last_sent: KnownRevision,
    // Fields are dropped in order, and this one must be dropped after `subscription`.
    registration: Registration,
}

/// A guard that removes a sandbox from the hub when its last stream ends.
struct Registration {
    gateway: Arc<GatewayState>,
    principal: Principal,
}

/// Polls the store's change feed for ever, and wakes the streams that each change affects.
pub(super) async fn follow_changes(gateway: &GatewayState) -> ! {
    let mut last_seq = gateway.hub.initial_seq;
    loop {
        gateway.hub.wait_for_poll().await;
        if let Err(error) = apply_changes(gateway, &mut last_seq).await {
            // There is no client to return the status to, but the operator is warned.
            gateway.errors.report(error);
        }
    }
}

/// Applies one page of the changes after `last_seq`, and advances `last_seq` past each one.
async fn apply_changes(gateway: &GatewayState, last_seq: &mut u64) -> Result<(), FleetError> {
    let hub = &gateway.hub;
    let changes = gateway.fleet.changes_after(*last_seq).await?;
    // A full page means that more changes may be waiting.
    if changes.len() == gateway.limits.size(PAGE) {
        hub.poll_now();
    }
    // A gap means that changes were deleted before this replica read them, so any stream may be out
    // of date.
    if changes
        .first()
        .is_some_and(|first| first.seq != *last_seq + 1)
    {
        hub.wake_all();
    }

    for Change {
        seq,
        workspace,
        sandbox,
    } in changes
    {
        if sandbox != WHOLE_WORKSPACE {
            hub.wake_sandbox(&workspace, &sandbox);
        } else if hub.is_watched(&workspace) {
            let newest = match gateway
                .fleet
                .effective_revision(&workspace, WHOLE_WORKSPACE)
                .await
            {
                Ok(revision) => revision.map(Revision::from),
                Err(FleetError::NotFound { .. }) => None,
                Err(error) => return Err(error),
            };
            hub.publish_policy(&workspace, newest);
        }
        *last_seq = seq;
    }
    Ok(())
}

/// Opens a stream. Its first update is sent at once, and is empty if the supervisor already has the
/// effective revision.
pub(super) async fn watch(
    gateway: &Arc<GatewayState>,
    principal: &Principal,
    request: KnownRevision,
) -> Result<UpdateStream> {
    let token = principal.require_supervisor()?;
    gateway.validate_text("the digest", &request.sha256)?;
    let subscription = gateway
        .hub
        .subscribe(&token.workspace, &token.sandbox, &gateway.limits);
    let mut watch = WatchStream {
        subscription: subscription
            .map_err(|exceeded| Status::resource_exhausted(exceeded.to_string()))?,
        last_sent: request,
        registration: Registration {
            gateway: Arc::clone(gateway),
            principal: principal.clone(),
        },
    };

    // The store is read only after subscribing, so that no change can fall between the two.
    let first = Update {
        revision: watch.read_store().await?,
    };
    let later = stream::try_unfold(watch, async |mut watch| match watch.next_revision().await {
        Ok(revision) => Ok(Some((
            Update {
                revision: Some(revision),
            },
            watch,
        ))),
        Err(error) => Err(watch.registration.gateway.errors.report(error)),
    });
    Ok(stream::once(async { Ok(first) }).chain(later).boxed())
}

impl WatchStream {
    /// Waits until there is a revision that the supervisor does not have.
    async fn next_revision(&mut self) -> Result<Revision> {
        loop {
            let revision = tokio::select! {
                biased;
                _ = self.subscription.sandbox_changed.changed() => {
                    // Boxing keeps the query's large future out of every idle stream.
                    Box::pin(self.read_store()).await?
                }
                _ = self.subscription.workspace_policy.changed() => self.read_workspace_policy(),
            };
            if let Some(revision) = revision {
                return Ok(revision);
            }
        }
    }

    /// Checks the token again, and returns the sandbox's effective revision if the supervisor does
    /// not have it.
    async fn read_store(&mut self) -> Result<Option<Revision>> {
        let Registration { gateway, principal } = &self.registration;
        principal.revalidate(gateway).await?;
        let token = principal.token();
        match gateway
            .fleet
            .effective_revision(&token.workspace, &token.sandbox)
            .await?
        {
            Some(revision) => Ok(self.take_if_unsent(revision.into())),
            None => {
                self.last_sent = KnownRevision::default();
                Ok(None)
            }
        }
    }

    /// Returns the workspace's published revision, unless the supervisor has a newer one or one of
    /// its own.
    fn read_workspace_policy(&mut self) -> Option<Revision> {
        let revision = self
            .subscription
            .workspace_policy
            .borrow_and_update()
            .clone()?;
        let current = self.last_sent.id.unwrap_or_default();
        if current.own || revision.id?.version <= current.version {
            return None;
        }
        self.take_if_unsent(revision)
    }

    /// Returns `revision` and records it as sent, unless it is the one that was last sent.
    fn take_if_unsent(&mut self, revision: Revision) -> Option<Revision> {
        if revision.id == self.last_sent.id && revision.sha256 == self.last_sent.sha256 {
            return None;
        }
        self.last_sent = KnownRevision {
            id: revision.id,
            sha256: revision.sha256.clone(),
        };
        Some(revision)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let token = self.principal.token();
        self.gateway
            .hub
            .remove_if_unused(&token.workspace, &token.sandbox);
    }
}
