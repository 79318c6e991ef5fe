//! These modules are the two ends of the operator socket, which `weir top`, `weir answer` and
//! `weir proposals` use.
//!
//! Every supervisor listens on the Unix socket `STATE/supervisors/ID/control`. Each connection
//! carries one JSON request and one JSON response. Only the supervisor's owner can connect: the
//! state directory is hidden from a sandbox, and the listener rejects a peer from any other user
//! namespace.

mod client;
pub(crate) mod server;

pub use self::client::SupervisorClient;
