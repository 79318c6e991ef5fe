//! The schema's versions. A migration that has shipped never changes: add the next one to both folders.

use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::{AnyPool, SqlSafeStr};

use crate::StoreError;

/// Each migration's name, and its text for SQLite and for PostgreSQL.
macro_rules! both {
    ($($name:literal),*) => {
        &[$((
            $name,
            include_str!(concat!("../migrations/sqlite/", $name, ".sql")),
            include_str!(concat!("../migrations/postgres/", $name, ".sql")),
        )),*]
    };
}

const MIGRATIONS: &[(&str, &str, &str)] = both!["0001_threads", "0002_fleet", "0003_proposals", "0004_claims"];

pub(crate) async fn run(pool: &AnyPool, sqlite: bool) -> Result<(), StoreError> {
    let migrations = MIGRATIONS.iter().zip(1..).map(|(&(name, for_sqlite, for_postgres), version)| {
        let sql = if sqlite { for_sqlite } else { for_postgres };
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    let migrator = Migrator::with_migrations(migrations.collect());
    // `run_direct`, because the future of `run` is not `Send`.
    migrator.run_direct(None, &mut *pool.acquire().await?, false).await.map_err(|error| match error {
        MigrateError::VersionMissing(version) => StoreError::Newer(version),
        error => StoreError::Migration(error),
    })
}
