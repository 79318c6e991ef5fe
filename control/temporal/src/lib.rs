//! The reaper as a Temporal Schedule. Temporal decides when a sweep runs and that only one does; a [`ReaperWorker`] on each
//! host does what it is handed.
//!
//! This speaks Temporal's gRPC API through the client that weir already has. One workflow of two steps needs none of
//! the SDK, which would add about 90 crates and change the features of tokio, rustls and tonic for the whole binary.

mod api;
mod client;
mod schedule;
mod sweep;
#[cfg(test)]
mod tests;
mod worker;

pub use client::TemporalServer;
pub use worker::ReaperWorker;
