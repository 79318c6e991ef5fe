//! The interface between a supervisor's control server and the backend that runs its sandbox.

use std::fmt::Display;

use tokio::io::{AsyncRead, AsyncWrite};

/// A long-lived sandbox that a backend has started, as its own supervisor drives it. Dropping it
/// kills the sandbox.
#[expect(async_fn_in_trait, reason = "a supervisor has one thread")]
pub trait SandboxInstance {
    /// A byte stream to the agent, which is weir's process inside the sandbox that runs each call.
    /// When one end drops it, the other end reads end-of-file.
    type Stream: AsyncRead + AsyncWrite + Unpin;
    /// The backend's error type. Its text is sent to clients, so it must never contain text from
    /// the sandbox.
    type Error: Display;

    /// Opens a new stream to the agent, for one call.
    async fn open_agent_stream(&self) -> Result<Self::Stream, Self::Error>;

    /// Stops everything in the sandbox and keeps its memory. No agent stream is open when this is
    /// called.
    ///
    /// After an error, either the sandbox is still running or [`SandboxInstance::wait_for_exit`]
    /// returns.
    async fn suspend(&self) -> Result<Suspension, Self::Error>;

    /// Resumes a sandbox whose suspension was [`Suspension::InMemory`].
    async fn resume(&self) -> Result<(), Self::Error>;

    /// Returns when the sandbox exits by itself. It must be cancel-safe, and is not polled during
    /// [`SandboxInstance::suspend`].
    async fn wait_for_exit(&self);
}

/// Tells where a suspended sandbox's memory is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspension {
    /// The sandbox's processes are frozen in place, and its supervisor keeps running.
    InMemory,
    /// The memory is in a snapshot file. The supervisor exits, and a new supervisor resumes the
    /// sandbox.
    OnDisk,
}
