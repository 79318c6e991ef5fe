//! The specification that any backend starts a sandbox from.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use crate::config::inputs::LoadedConfig;
use crate::environment;
use crate::error::DaemonError;

const HTTPS_PORT: u16 = 443;

/// Describes what a sandbox should be like from inside. It names no file on the host, so it also
/// suits a backend whose sandboxes run elsewhere.
pub struct LaunchSpec {
    /// The program to run, with its arguments. It is empty for a long-lived sandbox, which runs
    /// weir's own process for serving calls instead.
    pub command: Vec<OsString>,
    /// The name of the image to use as the root file system, or `None` for the backend's default.
    pub image: Option<String>,
    /// The environment variables to add. One without a value gets this process's value.
    pub env: Vec<(OsString, Option<OsString>)>,
    /// Files to create, as paths inside the sandbox with their text. A path under `~` is in the
    /// sandbox's home directory.
    pub files: Vec<(PathBuf, String)>,
    /// The uid to run as, or `None` for the backend's default.
    pub user: Option<u32>,
    /// The gid to run as, or `None` for the backend's default.
    pub group: Option<u32>,
    /// The destination ports that the policy allows. A backend that cannot intercept connections to
    /// every port must intercept at least these.
    pub egress_ports: Vec<u16>,
    /// The ports on the sandbox's loopback interface whose connections go to the supervisor too
    /// (`--allow-host-port`).
    pub host_ports: Vec<u16>,
    /// Whether the supervisor will connect to servers inside the sandbox (`--publish`).
    pub publishes_ports: bool,
}

impl LaunchSpec {
    /// Creates a spec with the user, ports and variables that follow from the configuration and the
    /// `--env` flags, and with nothing else.
    pub fn new(
        loaded: &LoadedConfig,
        env_flags: &[impl AsRef<OsStr>],
    ) -> Result<Self, DaemonError> {
        let (user, group) = loaded.policy.run_as();
        let mut egress_ports = loaded.policy.ports();
        // The supervisor serves `inference.local`, its endpoint for calls to models, on this port,
        // whatever the policy lists.
        if loaded.config.credentials.has_inference_routes() && !egress_ports.contains(&HTTPS_PORT) {
            egress_ports.push(HTTPS_PORT);
        }
        Ok(Self {
            command: Vec::new(),
            image: None,
            env: environment::variables(&loaded.config, env_flags)?,
            files: Vec::new(),
            user,
            group,
            egress_ports,
            host_ports: Vec::new(),
            publishes_ports: false,
        })
    }
}
