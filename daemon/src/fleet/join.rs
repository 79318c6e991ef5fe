//! Joining a fleet before a supervisor starts, and leaving it.

use std::path::{Path, PathBuf};

use weir_backend::{BackendKind, ClaimedSandbox, LocalSandboxes, Sandboxes};
use weir_gateway::proto::{Enrollment, State};
use weir_gateway::{FleetMember, GatewayAccess, PolicyRevision, check_name};
use weir_limits::Limits;
use weir_policy::Policy;

use super::inputs::ConfigInputs;
use super::membership::{Farewell, Membership, name};
use crate::config::OperatorConfig;
use crate::places::{gateway_file, state_dir};
use crate::runtime::new_runtime;
use crate::{CliError, note};

/// In a long-lived sandbox's directory.
const SAVED: &str = "gateway.json";

#[derive(Clone, Default, clap::Args)]
pub(crate) struct FleetArgs {
    /// With WEIR_GATEWAY set, its name there. A named sandbox can start again while the gateway is down
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// With WEIR_GATEWAY set, the workspace to join [default: the token's own; for an admin `default`]
    #[arg(long, value_name = "NAME")]
    workspace: Option<String>,
    /// Whether a name that was drawn is kept for the next start.
    #[arg(skip)]
    lasting: bool,
}

impl FleetArgs {
    /// For a supervisor whose state directory is its own, and whose workload goes on when it restarts.
    pub(crate) fn lasting(&self, lasting: bool) -> Self {
        Self { lasting, ..self.clone() }
    }

    /// Joins the gateway that `WEIR_GATEWAY` names, if it names one. With no backend, this is a sidecar.
    pub(crate) fn join(
        &self,
        backend: Option<BackendKind>,
        state: Option<&Path>,
        inputs: &mut ConfigInputs,
    ) -> Result<(), CliError> {
        let Some(gateway) = gateway_file() else {
            let unused = self.name.is_some() || self.workspace.is_some();
            return if unused {
                Err(CliError::new("--name and --workspace need WEIR_GATEWAY to be set"))
            } else {
                Ok(())
            };
        };
        // Both become part of a path.
        for (what, name) in [("sandbox", &self.name), ("workspace", &self.workspace)] {
            name.iter().try_for_each(|name| check_name(&Limits::default(), what, name)).map_err(CliError::new)?;
        }
        let name = self.name.clone().unwrap_or_else(|| format!("{:016x}", fastrand::u64(..)));
        let (workspace, transient) = (self.workspace.clone().unwrap_or_default(), self.name.is_none());
        let folder = state.map_or_else(state_dir, |state| Ok(state.into()))?.join("gateway");
        let kept_as = self.name.as_deref().or(self.lasting.then_some("_sidecar"));
        let file = kept_as.map(|name| folder.join(format!("{name}@{workspace}.json")));
        let last = if transient || backend.is_some() { State::Ended } else { State::Stopped };
        let backend = backend.map_or_else(|| "proxy".into(), |backend| backend.to_string());
        let enrollment = Enrollment { workspace, name, backend, transient, ..Enrollment::default() };
        join(gateway, (enrollment, file), Box::new(move || last), inputs)
    }
}

/// Joins the gateway that a long-lived sandbox was made under, if there was one.
pub(crate) fn join_as_resident(resident: &ClaimedSandbox, inputs: &mut ConfigInputs) -> Result<(), CliError> {
    let spec = resident.spec();
    let Some(gateway) = spec.gateway.clone() else { return Ok(()) };
    let [workspace, template] = [&spec.workspace, &spec.template].map(|name| name.clone().unwrap_or_default());
    let (name, backend) = (resident.id().into(), spec.backend.to_string());
    let enrollment = Enrollment { workspace, name, backend, template, transient: true, ..Enrollment::default() };
    let (is_removed, snapshot) = (resident.removal_check(), resident.snapshot_path());
    let farewell = move || match (is_removed(), snapshot.exists()) {
        (true, _) => State::Ended,
        (false, true) => State::Suspended,
        (false, false) => State::Stopped,
    };
    join(gateway, (enrollment, Some(resident.directory().join(SAVED))), Box::new(farewell), inputs)
}

/// Removes a long-lived sandbox, and tells its gateway, since it may have no supervisor to do that.
pub(crate) async fn remove_sandbox(local: &LocalSandboxes, id: &str) -> Result<(), weir_backend::SandboxError> {
    let member = local.describe(id).ok().and_then(|(spec, directory)| {
        FleetMember::load(&GatewayAccess::read(&spec.gateway?).ok()?, directory.join(SAVED), &Limits::default())
    });
    local.kill(id).await?;
    if let Some(member) = member
        && !member.report_offline_state(State::Ended).await
    {
        note(format_args!("the gateway has not heard that {id} is gone"));
    }
    Ok(())
}

/// Enrols, and puts the gateway's policy and the membership in `inputs`.
fn join(
    gateway: PathBuf,
    (what, file): (Enrollment, Option<PathBuf>),
    farewell: Farewell,
    inputs: &mut ConfigInputs,
) -> Result<(), CliError> {
    let (access, operator) =
        (GatewayAccess::read(&gateway).map_err(CliError::new)?, OperatorConfig::load(inputs.config.as_deref())?);
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let check = |revision: &PolicyRevision| {
        let parsed = Policy::parse(&name(revision), revision.text.as_bytes(), &operator.settings);
        parsed.map(drop).map_err(|errors| CliError::from(errors).message())
    };
    let (limits, drawn) = (Limits::new(&operator.settings), what.transient.then(|| what.name.clone()));
    let joining = FleetMember::join(&access, (Enrollment { host, ..what }, file), &limits, check);
    let member = new_runtime()?.block_on(joining).map_err(CliError::new)?;
    if let Some(revision) = member.revision() {
        if let Some(path) = inputs.policy_file() {
            note(format_args!("{} is not used: the gateway's {} takes its place", path.display(), name(revision)));
        }
        inputs.govern(name(revision), &revision.text);
    }
    let drawn_name = drawn.filter(|drawn| drawn == member.name().1);
    inputs.membership = Some(Membership::new(member, drawn_name, gateway, farewell).into());
    Ok(())
}
