use std::pin::Pin;
use std::time::Duration;

use super::*;
use crate::egress::{ADMISSION, CONNECTION_WAITERS, CONNECTIONS};
use crate::{Layer, MeterReading, Settings};

type Wait<'a> = Pin<Box<dyn Future<Output = Result<Permit, Exceeded>> + 'a>>;

fn settings(active: u64, waiters: u64) -> Settings {
    let mut settings = Settings::default();
    settings.set_value(Layer::Operator, CONNECTIONS, active).unwrap();
    settings.set_value(Layer::Operator, CONNECTION_WAITERS, waiters).unwrap();
    settings
}

fn budget(active: u64, waiters: u64) -> (Limits, Budget) {
    let limits = Limits::new(&settings(active, waiters));
    let budget = Budget::with_wait_queue(&limits, CONNECTIONS, CONNECTION_WAITERS, ADMISSION);
    (limits, budget)
}

fn poll(wait: &mut Wait<'_>) -> Option<Result<Permit, Exceeded>> {
    match wait.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => Some(outcome),
        Poll::Pending => None,
    }
}

fn queue(budget: &Budget, amount: usize) -> Wait<'_> {
    let mut wait: Wait<'_> = Box::pin(budget.acquire(amount));
    assert!(poll(&mut wait).is_none());
    wait
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_and_the_rest_are_rejected() {
    let (limits, budget) = budget(2, 2);
    let mut held = budget.try_acquire(2).unwrap();
    let (mut large, mut small) = (queue(&budget, 2), queue(&budget, 1));
    assert_eq!(budget.acquire(1).await.unwrap_err().limit(), CONNECTIONS);
    assert_eq!(limits.reading(CONNECTIONS), MeterReading { in_use: 2, peak: 2, waiting: 2, hits: 1 });

    held.shrink_to(1);
    assert!(poll(&mut small).is_none() && budget.take_if_free(1).is_none(), "nobody jumps the line");
    drop(held);
    drop(poll(&mut large).unwrap().unwrap());
    drop(poll(&mut small).unwrap().unwrap());
    assert_eq!(limits.reading(CONNECTIONS), MeterReading { in_use: 0, peak: 2, waiting: 0, hits: 1 });
}

#[tokio::test(start_paused = true)]
async fn released_permits_go_to_each_key_in_turn() {
    let (_, budget) = budget(2, 8);
    let join = |name: &'static str| {
        let mut wait: Wait<'_> = Box::pin(budget.acquire_for(&name[..1], 2));
        assert!(poll(&mut wait).is_none());
        (name, wait)
    };
    let mut held = budget.try_acquire(2).unwrap();
    let mut waits = Vec::from(["a1", "a2", "a3", "a4", "b1", "b2", "c1"].map(join));
    let mut order = Vec::new();
    while !waits.is_empty() {
        drop(held);
        let admitted = waits.iter_mut().enumerate().find_map(|(at, (_, wait))| Some((at, poll(wait)?.unwrap())));
        let (at, permit) = admitted.unwrap();
        held = permit;
        order.push(waits.remove(at).0);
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
    let held = budget.try_acquire(2).unwrap();
    let first = queue(&budget, 2);
    let second = tokio::spawn({
        let budget = budget.clone();
        async move { budget.acquire(2).await }
    });
    tokio::task::yield_now().await;
    let started = tokio::time::Instant::now();
    drop((held, first));
    assert!(second.await.unwrap().is_ok());
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_at_its_deadline() {
    let (limits, budget) = budget(2, 1);
    let _held = budget.try_acquire(2).unwrap();
    let started = tokio::time::Instant::now();
    assert_eq!(budget.acquire(1).await.unwrap_err().limit(), CONNECTIONS);
    assert_eq!(started.elapsed(), limits.time(ADMISSION));
    assert_eq!((limits.reading(ADMISSION).hits, limits.reading(CONNECTIONS).waiting), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn narrowing_admits_nobody_until_enough_has_come_back() {
    let (limits, budget) = budget(4, 1);
    let mut held = budget.try_acquire(4).unwrap();
    limits.apply(&settings(2, 1));
    let mut next = queue(&budget, 1);
    held.shrink_to(2);
    assert!(poll(&mut next).is_none());
    held.shrink_to(1);
    assert!(poll(&mut next).unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn raising_the_capacity_admits_waiters_at_once() {
    let (limits, budget) = budget(2, 2);
    let _held = budget.try_acquire(2).unwrap();
    let waiters = [budget.clone(), budget.clone()].map(|budget| tokio::spawn(async move { budget.acquire(1).await }));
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
        let (mut held, mut waits): (Vec<Permit>, Vec<Wait<'_>>) = (Vec::new(), Vec::new());
        for _ in 0..200 {
            match random.u8(..6) {
                0 | 1 => waits.push(Box::pin(budget.acquire_for(random.u8(..3), random.usize(1..4)))),
                2 if !waits.is_empty() => drop(waits.swap_remove(random.usize(..waits.len()))),
                3 | 4 if !held.is_empty() => drop(held.swap_remove(random.usize(..held.len()))),
                _ => limits.apply(&settings(random.u64(2..10), random.u64(0..8))),
            }
            random.shuffle(&mut waits);
            waits.retain_mut(|wait| match poll(wait) {
                Some(Ok(permit)) => {
                    assert!(limits.reading(CONNECTIONS).in_use <= limits.get(CONNECTIONS), "seed {seed}");
                    held.push(permit);
                    false
                }
                outcome => outcome.is_none(),
            });
            let reading = limits.reading(CONNECTIONS);
            assert_eq!(reading.in_use, held.iter().map(|permit| permit.amount as u64).sum(), "seed {seed}");
            assert_eq!(reading.waiting, waits.len() as u64, "seed {seed}");
        }
        drop((held, waits));
        assert!(budget.take_if_free(limits.size(CONNECTIONS)).is_some(), "seed {seed}");
    }
}
