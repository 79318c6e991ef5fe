//! The native sandbox confines a command with Linux namespaces, mounts, Landlock, seccomp and a
//! private terminal.
//!
//! Starting one takes four steps:
//!
//! 1. [`SandboxPlan::new`] turns the user's [`PlanOptions`] into mounts and environment variables,
//!    and changes nothing (`plan`).
//! 2. [`SandboxPlan::start`] executes this binary again as pid 1 of new namespaces. That process,
//!    init, builds the sandbox (`init`).
//! 3. [`StartingSandbox::finish_setup`] waits until init has confined itself, and returns the
//!    [`SandboxSockets`] through which weir's main process, the supervisor, serves the sandbox's
//!    network (`host`).
//! 4. [`NativeSandbox::run`] starts the command. In a long-lived sandbox,
//!    [`NativeSandbox::start_agent`] instead starts the agent, a process that runs code when the
//!    host asks.
//!
//! This crate knows nothing of network policy. Its public modules are the parts that `weir-vm`
//! reuses, so that a VM looks the same from inside. `docs/sandbox.md` describes the guarantees.

mod doctor;
mod error;
pub mod home_files;
mod host;
mod init;
pub mod loopback;
pub mod mount_table;
mod netlink;
mod nftables;
pub mod plan;
pub mod program;
mod protocol;
mod resources;
pub mod seccomp;
mod setup_step;
pub mod trust;
pub mod well_known;

pub use doctor::{CheckStatus, DoctorCheck, doctor};
pub use error::Error;
pub use host::capture::{CaptureListener, CapturedConnection};
pub use host::console::Console;
pub use host::exec::ExecCommand;
pub use host::init_process::PrespawnedInit;
pub use host::long_lived::LongLivedSandbox;
pub use host::port_forward::PortForward;
pub use host::read_only_files::ReadOnlyFiles;
pub use host::refused_ports::RefusedPorts;
pub use host::sandbox::NativeSandbox;
pub use host::start::{SandboxSockets, StartingSandbox};
pub use init::enter_if_init;
pub use plan::environment::TRUST_VARIABLES;
pub use plan::{FilesystemPolicy, HomeMode, PlanOptions, SandboxPlan};
pub use resources::ResourceLimits;
pub use setup_step::SetupStep;
pub use trust::{certificates_pem, system_roots};
pub use well_known::RESERVED_PORTS;
