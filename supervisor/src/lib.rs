//! This crate is the supervisor: the policy proxy that is a sandbox's only way out.
//!
//! Traffic passes through these stages, each of which has its own module and its own state:
//!
//! 1. `ingress` accepts a connection under a permit from `admission`, terminates TLS and reads HTTP
//!    requests.
//! 2. `routing` evaluates the destination for the process that `caller` has identified, and then
//!    resolves it.
//! 3. `pipeline` evaluates each request, runs middleware and injects credentials.
//! 4. `upstream` sends the request, and streams the response back through the filters in
//!    `response`.
//! 5. `relay` carries tunnels and WebSocket sessions.
//! 6. `report` turns each decision into an audit record, metrics and, for an error, a response.
//!
//! [`Supervisor`] assembles the stages, and is the crate's entry point.
//!
//! These terms recur throughout the crate:
//!
//! - The *explicit proxy* serves clients that know of it, through CONNECT and absolute URLs. A
//!   *captured* connection is one that the client made directly, and that was intercepted.
//! - A *generation* is one loaded configuration, and a *reload* replaces it.
//! - A *grant* is the policy's permission for one caller to reach one host. A *route* is a grant
//!   together with the host's checked addresses.
//! - The *advisor* handles traffic that has no rule: `--learn` allows it and records a rule, and
//!   `--ask` asks the user.
//! - Constants such as `STALL` are limits from `weir_limits`. A *budget* is a semaphore whose
//!   capacity is a limit.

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
