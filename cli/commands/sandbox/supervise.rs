//! `weir sandbox supervise`: the process behind one long-lived sandbox. Only weir itself runs it.

use std::process::ExitCode;

use weir_backend::{Kind, Resident, TAKEN};
use weir_limits::backend::{CPUS, MEMORY};
use weir_policy::Allow;

use super::{native, vm};
use crate::Failure;
use crate::places::state_dir;
use crate::supervisor::assemble::{Assembly, Options};
use crate::supervisor::inputs::Inputs;
use crate::supervisor::joining;

pub(super) fn run(id: &str, new: bool) -> Result<ExitCode, Failure> {
    weir_sandbox::detach();
    let Some(resident) = Resident::claim(&state_dir()?, id, new).map_err(Failure::new)? else {
        return Ok(ExitCode::from(TAKEN));
    };
    let spec = resident.spec();
    let allow = spec.allow.iter().map(|allow| allow.parse::<Allow>().map_err(Failure::to(format!("allow {allow:?}"))));
    let resources = [(CPUS, spec.cpus), (MEMORY, spec.memory)];
    let mut inputs = Inputs {
        policy: spec.policy.as_ref().into(),
        config: spec.config.clone(),
        allow: allow.collect::<Result<_, _>>()?,
        opened: spec.providers.clone(),
        without_providers: !spec.credentials,
        resources: resources.into_iter().filter_map(|(limit, figure)| Some((limit, figure?))).collect(),
        ..Inputs::default()
    };
    joining::join_as_resident(&resident, &mut inputs)?;
    let loaded = inputs.load()?;
    let options = Options { audit_log: spec.audit_log.clone(), ..Options::default() };
    let assemble = |loaded| {
        let mut assembly = Assembly::new(weir_supervisor::Command::Sandbox, &options, loaded)?;
        assembly.around.id = id.into();
        Ok(assembly)
    };
    match spec.backend {
        Kind::Native => native::run(&resident, loaded, assemble)?,
        Kind::Vm => vm::run(&resident, assemble(loaded)?)?,
    }
    Ok(ExitCode::SUCCESS)
}
