//! The hash of each program, trusted on first use.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use aws_lc_rs::digest::{Context, SHA256};
use lru::LruCache;
use weir_limits::process::{HASHES, HASHING};
use weir_limits::{Budget, Limits, Permit};

use weir_limits::lock;

/// One job hashes so many blocks, and then other programs and other work get a turn.
const BLOCKS_PER_JOB: usize = 16;
const BLOCK_BYTES: usize = 64 * 1024;

pub(super) struct BinaryHashCache {
    limits: Limits,
    known: Mutex<LruCache<Arc<Path>, Arc<Mutex<PathEntry>>>>,
    open_files: Budget,
}

/// What is known of one path.
#[derive(Default)]
struct PathEntry {
    first_sha256: Option<Arc<str>>,
    latest: Option<(Stamp, HashedBinary)>,
    /// Many connections from one large program hash it once.
    job: Weak<HashJob>,
}

/// A program whose hash is known, or is on its way.
pub(super) enum BinaryHash {
    Known(HashedBinary),
    Pending(Arc<HashJob>),
}

/// One file, part of the way through its hash. The work is dropped once no connection waits for it.
pub(super) struct HashJob {
    path: Arc<Path>,
    stamp: Stamp,
    entry: Arc<Mutex<PathEntry>>,
    /// Held by the one connection that is queueing jobs for all.
    driver: tokio::sync::Mutex<()>,
    progress: Mutex<HashProgress>,
    outcome: OnceLock<Option<HashedBinary>>,
    _open_file: Permit,
}

struct HashProgress {
    file: File,
    hash: Context,
}

/// Changes whenever the contents may have.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    file: [u64; 3],
    times: [i64; 4],
}

#[derive(Clone)]
pub(super) struct HashedBinary {
    pub(super) path: Arc<Path>,
    pub(super) sha256: Arc<str>,
    /// Another file was first seen at this path.
    pub(super) changed: bool,
}

impl BinaryHashCache {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            known: Mutex::new(LruCache::unbounded()),
            open_files: Budget::new(limits, HASHING),
        }
    }

    /// Reads nothing of the file but its metadata.
    pub(super) fn get_or_start(&self, path: PathBuf, file: File) -> Option<BinaryHash> {
        let meta = file.metadata().ok()?;
        let stamp = Stamp {
            file: [meta.dev(), meta.ino(), meta.size()],
            times: [meta.mtime(), meta.mtime_nsec(), meta.ctime(), meta.ctime_nsec()],
        };
        let path: Arc<Path> = path.into();
        let entry = self.entry(&path);
        let mut known = lock(&entry);
        if let Some((_, binary)) = known.latest.as_ref().filter(|(hashed, _)| *hashed == stamp) {
            return Some(BinaryHash::Known(binary.clone()));
        }
        if let Some(job) = known.job.upgrade().filter(|job| job.stamp == stamp) {
            return Some(BinaryHash::Pending(job));
        }
        let job = Arc::new(HashJob {
            path,
            stamp,
            entry: Arc::clone(&entry),
            driver: Default::default(),
            progress: Mutex::new(HashProgress { file, hash: Context::new(&SHA256) }),
            outcome: OnceLock::new(),
            _open_file: self.open_files.try_acquire(1).ok()?,
        });
        known.job = Arc::downgrade(&job);
        Some(BinaryHash::Pending(job))
    }

    fn entry(&self, path: &Arc<Path>) -> Arc<Mutex<PathEntry>> {
        let mut known = lock(&self.known);
        let entry = Arc::clone(known.get_or_insert(Arc::clone(path), Arc::default));
        while self.limits.check(HASHES, known.len()).is_err() {
            known.pop_lru();
        }
        self.limits.level(HASHES, known.len());
        entry
    }
}

impl BinaryHash {
    /// `None` if the file cannot be read, or the workers have no room for it.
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
            let shared = Arc::clone(&job);
            limits.workers().run(&job.path, move || shared.advance()).await.ok()?;
            // A process without workers has run the job here.
            tokio::task::yield_now().await;
        }
    }
}

impl HashJob {
    fn advance(&self) {
        let (HashProgress { file, hash }, mut block) = (&mut *lock(&self.progress), vec![0; BLOCK_BYTES]);
        for _ in 0..BLOCKS_PER_JOB {
            match file.read(&mut block) {
                Ok(length @ 1..) => hash.update(&block[..length]),
                end => {
                    self.outcome.get_or_init(|| end.ok().map(|_| self.record(hash.clone())));
                    return;
                }
            }
        }
    }

    fn record(&self, hash: Context) -> HashedBinary {
        let sha256: Arc<str> = weir_text::hex(hash.finish()).into();
        let mut entry = lock(&self.entry);
        let changed = *entry.first_sha256.get_or_insert_with(|| Arc::clone(&sha256)) != sha256;
        let binary = HashedBinary { path: Arc::clone(&self.path), sha256, changed };
        entry.latest = Some((self.stamp, binary.clone()));
        binary
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use weir_limits::{Layer, Settings};

    use super::*;

    fn file(contents: &str) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(contents.as_bytes()).and_then(|()| file.rewind()).unwrap();
        file
    }

    fn finish(hashes: &BinaryHashCache, hash: BinaryHash) -> HashedBinary {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(hash.wait(&hashes.limits)).unwrap()
    }

    fn hash_contents(hashes: &BinaryHashCache, path: &str, contents: &str) -> HashedBinary {
        finish(hashes, hashes.get_or_start(path.into(), file(contents)).unwrap())
    }

    #[test]
    fn the_number_of_concurrent_hashes_is_bounded() {
        let (hashes, contents) = (BinaryHashCache::new(&Limits::default()), "a".repeat(3_000_000));
        let large = file(&contents);
        let get_or_start = || hashes.get_or_start("/large".into(), large.try_clone().unwrap()).unwrap();
        // Any number of connections from one program count once.
        let mut same: Vec<_> = (0..100).map(|_| get_or_start()).collect();
        let other = |number| hashes.get_or_start(format!("/{number}").into(), file(""));
        let _others: Vec<_> = (1..32).map(|number| other(number).unwrap()).collect();
        assert!(other(32).is_none());

        let expected = weir_text::hex(aws_lc_rs::digest::digest(&SHA256, contents.as_bytes()));
        assert!(same.drain(..).all(|hash| *finish(&hashes, hash).sha256 == expected));
        assert!(other(32).is_some() && matches!(get_or_start(), BinaryHash::Known(_)));
    }

    #[test]
    fn a_new_hash_at_a_known_path_is_a_change() {
        let hashes = BinaryHashCache::new(&Limits::default());
        assert_eq!(
            &*hash_contents(&hashes, "/a", "abc").sha256,
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
        );
        let changes = ["abc", "other", "other", "abc"].map(|contents| hash_contents(&hashes, "/a", contents).changed);
        assert_eq!(changes, [false, true, true, false]);
    }

    #[test]
    fn the_least_recently_used_program_is_evicted() {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, "identity.programs", "2").unwrap();
        let hashes = BinaryHashCache::new(&Limits::new(&settings));
        let visits = [("/a", "1"), ("/b", "1"), ("/a", "22"), ("/c", "1"), ("/a", "333"), ("/b", "22")];
        assert_eq!(
            visits.map(|(path, text)| hash_contents(&hashes, path, text).changed),
            [false, false, true, false, true, false]
        );
    }
}
