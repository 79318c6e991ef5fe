//! What a supervisor needs of whatever confines its sandbox.

use std::fmt::Display;

use tokio::io::{AsyncRead, AsyncWrite};

/// A sandbox that has started, cold or from its snapshot. Dropping it kills it.
#[expect(async_fn_in_trait, reason = "a supervisor has one thread")]
pub trait SandboxInstance {
    /// Bytes to and from the agent. When one end drops it, the other reads the end of the stream.
    type Stream: AsyncRead + AsyncWrite + Unpin;
    /// In weir's words, never the sandbox's.
    type Error: Display;

    /// A new stream, for one call.
    async fn open_agent_stream(&self) -> Result<Self::Stream, Self::Error>;

    /// Stops everything inside, keeping its memory. No stream is open. After an error it is still running, or else
    /// [`SandboxInstance::ended`] returns.
    async fn suspend(&self) -> Result<Suspension, Self::Error>;

    /// Undoes a suspension that was [`Suspension::InMemory`].
    async fn resume(&self) -> Result<(), Self::Error>;

    /// Returns if the sandbox ends by itself. Cancel-safe, and not polled during [`SandboxInstance::suspend`].
    async fn wait_for_exit(&self);
}

/// Where a suspended sandbox's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspension {
    /// In its frozen processes. The supervisor stays.
    InMemory,
    /// In its snapshot. The supervisor exits, and a new one resumes it.
    OnDisk,
}
