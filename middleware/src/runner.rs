//! The budgets that all middleware shares.

use std::pin::pin;
use std::sync::Arc;

use weir_l7::Host;
use weir_limits::bodies::SCRATCH;
use weir_limits::middleware::{ADMISSION_WAIT, CLOSING_STREAMS, SESSIONS, WAITERS, WORK};
use weir_limits::{BodyPools, Budget, Deadline, Limits, Permit};

use crate::error::{ChainError, ChainErrorKind, StageError};
use crate::stage::Stage;

/// A body or message, together with the permits for its memory.
pub trait BufferedPayload: Send + Sync {
    /// The body or message.
    fn bytes(&self) -> &[u8];
}

/// A worker shares it while it reads, so the permits stay out even if the request is given up meanwhile.
pub type SharedPayload = Arc<dyn BufferedPayload>;

impl BufferedPayload for String {
    fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }
}

/// One for each process. A registry holds no budget, so work under an old one and a new one counts together.
pub struct MiddlewareRunner {
    pub(crate) limits: Limits,
    pub(crate) pools: BodyPools,
    work: Budget,
    pub(crate) sessions: Budget,
    pub(crate) closing: Budget,
}

impl MiddlewareRunner {
    /// Idle budgets. Answers and copies are held in the scratch of `pools`.
    pub fn new(limits: &Limits, pools: &BodyPools) -> Self {
        Self {
            limits: limits.clone(),
            pools: pools.clone(),
            work: Budget::with_wait_queue(limits, WORK, WAITERS, ADMISSION_WAIT),
            sessions: Budget::new(limits, SESSIONS),
            closing: Budget::new(limits, CLOSING_STREAMS),
        }
    }

    /// Waits for one unit of work, to be held from before a payload is read until it has been sent.
    pub async fn admit(&self, host: &Host) -> Result<Permit, ChainError> {
        self.work.acquire_for(host, 1).await.map_err(|exceeded| ChainErrorKind::Overloaded(exceeded).into())
    }

    /// Runs a stage until `deadline`. Time that runs out while memory is short, or while a built-in has to share the
    /// workers, is not the stage's failure. Otherwise a busy supervisor would let traffic past `fail_open`.
    pub(crate) async fn until<T>(
        &self,
        deadline: &Deadline<'_>,
        stage: &Stage,
        work: impl Future<Output = Result<T, ChainErrorKind>>,
    ) -> Result<T, ChainErrorKind> {
        let mut work = pin!(work);
        let starts_builtin = stage.is_builtin() && !deadline.remaining().is_zero();
        match deadline.run(work.as_mut()).await {
            Ok(done) => done,
            Err(late) if starts_builtin => Err(ChainErrorKind::Overloaded(late)),
            Err(_) if self.limits.reading(SCRATCH).waiting > 0 => {
                Err(ChainErrorKind::Overloaded(self.limits.hit(SCRATCH)))
            }
            Err(late) => Err(StageError::Limit(late).into()),
        }
    }

    pub(crate) async fn scratch(&self, bytes: usize) -> Result<Permit, ChainErrorKind> {
        self.pools.scratch(bytes).await.map_err(ChainErrorKind::Overloaded)
    }
}
