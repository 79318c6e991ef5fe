//! Confinement: namespaces, mounts, Landlock, seccomp and a private terminal.
//!
//! A [`PlanOptions`] says what the user asked for. [`SandboxPlan::new`] turns it into mounts and variables without changing
//! anything. [`SandboxPlan::start`] re-executes this binary as pid 1 of new namespaces, where `init` carries the plan
//! out and hands back a [`SandboxSockets`]. [`NativeSandbox::run`] then starts the command, or [`NativeSandbox::serve`] the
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
pub use doctor::{CheckStatus, DoctorCheck, doctor};
pub use error::{Error, SetupStep};
pub use heap::{page_size, release_memory};
pub use host::capture::{CaptureListener, CapturedConnection};
pub use host::console::Console;
pub use host::exec::ExecCommand;
pub use host::frozen::{ReadOnlyFiles, is_being_written};
pub use host::inward::PortForward;
pub use host::native::{LongLivedSandbox, detach};
pub use host::refusals::RefusedPorts;
pub use host::run::NativeSandbox;
pub use host::start::{PrespawnedInit, SandboxSockets, StartingSandbox};
pub use host::streams::write_all;
pub use init::enter_if_init;
pub use init::trust::{certificates_pem, system_roots};
pub use inside::RESERVED_PORTS;
pub use plan::environment::TRUST as TRUST_VARIABLES;
pub use plan::{FilesystemPolicy, HomeMode, PlanOptions, SandboxPlan};
pub use resources::ResourceLimits;
pub use review::GitGuard;
