//! Confinement: namespaces, mounts, Landlock, seccomp and a private terminal.
//!
//! A [`Spec`] says what the user asked for. [`Plan::new`] turns it into mounts and variables without changing
//! anything. [`Plan::start`] re-executes this binary as pid 1 of new namespaces, where `init` carries the plan
//! out and hands back a [`Network`]. [`Sandbox::run`] then starts the command, or [`Sandbox::serve`] the
//! [`Agent`] of a long-lived sandbox. `docs/sandbox.md` says what holds.
#![allow(unsafe_code)]

mod agent;
mod channel;
mod crash;
mod doctor;
mod error;
mod heap;
mod host;
mod init;
mod inside;
mod netlink;
mod nftables;
mod plan;
mod resources;
mod review;
mod sys;
pub mod vm;

pub use agent::Agent;
pub use crash::{limit_core_dumps, protect_memory, survive_file_size_limit};
pub use doctor::{Check, Verdict, doctor};
pub use error::{Error, Step};
pub use heap::{page_size, release_memory};
pub use host::capture::{Capture, Captured};
pub use host::console::Console;
pub use host::exec::Exec;
pub use host::frozen::{Frozen, is_being_written};
pub use host::inward::Inward;
pub use host::native::{Native, detach};
pub use host::refusals::Refusals;
pub use host::run::Sandbox;
pub use host::start::{HeadStart, Network, Starting};
pub use host::streams::write_all;
pub use init::enter_if_init;
pub use init::trust::{certificates_pem, system_roots};
pub use inside::OWN_PORTS;
pub use plan::environment::TRUST as TRUST_VARIABLES;
pub use plan::{Filesystem, Home, Plan, Spec};
pub use resources::Resources;
pub use review::Review;
