//! Tests that [`Workers`] serves keys in turn, and bounds its queue in length and in time.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::*;
use crate::{Layer, Settings};

/// Returns a pool that queues jobs but has no threads until the test starts one.
fn idle_pool(limits: &Limits, capacity: Limit) -> Workers<'_> {
    let pool = Box::leak(Box::new(WorkerPool::new("test", capacity)));
    pool.started.store(true, Ordering::Release);
    Workers { limits, pool }
}

fn poll<T>(future: &mut Pin<Box<impl Future<Output = T>>>) -> Poll<T> {
    future
        .as_mut()
        .poll(&mut Context::from_waker(Waker::noop()))
}

/// Polls `future` once, so that its job joins the queue, and asserts that the job has not finished.
fn queued<T>(future: impl Future<Output = T>) -> Pin<Box<impl Future<Output = T>>> {
    let mut future = Box::pin(future);
    assert!(poll(&mut future).is_pending());
    future
}

#[tokio::test]
async fn keys_take_turns_and_keep_their_own_order() {
    let limits = Limits::new(&Settings::default());
    let workers = idle_pool(&limits, COMPUTE_JOBS);
    let order = Arc::new(Mutex::new(Vec::new()));
    let jobs = ["a1", "a2", "a3", "b1", "b2", "c1"].map(|name| {
        let order = Arc::clone(&order);
        queued(workers.run(&name[..1], move || lock(&order).push(name)))
    });
    let pool = workers.pool;
    std::thread::spawn(|| pool.work());
    for job in jobs {
        job.await.unwrap();
    }
    assert_eq!(*lock(&order), ["a1", "b1", "c1", "a2", "b2", "a3"]);
}

#[tokio::test]
async fn a_stalled_key_leaves_a_thread_for_the_others() {
    let limits = Limits::new(&Settings::default());
    let workers = Workers {
        limits: &limits,
        pool: Box::leak(Box::new(WorkerPool::new("test", FILE_JOBS))),
    };
    workers.pool.start().unwrap();
    // A pool has two threads, but the jobs of one key run one at a time. `behind` therefore waits
    // for `stalled`, and does not take the second thread.
    let (release, stall) = mpsc::sync_channel::<()>(0);
    let stalled = queued(workers.run("slow", move || stall.recv().is_err()));
    let behind = queued(workers.run("slow", || 2));
    assert_eq!(workers.run("quick", || 3).await.unwrap(), 3);
    drop(release);
    assert_eq!((stalled.await.unwrap(), behind.await.unwrap()), (true, 2));
}

#[tokio::test(start_paused = true)]
async fn the_queue_of_jobs_is_bounded_in_length_and_time() {
    for capacity in [COMPUTE_JOBS, FILE_JOBS, LOOKUP_JOBS] {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, capacity.id(), "4").unwrap();
        let limits = Limits::new(&settings);
        let workers = idle_pool(&limits, capacity);
        let job = |key| workers.run(key, || ());

        // One key may fill half of the queue of 4. Two more keys then fill the rest.
        let first_key = [queued(job(1)), queued(job(1))];
        assert_eq!(job(1).await.unwrap_err().limit(), capacity);
        let [second, _third] = [queued(job(2)), queued(job(3))];
        assert_eq!(job(4).await.unwrap_err().limit(), capacity);
        // Dropping a future cancels its job.
        drop(first_key);
        assert_eq!(limits.reading(capacity).in_use, 2);

        // The pool has no threads, so the job waits for the default of `workers.job`, two minutes.
        let began = tokio::time::Instant::now();
        assert_eq!(second.await.unwrap_err().limit(), JOB_TIME);
        assert_eq!(began.elapsed(), Duration::from_secs(120));
    }
}
