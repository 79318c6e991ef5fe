//! The supervisor, as its stages see it.

use std::sync::Arc;

use weir_limits::Limits;

use crate::channel::Connect;
use crate::token::SigningKey;

/// What every registry of one supervisor has in common.
#[derive(Clone)]
pub struct Environment {
    /// The process's bounds.
    pub limits: Limits,
    /// The sandbox's id.
    pub sandbox: Arc<str>,
    /// Signs caller tokens. Without it none is sent.
    pub key: Option<Arc<SigningKey>>,
    /// Reaches the services.
    pub connect: Arc<dyn Connect>,
}
