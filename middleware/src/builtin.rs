//! The stages that run inside weir.

mod coding;
mod patterns;
mod regex;
mod secrets;

use std::sync::Arc;

use serde_json::{Map, Value};
use weir_l7::Host;
use weir_l7::http::Fields;
use weir_limits::Settings;

use self::secrets::Secrets;
use crate::error::ChainErrorKind;
use crate::remote::result::Answer;
use crate::runner::{MiddlewareRunner, SharedPayload};

const REDACTED: &[u8] = b"[REDACTED]";

pub(crate) enum Builtin {
    Regex,
    Secrets(Arc<Secrets>),
}

impl Builtin {
    /// `None` if `name` is for the operator to register. An error says what is wrong with the entry.
    pub(crate) fn new(name: &str, config: &Map<String, Value>, settings: &Settings) -> Result<Option<Self>, String> {
        match name {
            // The policy's reader has checked its config.
            "openshell/regex" => Ok(Some(Self::Regex)),
            "weir/secrets" => Secrets::new(config, settings).map(|secrets| Some(Self::Secrets(Arc::new(secrets)))),
            _ if name.starts_with("openshell/") || name.starts_with("weir/") => {
                Err(format!("{name:?} is not a built-in; those are `openshell/regex` and `weir/secrets`"))
            }
            _ => Ok(None),
        }
    }

    pub(crate) fn capacity(&self) -> u64 {
        match self {
            Self::Regex => regex::CAPACITY,
            Self::Secrets(_) => u64::MAX,
        }
    }

    /// Inspects a body under its request's `fields`, or a text message, on its way to `host`.
    pub(crate) async fn inspect(
        &self,
        runner: &MiddlewareRunner,
        host: &Host,
        fields: Option<&Fields>,
        payload: &SharedPayload,
    ) -> Result<Answer, ChainErrorKind> {
        let (length, payload) = (payload.bytes().len(), Arc::clone(payload));
        let inspected = match self {
            _ if length == 0 => return Ok(Answer::default()),
            Self::Regex => runner.pools.compute(host, length, length, move || regex::inspect(payload.bytes())).await,
            Self::Secrets(secrets) => {
                let (secrets, limits) = (Arc::clone(secrets), runner.limits.clone());
                let plan = secrets.plan(fields, length, &limits)?;
                let search = move || secrets.inspect(plan, payload.bytes(), &limits);
                runner.pools.compute(host, plan.work_bytes, plan.scratch_bytes, search).await
            }
        };
        Ok(inspected.map_err(ChainErrorKind::Overloaded)??)
    }
}
