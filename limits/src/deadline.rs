//! Idle and total timeouts, whose durations are limits and whose expiries are counted in the
//! metrics.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::meter::{Exceeded, Limits};
use crate::sync::lock;
use crate::table::Limit;

/// A timeout on each wait (idle), on all waits together (total), or both.
///
/// Each call of [`Deadline::run`] is one wait, so progress resets the idle timeout and never the
/// total one.
#[derive(Clone, Copy)]
pub struct Deadline<'a> {
    limits: &'a Limits,
    idle: Option<Limit>,
    total: Option<Timeout>,
}

/// One running timeout, and the limit that its expiry is counted against.
#[derive(Clone, Copy)]
struct Timeout {
    limit: Limit,
    started: Instant,
    duration: Duration,
}

impl<'a> Deadline<'a> {
    /// Creates a deadline with both timeouts. The total timeout starts now.
    pub fn new(limits: &'a Limits, idle: Limit, total: Limit) -> Self {
        Self {
            idle: Some(idle),
            ..Self::total(limits, total)
        }
    }

    /// Creates a deadline with only an idle timeout, for a stream that may last as long as data
    /// keeps moving.
    pub fn idle(limits: &'a Limits, idle: Limit) -> Self {
        Self {
            limits,
            idle: Some(idle),
            total: None,
        }
    }

    /// Creates a deadline with only a total timeout, for work whose progress can't be seen. It
    /// starts now.
    pub fn total(limits: &'a Limits, total: Limit) -> Self {
        Self::within(limits, total, limits.time(total))
    }

    /// Works like [`Deadline::total`], for a caller that has its own `duration` for the limit, such
    /// as a middleware stage.
    pub fn within(limits: &'a Limits, limit: Limit, duration: Duration) -> Self {
        Self {
            limits,
            idle: None,
            total: Some(Timeout {
                limit,
                started: Instant::now(),
                duration,
            }),
        }
    }

    /// Counts the total timeout from `started` instead of from now.
    pub fn since(self, started: Instant) -> Self {
        Self {
            total: self.total.map(|total| Timeout { started, ..total }),
            ..self
        }
    }

    /// Returns the time left before the total timeout, or [`Duration::MAX`] if there is none.
    pub fn remaining(&self) -> Duration {
        self.total.map_or(Duration::MAX, |total| {
            total.duration.saturating_sub(total.started.elapsed())
        })
    }

    /// Waits for `work`, or cancels it when the nearer timeout expires. Once the total timeout has
    /// expired, `work` is not polled at all.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Result<T, Exceeded> {
        if let Some(total) = self.total
            && self.remaining().is_zero()
        {
            return Err(self.expired(total));
        }
        let mut work = pin!(work);
        // Most reads and writes are ready at once, and need neither the clock nor a timer.
        if let Poll::Ready(done) = poll_fn(|cx| Poll::Ready(work.as_mut().poll(cx))).await {
            return Ok(done);
        }
        let idle = self.idle.map(|limit| Timeout {
            limit,
            started: Instant::now(),
            duration: self.limits.time(limit),
        });
        let timeouts = [idle, self.total];
        let Some(nearer) = timeouts.into_iter().flatten().min_by_key(Timeout::end) else {
            return Ok(work.await);
        };
        let _waiting = WaitGauge::new(self.limits, timeouts);
        timeout_at(nearer.end(), work)
            .await
            .map_err(|_| self.expired(nearer))
    }

    fn expired(&self, timeout: Timeout) -> Exceeded {
        self.limits.hit_at(timeout.limit, millis(timeout.duration))
    }
}

/// An idle timeout shared by the two directions of one stream: while either moves data, the other
/// may be quiet.
pub struct IdleTimer<'a> {
    limits: &'a Limits,
    last_activity: Mutex<Instant>,
}

impl<'a> IdleTimer<'a> {
    /// Creates a timer that counts from now.
    pub fn new(limits: &'a Limits) -> Self {
        Self {
            limits,
            last_activity: Mutex::new(Instant::now()),
        }
    }

    /// Restarts the timer, because data has moved.
    pub fn reset(&self) {
        *self.last_activity() = Instant::now();
    }

    /// Waits for `work`, or cancels it once no data has moved for the duration of `idle`. The time
    /// is counted from this call at the earliest.
    pub async fn run<T>(&self, idle: Limit, work: impl Future<Output = T>) -> Result<T, Exceeded> {
        let mut work = pin!(work);
        if let Poll::Ready(done) = poll_fn(|cx| Poll::Ready(work.as_mut().poll(cx))).await {
            return Ok(done);
        }
        let mut timeout = Timeout {
            limit: idle,
            started: Instant::now(),
            duration: self.limits.time(idle),
        };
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

/// Counts a wait in its limits' `waiting` gauges while it lasts, and records its length when
/// dropped.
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
            self.limits
                .meter(timeout.limit)
                .waiting
                .fetch_sub(1, Relaxed);
            self.limits
                .observe(timeout.limit, millis(timeout.started.elapsed()));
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
        assert_eq!(
            deadline.run(sleep(Duration::from_millis(29_999))).await,
            Ok(())
        );
        assert_eq!(
            deadline
                .run(sleep(Duration::from_millis(30_001)))
                .await
                .unwrap_err()
                .limit(),
            HEAD_IDLE
        );
        assert_eq!(
            limits.reading(HEAD_IDLE),
            MeterReading {
                peak: 30_000,
                hits: 1,
                ..MeterReading::default()
            }
        );
    }

    #[tokio::test(start_paused = true)]
    async fn one_direction_keeps_the_other_alive() {
        let limits = Limits::default();
        let started = Instant::now();
        let idle_timer = IdleTimer::new(&limits);
        let other_direction = async {
            sleep(Duration::from_secs(25)).await;
            idle_timer.reset();
        };
        let (outcome, ()) = tokio::join!(
            idle_timer.run(HEAD_IDLE, std::future::pending::<()>()),
            other_direction
        );
        assert_eq!(
            (outcome.unwrap_err().limit(), started.elapsed()),
            (HEAD_IDLE, Duration::from_secs(55))
        );
    }

    #[tokio::test(start_paused = true)]
    async fn progress_does_not_reset_the_total() {
        let limits = Limits::default();
        let started = Instant::now();
        let deadline = Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL);
        let error = loop {
            if let Err(error) = deadline.run(sleep(Duration::from_secs(7))).await {
                break error;
            }
        };
        assert_eq!(
            (error.limit(), started.elapsed()),
            (HEAD_TOTAL, Duration::from_secs(60))
        );
        assert!(
            deadline.run(async {}).await.is_err(),
            "a peer that never pauses is bound too"
        );
    }
}
