//! This module connects the entries in a policy's `network_middlewares` to the gRPC services that
//! the operator file (weir's TOML configuration) registers. Each entry becomes a stage, which
//! inspects requests.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use weir_limits::Limits;
use weir_middleware::{
    EntryError, MiddlewareContext, Registration, Registry, SigningKey, TcpConnector, UnreadyEntry,
};
use weir_policy::Policy;

use super::operator::OperatorConfig;
use crate::error::{DaemonError, PolicyLineError};
use crate::paths::state_dir_or;
use crate::report::Reporter;

/// The supervisor on whose behalf middleware services are called.
pub struct SupervisorIdentity<'a> {
    /// The supervisor's limits.
    pub limits: &'a Limits,
    /// The sandbox id that is sent to the services.
    pub id: &'a str,
    /// The state directory that contains the signing key, or `None` for the default one.
    pub state_dir: Option<&'a Path>,
}

impl SupervisorIdentity<'_> {
    /// Returns the context for calls to services. The signing key is read, or created, only if
    /// `needs_signing_key`.
    pub fn context(
        &self,
        config: &OperatorConfig,
        needs_signing_key: bool,
    ) -> Result<MiddlewareContext, DaemonError> {
        let signing_key = if needs_signing_key {
            Some(Arc::new(signing_key(self.state_dir)?))
        } else {
            None
        };
        Ok(MiddlewareContext {
            limits: self.limits.clone(),
            sandbox_id: self.id.into(),
            signing_key,
            connector: Arc::new(TcpConnector::new(config.pins.clone(), self.limits)),
        })
    }
}

/// Opens the key that signs calls to middleware services, and creates it on first use.
pub fn signing_key(state_dir: Option<&Path>) -> Result<SigningKey, DaemonError> {
    let dir = state_dir_or(state_dir)?;
    SigningKey::open(&dir).map_err(DaemonError::cannot(format!(
        "use the signing key in {}",
        dir.display()
    )))
}

/// Builds the policy's middleware stages. It blocks to compile built-in stages and read the key,
/// but calls no service.
pub(crate) fn build_registry(
    policy: &Policy,
    config: &OperatorConfig,
    identity: &SupervisorIdentity<'_>,
) -> Result<Registry, DaemonError> {
    let is_used = |service: &Registration| {
        policy
            .middlewares()
            .iter()
            .any(|entry| entry.middleware == service.name())
    };
    let needs_signing_key = config
        .middleware
        .iter()
        .any(|service| service.is_authenticated() && is_used(service));
    let context = identity.context(config, needs_signing_key)?;
    Registry::new(policy, &config.middleware, &context)
        .map_err(|errors| invalid_entries(policy, &errors))
}

/// Calls each service once, to check that it is up and agrees with the configuration.
///
/// A service that is down gets a warning. A service that disagrees is an error, unless
/// `is_tolerated` returns true for it, in which case it is treated as down.
pub(crate) async fn connect_services(
    registry: &Registry,
    policy: &Policy,
    reporter: &Reporter,
    is_tolerated: impl Fn(&UnreadyEntry<'_>) -> bool,
) -> Result<(), DaemonError> {
    let unready = registry.prepare().await;
    let describe = |unready: &UnreadyEntry<'_>| {
        format!(
            "middleware {:?}: {}",
            unready.entry.middleware, unready.error
        )
    };

    let mut errors = Vec::new();
    for service in &unready {
        if service.is_misconfigured() && !is_tolerated(service) {
            let message = format!("{}; `weir middleware check` says more", describe(service));
            errors.push(line_error(policy, service.entry.line, message));
        }
    }
    if !errors.is_empty() {
        return Err(DaemonError::InvalidMiddleware(errors));
    }

    for service in &unready {
        let effect = if service.entry.fail_open {
            "goes on uninspected"
        } else {
            "is refused"
        };
        let message = format!(
            "{}; until it answers, its traffic {effect}",
            describe(service)
        );
        warn(reporter, policy, service.entry.line, message);
    }
    Ok(())
}

/// Validates the policy's middleware entries without calling any service, and returns the number of
/// warnings.
///
/// An entry whose service is not registered is an error if `require_registered`. Otherwise it is a
/// warning, because the policy may be meant for another operator file.
pub fn validate_entries(
    policy: &Policy,
    config: &OperatorConfig,
    require_registered: bool,
    reporter: &Reporter,
) -> Result<usize, DaemonError> {
    // No service is called, so neither a sandbox id nor the key is needed.
    let identity = SupervisorIdentity {
        limits: &Limits::new(policy.settings()),
        id: "",
        state_dir: None,
    };
    let needs_signing_key = false;
    let Err(problems) = Registry::new(
        policy,
        &config.middleware,
        &identity.context(config, needs_signing_key)?,
    ) else {
        return Ok(0);
    };

    let (warnings, errors): (Vec<_>, Vec<_>) = problems
        .into_iter()
        .partition(|problem| problem.is_unregistered() && !require_registered);
    for warning in &warnings {
        warn(reporter, policy, warning.line, &warning.cause);
    }
    if errors.is_empty() {
        Ok(warnings.len())
    } else {
        Err(invalid_entries(policy, &errors))
    }
}

fn invalid_entries(policy: &Policy, errors: &[EntryError]) -> DaemonError {
    DaemonError::InvalidMiddleware(
        errors
            .iter()
            .map(|error| line_error(policy, error.line, &error.cause))
            .collect(),
    )
}

fn line_error(policy: &Policy, line: u32, message: impl Display) -> PolicyLineError {
    PolicyLineError {
        file: policy.file().into(),
        line,
        message: message.to_string(),
    }
}

fn warn(reporter: &Reporter, policy: &Policy, line: u32, message: impl Display) {
    reporter.diagnostic(format_args!(
        "{}:{line}: warning: {message}",
        policy.file().escape_debug()
    ));
}
