//! This module opens a [`Store`]: it picks the database from the URL, connects, and runs the
//! migrations.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use sqlx::any::AnyPoolOptions;
use sqlx::{AssertSqlSafe, Executor};
use weir_limits::delegate::{STORE_CONNECTIONS, STORE_WAIT};
use weir_limits::{Deadline, Limits};

use crate::error::StoreError;
use crate::migrations::{self, Dialect};
use crate::store::Store;

/// A file lock cannot be awaited, so it is polled at this interval.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

impl Store {
    /// Opens the database at `url`, or `store.db` in `state_dir` if there is no URL, and brings its
    /// schema up to date.
    pub async fn open(
        url: Option<&str>,
        state_dir: &Path,
        limits: &Limits,
    ) -> Result<Self, StoreError> {
        sqlx::any::install_default_drivers();
        let url = url.unwrap_or("sqlite:store.db");
        let open = async {
            match url.split_once(':') {
                Some(("sqlite", path)) => {
                    let path = state_dir.join(path.strip_prefix("//").unwrap_or(path));
                    Self::open_sqlite(&path, limits).await
                }
                Some(("postgres" | "postgresql", _)) => Self::open_postgres(url, limits).await,
                _ => Err(StoreError::Scheme),
            }
        };
        Deadline::total(limits, STORE_WAIT).run(open).await?
    }

    /// Connects to PostgreSQL.
    ///
    /// sqlx has no hook for a resolver. It calls `getaddrinfo` for the host of each new connection,
    /// and `getpwuid_r` for the default user name. Passing it a resolved `hostaddr` would fix the
    /// pool to one address, which would break failover by DNS. A statically linked weir therefore
    /// restricts both lookups to glibc's built-in sources when it starts; see
    /// `weir_sys::nss::use_builtin_nss`.
    async fn open_postgres(url: &str, limits: &Limits) -> Result<Self, StoreError> {
        let pool = pool_options(limits).connect(url).await?;
        migrations::run(&pool, Dialect::Postgres).await?;
        Ok(Self {
            pool,
            limits: limits.clone(),
        })
    }

    async fn open_sqlite(path: &Path, limits: &Limits) -> Result<Self, StoreError> {
        // SQLite has no lock for migrations, and its busy timeout does not cover the lock that
        // enabling WAL takes. So processes open the database one at a time.
        let _lock = lock_and_create(path)
            .await
            .map_err(|cause| StoreError::File {
                path: path.into(),
                cause,
            })?;

        let busy_timeout = limits.get(STORE_WAIT);
        let options = pool_options(limits).after_connect(move |connection, _| {
            let pragmas =
                format!("PRAGMA busy_timeout = {busy_timeout}; PRAGMA journal_mode = WAL");
            Box::pin(async move {
                connection.execute(AssertSqlSafe(pragmas)).await?;
                Ok(())
            })
        });

        // Every byte is percent-encoded, so that no character of the path has a meaning in the URL.
        let encoded_path: String = path
            .as_os_str()
            .as_bytes()
            .iter()
            .map(|byte| format!("%{byte:02X}"))
            .collect();
        let pool = options.connect(&format!("sqlite:{encoded_path}")).await?;
        migrations::run(&pool, Dialect::Sqlite).await?;
        Ok(Self {
            pool,
            limits: limits.clone(),
        })
    }
}

fn pool_options(limits: &Limits) -> AnyPoolOptions {
    let max_connections = limits.get(STORE_CONNECTIONS).try_into().unwrap_or(u32::MAX);
    // Each query's own deadline must expire first, because its error names the limit.
    let acquire_timeout = 2 * limits.time(STORE_WAIT);
    AnyPoolOptions::new()
        .max_connections(max_connections)
        .acquire_timeout(acquire_timeout)
}

/// Locks a file beside the database, and then creates the database file with mode 0600 if it is
/// missing.
async fn lock_and_create(path: &Path) -> io::Result<OpenLock> {
    let lock_file = create_private(&path.with_added_extension("lock"))?;
    loop {
        match lock_file.try_lock() {
            Ok(()) => break,
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL_INTERVAL).await,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }

    // Closing any descriptor of a file drops this process's SQLite locks on it, so an existing
    // database is not opened here.
    if !path.exists() {
        create_private(path)?;
    } else if !path.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(OpenLock(lock_file))
}

/// The lock that a process holds while it opens and migrates a SQLite database.
struct OpenLock(File);

impl Drop for OpenLock {
    fn drop(&mut self) {
        // Closing the file would not release the lock while a child that has forked, and not yet
        // called exec, shares the descriptor.
        let _ = self.0.unlock();
    }
}

/// Opens a file for appending. If it or its directories are missing, they are created for the owner
/// only.
pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    let directory = path.parent().unwrap_or(Path::new("."));
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)?;
    // The file is opened for reading too, because opening a FIFO only for writing would block until
    // a reader came.
    File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
}
