//! The memory pools for buffered bodies and messages, and for the scratch memory that parsing them
//! needs.

use std::hash::Hash;

use crate::budget::{Budget, Permit};
use crate::meter::{Exceeded, Limits};
use crate::table::bodies::{BODIES, BODY_WAIT, BODY_WAITERS, SCRATCH};
use crate::table::{Limit, LimitKind};

/// A request for at most this much scratch memory skips the wait queue. Work on the reactor takes
/// no permit for it at all: only one such job runs at a time, so the base term of the memory
/// ceiling covers it.
const SMALL_SCRATCH_BYTES: usize = 128 * 1024;

/// The pools `memory.bodies` and `memory.scratch`. Clones share them.
///
/// Each kind of traffic also has a share, which is the most of `memory.bodies` that it may use.
///
/// To avoid deadlock, budgets are always taken in one order: WebSocket assembly, middleware work,
/// body, scratch. Each is taken once, for the most that will be needed, because a holder that
/// waited for more could wait for itself.
#[derive(Clone)]
pub struct BodyPools {
    limits: Limits,
    bodies: Budget,
    shares: Vec<(Limit, Budget)>,
    scratch: Budget,
}

/// Memory reserved for one buffered body, which returns to the pool when this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Reservation {
    share: Option<Permit>,
    total: Permit,
}

/// A permit to do one small piece of work on the reactor thread.
#[must_use]
pub struct InlinePermit {
    _scratch: Option<Permit>,
}

impl BodyPools {
    /// Creates the pools, with nothing reserved.
    pub fn new(limits: &Limits) -> Self {
        let budget = |limit| Budget::with_wait_queue(limits, limit, BODY_WAITERS, BODY_WAIT);
        let shares = Limit::all().filter(|limit| limit.row().kind == LimitKind::Share);
        Self {
            limits: limits.clone(),
            bodies: budget(BODIES),
            shares: shares.map(|share| (share, budget(share))).collect(),
            scratch: budget(SCRATCH),
        }
    }

    /// Reserves memory for a body of at most `bytes`, within `share`, waiting for it if necessary.
    pub async fn body(&self, share: Limit, bytes: usize) -> Result<Reservation, Exceeded> {
        self.body_for((), share, bytes).await
    }

    /// Works like [`BodyPools::body`], except that waiters for different destinations take turns.
    pub async fn body_for(
        &self,
        destination: impl Hash,
        share: Limit,
        bytes: usize,
    ) -> Result<Reservation, Exceeded> {
        let share = match self.shares.iter().find(|(limit, _)| *limit == share) {
            Some((_, budget)) => Some(budget.acquire_for(&destination, bytes).await?),
            None => None,
        };
        Ok(Reservation {
            share,
            total: self.bodies.acquire_for(&destination, bytes).await?,
        })
    }

    /// Reserves scratch memory for working on a buffered body, waiting for it if necessary.
    pub async fn scratch(&self, bytes: usize) -> Result<Permit, Exceeded> {
        self.scratch_for((), bytes).await
    }

    /// Returns whether any caller is waiting for scratch memory.
    pub fn has_scratch_waiters(&self) -> bool {
        self.scratch.has_waiters()
    }

    /// Works like [`BodyPools::scratch`], except that waiters for different destinations take
    /// turns. A small amount is granted at once if it is free, since the waiters need megabytes and
    /// could not use it.
    pub async fn scratch_for(
        &self,
        destination: impl Hash,
        bytes: usize,
    ) -> Result<Permit, Exceeded> {
        if bytes <= SMALL_SCRATCH_BYTES
            && let Some(permit) = self.scratch.take_ahead_of_waiters(bytes)
        {
            return Ok(permit);
        }
        self.scratch.acquire_for(destination, bytes).await
    }

    /// Runs `work`, which reads `input_bytes` and needs `scratch_bytes` of memory. Small work runs
    /// at once on the reactor thread, and anything larger on a worker thread.
    pub async fn compute<T: Send + 'static>(
        &self,
        destination: impl Hash,
        input_bytes: usize,
        scratch_bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Exceeded> {
        match self.admit_inline(input_bytes, scratch_bytes) {
            Some(_inline) => Ok(work()),
            None => Box::pin(self.offload(destination, scratch_bytes, work)).await,
        }
    }

    /// Returns a permit to run work at once on the reactor thread, or `None` if it must go to a
    /// worker. The permit must not be held across an `await`. Small work thus never waits behind
    /// large work.
    pub fn admit_inline(&self, input_bytes: usize, scratch_bytes: usize) -> Option<InlinePermit> {
        if !self.limits.is_small_work(input_bytes) {
            return None;
        }
        if scratch_bytes <= SMALL_SCRATCH_BYTES {
            return Some(InlinePermit { _scratch: None });
        }
        Some(InlinePermit {
            _scratch: Some(self.scratch.take_if_free(scratch_bytes)?),
        })
    }

    /// Waits for scratch memory and then for a worker, taking turns with other destinations, and
    /// runs `work` there.
    pub async fn offload<T: Send + 'static>(
        &self,
        destination: impl Hash,
        scratch_bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Exceeded> {
        let scratch = self.scratch_for(&destination, scratch_bytes).await?;
        let job = move || {
            let _scratch = scratch;
            work()
        };
        self.limits.workers().run(&destination, job).await
    }
}

impl Reservation {
    /// Keeps at most `bytes` and gives the rest back, once the body's real size is known.
    pub fn shrink_to(&mut self, bytes: usize) {
        if let Some(share) = &mut self.share {
            share.shrink_to(bytes);
        }
        self.total.shrink_to(bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::Instant;

    use super::*;
    use crate::table::bodies::{INSPECTED, WEBSOCKET_TEXT};
    use crate::{Layer, Settings};

    const MIB: usize = 1 << 20;

    fn pools(waiters: &str) -> (BodyPools, Limits) {
        let mut settings = Settings::default();
        settings
            .set(Layer::Operator, "memory.bodies", "20MiB")
            .unwrap();
        settings
            .set(Layer::Operator, "memory.body_waiters", waiters)
            .unwrap();
        let limits = Limits::new(&settings);
        (BodyPools::new(&limits), limits)
    }

    #[tokio::test(start_paused = true)]
    async fn no_kind_of_body_takes_more_than_half() {
        let (pools, limits) = pools("0");
        let mut held = Vec::new();
        for share in [INSPECTED, WEBSOCKET_TEXT] {
            held.push(pools.body(share, 10 * MIB).await.unwrap());
            assert_eq!(pools.body(share, 1).await.unwrap_err().limit(), share);
        }
        // Two kinds have filled the pool, so a third is rejected although its own share is empty.
        let third_kind = pools.body(crate::middleware::BODIES, 1).await;
        assert_eq!(third_kind.unwrap_err().limit(), BODIES);

        held[0].shrink_to(MIB);
        assert_eq!(
            (
                limits.reading(BODIES).in_use,
                limits.reading(INSPECTED).in_use
            ),
            (11 << 20, 1 << 20)
        );
        drop(held);
        assert_eq!(limits.reading(BODIES).in_use, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn the_queue_for_memory_is_bounded_in_length_and_time() {
        let (pools, _) = pools("1");
        let _held = pools.body(INSPECTED, 10 * MIB).await.unwrap();
        let started = Instant::now();
        let refused_after = async || {
            pools
                .body(INSPECTED, 1)
                .await
                .map_err(|_| started.elapsed())
                .unwrap_err()
        };
        assert_eq!(
            tokio::join!(biased; refused_after(), refused_after()),
            (Duration::from_secs(30), Duration::ZERO)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn only_small_work_runs_at_once() {
        let (pools, _) = pools("0");
        let _all = pools.scratch(32 * MIB).await.unwrap();
        assert_eq!(pools.compute("a.test", 8192, 1, || 7).await, Ok(7));
        assert_eq!(
            pools
                .compute("a.test", 8193, 1, || 7)
                .await
                .unwrap_err()
                .limit(),
            SCRATCH
        );
        assert_eq!(
            pools
                .compute("a.test", 8192, MIB, || 7)
                .await
                .unwrap_err()
                .limit(),
            SCRATCH
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_little_scratch_does_not_wait_behind_a_lot() {
        let (pools, _) = pools("4");
        let _held = pools.scratch(20 * MIB).await.unwrap();
        let started = Instant::now();
        let waited = async |bytes| {
            drop(pools.scratch(bytes).await);
            started.elapsed().as_secs()
        };
        assert_eq!(
            tokio::join!(biased; waited(20 * MIB), waited(128 * 1024), waited(128 * 1024 + 1)),
            (30, 0, 30)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn scratch_memory_is_bounded() {
        let (pools, _) = pools("0");
        let _all = pools.scratch(32 * MIB).await.unwrap();
        assert_eq!(pools.scratch(1).await.unwrap_err().limit(), SCRATCH);
    }
}
