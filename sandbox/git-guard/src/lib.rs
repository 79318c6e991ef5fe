//! The git guard keeps a sandboxed command from running code on the host through the project's
//! files.
//!
//! A command can write to the project, and the host later runs some of the project's files
//! automatically, such as git's hooks. [`GitGuard`] defends against that in three layers:
//!
//! 1. Mounts keep the command away from the hooks and settings that already exist (`protect`,
//!    `relocation`). The command edits a copy of `.git/config`, and its harmless changes are merged
//!    at exit (`harmless`, `merge`).
//! 2. A monitor process quarantines the hooks and settings that the command creates, as it creates
//!    them (`monitor`).
//! 3. Files that other tools run, such as `.envrc`, may be tracked, so they are left in place.
//!    Their changes are shown at exit (`scan`, `changes`).
//!
//! The crate also has the rest of weir's knowledge of git's files: the [`config`] parser,
//! [`repository`] discovery, and the removal of secrets from settings ([`sanitize`],
//! [`exclusion`]). `docs/git.md` describes what users see.

mod changes;
pub mod config;
mod directory;
mod error;
pub mod exclusion;
mod guard;
mod harmless;
mod hooks;
mod merge;
mod monitor;
mod mounts;
mod parent_directory;
mod project;
mod protect;
mod record;
mod relocation;
mod report;
pub mod repository;
pub mod sanitize;
mod scan;
mod sensitive;
mod stamp;
mod tree;
mod user_settings;

pub use error::GitGuardError;
pub use guard::{GitGuard, GuardOptions};
pub use harmless::{ConfigChanges, harmless_changes, is_lfs_hook};
pub use merge::{edit_config, max_config_bytes, restore_logins};
pub use monitor::{SandboxHandles, enter_if_monitor};
pub use mounts::{DirectoryBacking, SandboxMounts};
pub use project::{Project, ProjectAccess, project_key, stable_hash};
pub use relocation::read_config;
pub use user_settings::{UserGitSettings, expand_home};
