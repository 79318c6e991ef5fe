//! Long-lived sandboxes: the five operations, their lifecycle, and both ends of the control socket.
//!
//! A caller holds a [`Sandbox`] for one sandbox, and [`Sandboxes`] for all else. [`LocalSandboxes`] is the real one: it
//! keeps `state` on disk, and starts a supervisor by running the `weir` binary. There a [`ClaimedSandbox`] listens on the
//! control socket, drives a [`SandboxInstance`], and relays each call to the agent inside without reading it.

mod client;
mod error;
mod lifecycle;
mod local;
mod machine;
mod operations;
mod remove;
pub mod reply;
mod resident;
mod server;
mod socket;
mod state;
#[cfg(test)]
mod tests;
pub mod wire;
mod workload;

pub use async_trait::async_trait;
pub use error::SandboxError;
pub use lifecycle::{BackendKind, Connected, SandboxSpec, SandboxState, SandboxSummary, Sandboxes, StartKind};
pub use local::LocalSandboxes;
pub use machine::{SandboxInstance, Suspension};
pub use operations::{
    BashResult, CapturedText, DirectoryEntry, DirectoryListing, Ending, EntryKind, FileContent, HOME, PythonResult,
    Sandbox,
};
pub use resident::{ClaimedSandbox, EXIT_ALREADY_CLAIMED};
pub use socket::ControlListener;
pub use workload::{Workload, WorkloadError};
