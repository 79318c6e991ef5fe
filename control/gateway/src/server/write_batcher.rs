//! Status and logs on their way to the store. Whatever comes during one transaction shares the next.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;
use tonic::Status;
use weir_store::fleet::{MessageBody, SupervisorMessage};

use super::GatewayState;
use super::error::Result;
use crate::proto::Empty;
use crate::{lock, now_millis};

/// A workspace has an entry while a task writes for it. Each of those that wait holds a permit of `gateway.calls`.
#[derive(Default)]
pub(super) struct WriteBatcher(Mutex<HashMap<String, Vec<PendingWrite>>>);

type PendingWrite = (SupervisorMessage, oneshot::Sender<Result<(), Status>>);

/// Returns once the news has been committed.
pub(super) async fn store_message(
    gateway: &Arc<GatewayState>,
    (workspace, sandbox): (&str, &str),
    body: MessageBody,
) -> Result<Empty> {
    let (done, kept) = oneshot::channel();
    {
        let mut workspaces = lock(&gateway.intake.0);
        let waiting = workspaces.entry(workspace.into()).or_insert_with(|| {
            tokio::spawn(write_batches(Arc::clone(gateway), workspace.into()));
            Vec::new()
        });
        waiting.retain(|(_, caller)| !caller.is_closed());
        waiting.push((SupervisorMessage { sandbox: sandbox.into(), body }, done));
    }
    kept.await.unwrap_or_else(|_| Err(Status::unavailable("the gateway is stopping")))?;
    Ok(Empty {})
}

async fn write_batches(gateway: Arc<GatewayState>, workspace: String) {
    while let Some(waiting) = gateway.intake.take(&workspace) {
        let (arrivals, callers): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
        let kept = gateway
            .fleet
            .store_messages(&workspace, &arrivals, now_millis())
            .await
            .map_err(|error| gateway.error_status(error));
        callers.into_iter().for_each(|caller| drop(caller.send(kept.clone())));
    }
}

impl WriteBatcher {
    fn take(&self, workspace: &str) -> Option<Vec<PendingWrite>> {
        let mut workspaces = lock(&self.0);
        let waiting = workspaces.get_mut(workspace).map(mem::take).filter(|waiting| !waiting.is_empty());
        if waiting.is_none() {
            workspaces.remove(workspace);
        }
        waiting
    }
}
