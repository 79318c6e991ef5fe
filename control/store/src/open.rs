//! Opening a store, and naming the host that it is opened from.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use sqlx::any::AnyPoolOptions;
use sqlx::{AssertSqlSafe, Executor};
use weir_limits::delegate::{STORE_CONNECTIONS, STORE_WAIT};
use weir_limits::{Deadline, Limits};

use crate::{Store, StoreError, migrations};

/// Far more than the sixteen digits of a host's id.
const HOST_ID_BYTES: u64 = 4096;

impl Store {
    /// Opens the database at `url`, or else `store.db` in `state_dir`, and brings its schema up to date.
    pub async fn open(url: Option<&str>, state_dir: &Path, limits: &Limits) -> Result<Self, StoreError> {
        let opening = async {
            match url.map(|url| (url, url.split_once(':'))) {
                None => Self::open_sqlite(&state_dir.join("store.db"), limits).await,
                Some((_, Some(("sqlite", path)))) => {
                    Self::open_sqlite(&state_dir.join(path.strip_prefix("//").unwrap_or(path)), limits).await
                }
                Some((url, Some(("postgres" | "postgresql", _)))) => Self::open_postgres(url, limits).await,
                Some(_) => Err(StoreError::Scheme),
            }
        };
        sqlx::any::install_default_drivers();
        Deadline::total(limits, STORE_WAIT).run(opening).await?
    }

    async fn open_postgres(url: &str, limits: &Limits) -> Result<Self, StoreError> {
        let pool = pool_options(limits).connect(url).await?;
        migrations::run(&pool, false).await?;
        Ok(Self { pool, limits: limits.clone() })
    }

    async fn open_sqlite(path: &Path, limits: &Limits) -> Result<Self, StoreError> {
        // SQLite has no lock for migrations, and does not wait for the one that turning on WAL takes.
        let _lock = lock_and_create(path).await.map_err(|cause| StoreError::File { path: path.into(), cause })?;
        let escaped: String = path.as_os_str().as_bytes().iter().map(|byte| format!("%{byte:02X}")).collect();
        let wait = limits.get(STORE_WAIT);
        let pool = pool_options(limits).after_connect(move |connection, _| {
            let pragmas = format!("PRAGMA busy_timeout = {wait}; PRAGMA journal_mode = WAL");
            Box::pin(async move { connection.execute(AssertSqlSafe(pragmas)).await.map(drop) })
        });
        let pool = pool.connect(&format!("sqlite:{escaped}")).await?;
        migrations::run(&pool, true).await?;
        Ok(Self { pool, limits: limits.clone() })
    }
}

fn pool_options(limits: &Limits) -> AnyPoolOptions {
    let max_connections = limits.get(STORE_CONNECTIONS).try_into().unwrap_or(u32::MAX);
    // Longer than each query's own deadline, whose error names the limit.
    AnyPoolOptions::new().max_connections(max_connections).acquire_timeout(2 * limits.time(STORE_WAIT))
}

/// Makes the database's file, for its owner alone, and takes a lock beside it.
async fn lock_and_create(path: &Path) -> io::Result<OpenLock> {
    let lock = create_private(&path.with_added_extension("lock"))?;
    loop {
        match lock.try_lock() {
            Ok(()) => break,
            Err(fs::TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(10)).await,
            Err(fs::TryLockError::Error(error)) => return Err(error),
        }
    }
    // Closing any descriptor of a file drops this process's SQLite locks on it, so one that exists is not opened.
    if !path.exists() {
        create_private(path)?;
    } else if !path.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(OpenLock(lock))
}

/// Closing is not enough while a child that has been forked, and has yet to exec, shares the descriptor.
struct OpenLock(File);

impl Drop for OpenLock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn create_private(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(Path::new(".")))?;
    // Opening a pipe for writing alone would wait for a reader.
    File::options().read(true).append(true).create(true).mode(0o600).open(path)
}

/// The name under which a store knows the sandboxes of `state_dir`. It is drawn once and kept there, because a
/// machine's own name can change, and two state directories on one machine cannot reach each other's sandboxes.
pub fn host_id(state_dir: &Path) -> Result<String, StoreError> {
    let path = state_dir.join("host");
    let read = || weir_files::read_to_string(&path, HOST_ID_BYTES);
    let generate = || {
        let id = format!("{:016x}", fastrand::u64(..));
        let temporary = path.with_extension(&id);
        let mut file = create_private(&temporary)?;
        writeln!(file, "{id}").and_then(|()| file.sync_all())?;
        // A link never replaces, so of two processes that draw at once, both read the same.
        let linked = fs::hard_link(&temporary, &path);
        fs::remove_file(&temporary)?;
        read().map_err(|error| linked.err().unwrap_or(error))
    };
    let text = if path.exists() { read() } else { generate() };
    text.map(|text| text.trim().to_owned()).map_err(|cause| StoreError::File { path, cause })
}
