//! The specification that a long-lived sandbox is created from.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, str};

use serde::{Deserialize, Serialize};

/// Describes a sandbox to create. It is stored in the sandbox's record, so its field names are a
/// stored format.
///
/// The paths name the supervisor's configuration files, which each new supervisor reads again. None
/// of them is a path inside the sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSpec {
    /// The backend that isolates the sandbox.
    pub backend: BackendKind,
    /// The name of a VM's image, or `None` for the default image.
    pub image: Option<String>,
    /// The policy file. Without one, the sandbox can reach only the hosts in `allow`.
    pub policy: Option<PathBuf>,
    /// Extra hosts to allow, each in the syntax of `--allow`.
    pub allow: Vec<String>,
    /// The operator file (weir's TOML configuration), or `None` for the default one.
    pub config: Option<PathBuf>,
    /// The file that the supervisor's decisions are recorded in.
    pub audit_log: Option<PathBuf>,
    /// Environment variables, each in the syntax of `--env`.
    pub env: Vec<String>,
    /// Whether the sandbox gets the credential providers of the operator file.
    pub credentials: bool,
    /// Extra credential providers, each in the syntax of `--provider`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub providers: Vec<String>,
    /// How long the sandbox may go without a call before it suspends itself.
    pub suspend_after: Option<Duration>,
    /// Labels for the owner's own use.
    pub tags: BTreeMap<String, String>,
    /// The number of processors, which cannot exceed `resources.cpus`.
    pub cpus: Option<u64>,
    /// The memory in bytes, which cannot exceed `resources.memory`.
    pub memory: Option<u64>,
    /// The file with the address and token of the gateway (a fleet's server) that the sandbox
    /// joins, if any.
    pub gateway: Option<PathBuf>,
    /// The workspace to join on that gateway, or `None` for the workspace of the access token.
    pub workspace: Option<String>,
    /// The name and version of the template that the sandbox was created from.
    pub template: Option<String>,
}

/// Selects the backend that isolates a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    /// The sandbox runs in Linux namespaces, on the host's kernel.
    #[default]
    Native,
    /// The sandbox runs in a virtual machine, with its own kernel.
    Vm,
}

impl str::FromStr for BackendKind {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "native" => Ok(Self::Native),
            "vm" => Ok(Self::Vm),
            _ => Err("it is `native` or `vm`"),
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Native => "native",
            Self::Vm => "vm",
        })
    }
}
