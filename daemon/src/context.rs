//! This module defines the facts about a supervisor that are set when it starts and that no reload
//! changes.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use weir_native::ReadOnlyFiles;
use weir_policy::Policy;

/// A function that follows the symbolic links in a path, in the file system that the sandbox's
/// programs see.
pub type PathResolver = Box<dyn Fn(&Path) -> Option<PathBuf> + Send + Sync>;

/// The environment in which a supervisor was started. The caller fills it in before the daemon
/// runs.
#[derive(Default)]
pub struct StartupContext {
    /// The sandbox's id, which appears in the audit log and in the CA's name.
    pub id: String,
    /// The state directory, or `None` for the default one.
    pub state_dir: Option<PathBuf>,
    /// The host addresses on which this process listens. The supervisor never connects a client to
    /// one of them.
    pub own_listeners: Vec<SocketAddr>,
    /// Resolves the paths in a policy's `binaries`, so that a symbolic link matches its target.
    pub resolve_path: Option<PathResolver>,
    /// The files that are mounted read-only in a native sandbox, and must be mounted again when
    /// they are replaced.
    pub read_only_files: Option<ReadOnlyFiles>,
    /// Whether something other than weir confines the workload, as with `weir proxy`.
    pub is_sidecar: bool,
    /// Whether a reload must reject credentials, because unauthenticated clients beyond loopback
    /// could use them.
    pub forbids_credentials: bool,
}

impl StartupContext {
    /// Replaces the paths in the policy's `binaries` with the files that they lead to.
    pub(crate) fn resolve_binaries(&self, policy: &mut Policy) {
        if let Some(resolve_path) = &self.resolve_path {
            policy.resolve_binaries(resolve_path);
        }
    }
}
