//! Status and logs on their way to the store. Whatever comes during one transaction shares the next.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;
use tonic::Status;
use weir_store::fleet::{Arrival, News};

use super::Shared;
use super::refusal::Result;
use crate::proto::Empty;
use crate::{lock, now};

/// A workspace has an entry while a task writes for it. Each of those that wait holds a permit of `gateway.calls`.
#[derive(Default)]
pub(super) struct Intake(Mutex<HashMap<String, Vec<Waiting>>>);

type Waiting = (Arrival, oneshot::Sender<Result<(), Status>>);

/// Returns once the news has been committed.
pub(super) async fn keep(shared: &Arc<Shared>, (workspace, sandbox): (&str, &str), news: News) -> Result<Empty> {
    let (done, kept) = oneshot::channel();
    {
        let mut workspaces = lock(&shared.intake.0);
        let waiting = workspaces.entry(workspace.into()).or_insert_with(|| {
            tokio::spawn(write(Arc::clone(shared), workspace.into()));
            Vec::new()
        });
        waiting.retain(|(_, caller)| !caller.is_closed());
        waiting.push((Arrival { sandbox: sandbox.into(), news }, done));
    }
    kept.await.unwrap_or_else(|_| Err(Status::unavailable("the gateway is stopping")))?;
    Ok(Empty {})
}

async fn write(shared: Arc<Shared>, workspace: String) {
    while let Some(waiting) = shared.intake.take(&workspace) {
        let (arrivals, callers): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
        let kept = shared.fleet.receive(&workspace, &arrivals, now()).await.map_err(|error| shared.status(error));
        callers.into_iter().for_each(|caller| drop(caller.send(kept.clone())));
    }
}

impl Intake {
    fn take(&self, workspace: &str) -> Option<Vec<Waiting>> {
        let mut workspaces = lock(&self.0);
        let waiting = workspaces.get_mut(workspace).map(mem::take).filter(|waiting| !waiting.is_empty());
        if waiting.is_none() {
            workspaces.remove(workspace);
        }
        waiting
    }
}
