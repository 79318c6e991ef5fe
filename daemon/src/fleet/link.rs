//! The thread that runs a supervisor's link to its gateway.

use std::sync::Arc;
use std::thread::JoinHandle;

use tokio::runtime::Handle;
use weir_audit::{AuditSinks, LogFile};
use weir_gateway::{GatewayLink, PolicyRevision};
use weir_limits::Limits;

use super::membership::{Membership, name};
use super::reload::Reloader;
use crate::runtime::new_runtime;
use crate::{CliError, note};

/// A link that its own thread runs, so that nothing it does can hold up a request.
pub(super) struct Linked {
    membership: Arc<Membership>,
    thread: JoinHandle<bool>,
}

/// Where audit records go: to the gateway, and to the file if there is one.
pub(super) struct Tee(pub(super) Arc<GatewayLink>, pub(super) Option<LogFile>);

impl Linked {
    /// Revisions are put in force on `main`, the supervisor's runtime.
    pub(super) fn start(membership: Arc<Membership>, reloader: &Reloader, main: Handle) -> Result<Self, CliError> {
        let (own, link, reloader) = (new_runtime()?, membership.link(&Limits::default())?, reloader.clone());
        let advisor = Arc::clone(reloader.supervisor().advisor());
        let apply = async move |revision: &PolicyRevision| {
            let (reloader, name, text) = (reloader.clone(), name(revision), revision.text.clone());
            match main.spawn(async move { reloader.replace(&name, text).await }).await {
                Ok(outcome) => outcome,
                Err(error) if error.is_panic() => Err("weir failed while loading it".into()),
                // The supervisor is exiting, which is no fault of the revision's.
                Err(_) => std::future::pending().await,
            }
        };
        let run = move || {
            let complete = own.block_on(async {
                let mut main = std::pin::pin!(link.run(apply, |text| note(text)));
                tokio::select! {
                    complete = &mut main => complete,
                    () = link.sync_proposals(&advisor) => main.await,
                }
            });
            own.shutdown_background();
            complete
        };
        let thread = std::thread::Builder::new().name("gateway".into()).spawn(run);
        Ok(Self { membership, thread: thread.map_err(CliError::cannot("start the link to the gateway"))? })
    }

    /// Sends what is left, for at most `link.final_flush`.
    pub(super) fn finish(self) {
        self.membership.close();
        if !self.thread.join().unwrap_or(false) {
            note("the gateway may have missed this sandbox's last records and status");
        }
    }
}

impl From<Tee> for AuditSinks {
    fn from(Tee(link, file): Tee) -> Self {
        Self { file, copy: Some(Box::new(move |lines| link.log(lines))) }
    }
}
