//! The supervisor, as its stages see it.

use std::sync::Arc;

use weir_limits::Limits;

use crate::remote::channel::ServiceConnector;
use crate::remote::signing_key::SigningKey;

/// What every registry of one supervisor has in common.
#[derive(Clone)]
pub struct MiddlewareContext {
    /// The process's bounds.
    pub limits: Limits,
    /// The sandbox's id.
    pub sandbox_id: Arc<str>,
    /// Signs caller tokens. Without it none is sent.
    pub signing_key: Option<Arc<SigningKey>>,
    /// Reaches the services.
    pub connector: Arc<dyn ServiceConnector>,
}
