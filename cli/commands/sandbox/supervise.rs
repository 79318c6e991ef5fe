//! `weir sandbox supervise` is the supervisor process of one long-lived sandbox. Only weir itself
//! runs it.

use std::process::ExitCode;
use std::rc::Rc;

use weir_backend::{ClaimedSandbox, EXIT_ALREADY_CLAIMED};
use weir_daemon::backend::{self, HostOptions, HostStorage, LaunchSpec, PublishedPorts};
use weir_daemon::paths::state_dir;
use weir_daemon::{ConfigInputs, Daemon, DaemonOptions, InputOptions, LoadedConfig, fleet};
use weir_limits::backend::{CPUS, MEMORY};
use weir_policy::AllowFlag;
use weir_supervisor::CliCommand;

use crate::error::CliError;
use crate::output::reporter;

/// Starts the sandbox `id`, and supervises it until it ends. `is_new` is true if it has never run
/// before.
pub(super) fn run(id: &str, is_new: bool) -> Result<ExitCode, CliError> {
    weir_sys::process::detach();
    // Claiming takes the sandbox's lock, so that it has only one supervisor. `None` means that
    // another has the lock.
    let Some(claim) = ClaimedSandbox::claim(&state_dir()?, id, is_new).map_err(CliError::new)?
    else {
        return Ok(ExitCode::from(EXIT_ALREADY_CLAIMED));
    };
    // This reference keeps the sandbox locked until the supervisor has stopped.
    let claim = Rc::new(claim);
    let spec = claim.spec();
    let loaded = load_config(&claim)?;

    let host = HostOptions {
        policy_file: spec.policy.clone(),
        audit_log: spec.audit_log.clone(),
        storage: HostStorage::LongLived(Rc::clone(&claim)),
    };
    let launch_spec = LaunchSpec {
        image: spec.image.clone(),
        ..LaunchSpec::new(&loaded, &spec.env)?
    };
    let plan = backend::select(spec.backend, host).plan(launch_spec, &loaded)?;

    let options = DaemonOptions {
        audit_log: spec.audit_log.clone(),
        admin: None,
    };
    let mut daemon = Daemon::new(CliCommand::Sandbox, &options, loaded)?;
    daemon.context.id = id.into();
    let status = backend::launch(plan, daemon, async |supervisor, sandbox| {
        sandbox.run(supervisor, PublishedPorts::default()).await
    })?;
    Ok(ExitCode::from(status))
}

/// Joins the sandbox's gateway, if it has one, and loads the policy and the operator file that its
/// spec names.
fn load_config(claim: &ClaimedSandbox) -> Result<LoadedConfig, CliError> {
    let spec = claim.spec();
    let mut allow = Vec::new();
    for text in &spec.allow {
        allow.push(
            text.parse::<AllowFlag>()
                .map_err(CliError::cannot(format!("allow {text:?}")))?,
        );
    }
    let resources = [(CPUS, spec.cpus), (MEMORY, spec.memory)];

    let options = InputOptions {
        policy: spec.policy.as_ref().into(),
        config: spec.config.clone(),
        allow,
        providers: spec.providers.clone(),
        without_providers: !spec.credentials,
        resources: resources
            .into_iter()
            .filter_map(|(limit, value)| Some((limit, value?)))
            .collect(),
    };
    let mut inputs = ConfigInputs::new(options, reporter());
    fleet::join_long_lived(claim, &mut inputs)?;
    Ok(inputs.load()?)
}
