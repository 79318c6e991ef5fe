//! Saves the latest refresh token on disk, under a file lock that every process which shares the
//! token takes.
//!
//! One token has three files: `NAME.json` is the record, `NAME.tmp` is the next record, and
//! `NAME.lock` is the lock. The state directory may be on a disk that stalls, so all file I/O here
//! runs on the file workers, a bounded pool of threads.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use weir_limits::credentials::{TOKEN_LIFE, TOKEN_REPLY_BYTES};
use weir_limits::{Limits, lock};
use zeroize::{Zeroize, Zeroizing};

use super::endpoint::is_valid_access_token;
use crate::error::TokenError;
use crate::secret::Secret;

const FORMAT_VERSION: u32 = 1;
/// All saved tokens share one key in the worker pool, so that a stalled disk occupies only one
/// worker.
const WORKER_KEY: &str = "saved tokens";
/// The time between attempts to take the lock, or to get a worker.
const RETRY_INTERVAL: Duration = Duration::from_millis(25);
/// An upper bound on the size of a record, not counting the tokens of one response.
const RECORD_OVERHEAD_BYTES: usize = 1024;

/// An access token, and the time for which it may still be cached.
pub(super) struct AccessToken {
    pub(super) token: Secret,
    pub(super) lifetime: Duration,
}

/// The saved record of one refresh token. The file lock is held until this is dropped.
pub(super) struct LockedStore {
    path: PathBuf,
    /// The record, or `None` if nothing has been saved yet.
    record: Option<SavedRecord>,
    limits: Limits,
    _lock: File,
}

/// A locked store, with a temporary file that has disk space allocated for the next record.
pub(super) struct StoreUpdate {
    store: LockedStore,
    temporary_file: File,
}

/// An update and its record, which the first attempt that gets a worker takes and writes.
type PendingWrite = Arc<Mutex<Option<(StoreUpdate, SavedRecord)>>>;

/// The JSON in `NAME.json`.
#[derive(Deserialize, Serialize)]
struct SavedRecord {
    version: u32,
    refresh_token: String,
    access: Option<SavedAccessToken>,
}

/// The latest access token. It is shared too, since some issuers revoke one access token when they
/// issue the next.
#[derive(Deserialize, Serialize)]
struct SavedAccessToken {
    /// The cache key of the request that obtained the token. Its name in the JSON is fixed by files
    /// that are already on disk.
    #[serde(rename = "order")]
    cache_key: String,
    token: String,
    /// The end of the token's cache lifetime, in seconds since the Unix epoch.
    until: u64,
}

impl Drop for SavedRecord {
    fn drop(&mut self) {
        self.refresh_token.zeroize();
        if let Some(access) = &mut self.access {
            access.token.zeroize();
        }
    }
}

impl LockedStore {
    /// Waits for the lock, and reads the record. `store_path` has no extension. The caller applies
    /// the deadline.
    pub(super) async fn lock(store_path: &Path, limits: &Limits) -> Result<Self, TokenError> {
        loop {
            let path = store_path.with_extension("json");
            let worker_limits = limits.clone();
            match limits
                .file_workers()
                .run(WORKER_KEY, move || Self::try_lock(path, worker_limits))
                .await??
            {
                Some(store) => return Ok(store),
                None => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    }

    /// Returns `None` if another process holds the lock.
    fn try_lock(path: PathBuf, limits: Limits) -> Result<Option<Self>, TokenError> {
        let directory = path.parent().unwrap_or(&path);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)
            .map_err(store_error)?;
        let lock_file = create_private(&path.with_extension("lock")).map_err(store_error)?;
        match lock_file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(store_error(error)),
        }
        let record = read_record(&path, &limits)?;
        Ok(Some(Self {
            path,
            record,
            limits,
            _lock: lock_file,
        }))
    }

    /// Returns the saved refresh token, if there is one.
    pub(super) fn refresh_token(&self) -> Option<Secret> {
        self.record
            .as_ref()
            .map(|record| Secret::new(record.refresh_token.clone()))
    }

    /// Returns the saved access token, if it was obtained for the same request and has not expired.
    pub(super) fn access_token(&self, cache_key: &str) -> Option<AccessToken> {
        let saved = self.record.as_ref()?.access.as_ref()?;
        if saved.cache_key != cache_key || !is_valid_access_token(&saved.token) {
            return None;
        }
        let lifetime = Duration::from_secs(saved.until).checked_sub(unix_time())?;
        // A longer lifetime than any token may have means that the record or the clock cannot be
        // trusted.
        if lifetime > self.limits.time(TOKEN_LIFE) {
            return None;
        }
        Some(AccessToken {
            token: Secret::new(saved.token.clone()),
            lifetime,
        })
    }

    /// Allocates disk space for the next record. Call it before the refresh token is used, so that
    /// a full disk cannot lose the token that replaces it.
    pub(super) async fn prepare_update(self) -> Result<StoreUpdate, TokenError> {
        let limits = self.limits.clone();
        let allocate = move || {
            let temporary_file = create_private(&self.path.with_extension("tmp"))?;
            temporary_file.write_all_at(&vec![0; max_record_bytes(&self.limits)], 0)?;
            Ok(StoreUpdate {
                store: self,
                temporary_file,
            })
        };
        limits
            .file_workers()
            .run(WORKER_KEY, allocate)
            .await?
            .map_err(store_error)
    }
}

impl StoreUpdate {
    /// Saves the new tokens. It releases the lock and returns only once the record would survive a
    /// crash.
    pub(super) async fn commit(
        self,
        refresh_token: &Secret,
        cache_key: &str,
        access: Option<&AccessToken>,
    ) -> Result<(), TokenError> {
        let access = access.map(|access| SavedAccessToken {
            cache_key: cache_key.into(),
            token: access.token.expose().into(),
            until: (unix_time() + access.lifetime).as_secs(),
        });
        let record = SavedRecord {
            version: FORMAT_VERSION,
            refresh_token: refresh_token.expose().into(),
            access,
        };
        let limits = self.store.limits.clone();
        let pending: PendingWrite = Arc::new(Mutex::new(Some((self, record))));

        let outcome = write_pending(&pending, &limits).await;
        if let Err(TokenError::Limit(_)) = outcome {
            // The workers are stalled, and this is the only valid refresh token, so keep trying in
            // the background. The task holds the lock, so there is at most one such task for each
            // token.
            tokio::spawn(async move {
                while let Err(TokenError::Limit(_)) = write_pending(&pending, &limits).await {
                    tokio::time::sleep(RETRY_INTERVAL).await;
                }
            });
        }
        outcome
    }

    fn write(self, record: &SavedRecord) -> io::Result<()> {
        let path = &self.store.path;
        let mut json = Zeroizing::new(Vec::with_capacity(max_record_bytes(&self.store.limits)));
        serde_json::to_writer(&mut *json, record)?;

        self.temporary_file.write_all_at(&json, 0)?;
        self.temporary_file.set_len(json.len() as u64)?;
        self.temporary_file.sync_all()?;
        fs::rename(path.with_extension("tmp"), path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    }
}

/// Writes the record on a worker, unless an earlier attempt has taken it.
async fn write_pending(pending: &PendingWrite, limits: &Limits) -> Result<(), TokenError> {
    let pending = Arc::clone(pending);
    let write = move || {
        let Some((update, record)) = lock(&pending).take() else {
            return Ok(());
        };
        update.write(&record)
    };
    limits
        .file_workers()
        .run(WORKER_KEY, write)
        .await?
        .map_err(store_error)
}

fn read_record(path: &Path, limits: &Limits) -> Result<Option<SavedRecord>, TokenError> {
    let json = match weir_files::read(path, max_record_bytes(limits) as u64) {
        Ok(json) => Zeroizing::new(json),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) if error.kind() == ErrorKind::FileTooLarge => {
            return Err(TokenError::InvalidSavedToken);
        }
        Err(error) => return Err(store_error(error)),
    };
    match serde_json::from_slice::<SavedRecord>(&json) {
        Ok(record) if record.version == FORMAT_VERSION => Ok(Some(record)),
        _ => Err(TokenError::InvalidSavedToken),
    }
}

fn max_record_bytes(limits: &Limits) -> usize {
    limits.size(TOKEN_REPLY_BYTES) + RECORD_OVERHEAD_BYTES
}

/// Creates or truncates a file that only the user can read. It is opened for reading too, so that
/// the call does not block if the path is a pipe.
fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path)
}

fn unix_time() -> Duration {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
}

fn store_error(error: io::Error) -> TokenError {
    TokenError::Store(error.kind())
}
