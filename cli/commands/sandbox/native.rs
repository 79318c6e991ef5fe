//! Supervising a long-lived native sandbox.

use std::sync::Arc;

use weir_backend::{Kept, Machine, Resident};
use weir_sandbox::{Error, Home, Native, Plan, Resources, Spec};
use weir_supervisor::Supervisor;

use super::venvs;
use crate::Failure;
use crate::supervisor::assemble::Assembly;
use crate::supervisor::inputs::Loaded;
use crate::supervisor::membership::Membership;
use crate::supervisor::{confine, environment};

pub(super) fn run(
    resident: &Resident,
    loaded: Loaded,
    assemble: impl FnOnce(Loaded) -> Result<Assembly, Failure>,
) -> Result<(), Failure> {
    let asked = resident.spec();
    if asked.image.is_some() {
        return Err(Failure::new("a native sandbox has the host's programs, and no image; use --backend vm"));
    }
    let spec = Spec {
        env: environment::variables(&loaded.config, &asked.env)?,
        home: Home::Kept(resident.home()),
        files: venvs::with_user_packages(),
        audit_log: asked.audit_log.clone(),
        ..confine::spec(&loaded, asked.policy.iter())?
    };
    let plan = Plan::new(spec).map_err(Failure::new)?;
    let plan = plan.bounded(Resources::all(loaded.policy.settings()), Some(resident.cgroup()));
    let membership = loaded.inputs.membership.clone();
    let assembly = assemble(loaded)?;
    let limits = assembly.limits.clone();
    confine::run((plan, Default::default()), assembly, async |supervisor, sandbox| {
        let machine = Connected { sandbox: sandbox.serve().map_err(Failure::new)?, supervisor, membership };
        resident.serve(&machine, true, Vec::new(), &limits).await.map_err(Failure::to("serve the control socket"))
    })
}

/// A suspended sandbox has no way out, even if some program in it should get to run.
struct Connected<'a> {
    sandbox: Native,
    supervisor: &'a Supervisor,
    membership: Option<Arc<Membership>>,
}

impl Connected<'_> {
    fn set_suspended(&self, suspended: bool) {
        self.supervisor.cut_off(suspended);
        self.membership.iter().for_each(|membership| membership.set_suspended(suspended));
    }
}

impl Machine for Connected<'_> {
    type Stream = <Native as Machine>::Stream;
    type Error = Error;

    async fn open(&self) -> Result<Self::Stream, Error> {
        self.sandbox.open().await
    }

    async fn suspend(&self) -> Result<Kept, Error> {
        self.sandbox.suspend().await.inspect(|_| self.set_suspended(true))
    }

    async fn resume(&self) -> Result<(), Error> {
        self.sandbox.resume().await.inspect(|()| self.set_suspended(false))
    }

    async fn ended(&self) {
        self.sandbox.ended().await;
    }
}
