//! This module embeds the schema migrations and applies them when a store is opened.
//!
//! A migration that has been released never changes. To change the schema, add a new file to both
//! `migrations/sqlite` and `migrations/postgres`, and list it in [`MIGRATIONS`].

use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::{AnyPool, SqlSafeStr};

use crate::error::StoreError;

/// The database whose version of each migration is applied.
#[derive(Clone, Copy)]
pub(crate) enum Dialect {
    Sqlite,
    Postgres,
}

/// One migration, with its SQL for each database.
struct MigrationSource {
    name: &'static str,
    sqlite: &'static str,
    postgres: &'static str,
}

macro_rules! include_migration {
    ($name:literal) => {
        MigrationSource {
            name: $name,
            sqlite: include_str!(concat!("../migrations/sqlite/", $name, ".sql")),
            postgres: include_str!(concat!("../migrations/postgres/", $name, ".sql")),
        }
    };
}

/// All migrations, in order. A migration's version is its position here, counted from 1.
const MIGRATIONS: &[MigrationSource] = &[
    include_migration!("0001_threads"),
    include_migration!("0002_fleet"),
    include_migration!("0003_proposals"),
    include_migration!("0004_claims"),
];

/// Applies the migrations that the database does not have yet. Fails if it has one that this build
/// does not know.
pub(crate) async fn run(pool: &AnyPool, dialect: Dialect) -> Result<(), StoreError> {
    let migrations = MIGRATIONS.iter().zip(1..).map(|(source, version)| {
        let sql = match dialect {
            Dialect::Sqlite => source.sqlite,
            Dialect::Postgres => source.postgres,
        };
        let outside_transaction = false;
        Migration::new(
            version,
            source.name.into(),
            MigrationType::Simple,
            sql.into_sql_str(),
            outside_transaction,
        )
    });
    let migrator = Migrator::with_migrations(migrations.collect());

    let mut connection = pool.acquire().await?;
    // The future that `Migrator::run` returns is not `Send`, so this calls `run_direct`.
    match migrator.run_direct(None, &mut *connection, false).await {
        Ok(()) => Ok(()),
        Err(MigrateError::VersionMissing(version)) => Err(StoreError::Newer(version)),
        Err(error) => Err(StoreError::Migration(error)),
    }
}
