//! A policy's entries, each bound to a built-in or to a registered service.

use std::sync::Arc;

use futures_util::future::join_all;
use weir_l7::Host;
use weir_limits::Settings;
use weir_limits::policy::MIDDLEWARE_CONFIG_BYTES;
use weir_policy::{MiddlewareConfig, Policy};

use crate::builtin::Builtin;
use crate::chain::Chain;
use crate::context::MiddlewareContext;
use crate::error::StageError;
use crate::registration::Registration;
use crate::remote::envelope::Config;
use crate::remote::service::{Operation, Service};
use crate::stage::{Engine, Remote, Stage};

/// The stages of one policy, in order. The default has none.
#[derive(Default)]
pub struct Registry {
    stages: Vec<Arc<Stage>>,
    sandbox: Arc<str>,
}

/// An entry that can never run.
#[derive(Debug)]
pub struct EntryError {
    /// Its line in the policy.
    pub line: u32,
    /// What is wrong, and what to do.
    pub cause: String,
    /// Whether an operator file could put it right.
    pub is_unregistered: bool,
}

/// An entry whose service is not ready.
#[derive(Debug)]
pub struct UnreadyEntry<'a> {
    /// The entry.
    pub entry: &'a MiddlewareConfig,
    /// Why.
    pub error: StageError,
}

impl Registry {
    /// Binds each entry. Nothing is called yet.
    pub fn new(
        policy: &Policy,
        registrations: &[Arc<Registration>],
        environment: &MiddlewareContext,
    ) -> Result<Self, Vec<EntryError>> {
        let settings = policy.settings();
        let services: Vec<_> =
            registrations.iter().map(|one| Arc::new(Service::new(one, settings, environment))).collect();
        let (mut stages, mut errors) = (Vec::new(), Vec::new());
        for entry in policy.middlewares() {
            match bind(entry, &services, settings) {
                Ok(engine) => stages.push(Arc::new(Stage { entry: entry.clone(), engine })),
                Err(error) => errors.push(error),
            }
        }
        if errors.is_empty() { Ok(Self { stages, sandbox: Arc::clone(&environment.sandbox_id) }) } else { Err(errors) }
    }

    /// Has each service describe itself and check its configs. One that does not is asked again when traffic needs it.
    pub async fn prepare(&self) -> Vec<UnreadyEntry<'_>> {
        let prepared = join_all(self.stages.iter().map(|stage| prepare(&stage.engine))).await;
        let outcomes = self.stages.iter().zip(prepared);
        outcomes
            .filter_map(|(stage, outcome)| Some(UnreadyEntry { entry: &stage.entry, error: outcome.err()? }))
            .collect()
    }

    /// The stages for traffic to `host`, if there are any.
    pub fn select(&self, host: &Host) -> Option<Chain> {
        let stages: Vec<_> = self.stages.iter().filter(|stage| stage.entry.selects(host)).cloned().collect();
        (!stages.is_empty()).then(|| Chain { stages, sandbox: Arc::clone(&self.sandbox) })
    }
}

impl UnreadyEntry<'_> {
    /// Whether the service answered, and disagrees with the operator file or the policy. Waiting will not help then.
    pub fn is_misconfigured(&self) -> bool {
        matches!(self.error, StageError::Manifest(_) | StageError::ConfigRejected)
    }
}

async fn prepare(engine: &Engine) -> Result<(), StageError> {
    let Engine::Remote(remote) = engine else { return Ok(()) };
    remote.service.channel.sender().await.map_err(StageError::DescribeFailed)?;
    remote.ready(Operation::Http).await?;
    remote.ready(Operation::WebSocket).await.map(drop)
}

fn bind(entry: &MiddlewareConfig, services: &[Arc<Service>], settings: &Settings) -> Result<Engine, EntryError> {
    let error = |cause| EntryError { line: entry.line, cause, is_unregistered: false };
    if let Some(builtin) = Builtin::new(&entry.middleware, &entry.config, settings).map_err(error)? {
        return Ok(Engine::Builtin(builtin));
    }
    let Some(service) = services.iter().find(|service| service.registration.name == entry.middleware) else {
        let cause = format!("no [[middleware]] in the operator file has the name {:?}", entry.middleware);
        return Err(EntryError { is_unregistered: true, ..error(cause) });
    };
    let (config, most) = (Config::new(&entry.config), settings.get(MIDDLEWARE_CONFIG_BYTES));
    if config.size() as u64 > most {
        let (id, most) = (MIDDLEWARE_CONFIG_BYTES.id(), MIDDLEWARE_CONFIG_BYTES.quantity(most));
        return Err(error(format!("once it is encoded, `config` is larger than {id} ({most})")));
    }
    Ok(Engine::Remote(Remote::new(Arc::clone(service), config)))
}
