//! This module hashes the executables of callers, and detects when one has been replaced.
//!
//! The first hash that is seen at a path is trusted (trust on first use). A program that later has
//! another hash at the same path is marked as changed, and loses the rights that the policy gives
//! to that path.

#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use aws_lc_rs::digest::{Context, SHA256};
use lru::LruCache;
use weir_files::FileStamp;
use weir_limits::process::{HASHES, HASHING};
use weir_limits::{Budget, Limits, Permit, lock};

/// A worker hashes this many blocks of one file before it turns to other work.
const BLOCKS_PER_STEP: usize = 16;
const BLOCK_BYTES: usize = 64 * 1024;

/// The hashes of recently seen executables, by path.
pub(super) struct BinaryHashCache {
    limits: Limits,
    entries: Mutex<LruCache<Arc<Path>, Arc<Mutex<PathEntry>>>>,
    /// Each file that is being hashed stays open, and holds one of these permits.
    open_files: Budget,
}

/// What is known about the executable at one path.
#[derive(Default)]
struct PathEntry {
    /// The hash that is trusted for this path.
    first_sha256: Option<Arc<str>>,
    /// The latest result, which holds for as long as the file has this stamp.
    latest: Option<(FileStamp, HashedBinary)>,
    /// The job in progress, so that many connections from one large program hash it only once.
    job: Weak<HashJob>,
}

/// The hash of an executable, which may still be being computed.
pub(super) enum BinaryHash {
    /// The hash was in the cache.
    Known(HashedBinary),
    /// The hash has to be awaited with [`BinaryHash::wait`].
    Pending(Arc<HashJob>),
}

/// The hashing of one file, which advances in steps. It is abandoned once no connection waits for
/// it.
pub(super) struct HashJob {
    path: Arc<Path>,
    stamp: FileStamp,
    entry: Arc<Mutex<PathEntry>>,
    /// The connection that holds this lock queues the steps, on behalf of all that wait for the
    /// job.
    driver: tokio::sync::Mutex<()>,
    progress: Mutex<HashProgress>,
    /// The result once the job has ended, which is `None` if the file could not be read.
    outcome: OnceLock<Option<HashedBinary>>,
    _open_file: Permit,
}

struct HashProgress {
    file: File,
    hasher: Context,
}

/// An executable and its hash.
#[derive(Clone)]
pub(super) struct HashedBinary {
    /// The path of the executable.
    pub(super) path: Arc<Path>,
    /// The SHA-256 of its contents, in hex.
    pub(super) sha256: Arc<str>,
    /// A file with another hash was seen at this path first.
    pub(super) changed: bool,
}

impl BinaryHashCache {
    /// Creates an empty cache.
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            entries: Mutex::new(LruCache::unbounded()),
            open_files: Budget::new(limits, HASHING),
        }
    }

    /// Returns the cached hash of `file`, or a job that will compute it. This reads only the file's
    /// metadata.
    ///
    /// Returns `None` if the metadata cannot be read, or if too many files are being hashed
    /// already.
    pub(super) fn get_or_start(&self, path: PathBuf, file: File) -> Option<BinaryHash> {
        let stamp = FileStamp::from(&file.metadata().ok()?);
        let path: Arc<Path> = path.into();
        let shared_entry = self.entry(&path);
        let mut entry = lock(&shared_entry);

        if let Some((hashed_stamp, binary)) = &entry.latest
            && *hashed_stamp == stamp
        {
            return Some(BinaryHash::Known(binary.clone()));
        }
        if let Some(job) = entry.job.upgrade()
            && job.stamp == stamp
        {
            return Some(BinaryHash::Pending(job));
        }

        let permit = self.open_files.try_acquire(1).ok()?;
        let job = Arc::new(HashJob {
            path,
            stamp,
            entry: Arc::clone(&shared_entry),
            driver: tokio::sync::Mutex::default(),
            progress: Mutex::new(HashProgress {
                file,
                hasher: Context::new(&SHA256),
            }),
            outcome: OnceLock::new(),
            _open_file: permit,
        });
        entry.job = Arc::downgrade(&job);
        Some(BinaryHash::Pending(job))
    }

    /// Returns the entry for `path`. Adding one may evict the least recently used.
    fn entry(&self, path: &Arc<Path>) -> Arc<Mutex<PathEntry>> {
        let mut entries = lock(&self.entries);
        let entry = Arc::clone(entries.get_or_insert(Arc::clone(path), Arc::default));
        while self.limits.check(HASHES, entries.len()).is_err() {
            entries.pop_lru();
        }
        self.limits.level(HASHES, entries.len());
        entry
    }
}

impl BinaryHash {
    /// Waits for the hash. Returns `None` if the file cannot be read, or if the workers' queue is
    /// full.
    pub(super) async fn wait(self, limits: &Limits) -> Option<HashedBinary> {
        let job = match self {
            Self::Known(binary) => return Some(binary),
            Self::Pending(job) => job,
        };

        let _driver = job.driver.lock().await;
        loop {
            if let Some(outcome) = job.outcome.get() {
                return outcome.clone();
            }
            let job_on_worker = Arc::clone(&job);
            limits
                .workers()
                .run(&job.path, move || job_on_worker.step())
                .await
                .ok()?;
            // In a process without workers, the step has just run on this thread, so other tasks
            // need their turn.
            tokio::task::yield_now().await;
        }
    }
}

impl HashJob {
    /// Hashes the next few blocks, and sets the outcome if the file ends or cannot be read.
    fn step(&self) {
        let mut progress = lock(&self.progress);
        let mut block = vec![0; BLOCK_BYTES];
        for _ in 0..BLOCKS_PER_STEP {
            match progress.file.read(&mut block) {
                Ok(0) => {
                    self.outcome
                        .get_or_init(|| Some(self.finish(progress.hasher.clone())));
                    return;
                }
                Ok(length) => progress.hasher.update(&block[..length]),
                Err(error) => {
                    tracing::debug!(%error, "cannot read a caller's executable");
                    self.outcome.get_or_init(|| None);
                    return;
                }
            }
        }
    }

    /// Compares the finished hash with the trusted one, and stores the result in the cache.
    fn finish(&self, hasher: Context) -> HashedBinary {
        let sha256: Arc<str> = weir_text::hex(hasher.finish()).into();
        let mut entry = lock(&self.entry);
        let trusted = entry
            .first_sha256
            .get_or_insert_with(|| Arc::clone(&sha256));
        let changed = *trusted != sha256;

        let binary = HashedBinary {
            path: Arc::clone(&self.path),
            sha256,
            changed,
        };
        entry.latest = Some((self.stamp, binary.clone()));
        binary
    }
}
