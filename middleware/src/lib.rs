//! Middleware: services and built-ins that redact, scan or block what a sandbox sends.
//!
//! A [`Registry`] binds a policy's entries to what they name, and selects the [`Chain`] for a host. A chain gives a
//! [`RequestEvaluation`] for each request and a [`MiddlewareSession`] for each WebSocket. All of them work under the one [`MiddlewareRunner`], which
//! holds the budgets and outlives any registry.

mod builtin;
mod chain;
mod check;
mod context;
mod error;
mod finding;
mod registration;
mod registry;
mod remote;
mod runner;
mod stage;

pub use chain::session::{MessageEvaluation, MiddlewareSession};
pub use chain::{Chain, RequestChange, RequestEvaluation};
pub use check::{CheckStep, check_service};
pub use context::MiddlewareContext;
pub use error::{ChainError, ChainErrorKind, GrpcError, ManifestError, MutationError, PayloadKind, StageError};
pub use finding::StageFinding;
pub use registration::{Registration, RegistrationConfig};
pub use registry::{EntryError, Registry, UnreadyEntry};
pub use remote::channel::{ServiceConnector, ServiceStream, TcpConnector};
pub use remote::signing_key::{SigningKey, SigningKeyError};
pub use runner::{BufferedPayload, MiddlewareRunner, SharedPayload};
use weir_limits::lock;
pub use weir_proto::middleware::WebSocketSessionEndReason as EndReason;

fn random_uuid() -> String {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_ne_bytes()).into_uuid().to_string()
}
