//! This module runs a supervisor's link to its gateway (the server of its fleet) on a separate
//! thread, so that the link never delays a request.

use std::pin::pin;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tokio::runtime::Handle;
use weir_gateway::PolicyRevision;
use weir_limits::Limits;

use super::membership::{Membership, revision_name};
use crate::error::DaemonError;
use crate::reload::reloader::Reloader;
use crate::report::Reporter;
use crate::runtime::new_runtime;

/// The thread that receives policy revisions from the gateway, and sends it audit records, status,
/// and the rules that the sandbox has proposed.
pub(crate) struct LinkThread {
    membership: Arc<Membership>,
    /// The thread's result says whether everything was delivered.
    thread: JoinHandle<bool>,
}

impl LinkThread {
    /// Starts the thread. It installs each revision by spawning a task on `supervisor_runtime`.
    pub(crate) fn start(
        membership: Arc<Membership>,
        reloader: &Arc<Reloader>,
        supervisor_runtime: Handle,
    ) -> Result<Self, DaemonError> {
        let runtime = new_runtime()?;
        // The link was created with the audit log, so these limits are not used.
        let link = membership.link(&Limits::default())?;
        let advisor = Arc::clone(reloader.supervisor().advisor());
        let reporter = reloader.reporter().clone();
        let reloader = Arc::clone(reloader);

        let apply = async move |revision: &PolicyRevision| {
            apply_revision(revision, &reloader, &supervisor_runtime).await
        };
        let run = move || {
            let all_delivered = runtime.block_on(async {
                let mut run_link = pin!(link.run(apply, |text| reporter.note(text)));
                tokio::select! {
                    all_delivered = &mut run_link => all_delivered,
                    () = link.sync_proposals(&advisor) => run_link.await,
                }
            });
            runtime.shutdown_background();
            all_delivered
        };
        let thread = thread::Builder::new()
            .name("gateway".into())
            .spawn(run)
            .map_err(DaemonError::cannot("start the link to the gateway"))?;
        Ok(Self { membership, thread })
    }

    /// Waits for the thread to send what remains, which takes at most the limit `link.final_flush`.
    pub(crate) fn finish(self, reporter: &Reporter) {
        self.membership.close();
        let all_delivered = self.thread.join().unwrap_or(false);
        if !all_delivered {
            reporter.note("the gateway may have missed this sandbox's last records and status");
        }
    }
}

/// Has the supervisor's thread install a revision, and waits for the outcome.
async fn apply_revision(
    revision: &PolicyRevision,
    reloader: &Arc<Reloader>,
    supervisor_runtime: &Handle,
) -> Result<(), DaemonError> {
    let reloader = Arc::clone(reloader);
    let name = revision_name(revision);
    let text = revision.text.clone();
    let task =
        supervisor_runtime.spawn(async move { reloader.apply_gateway_revision(name, &text).await });
    match task.await {
        Ok(result) => result,
        Err(error) if error.is_panic() => Err(DaemonError::ReloadPanicked),
        // The supervisor is exiting. That must not be reported as a fault in the revision.
        Err(_) => std::future::pending().await,
    }
}
