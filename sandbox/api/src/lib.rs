//! The API of long-lived sandboxes, and both ends of the control socket that implements it.
//!
//! A client uses [`Sandboxes`] to create, suspend and remove sandboxes, and [`Sandbox`] to run code
//! and move files in one of them. [`LocalSandboxes`] implements the former for this machine: it
//! keeps a directory for each sandbox, and starts a supervisor process for each by running the
//! `weir` binary.
//!
//! In that process, a [`ClaimedSandbox`] listens on the control socket, and suspends and resumes a
//! [`SandboxInstance`]. It relays each call, without parsing it, to the agent, which is weir's
//! process inside the sandbox that runs code and file operations. The client then validates the
//! agent's reply with [`reply`].
//!
//! Although this crate is called `weir-backend`, it starts no sandbox itself. The `Backend` trait,
//! with its native and VM implementations, is in `weir_daemon::backend` (`daemon/src/backend.rs`).

mod claim;
mod client;
mod connection;
mod directory;
mod error;
mod instance;
mod local;
mod remove;
pub mod reply;
mod sandbox;
mod sandboxes;
mod server;
mod socket;
mod spawn;
mod spec;
#[cfg(test)]
mod tests;
pub mod wire;
mod workload;

pub use async_trait::async_trait;
pub use claim::{ClaimedSandbox, EXIT_ALREADY_CLAIMED};
pub use error::SandboxError;
pub use instance::{SandboxInstance, Suspension};
pub use local::LocalSandboxes;
pub use sandbox::{
    BashResult, CapturedText, DirectoryEntry, DirectoryListing, Ending, EntryKind, FileContent,
    HOME, PythonResult, Sandbox,
};
pub use sandboxes::{Connected, SandboxState, SandboxSummary, Sandboxes, StartKind};
pub use socket::ControlListener;
pub use spec::{BackendKind, SandboxSpec};
pub use workload::{Workload, WorkloadError};
