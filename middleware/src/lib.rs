//! Middleware: gRPC services and built-ins that redact, scan or block what a sandbox sends.
//!
//! - A [`Registry`] turns each middleware entry of a policy into a stage, which is either a
//!   built-in or a service that the operator has a [`Registration`] for.
//! - The registry selects the [`Chain`] of stages for a host.
//! - A chain runs a [`RequestEvaluation`] for each HTTP request, and a [`MiddlewareSession`] for
//!   each WebSocket.
//! - All of them draw on the budgets of one [`MiddlewareRunner`], which outlives any registry.

mod builtin;
mod chain;
mod check;
mod context;
mod error;
mod finding;
mod payload;
mod registration;
mod registry;
mod remote;
mod runner;
mod stage;
mod verdict;

pub use builtin::config_error::BuiltinConfigError;
pub use chain::Chain;
pub use chain::request::{RequestChange, RequestEvaluation};
pub use chain::session::{MessageEvaluation, MiddlewareSession};
pub use check::check_service;
pub use check::report::{CheckError, CheckStep};
pub use context::MiddlewareContext;
pub use error::{
    ChainError, ChainErrorKind, GrpcError, ManifestError, MutationError, PayloadKind, StageError,
};
pub use finding::StageFinding;
pub use payload::{BufferedPayload, SharedPayload};
pub use registration::{
    Registration, RegistrationConfig, RegistrationError, RegistrationErrorKind,
};
pub use registry::{EntryError, EntryErrorKind, Registry, UnreadyEntry};
pub use remote::connector::{ServiceConnector, ServiceStream, TcpConnector};
pub use remote::signing_key::{SigningKey, SigningKeyError};
pub use runner::MiddlewareRunner;
pub use weir_proto::middleware::WebSocketSessionEndReason as EndReason;
