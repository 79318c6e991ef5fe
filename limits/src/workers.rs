//! The one way to run work off the reactor: a fixed set of threads behind a bounded, fair queue.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, RandomState};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, LazyLock, Mutex, PoisonError};

use tokio::sync::oneshot;

use crate::deadline::Deadline;
use crate::lock;
use crate::meter::{Exceeded, Limits};
use crate::table::Limit;
use crate::table::process::{COMPUTE_JOBS, FILE_JOBS, INLINE_BYTES, JOB_TIME, LOOKUP_JOBS, WORKER_THREADS};

static COMPUTE: LazyLock<WorkerPool> = LazyLock::new(|| WorkerPool::new("weir-compute", COMPUTE_JOBS));
static FILES: LazyLock<WorkerPool> = LazyLock::new(|| WorkerPool::new("weir-files", FILE_JOBS));
static LOOKUPS: LazyLock<WorkerPool> = LazyLock::new(|| WorkerPool::new("weir-callers", LOOKUP_JOBS));

/// A handle to one of the process's pools of worker threads.
///
/// Each job has a key, such as its destination. Jobs with one key run one at a time and in order, and keys take
/// turns, so a key with a long queue delays another by at most one job.
#[derive(Clone, Copy)]
pub struct Workers<'a> {
    limits: &'a Limits,
    pool: &'static WorkerPool,
}

struct WorkerPool {
    thread_name: &'static str,
    /// The row that bounds the queue.
    capacity: Limit,
    started: AtomicBool,
    hasher: RandomState,
    queue: Mutex<JobQueue>,
    job_ready: Condvar,
}

#[derive(Default)]
struct JobQueue {
    /// The keys that have a job waiting or running. The first that is not running has the next turn.
    key_queues: VecDeque<KeyQueue>,
    waiting: usize,
    next_id: u64,
}

/// The jobs of one key.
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
    /// The workers for computing whose size a peer chooses, such as inflating a body or hashing a program.
    pub fn workers(&self) -> Workers<'_> {
        Workers { limits: self, pool: &COMPUTE }
    }

    /// The workers for file I/O, which are apart so that a stalled disk holds up no computing.
    pub fn file_workers(&self) -> Workers<'_> {
        Workers { limits: self, pool: &FILES }
    }

    /// The workers that search /proc for callers, which are apart because every new connection waits for them.
    pub fn lookup_workers(&self) -> Workers<'_> {
        Workers { limits: self, pool: &LOOKUPS }
    }

    /// Whether work on so many bytes is brief enough to stay on the reactor.
    pub fn is_small_work(&self, bytes: usize) -> bool {
        bytes <= self.size(INLINE_BYTES)
    }
}

impl Workers<'_> {
    /// Starts the threads of every pool. A process that serves traffic calls this before its sandbox runs, since
    /// the sandbox may later use up the user's processes.
    ///
    /// In a process that never calls it, each job runs on its caller's thread. That suits a command with nobody to
    /// keep waiting, and a test on a paused clock, which would jump ahead while another thread worked.
    pub fn start() -> io::Result<()> {
        COMPUTE.start()?;
        LOOKUPS.start()?;
        FILES.start()
    }

    /// Runs `work` on a worker, and gives its result. A panic in `work` is resumed in the caller.
    ///
    /// It is refused if the queue is full, if `key` has half of the queue, or after `workers.job`. Dropping the
    /// future withdraws a job that has not begun. One that has begun runs to its end, so `work` must own the
    /// permits for the memory that it uses.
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
            // The caller may have gone, and then nobody wants the result.
            let _ = sender.send(catch_unwind(AssertUnwindSafe(work)));
        });
        let _queued = self.enqueue(self.pool.hasher.hash_one(key), run)?;
        match Deadline::total(self.limits, JOB_TIME).run(receiver).await? {
            Ok(outcome) => Ok(outcome.unwrap_or_else(|panic| resume_unwind(panic))),
            Err(_) => unreachable!("only its ticket withdraws a job"),
        }
    }

    fn enqueue(&self, key: u64, run: Box<dyn FnOnce() + Send>) -> Result<QueuedJob<'_>, Exceeded> {
        let capacity = self.limits.size(self.pool.capacity);
        let mut queue = lock(&self.pool.queue);
        let lane = queue.key_queues.iter().position(|lane| lane.key == key);
        if queue.waiting >= capacity || lane.is_some_and(|lane| queue.key_queues[lane].jobs.len() >= capacity / 2) {
            return Err(self.limits.hit(self.pool.capacity));
        }
        let id = queue.next_id;
        queue.next_id += 1;
        queue.waiting += 1;
        match lane {
            Some(lane) => queue.key_queues[lane].jobs.push_back(Job { id, run }),
            None => {
                queue.key_queues.push_back(KeyQueue { key, running: false, jobs: VecDeque::from([Job { id, run }]) })
            }
        }
        self.limits.level(self.pool.capacity, queue.waiting);
        self.pool.job_ready.notify_one();
        Ok(QueuedJob { workers: *self, key, id })
    }
}

/// Withdraws its job when dropped, if the job is still waiting.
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
                std::thread::Builder::new().name(self.thread_name.into()).spawn(|| self.work())?;
            }
            self.started.store(true, Ordering::Release);
        }
        Ok(())
    }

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
                None => queue = self.job_ready.wait(queue).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }
}

impl JobQueue {
    fn begin_next(&mut self) -> Option<(u64, Job)> {
        let lane = self.key_queues.iter_mut().find(|lane| !lane.running)?;
        let job = lane.jobs.pop_front()?;
        lane.running = true;
        self.waiting -= 1;
        Some((lane.key, job))
    }

    /// Sends the key whose job has ended to the back, if it has more.
    fn finish(&mut self, key: u64) {
        let position = self.key_queues.iter().position(|lane| lane.key == key);
        if let Some(lane) = position.and_then(|position| self.key_queues.remove(position))
            && !lane.jobs.is_empty()
        {
            self.key_queues.push_back(KeyQueue { running: false, ..lane });
        }
    }

    fn cancel(&mut self, key: u64, id: u64) -> Option<Job> {
        let position = self.key_queues.iter().position(|lane| lane.key == key)?;
        let lane = &mut self.key_queues[position];
        let job = lane.jobs.remove(lane.jobs.binary_search_by_key(&id, |job| job.id).ok()?);
        self.waiting -= 1;
        if lane.jobs.is_empty() && !lane.running {
            self.key_queues.remove(position);
        }
        job
    }
}

#[cfg(test)]
mod tests;
