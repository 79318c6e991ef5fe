//! This crate is the supervisor: the policy proxy that is a sandbox's only way out.
//!
//! Traffic passes through these stages, each of which has its own module and its own state:
//!
//! 1. `ingress` accepts a connection under a permit from `admission`, terminates TLS and reads HTTP requests.
//! 2. `routing` evaluates the destination for the process that `caller` has identified, and then resolves it.
//! 3. `pipeline` evaluates each request, runs middleware and injects credentials.
//! 4. `upstream` sends the request, and streams the response back through the filters in `response`.
//! 5. `relay` carries tunnels and WebSocket sessions.
//! 6. `report` turns each decision into an audit record, metrics and, for an error, a response.
//!
//! [`Supervisor`] assembles the stages, and is the crate's entry point.

mod admission;
mod body;
mod caller;
mod codec;
mod dns;
mod error;
mod fake_ip;
mod generation;
mod ingress;
mod pipeline;
mod ports;
mod relay;
mod report;
mod resources;
mod response;
mod routing;
mod supervisor;
#[cfg(test)]
mod tests;
mod upstream;

pub use crate::caller::CallerSource;
pub use crate::generation::Generation;
pub use crate::ingress::admin::serve_standalone_admin;
pub use crate::ingress::guest::{CallerResolver, GuestConnection, ReportedCaller};
pub use crate::ingress::listener::ListenerKind;
pub use crate::report::context::CliCommand;
pub use crate::supervisor::Supervisor;
pub use crate::supervisor::components::SupervisorParts;
