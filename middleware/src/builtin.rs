//! The built-in stages, which run inside weir: `openshell/regex` in [`regex`], and `weir/secrets` in [`secrets`].
//!
//! Both only read payloads. A large payload is searched on a worker thread, so that it does not stall the reactor.

mod coding;
pub(crate) mod config_error;
mod mask;
mod patterns;
mod regex;
mod secrets;

use std::sync::Arc;

use serde_json::{Map, Value};
use weir_l7::Host;
use weir_l7::http::Fields;
use weir_limits::Settings;

use self::config_error::BuiltinConfigError;
use self::secrets::SecretScanner;
use crate::error::ChainErrorKind;
use crate::payload::SharedPayload;
use crate::registration::is_reserved_name;
use crate::runner::MiddlewareRunner;
use crate::verdict::StageResult;

/// A built-in stage, with its config.
pub(crate) enum Builtin {
    Regex,
    Secrets(Arc<SecretScanner>),
}

impl Builtin {
    /// Configures the built-in called `name`. Returns `None` if `name` is one that the operator may register.
    pub(crate) fn new(
        name: &str,
        config: &Map<String, Value>,
        settings: &Settings,
    ) -> Result<Option<Self>, BuiltinConfigError> {
        match name {
            // The policy's loader has validated this one's config.
            "openshell/regex" => Ok(Some(Self::Regex)),
            "weir/secrets" => Ok(Some(Self::Secrets(Arc::new(SecretScanner::new(config, settings)?)))),
            _ if is_reserved_name(name) => Err(BuiltinConfigError::UnknownBuiltin(name.into())),
            _ => Ok(None),
        }
    }

    /// Returns the built-in's own limit on a payload's size. `middleware.payload_bytes` applies as well.
    pub(crate) fn max_payload_bytes(&self) -> u64 {
        match self {
            Self::Regex => regex::MAX_PAYLOAD_BYTES,
            Self::Secrets(_) => u64::MAX,
        }
    }

    /// Inspects a payload that is being sent to `host`. `fields` are the request's headers for a body, and `None` for a
    /// WebSocket message.
    pub(crate) async fn inspect(
        &self,
        runner: &MiddlewareRunner,
        host: &Host,
        fields: Option<&Fields>,
        payload: &SharedPayload,
    ) -> Result<StageResult, ChainErrorKind> {
        let length = payload.bytes().len();
        if length == 0 {
            return Ok(StageResult::default());
        }

        let payload = Arc::clone(payload);
        let computed = match self {
            Self::Regex => runner.pools.compute(host, length, length, move || regex::inspect(payload.bytes())).await,
            Self::Secrets(scanner) => {
                let plan = scanner.plan(fields, length, &runner.limits)?;
                let scanner = Arc::clone(scanner);
                let limits = runner.limits.clone();
                let scan = move || scanner.inspect(plan, payload.bytes(), &limits);
                runner.pools.compute(host, plan.work_bytes, plan.scratch_bytes, scan).await
            }
        };
        let result = computed.map_err(ChainErrorKind::Overloaded)?;
        Ok(result?)
    }
}
