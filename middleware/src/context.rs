//! [`MiddlewareContext`]: what the middleware needs from the supervisor that it runs in.

use std::sync::Arc;

use weir_limits::Limits;

use crate::remote::connector::ServiceConnector;
use crate::remote::signing_key::SigningKey;

/// The settings that every [`Registry`](crate::Registry) of one supervisor shares, across reloads.
#[derive(Clone)]
pub struct MiddlewareContext {
    /// The process's limits.
    pub limits: Limits,
    /// The id by which services know the sandbox.
    pub sandbox_id: Arc<str>,
    /// The key that signs the JWTs with which weir authenticates itself to services. Without a key,
    /// calls carry no token.
    pub signing_key: Option<Arc<SigningKey>>,
    /// The connector that opens connections to services.
    pub connector: Arc<dyn ServiceConnector>,
}
