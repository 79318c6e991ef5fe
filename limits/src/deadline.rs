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
    total: Option<Timeout>,
}

#[derive(Clone, Copy)]
struct Timeout {
    limit: Limit,
    started: Instant,
    duration: Duration,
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
    pub fn within(limits: &'a Limits, limit: Limit, duration: Duration) -> Self {
        Self { limits, idle: None, total: Some(Timeout { limit, started: Instant::now(), duration }) }
    }

    /// With a total that started earlier.
    pub fn since(self, started: Instant) -> Self {
        Self { total: self.total.map(|total| Timeout { started, ..total }), ..self }
    }

    /// What is left of the total.
    pub fn remaining(&self) -> Duration {
        self.total.map_or(Duration::MAX, |total| total.duration.saturating_sub(total.started.elapsed()))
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
        let idle = self.idle.map(|limit| Timeout { limit, started: Instant::now(), duration: self.limits.time(limit) });
        let timeouts = [idle, self.total];
        let Some(nearer) = timeouts.into_iter().flatten().min_by_key(Timeout::end) else {
            return Ok(work.await);
        };
        let _waiting = WaitGauge::new(self.limits, timeouts);
        timeout_at(nearer.end(), work).await.map_err(|_| self.expired(nearer))
    }

    fn expired(&self, timeout: Timeout) -> Exceeded {
        self.limits.hit_at(timeout.limit, millis(timeout.duration))
    }
}

/// An idle bound that the two directions of one stream share: while either moves, the other may be quiet.
pub struct IdleTimer<'a> {
    limits: &'a Limits,
    last_activity: Mutex<Instant>,
}

impl<'a> IdleTimer<'a> {
    /// Silent since now.
    pub fn new(limits: &'a Limits) -> Self {
        Self { limits, last_activity: Mutex::new(Instant::now()) }
    }

    /// Notes that bytes have moved.
    pub fn reset(&self) {
        *self.last_activity() = Instant::now();
    }

    /// Waits for `work`, or drops it once nothing has moved for `idle`, counted from this call at the earliest.
    pub async fn run<T>(&self, idle: Limit, work: impl Future<Output = T>) -> Result<T, Exceeded> {
        let mut work = pin!(work);
        if let Poll::Ready(done) = poll_fn(|cx| Poll::Ready(work.as_mut().poll(cx))).await {
            return Ok(done);
        }
        let mut timeout = Timeout { limit: idle, started: Instant::now(), duration: self.limits.time(idle) };
        loop {
            let _waiting = WaitGauge::new(self.limits, [Some(timeout), None]);
            if let Ok(done) = timeout_at(timeout.end(), work.as_mut()).await {
                return Ok(done);
            }
            let last_activity = *self.last_activity();
            if last_activity <= timeout.started {
                return Err(self.limits.hit(idle));
            }
            timeout.started = last_activity;
        }
    }

    fn last_activity(&self) -> MutexGuard<'_, Instant> {
        lock(&self.last_activity)
    }
}

impl Timeout {
    fn end(&self) -> Instant {
        self.started + self.duration
    }
}

/// Shows a wait in the telemetry of its rows for as long as it lasts.
struct WaitGauge<'a> {
    limits: &'a Limits,
    timeouts: [Option<Timeout>; 2],
}

impl<'a> WaitGauge<'a> {
    fn new(limits: &'a Limits, timeouts: [Option<Timeout>; 2]) -> Self {
        for timeout in timeouts.iter().flatten() {
            limits.meter(timeout.limit).waiting.fetch_add(1, Relaxed);
        }
        Self { limits, timeouts }
    }
}

impl Drop for WaitGauge<'_> {
    fn drop(&mut self) {
        for timeout in self.timeouts.iter().flatten() {
            self.limits.meter(timeout.limit).waiting.fetch_sub(1, Relaxed);
            self.limits.observe(timeout.limit, millis(timeout.started.elapsed()));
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
    use crate::MeterReading;
    use crate::http::{HEAD_IDLE, HEAD_TOTAL};

    #[tokio::test(start_paused = true)]
    async fn a_wait_ends_at_the_idle_timeout() {
        let limits = Limits::default();
        let deadline = Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL);
        assert_eq!(deadline.run(sleep(Duration::from_millis(29_999))).await, Ok(()));
        assert_eq!(deadline.run(sleep(Duration::from_millis(30_001))).await.unwrap_err().limit(), HEAD_IDLE);
        assert_eq!(limits.reading(HEAD_IDLE), MeterReading { peak: 30_000, hits: 1, ..MeterReading::default() });
    }

    #[tokio::test(start_paused = true)]
    async fn one_direction_keeps_the_other_alive() {
        let limits = Limits::default();
        let (started, idle_timer) = (Instant::now(), IdleTimer::new(&limits));
        let other_direction = async {
            sleep(Duration::from_secs(25)).await;
            idle_timer.reset();
        };
        let (outcome, ()) = tokio::join!(idle_timer.run(HEAD_IDLE, std::future::pending::<()>()), other_direction);
        assert_eq!((outcome.unwrap_err().limit(), started.elapsed()), (HEAD_IDLE, Duration::from_secs(55)));
    }

    #[tokio::test(start_paused = true)]
    async fn progress_does_not_reset_the_total() {
        let limits = Limits::default();
        let (started, deadline) = (Instant::now(), Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL));
        let error = loop {
            if let Err(error) = deadline.run(sleep(Duration::from_secs(7))).await {
                break error;
            }
        };
        assert_eq!((error.limit(), started.elapsed()), (HEAD_TOTAL, Duration::from_secs(60)));
        assert!(deadline.run(async {}).await.is_err(), "a peer that never pauses is bound too");
    }
}
