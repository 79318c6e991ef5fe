//! [`MiddlewareRunner`]: the concurrency and memory budgets that all middleware shares.

use weir_l7::Host;
use weir_limits::middleware::{ADMISSION_WAIT, SESSIONS, WAITERS, WORK};
use weir_limits::{BodyPools, Budget, Limits, Permit};

use crate::error::{ChainError, ChainErrorKind};
use crate::remote::closing::ClosingStreams;

/// The budgets that middleware runs under, each of which is a semaphore whose capacity is a limit.
/// There is one runner for each process.
///
/// It outlives a reload, so work under an old policy and a new one counts together.
pub struct MiddlewareRunner {
    pub(crate) limits: Limits,
    /// The pools that provide scratch memory and worker threads.
    pub(crate) pools: BodyPools,
    /// The requests, messages and preflights that are being evaluated.
    work: Budget,
    /// The WebSockets that are under middleware.
    pub(crate) sessions: Budget,
    pub(crate) closing_streams: ClosingStreams,
}

impl MiddlewareRunner {
    /// Creates the budgets. Results and copies of payloads take their memory from the scratch pool
    /// in `pools`.
    pub fn new(limits: &Limits, pools: &BodyPools) -> Self {
        Self {
            limits: limits.clone(),
            pools: pools.clone(),
            work: Budget::with_wait_queue(limits, WORK, WAITERS, ADMISSION_WAIT),
            sessions: Budget::new(limits, SESSIONS),
            closing_streams: ClosingStreams::new(limits),
        }
    }

    /// Waits for a work permit. Take it before a payload is read, and keep it until the payload has
    /// been sent.
    pub async fn admit(&self, host: &Host) -> Result<Permit, ChainError> {
        self.work
            .acquire_for(host, 1)
            .await
            .map_err(|exceeded| ChainErrorKind::Overloaded(exceeded).into())
    }

    /// Waits for a reservation of `bytes` of scratch memory.
    pub(crate) async fn reserve_scratch(&self, bytes: usize) -> Result<Permit, ChainErrorKind> {
        self.pools
            .scratch(bytes)
            .await
            .map_err(ChainErrorKind::Overloaded)
    }
}
