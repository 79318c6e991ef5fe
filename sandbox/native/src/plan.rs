//! Planning turns what the user asked for into a sandbox's mounts and environment variables. It
//! reads the host, and changes nothing.
//!
//! `planner` runs the steps in order. Each of the other modules contributes one part of the
//! [`SandboxPlan`].

pub mod environment;
mod etc;
mod git_settings;
mod hidden;
mod home;
mod host_files;
mod options;
mod planner;
mod sandbox_plan;
mod system_paths;
mod toolchains;

pub use self::home::HomeStorage;
pub use self::options::{FilesystemPolicy, HomeMode, PlanOptions};
pub use self::planner::sandbox_id;
pub use self::sandbox_plan::SandboxPlan;
