//! The lifecycle API: creating, connecting to, suspending, killing and listing sandboxes.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;

use crate::error::SandboxError;
use crate::sandbox::Sandbox;
use crate::spec::SandboxSpec;

/// Manages one owner's long-lived sandboxes.
///
/// The [`Sandbox`] values that it returns are only connections: dropping one does not affect the
/// sandbox.
#[async_trait]
pub trait Sandboxes: Send + Sync {
    /// Creates a sandbox and leaves it running.
    async fn create(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>, SandboxError>;

    /// Connects to a sandbox, resuming it if it is suspended and starting it cold if it is stopped.
    async fn connect(&self, id: &str) -> Result<Connected, SandboxError>;

    /// Connects to a sandbox that is already running. It never starts or resumes one.
    async fn attach(&self, id: &str) -> Result<Arc<dyn Sandbox>, SandboxError>;

    /// Stops everything in a sandbox and keeps its memory. A sandbox that is not running is left as
    /// it is.
    ///
    /// Running code is interrupted, and its call still returns a result. A call that had not begun
    /// fails with [`SandboxError::Suspended`].
    async fn suspend(&self, id: &str) -> Result<(), SandboxError>;

    /// Ends a sandbox and deletes its files. If the call is interrupted, calling it again finishes
    /// the job.
    async fn kill(&self, id: &str) -> Result<(), SandboxError>;

    /// Lists every sandbox, oldest first, without starting or resuming any.
    async fn list(&self) -> Result<Vec<SandboxSummary>, SandboxError>;

    /// Returns the specification that a sandbox was created from, without starting or resuming the
    /// sandbox.
    async fn spec(&self, id: &str) -> Result<SandboxSpec, SandboxError> {
        match self
            .list()
            .await?
            .into_iter()
            .find(|summary| summary.id == id)
        {
            Some(summary) => Ok(summary.spec),
            None => Err(SandboxError::Unknown(id.into())),
        }
    }
}

/// The result of [`Sandboxes::connect`].
pub struct Connected {
    /// The running sandbox. The field's name is part of `weir-delegate`'s public API.
    pub backend: Arc<dyn Sandbox>,
    /// What had to be done to get the sandbox running.
    pub start: StartKind,
}

/// Tells how a sandbox came to be running when a client connected to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartKind {
    /// The sandbox was already running.
    Running,
    /// The sandbox was resumed with its memory.
    Resumed,
    /// The sandbox was started from its files alone, so its processes and variables are gone.
    Cold,
}

/// One entry in the result of [`Sandboxes::list`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxSummary {
    /// The sandbox's id.
    pub id: String,
    /// The sandbox's current state.
    pub state: SandboxState,
    /// When the sandbox was created.
    pub created: SystemTime,
    /// The specification that the sandbox was created from, or the default one if the sandbox is
    /// broken.
    pub spec: SandboxSpec,
    /// The process id of the sandbox's supervisor, if one is running.
    pub pid: Option<u32>,
}

/// The lifecycle state of a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SandboxState {
    /// The sandbox accepts calls.
    Running,
    /// The sandbox has its files and memory, and nothing in it runs.
    Suspended,
    /// The sandbox has only its files, as after a crash or a reboot.
    Stopped,
    /// The sandbox is half created or half removed, or its record cannot be read. It can only be
    /// removed.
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
