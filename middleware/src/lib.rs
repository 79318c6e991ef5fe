//! Middleware: services and built-ins that redact, scan or block what a sandbox sends.
//!
//! A [`Registry`] binds a policy's entries to what they name, and selects the [`Chain`] for a host. A chain gives a
//! [`RequestEvaluation`] for each request and a [`MiddlewareSession`] for each WebSocket. All of them work under the one [`MiddlewareRunner`], which
//! holds the budgets and outlives any registry.

mod builtin;
mod chain;
mod channel;
mod check;
mod envelope;
mod environment;
mod fault;
mod grpc;
mod headers;
mod note;
mod registration;
mod registry;
mod result;
mod runner;
mod service;
mod session;
mod stage;
mod token;

pub use chain::{Chain, RequestChange, RequestEvaluation};
pub use channel::{ServiceConnector, ServiceStream, TcpConnector};
pub use check::{CheckStep, check_service};
pub use environment::MiddlewareContext;
pub use fault::{ChainError, ChainErrorKind, GrpcError, ManifestError, MutationError, PayloadKind, StageError};
pub use note::StageFinding;
pub use registration::{Registration, RegistrationConfig};
pub use registry::{EntryError, Registry, UnreadyEntry};
pub use runner::{BufferedPayload, MiddlewareRunner, SharedPayload};
pub use session::{MessageEvaluation, MiddlewareSession};
pub use token::{SigningKey, SigningKeyError};
use weir_limits::lock;
pub use weir_proto::middleware::WebSocketSessionEndReason as EndReason;

fn random_uuid() -> String {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_ne_bytes()).into_uuid().to_string()
}
