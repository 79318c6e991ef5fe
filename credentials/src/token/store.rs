//! The latest refresh token, on disk, under a lock that every process which shares it takes.
//!
//! The state directory may be on a disk that stalls, so all file I/O here runs on the file workers.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::credentials::{TOKEN_LIFE, TOKEN_REPLY_BYTES};
use zeroize::{Zeroize, Zeroizing};

use super::TokenError;
use super::endpoint::is_access_token;
use crate::lock;
use crate::secret::Secret;

const VERSION: u32 = 1;
/// All saved tokens share one key, so a stalled disk takes only one of the workers.
const WORKER_KEY: &str = "saved tokens";
const LOCK_POLL: Duration = Duration::from_millis(25);
/// What a record holds beside the tokens of one reply.
const RECORD_OVERHEAD: usize = 1024;

/// The file's contents, for as long as the lock is held.
pub(super) struct Saved {
    path: PathBuf,
    record: Option<Record>,
    limits: Limits,
    lock: File,
}

/// A file beside the saved one, with room for the next record. It holds the lock until that is in place.
pub(super) struct Draft {
    saved: Saved,
    file: File,
}

#[derive(Deserialize, Serialize)]
struct Record {
    version: u32,
    refresh_token: String,
    access: Option<Access>,
}

/// Shared too, since some issuers revoke the last access token when they give out the next.
#[derive(Deserialize, Serialize)]
struct Access {
    order: String,
    token: String,
    /// In seconds since 1970.
    until: u64,
}

impl Drop for Record {
    fn drop(&mut self) {
        self.refresh_token.zeroize();
        self.access.iter_mut().for_each(|access| access.token.zeroize());
    }
}

impl Saved {
    /// Waits for the lock. The caller supplies the deadline.
    pub(super) async fn lock(stem: &Path, limits: &Limits) -> Result<Self, TokenError> {
        loop {
            let (path, own_limits) = (stem.with_extension("json"), limits.clone());
            match limits.file_workers().run(WORKER_KEY, move || Self::try_lock(path, own_limits)).await?? {
                Some(saved) => return Ok(saved),
                None => tokio::time::sleep(LOCK_POLL).await,
            }
        }
    }

    fn try_lock(path: PathBuf, limits: Limits) -> Result<Option<Self>, TokenError> {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path)).map_err(store)?;
        let lock = create(&path.with_extension("lock")).map_err(store)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(store(error)),
        }
        let record = match weir_files::read(&path, largest_record(&limits) as u64) {
            Ok(bytes) => {
                let record = serde_json::from_slice::<Record>(&Zeroizing::new(bytes)).ok();
                Some(record.filter(|record| record.version == VERSION).ok_or(TokenError::InvalidSavedToken)?)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) if error.kind() == ErrorKind::FileTooLarge => return Err(TokenError::InvalidSavedToken),
            Err(error) => return Err(store(error)),
        };
        Ok(Some(Self { path, record, limits, lock }))
    }

    pub(super) fn refresh_token(&self) -> Option<Secret> {
        self.record.as_ref().map(|record| Secret::new(record.refresh_token.clone()))
    }

    /// A token that somebody obtained for the same order, and what is left of its life.
    pub(super) fn access(&self, order: &str) -> Option<(Secret, Duration)> {
        let access = self.record.as_ref()?.access.as_ref();
        let access = access.filter(|access| access.order == order && is_access_token(&access.token))?;
        let left = Duration::from_secs(access.until).checked_sub(since_1970());
        Some((Secret::new(access.token.clone()), left.filter(|left| *left <= self.limits.time(TOKEN_LIFE))?))
    }

    /// Takes room for the next record before the refresh token is spent, so that a full disk costs nothing.
    pub(super) async fn reserve(self) -> Result<Draft, TokenError> {
        let limits = self.limits.clone();
        let reserve = move || {
            let file = create(&self.path.with_extension("tmp"))?;
            file.write_all_at(&vec![0; largest_record(&self.limits)], 0)?;
            Ok(Draft { saved: self, file })
        };
        limits.file_workers().run(WORKER_KEY, reserve).await?.map_err(store)
    }
}

impl Draft {
    /// Returns once the new record would outlast a crash, and only then lets go of the lock.
    pub(super) async fn commit(
        self,
        refresh: &Secret,
        order: &str,
        access: Option<(&Secret, Duration)>,
    ) -> Result<(), TokenError> {
        let access = access.map(|(token, life)| Access {
            order: order.into(),
            token: token.expose().into(),
            until: (since_1970() + life).as_secs(),
        });
        let record = Record { version: VERSION, refresh_token: refresh.expose().into(), access };
        let limits = self.saved.limits.clone();
        let pending = Arc::new(Mutex::new(Some((self, record))));
        let outcome = write_pending(&pending, &limits).await;
        if let Err(TokenError::Limit(_)) = outcome {
            // The workers are stalled, and this is the only valid refresh token. The lock admits no second such task.
            tokio::spawn(async move {
                while let Err(TokenError::Limit(_)) = write_pending(&pending, &limits).await {
                    tokio::time::sleep(LOCK_POLL).await;
                }
            });
        }
        outcome
    }

    fn write(self, record: &Record) -> io::Result<()> {
        let Saved { path, limits, lock: _lock, .. } = self.saved;
        let mut bytes = Zeroizing::new(Vec::with_capacity(largest_record(&limits)));
        serde_json::to_writer(&mut *bytes, record)?;
        self.file.write_all_at(&bytes, 0)?;
        self.file.set_len(bytes.len() as u64)?;
        self.file.sync_all()?;
        fs::rename(path.with_extension("tmp"), &path)?;
        File::open(path.parent().unwrap_or(&path))?.sync_all()
    }
}

/// Writes the record, unless an earlier attempt has taken it.
async fn write_pending(pending: &Arc<Mutex<Option<(Draft, Record)>>>, limits: &Limits) -> Result<(), TokenError> {
    let pending = Arc::clone(pending);
    let write = move || {
        let taken = lock(&pending).take();
        taken.map_or(Ok(()), |(draft, record)| draft.write(&record))
    };
    limits.file_workers().run(WORKER_KEY, write).await?.map_err(store)
}

fn largest_record(limits: &Limits) -> usize {
    limits.size(TOKEN_REPLY_BYTES) + RECORD_OVERHEAD
}

/// Opened for reading too, so that a pipe in the file's place does not wait for a reader.
fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn since_1970() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn store(error: io::Error) -> TokenError {
    TokenError::Store(error.kind())
}
