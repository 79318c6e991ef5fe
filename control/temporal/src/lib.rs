//! This crate runs the reaper, which removes idle conversations, as a Temporal Schedule across
//! several hosts.
//!
//! Temporal decides when a sweep runs, and ensures that only one runs at a time. A [`ReaperWorker`]
//! on each host does the work that Temporal hands it.
//!
//! The crate calls Temporal's gRPC API directly. Its one two-step workflow does not need Temporal's
//! SDK, which would add about 90 crates and change the features of tokio, rustls and tonic for the
//! whole binary.

mod api;
mod client;
mod connector;
mod schedule;
mod server;
mod sweep;
#[cfg(test)]
mod tests;
mod worker;

pub use server::{ServerConfigError, TemporalServer};
pub use worker::ReaperWorker;
