//! The settings of a sandbox that refer to this machine's files. The native and VM backends both
//! take them.

use std::path::PathBuf;
use std::rc::Rc;

use weir_backend::ClaimedSandbox;
use weir_native::{FilesystemPolicy, HomeMode, PlanOptions};

use super::spec::LaunchSpec;
use crate::config::inputs::LoadedConfig;
use crate::error::DaemonError;
use crate::paths::state_dir;

/// The host files that a sandbox on this machine uses, or must be kept away from.
pub struct HostOptions {
    /// The policy's file, which the sandbox must not be able to change.
    pub policy_file: Option<PathBuf>,
    /// The audit log, which the sandbox must not be able to change.
    pub audit_log: Option<PathBuf>,
    /// Where the sandbox's own files are.
    pub storage: HostStorage,
}

/// Tells where a sandbox's files are kept, which also decides how long the sandbox lives.
pub enum HostStorage {
    /// The sandbox runs one command, which works on the current directory and on these paths.
    Workdir(SharedPaths),
    /// The sandbox is long-lived, and has only the files in its own directory.
    LongLived(Rc<ClaimedSandbox>),
}

/// The host paths that a command gets in addition to the current directory.
pub struct SharedPaths {
    /// The paths from `--ro`.
    pub read_only: Vec<PathBuf>,
    /// The paths from `--rw`.
    pub read_write: Vec<PathBuf>,
    /// The command's home directory.
    pub home: HomeMode,
}

impl HostOptions {
    /// Combines these options with a spec and the configuration, into the input from which mounts
    /// and copies are planned.
    pub(super) fn into_plan_options(
        self,
        spec: LaunchSpec,
        loaded: &LoadedConfig,
    ) -> Result<PlanOptions, DaemonError> {
        let shared = match self.storage {
            HostStorage::Workdir(shared) => shared,
            HostStorage::LongLived(claim) => SharedPaths {
                read_only: Vec::new(),
                read_write: Vec::new(),
                home: HomeMode::LongLived(claim.home_dir()),
            },
        };
        Ok(PlanOptions {
            command: spec.command,
            env: spec.env,
            files: spec.files,
            user: spec.user,
            group: spec.group,
            ports: spec.egress_ports,
            host_ports: spec.host_ports,
            publishes_ports: spec.publishes_ports,
            read_only: shared.read_only,
            read_write: shared.read_write,
            home: shared.home,
            filesystem: filesystem_policy(loaded),
            state_dir: state_dir()?,
            trusted_files: loaded
                .config
                .trusted_files()
                .cloned()
                .chain(self.policy_file)
                .collect(),
            secret_files: loaded.config.hidden_files().cloned().collect(),
            audit_log: self.audit_log,
        })
    }
}

/// Returns the paths that the policy lists. Its baseline paths, which weir adds by default, are
/// left out if this machine does not have them.
fn filesystem_policy(loaded: &LoadedConfig) -> Option<FilesystemPolicy> {
    let listed = loaded.policy.filesystem()?;
    let is_wanted = |path: &&PathBuf| !listed.baseline.contains(path) || path.exists();
    Some(FilesystemPolicy {
        read_only: listed.read_only.iter().filter(is_wanted).cloned().collect(),
        read_write: listed
            .read_write
            .iter()
            .filter(is_wanted)
            .cloned()
            .collect(),
        include_workdir: listed.include_workdir,
    })
}
