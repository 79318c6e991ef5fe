//! This module enrols a supervisor at a gateway before the supervisor starts, and reports the
//! removal of a sandbox.
//!
//! A gateway is the server that gives a fleet of supervisors their policy, in numbered revisions. A
//! supervisor finds it through an access file, which holds the gateway's address and a token.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_backend::{BackendKind, ClaimedSandbox, LocalSandboxes, SandboxError, Sandboxes};
use weir_gateway::proto::{Enrollment, State};
use weir_gateway::{FleetMember, GatewayAccess, PolicyRevision, check_name};
use weir_limits::Limits;
use weir_policy::Policy;

use super::membership::{FinalState, Membership, revision_name};
use crate::config::inputs::ConfigInputs;
use crate::config::operator::OperatorConfig;
use crate::error::DaemonError;
use crate::paths::{gateway_file, state_dir_or};
use crate::report::Reporter;
use crate::runtime::{hostname, new_runtime};

/// The file, in a long-lived sandbox's directory, in which its enrolment is saved.
const ENROLLMENT_FILE: &str = "gateway.json";
/// The name under which a sidecar (`weir proxy`) saves an enrolment that has a generated name. No
/// valid sandbox name is the same.
const UNNAMED_SIDECAR: &str = "_sidecar";

/// How `weir run` or `weir proxy` presents itself to a gateway.
#[derive(Default)]
pub struct JoinOptions<'a> {
    /// The sandbox's name, or `None` to generate one.
    pub name: Option<&'a str>,
    /// The workspace to join, or `None` for the token's own.
    pub workspace: Option<&'a str>,
    /// The kind of sandbox, or `None` for `weir proxy`, which has no sandbox.
    pub backend: Option<BackendKind>,
    /// The state directory in which the enrolment is saved, or `None` for the default one.
    pub state_dir: Option<&'a Path>,
    /// Whether a generated name is saved for the next start. This suits a sidecar whose workload
    /// outlives a restart.
    pub keep_generated_name: bool,
}

/// Joins the gateway that `WEIR_GATEWAY` names, if it is set, and puts that gateway's policy in
/// `inputs`.
pub fn join(options: &JoinOptions<'_>, inputs: &mut ConfigInputs) -> Result<(), DaemonError> {
    let Some(access_file) = gateway_file() else {
        if options.name.is_some() || options.workspace.is_some() {
            return Err(DaemonError::NoGateway);
        }
        return Ok(());
    };

    // Both names become part of a path, so they are checked here as well as at the gateway.
    for (kind, name) in [("sandbox", options.name), ("workspace", options.workspace)] {
        if let Some(name) = name {
            check_name(&Limits::default(), kind, name).map_err(DaemonError::other)?;
        }
    }

    let workspace = options.workspace.unwrap_or_default();
    let saved_name = match options.name {
        None if options.keep_generated_name => Some(UNNAMED_SIDECAR),
        name => name,
    };
    let saved_dir = state_dir_or(options.state_dir)?.join("gateway");
    let saved_file = saved_name.map(|name| saved_dir.join(format!("{name}@{workspace}.json")));

    let transient = options.name.is_none();
    let enrollment = Enrollment {
        workspace: workspace.into(),
        name: options
            .name
            .map_or_else(|| format!("{:016x}", fastrand::u64(..)), String::from),
        backend: options
            .backend
            .map_or_else(|| "proxy".into(), |backend| backend.to_string()),
        transient,
        ..Enrollment::default()
    };
    // Only a named sidecar is expected to come back after it exits.
    let final_state = if transient || options.backend.is_some() {
        State::Ended
    } else {
        State::Stopped
    };
    enroll(
        access_file,
        enrollment,
        saved_file,
        Box::new(move || final_state),
        inputs,
    )
}

/// Joins the gateway under which a long-lived sandbox was created, if there was one, and puts its
/// policy in `inputs`.
pub fn join_long_lived(
    sandbox: &ClaimedSandbox,
    inputs: &mut ConfigInputs,
) -> Result<(), DaemonError> {
    let spec = sandbox.spec();
    let Some(access_file) = spec.gateway.clone() else {
        return Ok(());
    };
    let enrollment = Enrollment {
        workspace: spec.workspace.clone().unwrap_or_default(),
        name: sandbox.id().into(),
        backend: spec.backend.to_string(),
        template: spec.template.clone().unwrap_or_default(),
        transient: true,
        ..Enrollment::default()
    };

    let is_removed = sandbox.removal_check();
    let snapshot = sandbox.snapshot_path();
    let final_state = move || {
        if is_removed() {
            State::Ended
        } else if snapshot.exists() {
            State::Suspended
        } else {
            State::Stopped
        }
    };
    let saved_file = sandbox.directory().join(ENROLLMENT_FILE);
    enroll(
        access_file,
        enrollment,
        Some(saved_file),
        Box::new(final_state),
        inputs,
    )
}

/// Removes a long-lived sandbox and tells its gateway, because the sandbox may have no running
/// supervisor to do that.
pub async fn remove_sandbox(
    local: &LocalSandboxes,
    id: &str,
    reporter: &Reporter,
) -> Result<(), SandboxError> {
    // The enrolment is read first, since removal deletes its file.
    let member = load_member(local, id);
    local.kill(id).await?;
    if let Some(member) = member
        && !member.report_offline_state(State::Ended).await
    {
        reporter.note(format_args!("the gateway has not heard that {id} is gone"));
    }
    Ok(())
}

/// Loads a long-lived sandbox's saved enrolment, or returns `None` if it has none that can be read.
fn load_member(local: &LocalSandboxes, id: &str) -> Option<FleetMember> {
    let (spec, directory) = local.describe(id).ok()?;
    let access = GatewayAccess::read(&spec.gateway?).ok()?;
    FleetMember::load(&access, directory.join(ENROLLMENT_FILE), &Limits::default())
}

/// Enrols at the gateway in `access_file`, and stores the membership and the gateway's policy in
/// `inputs`.
///
/// If there is a `saved_file`, the enrolment is kept there, so that the sandbox can start while the
/// gateway is down.
fn enroll(
    access_file: PathBuf,
    mut enrollment: Enrollment,
    saved_file: Option<PathBuf>,
    final_state: FinalState,
    inputs: &mut ConfigInputs,
) -> Result<(), DaemonError> {
    let access = GatewayAccess::read(&access_file).map_err(DaemonError::other)?;
    let operator = OperatorConfig::load(inputs.config_file())?;
    let limits = Limits::new(&operator.settings);
    let generated_name = if enrollment.transient {
        Some(enrollment.name.clone())
    } else {
        None
    };
    enrollment.host = hostname();

    let validate = |revision: &PolicyRevision| {
        Policy::parse(
            &revision_name(revision),
            revision.text.as_bytes(),
            &operator.settings,
        )?;
        Ok::<_, DaemonError>(())
    };
    let joining = FleetMember::join(&access, enrollment, saved_file, &limits, validate);
    let member = new_runtime()?
        .block_on(joining)
        .map_err(DaemonError::other)?;
    tracing::debug!("joined a fleet");

    if let Some(revision) = member.revision() {
        let name = revision_name(revision);
        if let Some(path) = inputs.policy_file() {
            let path = path.display();
            inputs.reporter().note(format_args!(
                "{path} is not used: the gateway's {name} takes its place"
            ));
        }
        inputs.set_gateway_policy(name, &revision.text);
    }

    // A saved enrolment keeps the name of an earlier start, and the name generated for this one is
    // then unused.
    let generated_name = generated_name.filter(|name| name == member.sandbox_name());
    inputs.membership = Some(Arc::new(Membership::new(
        member,
        generated_name,
        access_file,
        final_state,
    )));
    Ok(())
}
