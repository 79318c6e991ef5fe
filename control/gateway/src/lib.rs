//! This crate is weir's optional control plane: a gRPC service that distributes policy to many
//! supervisors, and collects their status and logs.
//!
//! - [`Gateway`] is the server. It keeps all its state in the store, so any number of replicas can
//!   serve one fleet.
//! - [`GatewayAccess`] is the file that gives a gateway's address, its CA and a token, and
//!   [`Client`] makes calls with it.
//! - A supervisor enrols as a [`FleetMember`], and then runs a [`GatewayLink`] in the background.
//!   The link receives policy revisions and sends status and logs. Enforcement never waits for it.

mod access;
mod client;
mod clock;
mod link;
mod private_file;
pub mod proto;
mod server;
#[cfg(test)]
mod tests;
mod text;
mod tls;

pub use access::{AccessError, GatewayAccess};
pub use client::{AuthenticatedChannel, CallError, Client};
pub use link::{FleetMember, GatewayLink, JoinError, PolicyRevision};
pub use server::{Gateway, NameError, check_name};
pub use tls::{IdentityError, ServerIdentity};
pub use tonic::Code;
