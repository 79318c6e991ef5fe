//! The pools for what is held whole.

use crate::budget::{Budget, Permit};
use crate::meter::{Exceeded, Limits};
use crate::table::bodies::{BODIES, BODY_WAIT, BODY_WAITERS, SCRATCH};
use crate::table::{Kind, Limit};

/// `memory.bodies`, its shares, and `memory.scratch`. Clones share them.
///
/// Budgets are always taken in one order: a WebSocket assembly, middleware work, a body, scratch. Each is taken once,
/// for the most that will be needed. A holder that waited for more of the same could wait for itself.
#[derive(Clone)]
pub struct Pools {
    bodies: Budget,
    shares: Vec<(Limit, Budget)>,
    scratch: Budget,
}

/// Room for one body, returned when dropped.
#[derive(Debug)]
#[must_use]
pub struct Reservation {
    share: Option<Permit>,
    whole: Permit,
}

impl Pools {
    /// Empty pools.
    pub fn new(limits: &Limits) -> Self {
        let budget = |limit| Budget::with_line(limits, limit, BODY_WAITERS, BODY_WAIT);
        let shares = Limit::all().filter(|limit| limit.row().kind == Kind::Share);
        Self {
            bodies: budget(BODIES),
            shares: shares.map(|share| (share, budget(share))).collect(),
            scratch: budget(SCRATCH),
        }
    }

    /// Waits for room for a body of at most `bytes`, under the share of its kind.
    pub async fn body(&self, share: Limit, bytes: usize) -> Result<Reservation, Exceeded> {
        let share = match self.shares.iter().find(|(limit, _)| *limit == share) {
            Some((_, budget)) => Some(budget.acquire(bytes).await?),
            None => None,
        };
        Ok(Reservation { share, whole: self.bodies.acquire(bytes).await? })
    }

    /// Waits for room to work on a body that is already held.
    pub async fn scratch(&self, bytes: usize) -> Result<Permit, Exceeded> {
        self.scratch.acquire(bytes).await
    }
}

impl Reservation {
    /// Gives back all but `bytes`, once the body's real size is known.
    pub fn shrink_to(&mut self, bytes: usize) {
        self.share.iter_mut().chain([&mut self.whole]).for_each(|permit| permit.shrink_to(bytes));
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

    fn pools(waiters: &str) -> (Pools, Limits) {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, "memory.bodies", "20MiB").unwrap();
        settings.set(Layer::Operator, "memory.body_waiters", waiters).unwrap();
        let limits = Limits::new(&settings);
        (Pools::new(&limits), limits)
    }

    #[tokio::test(start_paused = true)]
    async fn no_kind_of_body_takes_more_than_half() {
        let (pools, limits) = pools("0");
        let mut held = Vec::new();
        for share in [INSPECTED, WEBSOCKET_TEXT] {
            held.push(pools.body(share, 10 * MIB).await.unwrap());
            assert_eq!(pools.body(share, 1).await.unwrap_err().limit(), share);
        }
        held[0].shrink_to(MIB);
        assert_eq!((limits.reading(BODIES).in_use, limits.reading(INSPECTED).in_use), (11 << 20, 1 << 20));
        drop(held);
        assert_eq!(limits.reading(BODIES).in_use, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn the_line_for_memory_is_bounded_in_length_and_time() {
        let (pools, _) = pools("1");
        let (_held, began) = (pools.body(INSPECTED, 10 * MIB).await.unwrap(), Instant::now());
        let refused_after = async || pools.body(INSPECTED, 1).await.map_err(|_| began.elapsed()).unwrap_err();
        assert_eq!(tokio::join!(biased; refused_after(), refused_after()), (Duration::from_secs(30), Duration::ZERO));
    }

    #[tokio::test(start_paused = true)]
    async fn scratch_is_lent_to_its_bound() {
        let (pools, _) = pools("0");
        let _all = pools.scratch(32 * MIB).await.unwrap();
        assert_eq!(pools.scratch(1).await.unwrap_err().limit(), SCRATCH);
    }
}
