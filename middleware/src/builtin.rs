//! The built-in middleware, which runs inside weir: `openshell/regex` in [`regex`], and
//! `weir/secrets` in [`secrets`].
//!
//! Both inspect only payloads, which are request bodies and WebSocket messages. A large payload is
//! searched on a worker thread, so that it does not stall the thread that moves all traffic.

mod coding;
pub(crate) mod config_error;
mod mask;
mod patterns;
mod regex;
mod secrets;

use std::sync::Arc;

use serde_json::{Map, Value};
use weir_l7::Host;
use weir_limits::Settings;

use self::config_error::BuiltinConfigError;
use self::secrets::SecretScanner;
use crate::error::ChainErrorKind;
use crate::payload::{PayloadOrigin, SharedPayload};
use crate::registration::is_reserved_name;
use crate::runner::MiddlewareRunner;
use crate::verdict::StageResult;

/// A built-in stage, with its config.
pub(crate) enum Builtin {
    Regex,
    Secrets(Arc<SecretScanner>),
}

impl Builtin {
    /// Configures the built-in called `name`. Returns `None` if `name` is one that the operator may
    /// register.
    pub(crate) fn new(
        name: &str,
        config: &Map<String, Value>,
        settings: &Settings,
    ) -> Result<Option<Self>, BuiltinConfigError> {
        match name {
            // The policy's loader has validated this one's config.
            "openshell/regex" => Ok(Some(Self::Regex)),
            "weir/secrets" => Ok(Some(Self::Secrets(Arc::new(SecretScanner::new(
                config, settings,
            )?)))),
            _ if is_reserved_name(name) => Err(BuiltinConfigError::UnknownBuiltin(name.into())),
            _ => Ok(None),
        }
    }

    /// Returns the built-in's own limit on a payload's size. `middleware.payload_bytes` applies as
    /// well.
    pub(crate) fn max_payload_bytes(&self) -> u64 {
        match self {
            Self::Regex => regex::MAX_PAYLOAD_BYTES,
            Self::Secrets(_) => u64::MAX,
        }
    }

    /// Inspects a payload that is being sent to `host`.
    pub(crate) async fn inspect(
        &self,
        runner: &MiddlewareRunner,
        host: &Host,
        origin: PayloadOrigin<'_>,
        payload: &SharedPayload,
    ) -> Result<StageResult, ChainErrorKind> {
        let length = payload.bytes().len();
        if length == 0 {
            return Ok(StageResult::default());
        }

        let payload = Arc::clone(payload);
        let computed = match self {
            Self::Regex => {
                // The search reads the payload once, and the redacted copy is no longer than the
                // payload.
                let work_bytes = length;
                let scratch_bytes = length;
                runner
                    .pools
                    .compute(host, work_bytes, scratch_bytes, move || {
                        regex::inspect(payload.bytes())
                    })
                    .await
            }
            Self::Secrets(scanner) => {
                let plan = scanner.plan(origin, length, &runner.limits)?;
                let scanner = Arc::clone(scanner);
                let limits = runner.limits.clone();
                let scan = move || scanner.inspect(plan, payload.bytes(), &limits);
                runner
                    .pools
                    .compute(host, plan.work_bytes, plan.scratch_bytes, scan)
                    .await
            }
        };
        let result = computed.map_err(ChainErrorKind::Overloaded)?;
        Ok(result?)
    }
}
