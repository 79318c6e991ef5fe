//! The budgets that all middleware shares.

use weir_limits::middleware::{ADMISSION_WAIT, CLOSING_STREAMS, SESSIONS, WAITERS, WORK};
use weir_limits::{Budget, Limits, Permit, Pools};

use crate::fault::{Halt, Stop};

/// One for each process. A registry holds no budget, so work under an old one and a new one counts together.
pub struct Runner {
    pub(crate) limits: Limits,
    pub(crate) pools: Pools,
    work: Budget,
    pub(crate) sessions: Budget,
    pub(crate) closing: Budget,
}

impl Runner {
    /// Idle budgets. Answers and copies are held in the scratch of `pools`.
    pub fn new(limits: &Limits, pools: &Pools) -> Self {
        Self {
            limits: limits.clone(),
            pools: pools.clone(),
            work: Budget::with_line(limits, WORK, WAITERS, ADMISSION_WAIT),
            sessions: Budget::new(limits, SESSIONS),
            closing: Budget::new(limits, CLOSING_STREAMS),
        }
    }

    /// Waits for one unit of work, to be held from before a payload is read until it has been sent.
    pub async fn admit(&self) -> Result<Permit, Stop> {
        self.work.acquire(1).await.map_err(|exceeded| Halt::Shed(exceeded).into())
    }

    pub(crate) async fn scratch(&self, bytes: usize) -> Result<Permit, Halt> {
        self.pools.scratch(bytes).await.map_err(Halt::Shed)
    }
}
