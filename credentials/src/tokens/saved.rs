//! The latest refresh token, on disk, under a lock that every process which shares it takes.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::credentials::{TOKEN_LIFE, TOKEN_REPLY_BYTES};

use super::TokenError;
use super::post::is_token68;
use crate::secret::Secret;
use crate::source::{SourceError, read_file};

const VERSION: u32 = 1;
const LOCK_POLL: Duration = Duration::from_millis(25);

/// The file's contents, for as long as the lock is held.
pub(super) struct Saved {
    path: PathBuf,
    record: Option<Record>,
    longest: Duration,
    /// Made before the token is spent, so that a directory which can't be written costs nothing.
    draft: File,
    lock: File,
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

impl Saved {
    /// Waits for the lock. The caller supplies the deadline.
    pub(super) async fn lock(stem: &Path, limits: &Limits) -> Result<Self, TokenError> {
        DirBuilder::new().recursive(true).mode(0o700).create(stem.parent().unwrap_or(stem)).map_err(store)?;
        let lock = create(&stem.with_extension("lock")).map_err(store)?;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL).await,
                Err(TryLockError::Error(error)) => return Err(store(error)),
            }
        }
        let path = stem.with_extension("json");
        let record = match read_file(&path, TOKEN_REPLY_BYTES, limits) {
            Ok(bytes) => {
                let record = serde_json::from_slice::<Record>(&bytes).ok();
                Some(record.filter(|record| record.version == VERSION).ok_or(TokenError::Saved)?)
            }
            Err(SourceError::Io(error)) if error.kind() == ErrorKind::NotFound => None,
            Err(SourceError::Io(error)) => return Err(store(error)),
            Err(_) => return Err(TokenError::Saved),
        };
        let draft = create(&path.with_extension("tmp")).map_err(store)?;
        Ok(Self { path, record, longest: limits.time(TOKEN_LIFE), draft, lock })
    }

    pub(super) fn refresh_token(&self) -> Option<Secret> {
        self.record.as_ref().map(|record| Secret::new(record.refresh_token.clone()))
    }

    /// A token that somebody obtained for the same order, and what is left of its life.
    pub(super) fn access(&self, order: &str) -> Option<(Secret, Duration)> {
        let access = self.record.as_ref()?.access.as_ref().filter(|it| it.order == order && is_token68(&it.token))?;
        let left = Duration::from_secs(access.until).checked_sub(since_1970()).filter(|left| *left <= self.longest)?;
        Some((Secret::new(access.token.clone()), left))
    }

    /// Returns once the new record would outlast a crash, and only then lets go of the lock.
    pub(super) async fn replace(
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
        let Self { path, mut draft, lock, .. } = self;
        let write = move || {
            let _lock = lock;
            draft.write_all(&serde_json::to_vec(&record)?)?;
            draft.sync_all()?;
            fs::rename(path.with_extension("tmp"), &path)?;
            File::open(path.parent().unwrap_or(&path))?.sync_all()
        };
        tokio::task::spawn_blocking(write).await.map_err(io::Error::from).flatten().map_err(store)
    }
}

fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn since_1970() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn store(error: io::Error) -> TokenError {
    TokenError::Store(error.kind())
}
