//! The running policy, as the advisor reads and amends it.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use weir_advisor::{Book, Surroundings};
use weir_policy::Policy;

use super::Reloader;
use crate::Failure;

impl Book for Reloader {
    fn text(&self) -> Arc<str> {
        Arc::clone(&self.in_force().inputs.text)
    }

    fn file(&self) -> Option<PathBuf> {
        self.in_force().inputs.policy_file().map(Into::into)
    }

    fn surroundings(&self) -> Surroundings {
        let credentials = self.supervisor().generation().credentials.bound_hosts();
        Surroundings { pins: self.in_force().pins.clone(), credentials }
    }

    fn check(&self, text: &str) -> Result<(), String> {
        let operator = self.in_force().operator.clone();
        Policy::parse("policy", text.as_bytes(), &operator).map(drop).map_err(|errors| Failure::from(errors).cause())
    }

    fn amend(&self, text: String) -> Pin<Box<dyn Future<Output = Result<(), String>> + Send + '_>> {
        Box::pin(self.put_amended(text))
    }
}
