//! This module defines the input to planning: what the user's flags, the policy and weir's own
//! configuration ask of a sandbox.

use std::ffi::OsString;
use std::path::PathBuf;

/// Everything that decides a sandbox's files, environment and ports.
#[derive(Debug, Default)]
pub struct PlanOptions {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The variables from `--env NAME[=VALUE]`. One without a value gets the host's.
    pub env: Vec<(OsString, Option<OsString>)>,
    /// The paths from `--ro`. They may be relative, and must exist.
    pub read_only: Vec<PathBuf>,
    /// The paths from `--rw`. They may be relative, and must exist.
    pub read_write: Vec<PathBuf>,
    /// Where the sandbox's home is stored.
    pub home: HomeMode,
    /// The policy's `filesystem_policy`.
    pub filesystem: Option<FilesystemPolicy>,
    /// The policy's `process.run_as_user`.
    pub user: Option<u32>,
    /// The policy's `process.run_as_group`.
    pub group: Option<u32>,
    /// weir's state directory, which is hidden whatever else is shared. It need not exist yet.
    pub state_dir: PathBuf,
    /// The files and directories that the sandbox must not change. Each must exist by the time that
    /// the sandbox starts.
    pub trusted_files: Vec<PathBuf>,
    /// The files and sockets that the sandbox must not see, whatever else is shared. Planning fails
    /// if one cannot be kept hidden.
    pub secret_files: Vec<PathBuf>,
    /// The audit log. The sandbox must not change it or its rotated files. It must exist by the
    /// time that the sandbox starts.
    pub audit_log: Option<PathBuf>,
    /// The ports that the policy names. On a kernel that cannot redirect every port to weir's
    /// proxy, the proxy listens on these.
    pub ports: Vec<u16>,
    /// The ports of the sandbox's loopback that lead to the same ports on the host. None may be in
    /// [`crate::RESERVED_PORTS`].
    pub host_ports: Vec<u16>,
    /// Whether [`NativeSandbox::take_port_forward`](crate::NativeSandbox::take_port_forward) will
    /// be used.
    pub publishes_ports: bool,
    /// Extra files, with their contents. One under `~` is written into the home, and any other is
    /// mounted read-only.
    pub files: Vec<(PathBuf, String)>,
}

/// Where the sandbox's `$HOME` is stored.
#[derive(Debug, Default)]
pub enum HomeMode {
    /// The home is a directory for this project, under the state directory.
    #[default]
    Project,
    /// The home is this directory, which is created if it is missing.
    Dir(PathBuf),
    /// The home is in memory, and is gone when the command ends.
    Ephemeral,
    /// The home is this directory, mounted at /home/user. This makes a long-lived sandbox, which
    /// does not share the working directory. Instead of a command it runs an agent, a process that
    /// serves calls from the host.
    LongLived(PathBuf),
}

/// The paths that a policy's `filesystem_policy` lists.
#[derive(Debug, Default)]
pub struct FilesystemPolicy {
    /// The paths that the sandbox may read.
    pub read_only: Vec<PathBuf>,
    /// The paths that the sandbox may read and write.
    pub read_write: Vec<PathBuf>,
    /// Whether the working directory is writable too.
    pub include_workdir: bool,
}
