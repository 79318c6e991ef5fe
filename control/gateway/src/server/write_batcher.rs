//! This module groups supervisors' status reports and log batches into shared transactions (group
//! commit).
//!
//! Each workspace has at most one writer task. Messages that arrive while it is committing all go
//! into its next transaction.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;
use tonic::Status;
use weir_limits::lock;
use weir_store::fleet::{FleetStore, MessageBody, SupervisorMessage, TokenRecord};

use super::error::ErrorReporter;
use crate::clock::now_millis;

/// The queues of messages that are waiting to be stored.
pub(super) struct WriteBatcher {
    fleet: FleetStore,
    errors: Arc<ErrorReporter>,
    /// A workspace has an entry exactly while its writer task runs. The queues are bounded because
    /// each waiting call holds a permit of `gateway.calls`.
    queues: Mutex<HashMap<String, Vec<PendingWrite>>>,
}

struct PendingWrite {
    message: SupervisorMessage,
    result_sender: oneshot::Sender<Result<(), Status>>,
}

impl WriteBatcher {
    pub(super) fn new(fleet: &FleetStore, errors: &Arc<ErrorReporter>) -> Self {
        Self {
            fleet: fleet.clone(),
            errors: Arc::clone(errors),
            queues: Mutex::default(),
        }
    }

    /// Stores a message from the supervisor that holds `token`, and returns once it has been
    /// committed.
    pub(super) async fn store(
        self: &Arc<Self>,
        token: &TokenRecord,
        body: MessageBody,
    ) -> Result<(), Status> {
        let (result_sender, result) = oneshot::channel();
        let message = SupervisorMessage {
            sandbox: token.sandbox.clone(),
            body,
        };
        self.enqueue(
            &token.workspace,
            PendingWrite {
                message,
                result_sender,
            },
        );
        result
            .await
            .unwrap_or_else(|_| Err(Status::unavailable("the gateway is stopping")))
    }

    fn enqueue(self: &Arc<Self>, workspace: &str, write: PendingWrite) {
        let mut queues = lock(&self.queues);
        let queue = queues.entry(workspace.into()).or_insert_with(|| {
            tokio::spawn(Arc::clone(self).run_writer(workspace.into()));
            Vec::new()
        });
        // A call that has timed out no longer holds its permit, so its message must not stay
        // queued.
        queue.retain(|pending| !pending.result_sender.is_closed());
        queue.push(write);
    }

    /// Commits one workspace's queued messages until there are none left.
    async fn run_writer(self: Arc<Self>, workspace: String) {
        while let Some(batch) = self.take_batch(&workspace) {
            let (messages, result_senders): (Vec<_>, Vec<_>) = batch
                .into_iter()
                .map(|pending| (pending.message, pending.result_sender))
                .unzip();
            let result = self
                .fleet
                .store_messages(&workspace, &messages, now_millis())
                .await;
            let result = result.map_err(|error| self.errors.report(error));
            for sender in result_senders {
                let _ = sender.send(result.clone());
            }
        }
    }

    /// Takes everything in a workspace's queue. If it is empty, this removes the queue, and the
    /// writer task must end.
    fn take_batch(&self, workspace: &str) -> Option<Vec<PendingWrite>> {
        let mut queues = lock(&self.queues);
        let batch = mem::take(queues.get_mut(workspace)?);
        if batch.is_empty() {
            queues.remove(workspace);
            return None;
        }
        Some(batch)
    }
}
