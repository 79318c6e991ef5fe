//! This module lets the advisor, which turns denials into proposed rules, read the running policy
//! and add to it the rules that a person has approved.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use weir_advisor::{OperatorContext, PolicyStore, PolicyStoreError};
use weir_policy::Policy;

use super::reloader::Reloader;
use crate::error::DaemonError;

/// The advisor's [`PolicyStore`] for a running supervisor. It applies each change as a reload.
pub(crate) struct LivePolicyStore(pub(crate) Arc<Reloader>);

impl PolicyStore for LivePolicyStore {
    fn text(&self) -> Arc<str> {
        Arc::clone(&self.0.active().inputs.policy_text)
    }

    fn file(&self) -> Option<PathBuf> {
        self.0.active().inputs.policy_file().map(PathBuf::from)
    }

    fn operator_context(&self) -> OperatorContext {
        let credentials = self.0.supervisor().generation().credentials.bound_hosts();
        OperatorContext {
            pins: self.0.active().pins.clone(),
            credentials,
        }
    }

    fn validate(&self, text: &str) -> Result<(), PolicyStoreError> {
        let operator = self.0.active().operator_settings.clone();
        Policy::parse("policy", text.as_bytes(), &operator).map_err(DaemonError::from)?;
        Ok(())
    }

    fn apply(
        &self,
        text: String,
    ) -> Pin<Box<dyn Future<Output = Result<(), PolicyStoreError>> + Send + '_>> {
        Box::pin(async {
            self.0
                .apply_approved_policy(text)
                .await
                .map_err(PolicyStoreError::from)
        })
    }
}
