//! Long-lived sandboxes: the five operations, their lifecycle, and both ends of the control socket.
//!
//! A caller holds a [`Sandbox`] for one sandbox, and [`Sandboxes`] for all else. [`LocalSandboxes`] is the real one: it
//! keeps `state` on disk, and starts a supervisor by running the `weir` binary. There a [`ClaimedSandbox`] listens on the
//! control socket, drives a [`SandboxInstance`], and relays each call to the agent inside without reading it.

mod claim;
mod client;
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
    BashResult, CapturedText, DirectoryEntry, DirectoryListing, Ending, EntryKind, FileContent, HOME, PythonResult,
    Sandbox,
};
pub use sandboxes::{BackendKind, Connected, SandboxSpec, SandboxState, SandboxSummary, Sandboxes, StartKind};
pub use socket::ControlListener;
pub use workload::{Workload, WorkloadError};
