//! [`Registry`]: the middleware of one policy. Each entry becomes a stage, which runs a built-in or
//! a registered gRPC service. The stages that apply to a host form its [`Chain`].

use std::sync::Arc;

use futures_util::future::join_all;
use weir_l7::Host;
use weir_limits::policy::MIDDLEWARE_CONFIG_BYTES;
use weir_limits::{Quantity, Settings};
use weir_policy::{MiddlewareConfig, Policy};

use crate::builtin::Builtin;
use crate::builtin::config_error::BuiltinConfigError;
use crate::chain::Chain;
use crate::context::MiddlewareContext;
use crate::error::StageError;
use crate::registration::Registration;
use crate::remote::RemoteStage;
use crate::remote::envelope::EncodedConfig;
use crate::remote::manifest::Operation;
use crate::remote::service::ServiceClient;
use crate::stage::{Stage, StageImplementation};

/// The stages of one policy, in order. The default has none.
#[derive(Default)]
pub struct Registry {
    stages: Vec<Arc<Stage>>,
    sandbox_id: Arc<str>,
}

/// A policy entry that can never run.
#[derive(Debug)]
pub struct EntryError {
    /// The entry's line in the policy.
    pub line: u32,
    /// What is wrong with the entry.
    pub cause: EntryErrorKind,
}

/// The reason why a policy entry can never run.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum EntryErrorKind {
    #[error(transparent)]
    Builtin(#[from] BuiltinConfigError),
    #[error("no [[middleware]] in the operator file has the name {0:?}")]
    Unregistered(String),
    #[error("once it is encoded, `config` is larger than {id} ({0})", id = MIDDLEWARE_CONFIG_BYTES.id())]
    ConfigTooLarge(Quantity),
}

/// A policy entry whose service is not ready for traffic.
#[derive(Debug)]
pub struct UnreadyEntry<'a> {
    /// The entry in the policy.
    pub entry: &'a MiddlewareConfig,
    /// The reason why its service is not ready.
    pub error: StageError,
}

impl Registry {
    /// Resolves each middleware entry of `policy`. No service is contacted yet.
    pub fn new(
        policy: &Policy,
        registrations: &[Arc<Registration>],
        context: &MiddlewareContext,
    ) -> Result<Self, Vec<EntryError>> {
        let settings = policy.settings();
        let services: Vec<_> = registrations
            .iter()
            .map(|registration| Arc::new(ServiceClient::new(registration, settings, context)))
            .collect();

        let mut stages = Vec::new();
        let mut errors = Vec::new();
        for entry in policy.middlewares() {
            match resolve(entry, &services, settings) {
                Ok(implementation) => stages.push(Arc::new(Stage {
                    entry: entry.clone(),
                    implementation,
                })),
                Err(cause) => errors.push(EntryError {
                    line: entry.line,
                    cause,
                }),
            }
        }
        if errors.is_empty() {
            Ok(Self {
                stages,
                sandbox_id: Arc::clone(&context.sandbox_id),
            })
        } else {
            Err(errors)
        }
    }

    /// Asks each service to describe itself and to validate its configs, and returns the entries
    /// for which that failed. Their services are asked again when traffic needs them.
    pub async fn prepare(&self) -> Vec<UnreadyEntry<'_>> {
        let outcomes = join_all(self.stages.iter().map(|stage| prepare_stage(stage))).await;
        let mut unready = Vec::new();
        for (stage, outcome) in self.stages.iter().zip(outcomes) {
            if let Err(error) = outcome {
                unready.push(UnreadyEntry {
                    entry: &stage.entry,
                    error,
                });
            }
        }
        unready
    }

    /// Returns the chain for traffic to `host`, or `None` if no stage selects that host.
    pub fn select(&self, host: &Host) -> Option<Chain> {
        let stages: Vec<_> = self
            .stages
            .iter()
            .filter(|stage| stage.entry.selects(host))
            .cloned()
            .collect();
        if stages.is_empty() {
            None
        } else {
            Some(Chain {
                stages,
                sandbox_id: Arc::clone(&self.sandbox_id),
            })
        }
    }
}

impl EntryError {
    /// Returns whether the entry only lacks a registration, which an operator file could supply.
    pub fn is_unregistered(&self) -> bool {
        matches!(self.cause, EntryErrorKind::Unregistered(_))
    }
}

impl UnreadyEntry<'_> {
    /// Returns whether the service answered, and disagrees with the operator file or the policy.
    /// Retrying will not help.
    pub fn is_misconfigured(&self) -> bool {
        matches!(
            self.error,
            StageError::Manifest(_) | StageError::ConfigRejected
        )
    }
}

async fn prepare_stage(stage: &Stage) -> Result<(), StageError> {
    let StageImplementation::Remote(remote) = &stage.implementation else {
        return Ok(());
    };
    // Connecting comes first, so that it has its own timeout and does not use up the timeout of a
    // call.
    remote
        .service
        .connect()
        .await
        .map_err(StageError::DescribeFailed)?;
    remote.prepare(Operation::Http).await?;
    remote.prepare(Operation::WebSocket).await?;
    Ok(())
}

/// Finds the built-in or the service that `entry` names.
fn resolve(
    entry: &MiddlewareConfig,
    services: &[Arc<ServiceClient>],
    settings: &Settings,
) -> Result<StageImplementation, EntryErrorKind> {
    if let Some(builtin) = Builtin::new(&entry.middleware, &entry.config, settings)? {
        return Ok(StageImplementation::Builtin(builtin));
    }
    let Some(service) = services
        .iter()
        .find(|service| service.registration.name == entry.middleware)
    else {
        return Err(EntryErrorKind::Unregistered(entry.middleware.clone()));
    };

    let config = EncodedConfig::new(&entry.config);
    let max_bytes = settings.get(MIDDLEWARE_CONFIG_BYTES);
    if config.size() as u64 > max_bytes {
        return Err(EntryErrorKind::ConfigTooLarge(
            MIDDLEWARE_CONFIG_BYTES.quantity(max_bytes),
        ));
    }
    Ok(StageImplementation::Remote(RemoteStage::new(
        Arc::clone(service),
        config,
    )))
}
