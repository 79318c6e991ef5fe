//! The running policy, as the advisor reads and amends it.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use weir_advisor::{OperatorContext, PolicyStore};
use weir_policy::Policy;

use super::Reloader;
use crate::CliError;

impl PolicyStore for Reloader {
    fn text(&self) -> Arc<str> {
        Arc::clone(&self.in_force().inputs.text)
    }

    fn file(&self) -> Option<PathBuf> {
        self.in_force().inputs.policy_file().map(Into::into)
    }

    fn operator_context(&self) -> OperatorContext {
        let credentials = self.supervisor().generation().credentials.bound_hosts();
        OperatorContext { pins: self.in_force().pins.clone(), credentials }
    }

    fn validate(&self, text: &str) -> Result<(), String> {
        let operator = self.in_force().operator.clone();
        Policy::parse("policy", text.as_bytes(), &operator).map(drop).map_err(|errors| CliError::from(errors).message())
    }

    fn apply(&self, text: String) -> Pin<Box<dyn Future<Output = Result<(), String>> + Send + '_>> {
        Box::pin(self.put_amended(text))
    }
}
