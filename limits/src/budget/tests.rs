//! Tests that a [`Budget`] admits waiters fairly and never loses or creates a permit.

use std::pin::Pin;
use std::time::Duration;

use super::*;
use crate::egress::{ADMISSION, CONNECTION_WAITERS, CONNECTIONS};
use crate::{Layer, MeterReading, Settings};

/// A call to `acquire` that the test polls by hand.
type Wait<'a> = Pin<Box<dyn Future<Output = Result<Permit, Exceeded>> + 'a>>;

fn settings(active: u64, waiters: u64) -> Settings {
    let mut settings = Settings::default();
    settings
        .set_value(Layer::Operator, CONNECTIONS, active)
        .unwrap();
    settings
        .set_value(Layer::Operator, CONNECTION_WAITERS, waiters)
        .unwrap();
    settings
}

fn budget(active: u64, waiters: u64) -> (Limits, Budget) {
    let limits = Limits::new(&settings(active, waiters));
    let budget = Budget::with_wait_queue(&limits, CONNECTIONS, CONNECTION_WAITERS, ADMISSION);
    (limits, budget)
}

/// Polls once, and returns the outcome if the wait has ended.
fn poll(wait: &mut Wait<'_>) -> Option<Result<Permit, Exceeded>> {
    match wait.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => Some(outcome),
        Poll::Pending => None,
    }
}

/// Starts to acquire `amount`, and asserts that the call has to wait.
fn queue(budget: &Budget, amount: usize) -> Wait<'_> {
    let mut wait: Wait<'_> = Box::pin(budget.acquire(amount));
    assert!(poll(&mut wait).is_none());
    wait
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_and_the_rest_are_rejected() {
    // The budget has two permits and a queue for two waiters, so a third waiter is rejected at
    // once.
    let (limits, budget) = budget(2, 2);
    let mut acquired = budget.try_acquire(2).unwrap();
    let mut large = queue(&budget, 2);
    let mut small = queue(&budget, 1);
    assert_eq!(budget.acquire(1).await.unwrap_err().limit(), CONNECTIONS);
    assert_eq!(
        limits.reading(CONNECTIONS),
        MeterReading {
            in_use: 2,
            peak: 2,
            waiting: 2,
            hits: 1
        }
    );

    // One permit is now free. It would be enough for `small`, but `large` is ahead of it.
    acquired.shrink_to(1);
    assert!(
        poll(&mut small).is_none() && budget.take_if_free(1).is_none(),
        "nobody jumps the queue"
    );
    drop(acquired);
    drop(poll(&mut large).unwrap().unwrap());
    drop(poll(&mut small).unwrap().unwrap());
    assert_eq!(
        limits.reading(CONNECTIONS),
        MeterReading {
            in_use: 0,
            peak: 2,
            waiting: 0,
            hits: 1
        }
    );
}

#[tokio::test(start_paused = true)]
async fn released_permits_go_to_each_key_in_turn() {
    let (_, budget) = budget(2, 8);
    // A waiter's key is the first letter of its name.
    let join = |name: &'static str| {
        let mut wait: Wait<'_> = Box::pin(budget.acquire_for(&name[..1], 2));
        assert!(poll(&mut wait).is_none());
        (name, wait)
    };
    let mut acquired = budget.try_acquire(2).unwrap();
    let mut waits = Vec::from(["a1", "a2", "a3", "a4", "b1", "b2", "c1"].map(join));
    let mut order = Vec::new();
    while !waits.is_empty() {
        drop(acquired);
        let admitted = waits
            .iter_mut()
            .enumerate()
            .find_map(|(index, (_, wait))| Some((index, poll(wait)?.unwrap())));
        let (index, permit) = admitted.unwrap();
        acquired = permit;
        order.push(waits.remove(index).0);
        // A key that comes back at once waits for the next round.
        if order.last() == Some(&"c1") {
            waits.push(join("c2"));
        }
    }
    assert_eq!(order, ["a1", "b1", "c1", "a2", "b2", "c2", "a3", "a4"]);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_waiter_passes_its_turn_on() {
    let (_, budget) = budget(2, 2);
    let acquired = budget.try_acquire(2).unwrap();
    let first = queue(&budget, 2);
    let second = tokio::spawn({
        let budget = budget.clone();
        async move { budget.acquire(2).await }
    });
    tokio::task::yield_now().await;
    let started = tokio::time::Instant::now();
    drop((acquired, first));
    assert!(second.await.unwrap().is_ok());
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_at_its_deadline() {
    let (limits, budget) = budget(2, 1);
    let _acquired = budget.try_acquire(2).unwrap();
    let started = tokio::time::Instant::now();
    // The error names the exhausted budget, and the timeout is counted as a hit of `ADMISSION`.
    assert_eq!(budget.acquire(1).await.unwrap_err().limit(), CONNECTIONS);
    assert_eq!(started.elapsed(), limits.time(ADMISSION));
    assert_eq!(
        (
            limits.reading(ADMISSION).hits,
            limits.reading(CONNECTIONS).waiting
        ),
        (1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn narrowing_admits_nobody_until_enough_has_come_back() {
    let (limits, budget) = budget(4, 1);
    let mut acquired = budget.try_acquire(4).unwrap();
    // The capacity falls from 4 to 2, so a request for one permit fits only once 3 have come back.
    limits.apply(&settings(2, 1));
    let mut next = queue(&budget, 1);
    acquired.shrink_to(2);
    assert!(poll(&mut next).is_none());
    acquired.shrink_to(1);
    assert!(poll(&mut next).unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn raising_the_capacity_admits_waiters_at_once() {
    let (limits, budget) = budget(2, 2);
    let _acquired = budget.try_acquire(2).unwrap();
    let waiters = [budget.clone(), budget.clone()]
        .map(|budget| tokio::spawn(async move { budget.acquire(1).await }));
    tokio::time::sleep(Duration::from_millis(1)).await;
    assert_eq!(limits.reading(CONNECTIONS).waiting, 2);

    let raised_at = tokio::time::Instant::now();
    limits.apply(&settings(4, 2));
    for waiter in waiters {
        assert!(waiter.await.unwrap().is_ok());
    }
    assert_eq!(raised_at.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn no_order_of_cancel_narrow_and_release_loses_or_mints_a_permit() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (limits, budget) = budget(8, 6);
        let mut acquired: Vec<Permit> = Vec::new();
        let mut waits: Vec<Wait<'_>> = Vec::new();
        for _ in 0..200 {
            // Each step starts a wait, cancels one, releases a permit, or changes both limits.
            match random.u8(..6) {
                0 | 1 => waits.push(Box::pin(
                    budget.acquire_for(random.u8(..3), random.usize(1..4)),
                )),
                2 if !waits.is_empty() => drop(waits.swap_remove(random.usize(..waits.len()))),
                3 | 4 if !acquired.is_empty() => {
                    drop(acquired.swap_remove(random.usize(..acquired.len())))
                }
                _ => limits.apply(&settings(random.u64(2..10), random.u64(0..8))),
            }
            random.shuffle(&mut waits);
            waits.retain_mut(|wait| match poll(wait) {
                Some(Ok(permit)) => {
                    assert!(
                        limits.reading(CONNECTIONS).in_use <= limits.get(CONNECTIONS),
                        "seed {seed}"
                    );
                    acquired.push(permit);
                    false
                }
                outcome => outcome.is_none(),
            });
            let reading = limits.reading(CONNECTIONS);
            assert_eq!(
                reading.in_use,
                acquired.iter().map(|permit| permit.amount as u64).sum(),
                "seed {seed}"
            );
            assert_eq!(reading.waiting, waits.len() as u64, "seed {seed}");
        }
        drop((acquired, waits));
        assert!(
            budget.take_if_free(limits.size(CONNECTIONS)).is_some(),
            "seed {seed}"
        );
    }
}
