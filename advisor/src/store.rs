//! This module defines how the advisor reads and changes the running policy. The daemon implements
//! it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use weir_l7::Host;

/// An error from a [`PolicyStore`]. Its message is shown to the operator or to the proposing agent.
pub type PolicyStoreError = Box<dyn std::error::Error + Send + Sync>;

/// Gives access to the policy that a supervisor is enforcing.
pub trait PolicyStore: Send + Sync + 'static {
    /// Returns the policy's text, which is empty if the supervisor has no policy.
    fn text(&self) -> Arc<str>;

    /// Returns the path of the policy file, if there is one.
    fn file(&self) -> Option<PathBuf>;

    /// Returns the operator's settings that affect what a new rule would allow.
    fn operator_context(&self) -> OperatorContext;

    /// Checks that `text` would load as a policy.
    fn validate(&self, text: &str) -> Result<(), PolicyStoreError>;

    /// Makes an approved `text` the running policy, and writes it to the policy file.
    fn apply(
        &self,
        text: String,
    ) -> Pin<Box<dyn Future<Output = Result<(), PolicyStoreError>> + Send + '_>>;
}

/// The settings outside the policy that affect what a new rule would allow.
#[derive(Clone, Debug, Default)]
pub struct OperatorContext {
    /// Pairs the name of each credential provider (a service whose secrets weir injects) with a
    /// pattern of the hosts that receive its secrets.
    pub credentials: Vec<(String, String)>,
    /// Lists the names to which `[network.hosts]` in the operator file gives a fixed address, in
    /// place of a DNS lookup.
    pub pins: Vec<(Host, IpAddr)>,
}
