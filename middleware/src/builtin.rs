//! The stages that run inside weir.

mod coding;
mod patterns;
mod regex;
mod secrets;

use serde_json::{Map, Value};
use weir_l7::http::Fields;
use weir_limits::Settings;

use self::secrets::Secrets;
use crate::fault::Halt;
use crate::result::Answer;
use crate::runner::Runner;

const REDACTED: &[u8] = b"[REDACTED]";

pub(crate) enum Builtin {
    Regex,
    Secrets(Secrets),
}

impl Builtin {
    /// `None` if `name` is for the operator to register. An error says what is wrong with the entry.
    pub(crate) fn new(name: &str, config: &Map<String, Value>, settings: &Settings) -> Result<Option<Self>, String> {
        match name {
            // The policy's reader has checked its config.
            "openshell/regex" => Ok(Some(Self::Regex)),
            "weir/secrets" => Secrets::new(config, settings).map(|secrets| Some(Self::Secrets(secrets))),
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

    /// Inspects a body under its request's `fields`, or a text message.
    pub(crate) async fn inspect(&self, runner: &Runner, fields: Option<&Fields>, bytes: &[u8]) -> Result<Answer, Halt> {
        match self {
            _ if bytes.is_empty() => Ok(Answer::default()),
            Self::Regex => {
                let _copy = runner.scratch(bytes.len()).await?;
                Ok(regex::inspect(bytes)?)
            }
            Self::Secrets(secrets) => secrets.inspect(runner, fields, bytes).await,
        }
    }
}
