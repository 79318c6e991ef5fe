//! Joining a policy's `network_middlewares` to the operator's registrations.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::Arc;

use weir_l7::Host;
use weir_limits::Limits;
use weir_middleware::{EntryError, MiddlewareContext, Registration, Registry, SigningKey, TcpConnector, UnreadyEntry};
use weir_policy::Policy;

use crate::config::OperatorConfig;
use crate::places::state_dir;
use crate::{CliError, print};

/// The supervisor on whose behalf services are called.
pub(crate) struct Caller<'a> {
    pub(crate) limits: &'a Limits,
    pub(crate) id: &'a str,
    /// Where the signing key is, if not in the usual place.
    pub(crate) state_dir: Option<&'a Path>,
}

impl Caller<'_> {
    pub(crate) fn environment(&self, config: &OperatorConfig, signs: bool) -> Result<MiddlewareContext, CliError> {
        Ok(MiddlewareContext {
            limits: self.limits.clone(),
            sandbox_id: self.id.into(),
            signing_key: signs.then(|| signing_key(self.state_dir)).transpose()?.map(Arc::new),
            connector: Arc::new(TcpConnector(config.pins.clone())),
        })
    }
}

/// The policy's stages. A service that is down gets a warning, and one that disagrees with the files is an error.
pub(crate) async fn registry(
    policy: &Policy,
    config: &OperatorConfig,
    caller: &Caller<'_>,
) -> Result<Registry, CliError> {
    let registry = bind(policy, config, caller)?;
    prepare(&registry, policy, |_| false).await?;
    Ok(registry)
}

/// Compiles the built-ins and reads the signing key. This blocks, and calls no service.
pub(crate) fn bind(policy: &Policy, config: &OperatorConfig, caller: &Caller<'_>) -> Result<Registry, CliError> {
    let used = |service: &Registration| policy.middlewares().iter().any(|entry| entry.middleware == service.name());
    let signs = config.middleware.iter().any(|service| service.is_authenticated() && used(service));
    let registry = Registry::new(policy, &config.middleware, &caller.environment(config, signs)?);
    registry.map_err(|errors| refuse(policy, &errors))
}

/// Calls each service. One that disagrees with the files is an error, unless it `is_excused` and counts as down.
pub(crate) async fn prepare(
    registry: &Registry,
    policy: &Policy,
    is_excused: impl Fn(&UnreadyEntry<'_>) -> bool,
) -> Result<(), CliError> {
    let setbacks = registry.prepare().await.into_iter();
    let (mistakes, absent): (Vec<_>, Vec<_>) = setbacks.partition(|one| one.is_misconfigured() && !is_excused(one));
    let said =
        |UnreadyEntry { entry, error: fault }: &UnreadyEntry<'_>| format!("middleware {:?}: {fault}", entry.middleware);
    if !mistakes.is_empty() {
        let cause = |mistake| format!("{}; `weir middleware check` says more", said(mistake));
        return Err(CliError::lines(mistakes.iter().map(|one| at(policy, one.entry.line, "error", cause(one)))));
    }
    for setback in &absent {
        let fate = if setback.entry.fail_open { "goes on uninspected" } else { "is refused" };
        warn(policy, setback.entry.line, format_args!("{}; until it answers, its traffic {fate}", said(setback)));
    }
    Ok(())
}

/// Binds the entries without calling anything, and gives the number of warnings. Unless the operator file `is_final`,
/// another could register a name that it lacks.
pub(crate) fn check_entries(policy: &Policy, config: &OperatorConfig, is_final: bool) -> Result<usize, CliError> {
    let caller = Caller { limits: &Limits::new(policy.settings()), id: "", state_dir: None };
    let errors = Registry::new(policy, &config.middleware, &caller.environment(config, false)?).err();
    let (open, errors): (Vec<_>, Vec<_>) =
        errors.into_iter().flatten().partition(|one| one.is_unregistered && !is_final);
    open.iter().for_each(|entry| warn(policy, entry.line, &entry.cause));
    if errors.is_empty() { Ok(open.len()) } else { Err(refuse(policy, &errors)) }
}

/// What `weir policy explain`, which runs no stage, says of them.
pub(crate) fn explain(policy: &Policy, host: &Host) -> Option<String> {
    let stages = policy.middlewares().iter().filter(|entry| entry.selects(host));
    let keys: Vec<_> = stages.map(|entry| format!("`{}`", entry.key.escape_debug())).collect();
    (!keys.is_empty()).then(|| format!("middleware may still change or refuse it: {}", keys.join(", then ")))
}

pub(crate) fn signing_key(named: Option<&Path>) -> Result<SigningKey, CliError> {
    let dir = named.map_or_else(state_dir, |dir| Ok(dir.to_owned()))?;
    SigningKey::open(&dir).map_err(CliError::cannot(format!("use the signing key in {}", dir.display())))
}

fn refuse(policy: &Policy, errors: &[EntryError]) -> CliError {
    CliError::lines(errors.iter().map(|error| at(policy, error.line, "error", &error.cause)))
}

fn warn(policy: &Policy, line: u32, cause: impl Display) {
    print(io::stderr(), &(at(policy, line, "warning", cause) + "\n"));
}

fn at(policy: &Policy, line: u32, level: &str, cause: impl Display) -> String {
    format!("{}:{line}: {level}: {cause}", policy.file().escape_debug())
}
