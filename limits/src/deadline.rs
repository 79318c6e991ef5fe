//! Waits that end.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::lock;
use crate::meter::{Exceeded, Limits};
use crate::table::Limit;

/// A bound on each wait (idle), on all of them together (total), or both.
///
/// Each call of [`Deadline::run`] is one wait, so progress resets the idle bound and never the total.
#[derive(Clone, Copy)]
pub struct Deadline<'a> {
    limits: &'a Limits,
    idle: Option<Limit>,
    total: Option<Total>,
}

#[derive(Clone, Copy)]
struct Total {
    limit: Limit,
    began: Instant,
    allowed: Duration,
}

impl<'a> Deadline<'a> {
    /// Both bounds. The total starts now.
    pub fn new(limits: &'a Limits, idle: Limit, total: Limit) -> Self {
        Self { idle: Some(idle), ..Self::total(limits, total) }
    }

    /// For a stream, which may go on for as long as it moves.
    pub fn idle(limits: &'a Limits, idle: Limit) -> Self {
        Self { limits, idle: Some(idle), total: None }
    }

    /// For work whose progress can't be seen. It starts now.
    pub fn total(limits: &'a Limits, total: Limit) -> Self {
        Self::within(limits, total, limits.time(total))
    }

    /// As [`Deadline::total`], where one stage has its own figure for the row.
    pub fn within(limits: &'a Limits, limit: Limit, allowed: Duration) -> Self {
        Self { limits, idle: None, total: Some(Total { limit, began: Instant::now(), allowed }) }
    }

    /// With a total that started earlier.
    pub fn since(self, began: Instant) -> Self {
        Self { total: self.total.map(|total| Total { began, ..total }), ..self }
    }

    /// What is left of the total.
    pub fn remaining(&self) -> Duration {
        self.total.map_or(Duration::MAX, |total| total.allowed.saturating_sub(total.began.elapsed()))
    }

    /// Waits for `work`, or drops it at the nearer bound. Once the total is spent, no work is started.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Result<T, Exceeded> {
        if let Some(total) = self.total.filter(|_| self.remaining().is_zero()) {
            return Err(self.expired(total));
        }
        let mut work = pin!(work);
        // Most reads and writes are ready at once, and need neither the clock nor a timer.
        if let Poll::Ready(done) = poll_fn(|cx| Poll::Ready(work.as_mut().poll(cx))).await {
            return Ok(done);
        }
        let idle = self.idle.map(|limit| Total { limit, began: Instant::now(), allowed: self.limits.time(limit) });
        let bounds = [idle, self.total];
        let Some(nearer) = bounds.into_iter().flatten().min_by_key(Total::end) else {
            return Ok(work.await);
        };
        let _waiting = Waiting::new(self.limits, bounds);
        timeout_at(nearer.end(), work).await.map_err(|_| self.expired(nearer))
    }

    fn expired(&self, bound: Total) -> Exceeded {
        self.limits.hit_at(bound.limit, millis(bound.allowed))
    }
}

/// An idle bound that the two directions of one stream share: while either moves, the other may be quiet.
pub struct Silence<'a> {
    limits: &'a Limits,
    since: Mutex<Instant>,
}

impl<'a> Silence<'a> {
    /// Silent since now.
    pub fn new(limits: &'a Limits) -> Self {
        Self { limits, since: Mutex::new(Instant::now()) }
    }

    /// Notes that bytes have moved.
    pub fn broken(&self) {
        *self.since() = Instant::now();
    }

    /// Waits for `work`, or drops it once nothing has moved for `idle`, counted from this call at the earliest.
    pub async fn run<T>(&self, idle: Limit, work: impl Future<Output = T>) -> Result<T, Exceeded> {
        let mut work = pin!(work);
        if let Poll::Ready(done) = poll_fn(|cx| Poll::Ready(work.as_mut().poll(cx))).await {
            return Ok(done);
        }
        let mut bound = Total { limit: idle, began: Instant::now(), allowed: self.limits.time(idle) };
        loop {
            let _waiting = Waiting::new(self.limits, [Some(bound), None]);
            if let Ok(done) = timeout_at(bound.end(), work.as_mut()).await {
                return Ok(done);
            }
            let moved = *self.since();
            if moved <= bound.began {
                return Err(self.limits.hit(idle));
            }
            bound.began = moved;
        }
    }

    fn since(&self) -> MutexGuard<'_, Instant> {
        lock(&self.since)
    }
}

impl Total {
    fn end(&self) -> Instant {
        self.began + self.allowed
    }
}

/// Shows a wait in the telemetry of its rows for as long as it lasts.
struct Waiting<'a> {
    limits: &'a Limits,
    bounds: [Option<Total>; 2],
}

impl<'a> Waiting<'a> {
    fn new(limits: &'a Limits, bounds: [Option<Total>; 2]) -> Self {
        for bound in bounds.iter().flatten() {
            limits.meter(bound.limit).waiting.fetch_add(1, Relaxed);
        }
        Self { limits, bounds }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        for bound in self.bounds.iter().flatten() {
            self.limits.meter(bound.limit).waiting.fetch_sub(1, Relaxed);
            self.limits.observe(bound.limit, millis(bound.began.elapsed()));
        }
    }
}

fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::Reading;
    use crate::http::{HEAD_IDLE, HEAD_TOTAL};

    #[tokio::test(start_paused = true)]
    async fn silence_ends_at_the_idle_bound() {
        let limits = Limits::default();
        let deadline = Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL);
        assert_eq!(deadline.run(sleep(Duration::from_millis(29_999))).await, Ok(()));
        assert_eq!(deadline.run(sleep(Duration::from_millis(30_001))).await.unwrap_err().limit(), HEAD_IDLE);
        assert_eq!(limits.reading(HEAD_IDLE), Reading { peak: 30_000, hits: 1, ..Reading::default() });
    }

    #[tokio::test(start_paused = true)]
    async fn one_direction_keeps_the_other_alive() {
        let limits = Limits::default();
        let (began, silence) = (Instant::now(), Silence::new(&limits));
        let other_direction = async {
            sleep(Duration::from_secs(25)).await;
            silence.broken();
        };
        let (outcome, ()) = tokio::join!(silence.run(HEAD_IDLE, std::future::pending::<()>()), other_direction);
        assert_eq!((outcome.unwrap_err().limit(), began.elapsed()), (HEAD_IDLE, Duration::from_secs(55)));
    }

    #[tokio::test(start_paused = true)]
    async fn progress_does_not_reset_the_total() {
        let limits = Limits::default();
        let (began, deadline) = (Instant::now(), Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL));
        let refusal = loop {
            if let Err(refusal) = deadline.run(sleep(Duration::from_secs(7))).await {
                break refusal;
            }
        };
        assert_eq!((refusal.limit(), began.elapsed()), (HEAD_TOTAL, Duration::from_secs(60)));
        assert!(deadline.run(async {}).await.is_err(), "a peer that never pauses is bound too");
    }
}
