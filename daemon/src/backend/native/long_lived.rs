//! Supervising a long-lived native sandbox.

use std::sync::Arc;

use weir_backend::{ClaimedSandbox, SandboxInstance, Suspension};
use weir_daemon::backend::native as confine;
use weir_daemon::fleet::Membership;
use weir_daemon::{Daemon, LoadedConfig, environment};
use weir_native::{Error, HomeMode, LongLivedSandbox, PlanOptions, ResourceLimits, SandboxPlan};
use weir_supervisor::Supervisor;

use super::venvs;
use crate::error::CliError;

pub(super) fn run(
    resident: &ClaimedSandbox,
    loaded: LoadedConfig,
    assemble: impl FnOnce(LoadedConfig) -> Result<Daemon, CliError>,
) -> Result<(), CliError> {
    let asked = resident.spec();
    if asked.image.is_some() {
        return Err(CliError::new("a native sandbox has the host's programs, and no image; use --backend vm"));
    }
    let spec = PlanOptions {
        env: environment::variables(&loaded.config, &asked.env)?,
        home: HomeMode::LongLived(resident.home_dir()),
        files: venvs::with_user_packages(),
        audit_log: asked.audit_log.clone(),
        ..confine::spec(&loaded, asked.policy.iter())?
    };
    let plan = SandboxPlan::new(spec).map_err(CliError::new)?;
    let plan = plan.with_resource_limits(ResourceLimits::all(loaded.policy.settings()), Some(resident.cgroup_link()));
    let membership = loaded.inputs.membership.clone();
    let assembly = assemble(loaded)?;
    let limits = assembly.limits.clone();
    confine::run((plan, Default::default()), assembly, async |supervisor, sandbox| {
        let machine = Connected { sandbox: sandbox.start_agent().map_err(CliError::new)?, supervisor, membership };
        resident.serve(&machine, true, Vec::new(), &limits).await.map_err(CliError::cannot("serve the control socket"))
    })
}

/// A suspended sandbox has no way out, even if some program in it should get to run.
struct Connected<'a> {
    sandbox: LongLivedSandbox,
    supervisor: &'a Supervisor,
    membership: Option<Arc<Membership>>,
}

impl Connected<'_> {
    fn set_suspended(&self, suspended: bool) {
        self.supervisor.set_suspended(suspended);
        self.membership.iter().for_each(|membership| membership.set_suspended(suspended));
    }
}

impl SandboxInstance for Connected<'_> {
    type Stream = <LongLivedSandbox as SandboxInstance>::Stream;
    type Error = Error;

    async fn open_agent_stream(&self) -> Result<Self::Stream, Error> {
        self.sandbox.open_agent_stream().await
    }

    async fn suspend(&self) -> Result<Suspension, Error> {
        self.sandbox.suspend().await.inspect(|_| self.set_suspended(true))
    }

    async fn resume(&self) -> Result<(), Error> {
        self.sandbox.resume().await.inspect(|()| self.set_suspended(false))
    }

    async fn wait_for_exit(&self) {
        self.sandbox.wait_for_exit().await;
    }
}
