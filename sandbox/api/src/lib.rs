//! Long-lived sandboxes: the five operations, their lifecycle, and both ends of the control socket.
//!
//! A caller holds a [`Backend`] for one sandbox, and [`Sandboxes`] for all else. [`Local`] is the real one: it
//! keeps `state` on disk, and starts a supervisor by running the `weir` binary. There a [`Resident`] listens on the
//! control socket, drives a [`Machine`], and relays each call to the agent inside without reading it.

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
pub use error::Error;
pub use lifecycle::{Connected, Kind, Sandboxes, Spec, Start, State, Summary};
pub use local::Local;
pub use machine::{Kept, Machine};
pub use operations::{Backend, Bash, Content, Ending, Entry, EntryKind, HOME, Listing, Python, Text};
pub use resident::{Resident, TAKEN};
pub use socket::Listener;
pub use workload::{Workload, WorkloadError};
