//! Worker threads for blocking or heavy work, which must stay off the reactor (the one thread that
//! moves all traffic).
//!
//! Each pool is a fixed set of threads behind a bounded queue that is fair between destinations.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, RandomState};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, LazyLock, Mutex, PoisonError};

use tokio::sync::oneshot;

use crate::deadline::Deadline;
use crate::meter::{Exceeded, Limits};
use crate::sync::lock;
use crate::table::Limit;
use crate::table::process::{
    COMPUTE_JOBS, FILE_JOBS, INLINE_BYTES, JOB_TIME, LOOKUP_JOBS, WORKER_THREADS,
};

static COMPUTE: LazyLock<WorkerPool> =
    LazyLock::new(|| WorkerPool::new("weir-compute", COMPUTE_JOBS));
static FILES: LazyLock<WorkerPool> = LazyLock::new(|| WorkerPool::new("weir-files", FILE_JOBS));
static LOOKUPS: LazyLock<WorkerPool> =
    LazyLock::new(|| WorkerPool::new("weir-callers", LOOKUP_JOBS));

/// A handle to one of the process's pools of worker threads.
///
/// Each job has a key, such as its destination. Jobs with one key run one at a time and in order,
/// and keys take turns, so a key with a long queue delays another by at most one job.
#[derive(Clone, Copy)]
pub struct Workers<'a> {
    limits: &'a Limits,
    pool: &'static WorkerPool,
}

struct WorkerPool {
    thread_name: &'static str,
    /// The limit on the number of waiting jobs.
    capacity: Limit,
    started: AtomicBool,
    hasher: RandomState,
    queue: Mutex<JobQueue>,
    job_ready: Condvar,
}

#[derive(Default)]
struct JobQueue {
    /// The keys that have a job waiting or running. The first that is not running has the next
    /// turn.
    key_queues: VecDeque<KeyQueue>,
    waiting: usize,
    next_id: u64,
}

/// The waiting jobs of one key, oldest first.
struct KeyQueue {
    key: u64,
    running: bool,
    jobs: VecDeque<Job>,
}

struct Job {
    id: u64,
    run: Box<dyn FnOnce() + Send>,
}

impl Limits {
    /// Returns the workers for computation whose size a peer chooses, such as inflating a body or
    /// hashing a program.
    pub fn workers(&self) -> Workers<'_> {
        Workers {
            limits: self,
            pool: &COMPUTE,
        }
    }

    /// Returns the workers for file I/O. They are a separate pool so that a stalled disk delays no
    /// computation.
    pub fn file_workers(&self) -> Workers<'_> {
        Workers {
            limits: self,
            pool: &FILES,
        }
    }

    /// Returns the workers that search /proc for a connection's caller. They are a separate pool
    /// because every new connection waits for them.
    pub fn lookup_workers(&self) -> Workers<'_> {
        Workers {
            limits: self,
            pool: &LOOKUPS,
        }
    }

    /// Returns whether work on this many bytes is brief enough to stay on the reactor.
    pub fn is_small_work(&self, bytes: usize) -> bool {
        bytes <= self.size(INLINE_BYTES)
    }
}

impl Workers<'_> {
    /// Starts the threads of every pool. A process that serves traffic calls this before its
    /// sandbox runs, since the sandbox may later use up the user's process limit.
    ///
    /// In a process that never calls this, each job runs on its caller's thread. That suits a
    /// command that serves no traffic, and a test on a paused clock, which would jump ahead while
    /// another thread worked.
    pub fn start() -> io::Result<()> {
        COMPUTE.start()?;
        LOOKUPS.start()?;
        FILES.start()
    }

    /// Runs `work` on a worker and returns its result. A panic in `work` is resumed in the caller.
    ///
    /// This fails if the queue is full, if `key` already has half of the queue, or after the
    /// timeout `workers.job`. Dropping the future cancels a job that has not started. One that has
    /// started runs to its end, so `work` must own the permits for the memory that it uses.
    pub async fn run<T: Send + 'static>(
        self,
        key: impl Hash,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Exceeded> {
        if !self.pool.started.load(Ordering::Acquire) {
            return Ok(work());
        }
        let (sender, receiver) = oneshot::channel();
        let run = Box::new(move || {
            // Sending fails only if the caller has stopped waiting for the result.
            let _ = sender.send(catch_unwind(AssertUnwindSafe(work)));
        });
        let _queued = self.enqueue(self.pool.hasher.hash_one(key), run)?;
        match Deadline::total(self.limits, JOB_TIME).run(receiver).await? {
            Ok(outcome) => Ok(outcome.unwrap_or_else(|panic| resume_unwind(panic))),
            Err(_) => unreachable!("a job is cancelled only when its `QueuedJob` is dropped"),
        }
    }

    fn enqueue(&self, key: u64, run: Box<dyn FnOnce() + Send>) -> Result<QueuedJob<'_>, Exceeded> {
        let capacity = self.limits.size(self.pool.capacity);
        let mut queue = lock(&self.pool.queue);
        let key_index = queue
            .key_queues
            .iter()
            .position(|key_queue| key_queue.key == key);
        let key_is_full =
            key_index.is_some_and(|index| queue.key_queues[index].jobs.len() >= capacity / 2);
        if queue.waiting >= capacity || key_is_full {
            return Err(self.limits.hit(self.pool.capacity));
        }

        let id = queue.next_id;
        queue.next_id += 1;
        queue.waiting += 1;
        match key_index {
            Some(index) => queue.key_queues[index].jobs.push_back(Job { id, run }),
            None => queue.key_queues.push_back(KeyQueue {
                key,
                running: false,
                jobs: VecDeque::from([Job { id, run }]),
            }),
        }
        self.limits.level(self.pool.capacity, queue.waiting);
        self.pool.job_ready.notify_one();
        Ok(QueuedJob {
            workers: *self,
            key,
            id,
        })
    }
}

/// A guard that cancels its job when dropped, if the job is still waiting.
struct QueuedJob<'a> {
    workers: Workers<'a>,
    key: u64,
    id: u64,
}

impl Drop for QueuedJob<'_> {
    fn drop(&mut self) {
        let Workers { limits, pool } = self.workers;
        let mut queue = lock(&pool.queue);
        let cancelled = queue.cancel(self.key, self.id);
        limits.level(pool.capacity, queue.waiting);
        // The job may own permits, whose release must not happen under this lock.
        drop(queue);
        drop(cancelled);
    }
}

impl WorkerPool {
    fn new(thread_name: &'static str, capacity: Limit) -> Self {
        Self {
            thread_name,
            capacity,
            started: AtomicBool::new(false),
            hasher: RandomState::new(),
            queue: Mutex::default(),
            job_ready: Condvar::new(),
        }
    }

    fn start(&'static self) -> io::Result<()> {
        if !self.started.load(Ordering::Acquire) {
            for _ in 0..WORKER_THREADS.row().default {
                std::thread::Builder::new()
                    .name(self.thread_name.into())
                    .spawn(|| self.work())?;
            }
            self.started.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Runs jobs on the calling thread for the life of the process.
    fn work(&self) {
        let mut queue = lock(&self.queue);
        loop {
            match queue.begin_next() {
                Some((key, job)) => {
                    drop(queue);
                    (job.run)();
                    queue = lock(&self.queue);
                    queue.finish(key);
                }
                None => {
                    queue = self
                        .job_ready
                        .wait(queue)
                        .unwrap_or_else(PoisonError::into_inner)
                }
            }
        }
    }
}

impl JobQueue {
    /// Takes the oldest job of the first key that has none running, and returns it with its key.
    fn begin_next(&mut self) -> Option<(u64, Job)> {
        let key_queue = self
            .key_queues
            .iter_mut()
            .find(|key_queue| !key_queue.running)?;
        let job = key_queue.jobs.pop_front()?;
        key_queue.running = true;
        self.waiting -= 1;
        Some((key_queue.key, job))
    }

    /// Records that a job of `key` has ended, and moves the key to the back if it has more jobs.
    fn finish(&mut self, key: u64) {
        let index = self
            .key_queues
            .iter()
            .position(|key_queue| key_queue.key == key);
        if let Some(key_queue) = index.and_then(|index| self.key_queues.remove(index))
            && !key_queue.jobs.is_empty()
        {
            self.key_queues.push_back(KeyQueue {
                running: false,
                ..key_queue
            });
        }
    }

    /// Removes and returns a job, if it is still waiting.
    fn cancel(&mut self, key: u64, id: u64) -> Option<Job> {
        let index = self
            .key_queues
            .iter()
            .position(|key_queue| key_queue.key == key)?;
        let key_queue = &mut self.key_queues[index];
        let job_index = key_queue
            .jobs
            .binary_search_by_key(&id, |job| job.id)
            .ok()?;
        let job = key_queue.jobs.remove(job_index);
        self.waiting -= 1;
        if key_queue.jobs.is_empty() && !key_queue.running {
            self.key_queues.remove(index);
        }
        job
    }
}

#[cfg(test)]
mod tests;
