//! The calls that belong to no open sandbox.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, str};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Sandbox, SandboxError};

/// One owner's sandboxes. Dropping a [`Sandbox`] changes nothing about its sandbox.
#[async_trait]
pub trait Sandboxes: Send + Sync {
    /// Makes a sandbox, and leaves it running.
    async fn create(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>, SandboxError>;

    /// Resumes the sandbox if it is suspended, and starts it cold if it is stopped.
    async fn connect(&self, id: &str) -> Result<Connected, SandboxError>;

    /// Joins a sandbox that is running, and never starts or resumes one.
    async fn attach(&self, id: &str) -> Result<Arc<dyn Sandbox>, SandboxError>;

    /// Keeps its memory, and runs nothing. Code that is running is interrupted, and its call has a result. A call that
    /// had not begun ends with [`SandboxError::Suspended`]. A sandbox that is not running is left as it is.
    async fn suspend(&self, id: &str) -> Result<(), SandboxError>;

    /// Ends the sandbox and deletes its files. If this is cut short, a second call finishes it.
    async fn kill(&self, id: &str) -> Result<(), SandboxError>;

    /// Every sandbox, oldest first. Disturbs none of them.
    async fn list(&self) -> Result<Vec<SandboxSummary>, SandboxError>;

    /// What one was made from. It is not disturbed.
    async fn spec(&self, id: &str) -> Result<SandboxSpec, SandboxError> {
        let found = self.list().await?.into_iter().find(|summary| summary.id == id);
        found.map(|summary| summary.spec).ok_or_else(|| SandboxError::Unknown(id.into()))
    }
}

/// What a sandbox is made from. Its files are read again each time that its supervisor starts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSpec {
    /// What confines it.
    pub backend: BackendKind,
    /// The image of a VM, if not the default.
    pub image: Option<String>,
    /// Without one, it reaches only what `allow` names.
    pub policy: Option<PathBuf>,
    /// Each as `--allow` takes it.
    pub allow: Vec<String>,
    /// The operator file, if not the usual one.
    pub config: Option<PathBuf>,
    /// Where its decisions are recorded.
    pub audit_log: Option<PathBuf>,
    /// Each as `--env` takes it.
    pub env: Vec<String>,
    /// Whether it gets the operator file's providers.
    pub credentials: bool,
    /// Each as `--provider` takes it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub providers: Vec<String>,
    /// It suspends itself after this long without a call.
    pub suspend_after: Option<Duration>,
    /// The owner's own labels.
    pub tags: BTreeMap<String, String>,
    /// Its processors, within `resources.cpus`.
    pub cpus: Option<u64>,
    /// Its memory in bytes, within `resources.memory`.
    pub memory: Option<u64>,
    /// The file that leads to its gateway, if it has one.
    pub gateway: Option<PathBuf>,
    /// Its workspace there, if not the token's own.
    pub workspace: Option<String>,
    /// The name and version of the template that it came from.
    pub template: Option<String>,
}

/// What confines a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    /// Namespaces, on the host's kernel.
    #[default]
    Native,
    /// A virtual machine, with a kernel of its own.
    Vm,
}

impl str::FromStr for BackendKind {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        [Self::Native, Self::Vm].into_iter().find(|kind| kind.to_string() == name).ok_or("it is `native` or `vm`")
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

/// The result of [`Sandboxes::connect`].
pub struct Connected {
    /// The running sandbox.
    pub backend: Arc<dyn Sandbox>,
    /// What it took.
    pub start: StartKind,
}

/// How a sandbox came to be running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartKind {
    /// It was already.
    Running,
    /// With its memory.
    Resumed,
    /// With its files alone: its processes and variables are gone.
    Cold,
}

/// One sandbox, as [`Sandboxes::list`] sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxSummary {
    /// Its id.
    pub id: String,
    /// How it stands.
    pub state: SandboxState,
    /// When it was made.
    pub created: SystemTime,
    /// What it was made from, with its tags. The default, if it is broken.
    pub spec: SandboxSpec,
    /// Its supervisor, if that runs.
    pub pid: Option<u32>,
}

/// How a sandbox stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SandboxState {
    /// It takes calls.
    Running,
    /// It has its memory, and runs nothing.
    Suspended,
    /// It has its files alone, after a crash or a reboot.
    Stopped,
    /// It is half made or half removed, or its record cannot be read. It can only be removed.
    Broken,
}

impl fmt::Display for SandboxState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::Stopped => "stopped",
            Self::Broken => "broken",
        })
    }
}
