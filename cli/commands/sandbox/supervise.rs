//! `weir sandbox supervise`: the process behind one long-lived sandbox. Only weir itself runs it.

use std::process::ExitCode;

use weir_backend::{BackendKind, ClaimedSandbox, EXIT_ALREADY_CLAIMED};
use weir_daemon::paths::state_dir;
use weir_daemon::{ConfigInputs, Daemon, fleet as joining};
use weir_daemon::{DaemonOptions, InputOptions};
use weir_limits::backend::{CPUS, MEMORY};
use weir_policy::AllowFlag;

use super::{native, vm};
use crate::error::CliError;

pub(super) fn run(id: &str, new: bool) -> Result<ExitCode, CliError> {
    weir_sys::process::detach();
    let Some(resident) = ClaimedSandbox::claim(&state_dir()?, id, new).map_err(CliError::new)? else {
        return Ok(ExitCode::from(EXIT_ALREADY_CLAIMED));
    };
    let spec = resident.spec();
    let allow =
        spec.allow.iter().map(|allow| allow.parse::<AllowFlag>().map_err(CliError::cannot(format!("allow {allow:?}"))));
    let resources = [(CPUS, spec.cpus), (MEMORY, spec.memory)];
    let options = InputOptions {
        policy: spec.policy.as_ref().into(),
        config: spec.config.clone(),
        allow: allow.collect::<Result<_, _>>()?,
        providers: spec.providers.clone(),
        without_providers: !spec.credentials,
        resources: resources.into_iter().filter_map(|(limit, figure)| Some((limit, figure?))).collect(),
    };
    let mut inputs = ConfigInputs::new(options, crate::output::reporter());
    joining::join_as_resident(&resident, &mut inputs)?;
    let loaded = inputs.load()?;
    let options = DaemonOptions { audit_log: spec.audit_log.clone(), admin: None };
    let assemble = |loaded| {
        let mut assembly = Daemon::new(weir_supervisor::CliCommand::Sandbox, &options, loaded)?;
        assembly.context.id = id.into();
        Ok(assembly)
    };
    match spec.backend {
        BackendKind::Native => native::run(&resident, loaded, assemble)?,
        BackendKind::Vm => vm::run(&resident, assemble(loaded)?)?,
    }
    Ok(ExitCode::SUCCESS)
}
