//! Middleware: services and built-ins that redact, scan or block what a sandbox sends.
//!
//! A [`Registry`] binds a policy's entries to what they name, and selects the [`Chain`] for a host. A chain gives a
//! [`Pass`] for each request and a [`Session`] for each WebSocket. All of them work under the one [`Runner`], which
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

pub use chain::{Chain, Change, Pass};
pub use channel::{Connect, Stream, Tcp};
pub use check::{Step, check};
pub use environment::Environment;
pub use fault::{CallError, Fault, Halt, ManifestError, MutationError, Payload, Stop};
pub use note::Note;
pub use registration::{Registration, Section};
pub use registry::{EntryError, Registry, Setback};
pub use runner::{HeldBytes, Runner, SharedBytes};
pub use session::{Message, Session};
pub use token::{KeyError, SigningKey};
use weir_limits::lock;
pub use weir_proto::middleware::WebSocketSessionEndReason as EndReason;

fn random_uuid() -> String {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_ne_bytes()).into_uuid().to_string()
}
