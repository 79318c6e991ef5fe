//! These modules are the side of a native sandbox that runs outside its namespaces, in weir's main
//! process (the supervisor).
//!
//! - `start`, `init_process`, `id_map` and `cgroup` create the sandbox. `sandbox` runs its command.
//!   `long_lived` runs its agent instead, a process that stays in the sandbox and serves calls from
//!   the host.
//! - `capture`, `connect_redirect`, `port_forward` and `refused_ports` deal with its network
//!   connections.
//! - `stdio`, `terminal`, `console` and `escape_filter` relay its streams. `exec` does the same for
//!   a command that an agent runs.

pub(crate) mod capture;
mod cgroup;
mod connect_redirect;
pub(crate) mod console;
mod escape_filter;
pub(crate) mod exec;
mod exit_status;
mod id_map;
pub(crate) mod init_process;
pub(crate) mod long_lived;
pub(crate) mod port_forward;
pub(crate) mod read_only_files;
pub(crate) mod refused_ports;
pub(crate) mod sandbox;
mod signals;
pub(crate) mod start;
mod stdio;
mod terminal;
