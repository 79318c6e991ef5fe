//! Serves the control socket of a long-lived native sandbox, and keeps its supervisor in step when
//! it is suspended.

use std::rc::Rc;
use std::sync::Arc;

use weir_backend::{ClaimedSandbox, SandboxInstance, Suspension};
use weir_limits::Limits;
use weir_native::{LongLivedSandbox, NativeSandbox};
use weir_supervisor::Supervisor;

use crate::daemon::Daemon;
use crate::error::DaemonError;
use crate::fleet::Membership;

/// What is needed to serve a native sandbox's control socket.
pub(super) struct NativeControl {
    claim: Rc<ClaimedSandbox>,
    /// The supervisor's enrolment in a fleet, whose gateway is told of each suspension.
    membership: Option<Arc<Membership>>,
    limits: Limits,
}

impl NativeControl {
    pub(super) fn new(claim: Rc<ClaimedSandbox>, daemon: &Daemon) -> Self {
        Self {
            claim,
            membership: daemon.loaded.inputs.membership.clone(),
            limits: daemon.limits.clone(),
        }
    }

    /// Starts the agent, which runs each call inside the sandbox, and serves the control socket
    /// until the sandbox ends.
    pub(super) async fn serve(
        self,
        sandbox: NativeSandbox,
        supervisor: &Supervisor,
    ) -> Result<(), DaemonError> {
        let sandbox = sandbox.start_agent().map_err(DaemonError::other)?;
        let instance = NativeInstance {
            sandbox,
            supervisor,
            membership: self.membership,
        };
        // A native sandbox's memory never outlives its supervisor, so every start is cold.
        let started_cold = true;
        let warnings = Vec::new();
        let served = self
            .claim
            .serve(&instance, started_cold, warnings, &self.limits)
            .await;
        served.map_err(DaemonError::cannot("serve the control socket"))
    }
}

/// Wraps a sandbox so that suspending it also closes its network, in case a program in it manages
/// to keep running.
struct NativeInstance<'a> {
    sandbox: LongLivedSandbox,
    supervisor: &'a Supervisor,
    membership: Option<Arc<Membership>>,
}

impl NativeInstance<'_> {
    fn set_suspended(&self, is_suspended: bool) {
        self.supervisor.set_suspended(is_suspended);
        if let Some(membership) = &self.membership {
            membership.set_suspended(is_suspended);
        }
    }
}

impl SandboxInstance for NativeInstance<'_> {
    type Stream = <LongLivedSandbox as SandboxInstance>::Stream;
    type Error = <LongLivedSandbox as SandboxInstance>::Error;

    async fn open_agent_stream(&self) -> Result<Self::Stream, Self::Error> {
        self.sandbox.open_agent_stream().await
    }

    async fn suspend(&self) -> Result<Suspension, Self::Error> {
        let suspension = self.sandbox.suspend().await?;
        self.set_suspended(true);
        Ok(suspension)
    }

    async fn resume(&self) -> Result<(), Self::Error> {
        self.sandbox.resume().await?;
        self.set_suspended(false);
        Ok(())
    }

    async fn wait_for_exit(&self) {
        self.sandbox.wait_for_exit().await;
    }
}
